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
from lazyds.export import to_hdf5
from lazyds.files.workspace import Workspace
from lazyds.mapping import map_batches
from lazyds.materializing import materialize
from lazyds.model.batches import sample
from lazyds.model.joining import concat
from lazyds.model.selection import select
from lazyds.model.source import Identity, Source
from lazyds.model.splitting import split
from lazyds.opening import open
from lazyds.showing import show
from lazyds.sources.cifar import CIFAR
from lazyds.sources.hdf5 import HDF5
from lazyds.sources.images import Images
from lazyds.sources.records import Records
from lazyds.statistics import Moments, channel_stats, frechet_distance, moments
from lazyds.verifying import verify

__all__ = [
    "CIFAR",
    "HDF5",
    "CacheError",
    "ChecksumError",
    "DatasetError",
    "Identity",
    "Images",
    "LazydsError",
    "LazydsWarning",
    "MissingFileError",
    "Moments",
    "Records",
    "Source",
    "SourceError",
    "Workspace",
    "channel_stats",
    "concat",
    "frechet_distance",
    "map_batches",
    "materialize",
    "moments",
    "open",
    "sample",
    "select",
    "show",
    "split",
    "to_hdf5",
    "verify",
]
