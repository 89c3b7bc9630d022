"""HDF5 files whose arrays share their first axis."""

from lazyds.sources.hdf5.source import HDF5

__all__ = ["HDF5"]
