"""`open`: from a source, a cache or a bare path to a lazy dataset."""

import contextlib
import hashlib
import json
import os
import uuid
from dataclasses import dataclass
from typing import Any, TypeAlias

import cloudpickle
import xarray as xr
from dask.utils import parse_bytes

from lazyds.cache.entry import CacheEntry
from lazyds.cache.format.metadata import METADATA
from lazyds.cache.format.pointer import POINTER
from lazyds.cache.keys import describe_files, schema_of, source_recipe
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.read.shard_copies import ShardCopies
from lazyds.cache.recipe import Recipe
from lazyds.convert.blocks import Chunks
from lazyds.convert.dataset import from_dataset, to_dataset, to_indexed_dataset
from lazyds.digests import digest_json
from lazyds.errors import CacheError, warn
from lazyds.fetch.in_place import InPlaceWorkspace
from lazyds.fetch.workspace import Workspace
from lazyds.model.provenance import Root
from lazyds.model.table import Table
from lazyds.progress import showing
from lazyds.source_protocol import Source, review
from lazyds.sources.detect import SOURCE_SUFFIX, detect
from lazyds.sources.variable_names import paths_by_name
from lazyds.sources.zarr.source import Zarr
from lazyds.storage.remote import open_store
from lazyds.storage.stages import MARKER
from lazyds.storage.store import AccessDeniedError, Store
from lazyds.storage.urls import PathLike, StorageOptions, as_location, is_url
from lazyds.threads import cached_property

Openable: TypeAlias = Source | PathLike | list[str] | list[os.PathLike[str]]


@dataclass(frozen=True, repr=False)
class SourceRoot(Root):
    """The root of an opened source's variables. It hashes the source only when asked for a key."""

    token: str
    source: Source
    workspace: Workspace
    schema: str

    @cached_property
    def recipe(self) -> Recipe:
        # The key must describe the files that the columns read, and not what has replaced them.
        for file in list(self.workspace.seen.values()):
            file.check()
        return source_recipe(self.source, self.workspace)

    def key(self) -> str:
        return self.recipe.key

    def lineage(self) -> dict[str, Any]:
        recipe = self.recipe
        return {
            "kind": recipe.key_parts["options"]["source"],
            "name": recipe.name,
            "key": recipe.key,
            "sources": recipe.sources,
        }

    def paths(self) -> list[str]:
        return self.workspace.paths()


@dataclass(frozen=True, repr=False)
class ChunkedSourceRoot(SourceRoot):
    """The root of a store's variables. Its key leaves the chunks to the columns that read them.

    Chunks may be written while the store is open, so each cache that is asked for looks again.
    """

    source: Zarr

    @property
    def recipe(self) -> Recipe:
        return source_recipe(self.source, self.workspace)

    @cached_property
    def _key(self) -> str:
        outline = self.source._outline(self.workspace)
        keys = paths_by_name(outline.keys)
        return digest_json(["Zarr", outline.files[0].checksum, keys, outline.options])

    def key(self) -> str:
        return self._key

    def lineage(self) -> dict[str, Any]:
        # This raises if the metadata has changed since the store was opened.
        outline = self.source._outline(self.workspace)
        sources = describe_files(outline.files)
        return {"kind": "Zarr", "name": outline.name, "key": self.key(), "sources": sources}


def open(
    source: Openable,
    *,
    chunks: Chunks | None = "auto",
    cache_dir: PathLike | None = None,
    storage_options: StorageOptions = None,
    shard_cache: int | str | None = None,
    progress: bool | None = None,
    download: bool = True,
) -> xr.Dataset:
    """Open a source or a cache as a lazy dataset. No sample data is read until it is asked for.

    A file at a URL is first downloaded whole, unless `download=False`. Remote caches and Zarr
    stores are always read in place.

    Args:
        source: A source such as `Images(...)`, or the path or URL of a source or a cache.
        chunks: Dask's blocks, as in `xarray.open_dataset`. `None` is lazy without dask.
        cache_dir: Where downloads, unpacked files and indexes are kept.
        storage_options: Options for fsspec, such as credentials. They apply to URLs.
        shard_cache: Keep local copies of a remote cache's shards, up to a size such as `"50GB"`.
        progress: Whether to report on long work. The default is yes, unless `LAZYDS_PROGRESS=0`.
        download: `False` leaves a remote HDF5 file, tar or zip on its server, and reads it by byte
            ranges. Its size and ETag then identify it, and a declared checksum is not checked.

    Examples:
        >>> import lazyds, numpy as np
        >>> np.savez("points.npz", x=np.ones((100, 3)), label=np.arange(100))
        >>> ds = lazyds.open("points.npz")
        >>> ds.sizes["sample"], ds.label[:3].values.tolist()
        (100, [0, 1, 2])
    """
    kind = Workspace if download else InPlaceWorkspace
    workspace = kind(cache_dir, storage_options=storage_options)
    with showing(progress):
        found = resolve(source, workspace, storage_options)
        if isinstance(found, FinishedBuild):
            return open_build(found, workspace, shard_cache, chunks)
        ds = _dataset(read_source(found, workspace), chunks)
    # So that `to_hdf5` can refuse to overwrite them, even after the dataset is loaded.
    ds.encoding["source_files"] = workspace.paths()
    return ds


