"""Knowing the arrays that stock xarray or zarr-python opened by the files behind them."""
