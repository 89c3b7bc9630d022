"""Tables as xarray datasets and dask arrays, and back."""
