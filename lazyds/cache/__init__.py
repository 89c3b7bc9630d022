"""Zarr caches: their keys, their layout, and building, reading, listing and pruning them."""
