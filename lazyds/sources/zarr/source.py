"""The `Zarr` source."""

import os
import uuid
from dataclasses import KW_ONLY
from functools import partial
from typing import NamedTuple

import numpy as np

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.fetch.locate import File, freeze_paths
from lazyds.fetch.workspace import FileDigest, Workspace
from lazyds.model.runs import Rows
from lazyds.model.table import Table
from lazyds.source_protocol import Identity, Review
from lazyds.sources.arrays.choosing import choose_arrays
from lazyds.sources.arrays.options import ArrayOptions, Dims, SampleDim
from lazyds.sources.arrays.review import review_arrays
from lazyds.sources.arrays.stored import ArrayFile
from lazyds.sources.arrays.table import join_files
from lazyds.sources.options import freeze_options, frozen_names, group_path, source_class
from lazyds.sources.saved_index import SavedIndex
from lazyds.sources.variable_names import Keys, paths_by_name
from lazyds.sources.zarr.arrays import describe_store
from lazyds.sources.zarr.chunks import ChunkedArray
from lazyds.sources.zarr.columns import ZarrColumn
from lazyds.sources.zarr.files import FolderFiles, StoreFiles, ZipFiles
from lazyds.sources.zarr.hierarchy import nodes_below
from lazyds.sources.zarr.keys import DigestLog
from lazyds.sources.zarr.remote import RemoteFiles
from lazyds.storage.stages import stage_folder
from lazyds.storage.urls import PathLike, is_url


class _Opened(NamedTuple):
    """What `keys` chooses of a store, those arrays' chunks, and a digest of the metadata."""

    file: ArrayFile
    arrays: list[ChunkedArray]
    metadata: str


