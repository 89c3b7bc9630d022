"""One finished build, as its metadata describes it."""

import contextlib
import json
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lazyds.cache.format.attrs import NESTED, from_stored
from lazyds.cache.format.integrity import DIGEST, check_copies, cross_check, was_written_as
from lazyds.cache.format.layout import Compression, ShardLayout
from lazyds.cache.format.manifest import MANIFEST, Manifest, PartEntry
from lazyds.cache.format.metadata import FORMAT, METADATA, content_checksum
from lazyds.cache.format.pointer import read_pointer
from lazyds.cache.format.shards import ShardInfo
from lazyds.cache.read.joined_parts import join_parts
from lazyds.cache.read.mmap import MmapColumn
from lazyds.cache.read.ranges import RangeReadColumn
from lazyds.cache.read.shard_copies import ShardCopies
from lazyds.convert.dataset import from_fields
from lazyds.digests import digest_json
from lazyds.errors import CacheError
from lazyds.fetch.workspace import Workspace
from lazyds.model.arrays import ConstantColumn
from lazyds.model.column import TEXT, Column
from lazyds.model.provenance import Root
from lazyds.model.table import CACHE_ATTRS, Field, Table
from lazyds.storage.store import LocalStore, Store
from lazyds.storage.urls import is_http
from lazyds.threads import cached_property, read_ahead

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)

# Opening a remote cache's parts is mostly waiting.
_PART_OPENERS = 16


class NewerFormatError(CacheError):
    """A cache was written by a later lazyds, and must not be mistaken for a damaged one."""


@dataclass(frozen=True)
class CacheRoot(Root):
    """The root of a cache's variables."""

    token: str
    checksum: str
    description: dict[str, Any]

    def key(self) -> str:
        return self.checksum

    def lineage(self) -> dict[str, Any]:
        return self.description


