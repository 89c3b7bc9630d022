"""Zarr stores that others wrote, read in place."""