@source_class
class Zarr:
    """A Zarr v2 or v3 group or array, read in place, with the values of `xarray.open_zarr`.

    A lone array gives the variable `data`, and a `/` in a name becomes `.`. A cache's key covers
    the metadata and the chunks that its dataset reads.

    Attributes:
        path: The store: a folder, a zip or a URL.
        keys: The arrays to read: a list of names, or a mapping from new name to name.
        group: The group to read in, instead of the root.
        sample_dim: The axis that counts the samples, as a dimension's name or an axis number.
            `"file"` makes the whole store one sample.
        dims: Names for the axes: a mapping from a pattern of array names to a name for each axis,
            such as `{"fields/*": ("sample", "y", "x")}`.
        decode_cf: Whether to mask, unpack and decode times, as xarray does.
        images: The names of the arrays that hold an image file, such as a JPEG, for each sample.
        version: Your own name for the store's present content. Cache keys then cover the path
            and this name, so no chunk is hashed. Give a new one whenever the store changes.

    Examples:
        >>> import lazyds, numpy as np, xarray as xr
        >>> weather = xr.Dataset({"heat": (("lat", "lon", "time"), np.ones((4, 8, 365)))})
        >>> _ = weather.to_zarr("weather.zarr", zarr_format=2)
        >>> lazyds.open(lazyds.Zarr("weather.zarr", sample_dim="time")).heat.dims
        ('sample', 'lat', 'lon')
    """

    path: PathLike
    _: KW_ONLY
    keys: Keys = None
    group: str | None = None
    sample_dim: SampleDim = None
    dims: Dims = None
    decode_cf: bool = True
    images: Keys = None
    version: str | int | None = None

    def __post_init__(self) -> None:
        group_path(self.group)
        ArrayOptions.of(self)
        freeze_options(self, path=freeze_paths(self.path), keys=frozen_names("keys", self.keys))
        paths_by_name(self.keys)
        if not isinstance(self.version, str | int | None):
            raise SourceError(f"version must be text or a whole number, not {self.version!r}.")

    def identify(self, workspace: Workspace) -> Identity:
        return self._identity(workspace, whole=True)

    def read(self, workspace: Workspace) -> Table:
        file, arrays, _ = self._open(workspace)
        if self.version is None:
            for array in arrays:
                array.before_read = partial(_witness, workspace, array)
        try:
            return join_files([file], ArrayOptions.of(self), chosen=self.keys is not None).table
        finally:
            for array in arrays:
                array.before_read = None

    def _review(self, table: Table, workspace: Workspace) -> Review:
        label = self._place(workspace).label
        return review_arrays(table, ArrayOptions.of(self), label, 1, chosen=bool(self.keys))

    def _outline(self, workspace: Workspace) -> Identity:
        """The identity without the chunks that columns read. Each of those names its own."""
        return self._identity(workspace, whole=False)

    def _identity(self, workspace: Workspace, *, whole: bool) -> Identity:
        place = self._place(workspace)
        if self.version is not None:
            # Without the place, two stores that are both in version 1 would share their caches.
            checksum = "version:" + digest_json([place.label, str(self.version)])
        else:
            _, arrays, metadata = self._open(workspace)
            # What opening has loaded, such as times, must still be what the store holds.
            loaded = {
                a.path: _witness(workspace, a) for a in arrays if a.label in workspace.witnessed
            }
            rest = {a.path: a.digest() for a in arrays if whole and a.path not in loaded}
            checksum = "zarr:" + digest_json([metadata, loaded | rest])
        options = {"group": group_path(self.group), **ArrayOptions.of(self).in_key()}
        return Identity(place.stem, [FileDigest(place.name, None, checksum)], self.keys, options)

    def _place(self, workspace: Workspace) -> File:
        first, *others = workspace.find(self.path)
        if others:
            raise SourceError(
                f"The path names {len(others) + 1} stores, {first.label} among them, and Zarr "
                "reads one. Open each, and join them with lazyds.concat."
            )
        return first

    def _open(self, workspace: Workspace) -> _Opened:
        place, group = self._place(workspace), group_path(self.group)
        files = store_files(place, workspace)
        nodes = nodes_below(files, group)
        # Nothing cheap tells the states of a store's chunks apart, so each opening counts as new.
        opening = workspace.witnessed.setdefault("opening", uuid.uuid4().hex)
        where = place.label if is_url(place.location) else os.path.realpath(place.location)
        stage = stage_folder(workspace.root, "chunks", place.name, where)
        arrays = {
            node.path: ChunkedArray(
                files,
                node,
                DigestLog(stage, digest_json(node.path)[:16]),
                f"{opening}/{where}",
                is_keyed=self.version is None,
            )
            for node in nodes
            if node.is_array
        }

        def measure(rows: ZarrColumn) -> Rows:
            state = rows.array.digest() if self.version is None else [where, str(self.version)]
            key = [rows.array.path, rows.array.document, state]
            if self.version is None:
                _witness(workspace, rows.array)
            index = SavedIndex.made(
                workspace, "index", place.name, key, lambda i: _save_row_lengths(rows, i)
            )
            return index["counts"]

        file = choose_arrays(describe_store(files.label, nodes, arrays, measure), self.keys)
        for name, why in file.left_out.items():
            raise SourceError(
                f"{name!r} in {files.label} cannot be read: {why}. To do without it, choose the "
                f"others with keys=, from {list(file.arrays)[:40]}."
            )
        labels = {each.label for each in file.arrays.values()}
        chosen = [each for each in arrays.values() if each.label in labels]
        paths = {each.path for each in chosen}
        used = [node for node in nodes if not node.is_array or node.path in paths]
        metadata = digest_json([[node.path, node.document, node.attrs] for node in used])
        workspace.witness(metadata, of=f"the metadata of {files.label}")
        return _Opened(file, chosen, metadata)


def store_files(place: File, workspace: Workspace) -> StoreFiles:
    """The files at a path or a URL. A remote zip is downloaded."""
    if is_url(place.location):
        if "::" in place.location or not place.name.lower().endswith(".zip"):
            return RemoteFiles(place.location, workspace.storage_options)
    elif not os.path.isfile(place.location):
        return FolderFiles(place.location)
    return ZipFiles(workspace.fetch(place))


def _witness(workspace: Workspace, array: ChunkedArray) -> str:
    workspace.witness(digest := array.digest(), of=array.label)
    return digest


def _save_row_lengths(rows: ZarrColumn, index: SavedIndex) -> None:
    counts = np.empty(len(rows), np.int64)
    for start in range(0, len(rows), rows.grain):
        stop = min(start + rows.grain, len(rows))
        counts[start:stop] = list(map(len, rows.read(start, stop)))
    index.save(counts=counts)
