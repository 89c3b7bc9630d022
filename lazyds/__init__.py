"""Array stores and image archives as lazy xarray datasets, Zarr caches and PyTorch loaders."""

from lazyds.api.caches import caches
from lazyds.api.channel_stats import channel_stats
from lazyds.api.concat import concat
from lazyds.api.frechet_distance import frechet_distance
from lazyds.api.join import join
from lazyds.api.map_batches import map_batches
from lazyds.api.materialize import materialize
from lazyds.api.moments import moments
from lazyds.api.open import open
from lazyds.api.sample import sample
from lazyds.api.select import select
from lazyds.api.show import show
from lazyds.api.split import split
from lazyds.api.to_hdf5 import to_hdf5
from lazyds.api.verify import verify
from lazyds.api.windows import windows
from lazyds.errors import (
    CacheError,
    ChecksumError,
    DatasetError,
    LazydsError,
    LazydsWarning,
    MissingFileError,
    SourceError,
)
from lazyds.fetch.workspace import Workspace
from lazyds.source_protocol import Identity, Source
from lazyds.sources.cifar import CIFAR
from lazyds.sources.hdf5.arrays.source import HDF5
from lazyds.sources.hdf5.records.source import Records
from lazyds.sources.images.source import Images
from lazyds.sources.numpy import NumPy
from lazyds.sources.samples.source import Samples
from lazyds.sources.zarr.source import Zarr
from lazyds.statistics.results import Moments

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
    "NumPy",
    "Records",
    "Samples",
    "Source",
    "SourceError",
    "Workspace",
    "Zarr",
    "caches",
    "channel_stats",
    "concat",
    "frechet_distance",
    "join",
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
    "windows",
]