def resolve(
    what: Openable, workspace: Workspace, options: StorageOptions
) -> Source | FinishedBuild:
    """The source or the cache that an argument stands for."""
    if isinstance(what, Source):
        return what
    if not isinstance(what, str | os.PathLike | list | tuple):
        raise TypeError(
            f"Expected a source such as lazyds.HDF5(...) or a path, got {type(what).__name__}."
            + (" Make it a dataset with .to_dataset()." if isinstance(what, xr.DataArray) else "")
        )
    stored = find_build(what, options) if isinstance(what, str | os.PathLike) else None
    return stored or detect(what, workspace)(what)


def find_build(path: PathLike, options: StorageOptions = None) -> FinishedBuild | None:
    """The cache at a path or URL: one build, or the folder that holds its builds."""
    location = as_location(path)
    may_be_cache = (
        not SOURCE_SUFFIX.search(location) if is_url(location) else os.path.isdir(location)
    )
    if not may_be_cache:
        return None
    store = open_store(location, options)
    try:
        return FinishedBuild(store)
    except (FileNotFoundError, AccessDeniedError):
        if found := CacheEntry(store).current():
            return found
    except CacheError:
        if _is_foreign(store):
            return None
        raise
    marks = (f"{folder}/{name}" for folder in (".", "..") for name in (MARKER, POINTER))
    if not is_url(location) and any(os.path.exists(f"{location}/{mark}") for mark in marks):
        raise CacheError(
            f"{location} holds no finished cache: its build was stopped, or is still running. "
            "Call materialize on its source again, which resumes it."
        )
    return None


def _is_foreign(store: Store) -> bool:
    """Whether lazyds did not write a Zarr store. Two marks count, as one may be damaged."""
    with contextlib.suppress(ValueError, TypeError, AttributeError, FileNotFoundError):
        content = store.read(METADATA)
        attrs = json.loads(content).get("attributes") or {}
        return "lazyds" not in attrs and b'"exact_attrs"' not in content
    return False


def read_source(source: Source, workspace: Workspace) -> Table:
    """A source's variables, each of which knows that it is the source's."""
    found = source.read(workspace)
    table = from_dataset(found) if isinstance(found, xr.Dataset) else found
    for doubt in review(source, table, workspace).doubts:
        warn(doubt)
    # A source that reads around the workspace has left no stamps to tell its states apart.
    state = (
        workspace.token()
        if workspace.seen or workspace.witnessed
        else source_recipe(source, workspace).key
    )
    token = digest_json([_state_of(source), state])
    if isinstance(source, Zarr):
        return table.rooted(ChunkedSourceRoot(token, source, workspace, schema_of(table)))
    return table.rooted(SourceRoot(token, source, workspace, schema_of(table)))


def _state_of(source: Source) -> str:
    """What tells a source from others, short of hashing its files."""
    if type(source).__module__.startswith("lazyds."):
        return repr(source)
    # The repr of a user's source may leave out or round its options, as NumPy's does.
    with contextlib.suppress(Exception):
        return hashlib.sha256(cloudpickle.dumps(source)).hexdigest()
    return uuid.uuid4().hex


def open_build(
    stored: FinishedBuild,
    workspace: Workspace,
    shard_cache: int | str | None = None,
    chunks: Chunks | None = "auto",
) -> xr.Dataset:
    """A build as a dataset, whose `encoding["source"]` says where it is."""
    shard_copies = None
    if is_url(stored.store.location):
        limit = parse_bytes(shard_cache) if shard_cache else None
        shard_copies = ShardCopies(workspace.root, stored.record["name"], stored.store, limit)
    ds = _dataset(stored.table(shard_copies), chunks)
    ds.encoding["source"] = stored.store.location
    return ds


def _dataset(table: Table, chunks: Chunks | None) -> xr.Dataset:
    return to_indexed_dataset(table) if chunks is None else to_dataset(table, chunks)
