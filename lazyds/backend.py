"""The xarray backend behind `xarray.open_dataset(path, engine="lazyds")`."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint

from lazyds.api.open import open as open_lazily
from lazyds.api.open import resolve
from lazyds.convert.blocks import block_lengths
from lazyds.convert.dataset import from_dataset, to_indexed_dataset
from lazyds.fetch.in_place import InPlaceWorkspace
from lazyds.fetch.workspace import Workspace
from lazyds.source_protocol import Source
from lazyds.storage.urls import PathLike, StorageOptions


class LazydsBackend(BackendEntrypoint):
    """Opens whatever `lazyds.open` does. It claims no path unasked, since others read HDF5 too.

    A file at a URL is first downloaded whole, unless `download=False`.
    """

    description = (
        "Array stores, image archives and lazyds caches, with a leading `sample` dimension"
    )
    open_dataset_parameters = (
        "filename_or_obj",
        "drop_variables",
        "cache_dir",
        "storage_options",
        "download",
    )

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        cache_dir: PathLike | None = None,
        storage_options: StorageOptions = None,
        decode_cf: bool | None = None,
        download: bool = True,
    ) -> xr.Dataset:
        # xarray keeps `decode_cf` to itself: it tells a backend of False at most, never of True.
        caller = sys._getframe(1)
        if decode_cf is None and caller.f_globals["__name__"].startswith("xarray."):
            decode_cf = caller.f_locals.get("decode_cf")
        source = filename_or_obj
        if decode_cf is not None:
            kind = Workspace if download else InPlaceWorkspace
            workspace = kind(cache_dir, storage_options=storage_options)
            found: Any = resolve(source, workspace, storage_options)
            if hasattr(found, "decode_cf"):
                source = replace(found, decode_cf=decode_cf)
        whole = open_lazily(
            source, cache_dir=cache_dir, storage_options=storage_options, download=download
        )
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
