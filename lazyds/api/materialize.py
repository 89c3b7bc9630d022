"""`materialize`: find the cache of a source or a dataset, or build it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import xarray as xr
from dask.utils import parse_bytes

from lazyds.api.open import Openable, SourceRoot, open_build, read_source, resolve
from lazyds.cache.format.attrs import NESTED
from lazyds.cache.format.layout import Compression
from lazyds.cache.format.manifest import MANIFEST
from lazyds.cache.keys import derive, schema_of, source_recipe, with_options
from lazyds.cache.lookup import CacheLookup
from lazyds.cache.names import check_name, give_name
from lazyds.cache.per_file import default_name, store_parts
from lazyds.cache.read.finished_build import CacheRoot, FinishedBuild
from lazyds.cache.recipe import Recipe
from lazyds.cache.write.tasks import BuildGraph
from lazyds.convert.dataset import from_dataset
from lazyds.errors import DatasetError, warn
from lazyds.fetch.workspace import Workspace, cache_location
from lazyds.fingerprint.hashing import UnidentifiedError
from lazyds.model.provenance import Root
from lazyds.model.table import CACHE_ATTRS, Table
from lazyds.model.views import RootedView
from lazyds.progress import showing
from lazyds.source_protocol import Division, Source, divider_of, review
from lazyds.storage.remote import open_store
from lazyds.storage.store import Store
from lazyds.storage.urls import PathLike, StorageOptions
from lazyds.views.overlap import warn_of_growth
from lazyds.views.selection import narrow_ragged


def materialize(
    source_or_dataset: Openable | xr.Dataset,
    *,
    name: str | None = None,
    per_file: bool = False,
    cache_dir: PathLike | None = None,
    compression: Compression = None,
    force: bool = False,
    force_download: bool = False,
    version: str | int | None = None,
    shard_bytes: int | str | None = None,
    storage_options: StorageOptions = None,
    shard_cache: int | str | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Find or build the Zarr cache of a source or a dataset, and return it opened.

    The build runs on the active dask scheduler. The result's `.encoding["source"]` is the cache's
    path or URL. The logger `lazyds` says at level INFO why the cache was reused or built.

    Args:
        source_or_dataset: A source, its path, or any dataset.
        name: A name for the cache, which `lazyds.caches`, `lazyds ls` and `lazyds rm` use. An
            earlier cache of that name is superseded, so `lazyds prune` deletes it. The name is not
            part of the key.
        per_file: Keep a cache for each of the source's files, so that a new or changed file costs
            only that file. The result has the samples, order and labels of a single cache, but is
            several Zarr groups. Materialize it to get one group for other tools.
        cache_dir: A folder or an fsspec URL. The default is `LAZYDS_CACHE`, and then the
            platform's user cache folder.
        compression: `"zstd"`, or `None` for the fastest reads.
        force: Build again even if the cache is there.
        force_download: Download, unpack and build again.
        version: Your own label for the code that derives a dataset. lazyds then neither hashes
            that code nor recomputes a sample on each hit, so change it when the code changes.
        shard_bytes: The size to aim for in each file of the cache, such as `"256MiB"`.
        storage_options: Options for fsspec, such as credentials. They apply to URLs.
        shard_cache: Keep local copies of a remote cache's shards, up to a size such as `"50GB"`.
        progress: Whether to report on long work. The default is yes, unless `LAZYDS_PROGRESS=0`.

    Examples:
        >>> import lazyds, numpy as np
        >>> np.savez("points.npz", x=np.ones((100, 3)))
        >>> built = lazyds.materialize("points.npz")
        >>> found = lazyds.materialize("points.npz")
        >>> found.encoding["source"] == built.encoding["source"]
        True
    """
    if compression not in (None, "zstd"):
        raise ValueError(f"compression must be None or 'zstd', not {compression!r}.")
    check_name(name)
    size = None if shard_bytes is None else parse_bytes(shard_bytes)
    if size is not None and size < 1:
        raise ValueError(f"shard_bytes must be positive, not {shard_bytes!r}.")
    workspace = Workspace(cache_dir, storage_options=storage_options, force_download=force_download)
    root = open_store(cache_location(cache_dir), storage_options)
    label = None if version is None else str(version)
    request = CacheRequest(
        root, workspace, compression, size, label, force or force_download, name, bool(per_file)
    )
    with showing(progress):
        if isinstance(source_or_dataset, xr.Dataset):
            stored = request.of_table(from_dataset(source_or_dataset))
        elif isinstance(
            found := resolve(source_or_dataset, workspace, storage_options), FinishedBuild
        ):
            stored = request.of_table(found.table())
        else:
            stored = request.of_source(found)
    if name is not None:
        give_name(root, name, stored.keys)
    return open_build(stored, workspace, shard_cache)


