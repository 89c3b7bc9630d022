"""The xarray backend behind `xarray.open_dataset(path, engine="lazyds")`."""

from collections.abc import Iterable
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint

from lazyds.api.open import open as open_lazily
from lazyds.convert.blocks import block_lengths
from lazyds.convert.dataset import from_dataset, to_indexed_dataset
from lazyds.source_protocol import Source
from lazyds.storage.urls import PathLike, StorageOptions


class LazydsBackend(BackendEntrypoint):
    """Opens whatever `lazyds.open` does. It claims no path unasked, since others read HDF5 too."""

    description = "HDF5 files, image archives and lazyds caches, with a leading `sample` dimension"
    open_dataset_parameters = ("filename_or_obj", "drop_variables", "cache_dir", "storage_options")

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        cache_dir: PathLike | None = None,
        storage_options: StorageOptions = None,
    ) -> xr.Dataset:
        whole = open_lazily(filename_or_obj, cache_dir=cache_dir, storage_options=storage_options)
        table = from_dataset(whole)
        lengths = block_lengths(table)
        ds = to_indexed_dataset(table).drop_vars(drop_variables or (), errors="ignore")
        for variable in ds.variables.values():
            if variable.dims:
                first = str(variable.dims[0])
                variable.encoding["preferred_chunks"] = {first: max(1, lengths[first][0])}
        ds.encoding = whole.encoding
        ds.set_close(table.release)
        return ds

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        return isinstance(filename_or_obj, Source)
