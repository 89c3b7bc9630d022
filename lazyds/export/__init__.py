"""Writing datasets in other formats."""

from lazyds.export.hdf5 import to_hdf5

__all__ = ["to_hdf5"]
