"""HDF5 files and image tars as lazy xarray datasets, Zarr caches and fast PyTorch loaders."""

from lazyds.errors import (
    CacheError,
    ChecksumError,
    DatasetError,
    LazydsError,
    LazydsWarning,
    MissingFileError,
    SourceError,
)
from lazyds.opening import open

__all__ = [
    "CacheError",
    "ChecksumError",
    "DatasetError",
    "LazydsError",
    "LazydsWarning",
    "MissingFileError",
    "SourceError",
    "open",
]