class FinishedBuild:
    """A build. Making one reads and checks its metadata, and nothing else.

    Raises:
        FileNotFoundError: There is no Zarr group in the store.
        CacheError: The metadata is damaged.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        content = store.read(METADATA)
        try:
            self._parse(document := json.loads(content))
            if DIGEST not in self.record:
                self._check_without_digest(document, len(content))
        except _MALFORMED as error:
            raise CacheError(
                f"{store.location}/{METADATA} is damaged ({type(error).__name__}: {error}). Build "
                "the cache again with materialize(..., force=True), or copy it again. If xarray "
                "saved it from a cache, save it again after ds.drop_attrs(deep=False)."
            ) from error

    def _parse(self, document: dict[str, Any]) -> None:
        self.attrs: dict[str, Any] = document.get("attributes", {})
        if "lazyds" not in self.attrs:
            raise CacheError(
                f"{self.store.location} is a Zarr store that lazyds did not write. Open it as a "
                "source, with lazyds.Zarr."
            )
        self.record: dict[str, Any] = self.attrs["lazyds"]
        is_ours = was_written_as(document, FORMAT)
        if self.record["format"] > FORMAT and not is_ours:
            raise NewerFormatError(
                f"The cache {self.store.location} is in format {self.record['format']}, which is "
                f"newer than this lazyds reads ({FORMAT}). Upgrade lazyds, or build it again."
            )
        if self.record["format"] != FORMAT or not is_ours:
            raise ValueError("it does not match its digest")
        self.checksum: str = self.attrs["checksum"]
        self.nodes: dict[str, Any] = document["consolidated_metadata"]["metadata"]
        self.manifest = Manifest.parse(self.record[MANIFEST]) if MANIFEST in self.record else None
        self.layouts, self.shard_infos = {}, {}
        for name, variable in self.record["variables"].items():
            if "/" in name or "\\" in name or name == "..":
                raise ValueError(f"{name!r} is no name for an array")
            if "shards" in variable:
                self.layouts[name] = _layout(self.nodes[name], variable.get("string_bytes"))
                self.shard_infos[name] = [ShardInfo(*each) for each in variable["shards"]]
                if len(self.shard_infos[name]) != self.layouts[name].shards:
                    raise ValueError(f"{name!r} lists the wrong number of shards")

    def _check_without_digest(self, document: dict[str, Any], size: int) -> None:
        """Hold a build of the first release to all that it records twice."""
        cross_check(document)
        arrays = {n: (self.dims(n), each, self.shard_infos[n]) for n, each in self.layouts.items()}
        if content_checksum(arrays) != self.checksum:
            raise ValueError("its arrays do not match the cache's checksum")
        check_copies(self.store, METADATA, self.nodes, size)

    @cached_property
    def parts(self) -> list["FinishedBuild"]:
        """The builds that a per-file cache joins. Any other cache has none.

        Raises:
            CacheError: One is gone, damaged or not the one that was joined.
        """
        jobs = [partial(self._part, each) for each in self.manifest.parts] if self.manifest else []
        threads = 0 if isinstance(self.store, LocalStore) or not jobs else _PART_OPENERS
        return list(read_ahead(jobs, threads, 2 * threads))

    def _part(self, entry: PartEntry) -> "FinishedBuild":
        folder, part = self.store.parent().parent().child(entry.folder), None
        with contextlib.suppress(FileNotFoundError):
            part = FinishedBuild(folder.child(build)) if (build := read_pointer(folder)) else None
        if part is None or part.checksum != entry.checksum or part.manifest:
            raise CacheError(
                f"{folder.location}, a part of the per-file cache {self.store.location}, "
                f"{'has changed' if part else 'is missing'}. Call materialize(..., per_file=True) "
                "on the source again. To copy such a cache, copy the folders of its parts too."
            )
        return part

    @property
    def keys(self) -> list[str]:
        """Its own key, and those of its parts."""
        parts = self.manifest.parts if self.manifest else []
        return [self.record["key"], *(each.key for each in parts)]

    def dims(self, name: str) -> tuple[str, ...]:
        return tuple(self.nodes[name].get("dimension_names") or ())

    def column(self, name: str, shard_copies: ShardCopies | None = None) -> Column:
        if name not in self.layouts:
            return ConstantColumn(self.nodes[name]["fill_value"], self.nodes[name]["shape"][0])
        layout = self.layouts[name]
        if not shard_copies and is_http(self.store.location):
            shard_copies = ShardCopies(Workspace().root, self.record["name"], self.store, None)
        raw = not (layout.compression or layout.is_text) and sys.byteorder == "little"
        kind = MmapColumn if raw and isinstance(self.store, LocalStore) else RangeReadColumn
        return kind(
            self.store.child(name), layout, dict(enumerate(self.shard_infos[name])), shard_copies
        )

    def table(self, shard_copies: ShardCopies | None = None) -> Table:
        """The cache's variables, with the attrs that they had before they were stored."""
        # Joining parts takes a while, and one hit asks for the table several times.
        return self._joined if self.manifest and not shard_copies else self._table(shard_copies)

    @cached_property
    def _joined(self) -> Table:
        return self._table(None)

    def _table(self, shard_copies: ShardCopies | None) -> Table:
        fields = {}
        for name, variable in self.record["variables"].items():
            attrs = from_stored(self.nodes[name].get("attributes", {}), variable["exact_attrs"])
            column = self.column(name, shard_copies)
            fields[name] = Field(self.dims(name), column, attrs, variable["is_coord"])
        own = {name: self.attrs[name] for name in CACHE_ATTRS}
        others = {k: v for k, v in self.attrs.items() if k not in (*CACHE_ATTRS, "coordinates")}
        attrs = from_stored(others, self.record["exact_attrs"])
        if displaced := {name: attrs[name] for name in CACHE_ATTRS if name in attrs}:
            attrs[NESTED] = displaced
        description = {
            "kind": "cache",
            "name": self.record["name"],
            "key": self.record["key"],
            "checksum": self.checksum,
            "sources": self.attrs["sources"],
            "lineage": self.record["lineage"],
        }
        token = digest_json([self.store.location, self.checksum])
        table = from_fields(fields, attrs | own)
        if self.manifest:
            parts = [each.table(shard_copies) for each in self.parts]
            table = join_parts(self.manifest, table, parts)
        return table.rooted(CacheRoot(token, self.checksum, description))

    def missing_shards(self) -> list[str]:
        """The shards that a listing does not show as the metadata has them."""
        missing = []
        for name, layout in self.layouts.items():
            folder = self.store.child(name)
            expected = {layout.file_name(n): i.size for n, i in enumerate(self.shard_infos[name])}
            if DIGEST in self.record:
                present = set(folder.names())
            else:
                # Nothing else vouches for the sizes that such a build records.
                present = {n for n, file in folder.files().items() if file.size == expected.get(n)}
            missing += [f"{name}/{file}" for file in expected if file not in present]
        return missing + [
            f"{each.store.location}/{shard}"
            for each in self.parts
            for shard in each.missing_shards()
        ]

    @property
    def nbytes(self) -> int:
        own = sum(info.size for each in self.shard_infos.values() for info in each)
        return own + sum(each.nbytes for each in self.parts)


def _layout(node: dict[str, Any], string_bytes: int | None) -> ShardLayout:
    shape, codecs, kind = tuple(node["shape"]), node["codecs"], node["data_type"]
    chunk_rows = shard_rows = 1
    if shape:
        shard_rows = node["chunk_grid"]["configuration"]["chunk_shape"][0]
        chunk_rows = codecs[0]["configuration"]["chunk_shape"][0]
        codecs = codecs[0]["configuration"]["codecs"]
    if isinstance(kind, dict):
        unit = "{scale_factor}{unit}".format(**kind["configuration"])
        kind = f"{kind['name'].removeprefix('numpy.')}[{unit}]"
    dtype = TEXT if kind == "string" else np.dtype(kind)
    if dtype.kind in "OV":
        raise ValueError(f"{kind!r} is no type for an array")
    compression: Compression = "zstd" if any(codec["name"] == "zstd" for codec in codecs) else None
    return ShardLayout(shape, dtype, chunk_rows, shard_rows, compression, string_bytes)
