"""Hashing dask graphs and users' code, for keys."""