@dataclass(frozen=True)
class CacheRequest:
    """One call's options, and the keys that they lead to."""

    root: Store
    workspace: Workspace
    compression: Compression = None
    shard_bytes: int | None = None
    version: str | None = None
    force: bool = False
    name: str | None = None
    per_file: bool = False

    def recipe_of(self, source: Source) -> Recipe:
        return self._keyed(source_recipe(source, self.workspace))

    def lookup(self, source: Source, recipe: Recipe) -> CacheLookup:
        def is_outdated(found: FinishedBuild) -> bool:
            return review(source, found.table(), self.workspace).is_outdated

        return CacheLookup(self.root, recipe, self.force, is_outdated=is_outdated)

    def of_source(self, source: Source) -> FinishedBuild:
        return self._of_files(source) if self.per_file else self._of_whole(source)

    def _found(self, source: Source) -> FinishedBuild | None:
        if not self.force and (found := self.lookup(source, self.recipe_of(source)).find()[0]):
            for doubt in review(source, found.table(), self.workspace).doubts:
                warn(doubt)
            return found
        return None

    def _of_files(self, source: Source) -> FinishedBuild:
        divide = divider_of(source)
        found = self._found(source) or self._divided(source, divide)
        if self.name is None:
            # Nothing else would tell `prune` that a changed file's part is superseded.
            give_name(self.root, default_name(source, self._options()), found.keys)
        return found

    def _divided(self, source: Source, divide: Callable[[Workspace], Division]) -> FinishedBuild:
        def obtain(recipe: Recipe, make: Callable[[], Table]) -> FinishedBuild:
            lookup = CacheLookup(self.root, recipe, self.force)
            return lookup.obtain(make, self.compression, self.shard_bytes)

        self.workspace.per_file = True
        source.identify(self.workspace)
        files = list(self.workspace.seen.values())
        division = divide(self.workspace)
        try:
            for doubt in review(source, division.table, self.workspace).doubts:
                warn(doubt)
            recipe = self.recipe_of(source)
            # A part that is reused is not read, so nothing else would notice a change.
            for file in files:
                file.check()
            manifest, table = store_parts(division, recipe, obtain)
            return self._obtain(table, self.lookup(source, replace(recipe, manifest=manifest)))
        finally:
            division.table.release()

    def _of_whole(self, source: Source) -> FinishedBuild:
        if found := self._found(source):
            return found
        table = read_source(source, self.workspace)
        try:
            # Reading may have fetched files, and so have shown what they link to.
            return self._obtain(table, self.lookup(source, self.recipe_of(source)))
        finally:
            table.release()

    def of_table(self, table: Table) -> FinishedBuild:
        root = _only_root(table)
        if isinstance(root, SourceRoot) and root.schema == schema_of(table):
            # This raises if the files have changed since they were opened.
            recipe = self._keyed(root.recipe)
            if self.per_file:
                return replace(self, workspace=root.workspace).of_source(root.source)
            return self._obtain(table, self.lookup(root.source, recipe))
        if isinstance(root, CacheRoot) and (same := self._same_cache(root, table)):
            return same
        if self.per_file:
            raise DatasetError(
                "per_file=True needs a source, such as lazyds.HDF5('*.h5'), and this dataset is "
                "edited or is a cache. Materialize the source with per_file=True, and edit the "
                "result, or leave per_file out."
            )
        table = _without_cache_attrs(narrow_ragged(table))
        warn_of_growth(table)
        try:
            return self._derived(table, None)
        except UnidentifiedError as doubt:
            return self._derived(table, doubt)

    def _derived(self, table: Table, doubt: UnidentifiedError | None) -> FinishedBuild:
        derived = derive(table, self.workspace, versioned=self.version is not None, doubt=doubt)
        if problem := derived.unidentified:
            warn(
                f"This dataset's computation involves {problem}, which lazyds cannot identify, "
                f"so every call builds a new cache, and `lazyds prune` deletes the earlier ones. "
                f"{problem.remedy}"
            )

        def agrees(found: FinishedBuild) -> bool:
            stored = {name: found.column(name) for name in found.layouts}
            return BuildGraph(dict(table.columns())).agrees(stored)

        check = agrees if derived.needs_spot_check else None
        recipe = self._keyed(derived.recipe)
        lookup = CacheLookup(self.root, recipe, self.force, check, foreign=derived.foreign)
        return self._obtain(table, lookup)

    def _same_cache(self, root: CacheRoot, table: Table) -> FinishedBuild | None:
        """The cache that a table is the whole of, if it is in this folder and stored as asked."""
        record = table.attrs.get("lazyds")
        if self.force or not isinstance(record, dict) or not (parts := record.get("parts")):
            return None
        if (MANIFEST in record) != self.per_file:
            return None
        asked = {"compression": self.compression, "shard_bytes": self.shard_bytes}
        if any(parts["options"].get(name) != value for name, value in asked.items()):
            return None
        found, _ = CacheLookup(
            self.root, self._keyed(Recipe(root.description["name"], parts, []))
        ).find()
        same = found and found.checksum == root.checksum
        return found if found and same and schema_of(found.table()) == schema_of(table) else None

    def _options(self) -> dict[str, Any]:
        return {
            "compression": self.compression,
            "shard_bytes": self.shard_bytes,
            "version": self.version,
            "per_file": self.per_file or None,
        }

    def _keyed(self, recipe: Recipe) -> Recipe:
        if self.name is not None:
            recipe = replace(recipe, name=self.name, is_named=True)
        return with_options(recipe, self._options())

    def _obtain(self, table: Table, lookup: CacheLookup) -> FinishedBuild:
        return lookup.obtain(lambda: table, self.compression, self.shard_bytes)


def _only_root(table: Table) -> Root | None:
    """The source or cache whose untouched variables are all that the table has."""
    roots = {}
    for name, column in table.columns():
        if not (isinstance(column, RootedView) and column.name == name):
            return None
        roots[column.root.token] = column.root
    return roots.popitem()[1] if len(roots) == 1 else None


def _without_cache_attrs(table: Table) -> Table:
    """A dataset keeps its cache's attrs through edits, though they no longer describe it."""
    if not isinstance(table.attrs.get("lazyds"), dict):
        return table
    attrs = {name: value for name, value in table.attrs.items() if name not in CACHE_ATTRS}
    if isinstance(attrs.get(NESTED), dict):
        attrs.update(attrs.pop(NESTED))
    return replace(table, attrs=attrs)
