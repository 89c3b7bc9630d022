"""One finished build, as its metadata describes it."""

import json
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazyds.cache.format.attrs import NESTED, from_stored
from lazyds.cache.format.layout import Compression, ShardLayout
from lazyds.cache.format.metadata import FORMAT, METADATA
from lazyds.cache.format.shards import ShardInfo
from lazyds.cache.read.mmap import MmapColumn
from lazyds.cache.read.ranges import RangeReadColumn
from lazyds.cache.read.shard_copies import ShardCopies
from lazyds.convert.dataset import from_fields
from lazyds.digests import digest_json
from lazyds.errors import CacheError
from lazyds.model.arrays import ConstantColumn
from lazyds.model.column import TEXT, Column
from lazyds.model.provenance import Root
from lazyds.model.table import CACHE_ATTRS, Field, Table
from lazyds.storage.store import LocalStore, Store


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
    """A build. Making one reads its consolidated metadata, and nothing else.

    Raises:
        FileNotFoundError: There is no Zarr group in the store.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        content = store.read(METADATA)
        try:
            self._parse(json.loads(content))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise CacheError(
                f"{store.location}/{METADATA} is damaged ({type(error).__name__}: {error}). Build "
                "the cache again with materialize(..., force=True), or copy it again."
            ) from error

    def _parse(self, document: dict[str, Any]) -> None:
        self.attrs: dict[str, Any] = document.get("attributes", {})
        if "lazyds" not in self.attrs:
            raise CacheError(
                f"{self.store.location} is a Zarr store that lazyds did not write. Open it with "
                "xarray.open_zarr; lazyds.materialize takes that dataset."
            )
        self.record: dict[str, Any] = self.attrs["lazyds"]
        if self.record["format"] > FORMAT:
            raise NewerFormatError(
                f"The cache {self.store.location} is in format {self.record['format']}, which is "
                f"newer than this lazyds reads ({FORMAT}). Upgrade lazyds, or build it again."
            )
        self.checksum: str = self.attrs["checksum"]
        self.nodes: dict[str, Any] = document["consolidated_metadata"]["metadata"]
        self.layouts, self.shard_infos = {}, {}
        for name, variable in self.record["variables"].items():
            if "/" in name or "\\" in name or name == "..":
                raise ValueError(f"{name!r} is no name for an array")
            if "shards" in variable:
                self.layouts[name] = _layout(self.nodes[name])
                self.shard_infos[name] = [ShardInfo(*each) for each in variable["shards"]]
                if len(self.shard_infos[name]) != self.layouts[name].shards:
                    raise ValueError(f"{name!r} lists the wrong number of shards")

    def dims(self, name: str) -> tuple[str, ...]:
        return tuple(self.nodes[name].get("dimension_names") or ())

    def column(self, name: str, shard_copies: ShardCopies | None = None) -> Column:
        if name not in self.layouts:
            return ConstantColumn(self.nodes[name]["fill_value"], self.nodes[name]["shape"][0])
        layout = self.layouts[name]
        raw = not (layout.compression or layout.is_text) and sys.byteorder == "little"
        kind = MmapColumn if raw and isinstance(self.store, LocalStore) else RangeReadColumn
        return kind(
            self.store.child(name), layout, dict(enumerate(self.shard_infos[name])), shard_copies
        )

    def table(self, shard_copies: ShardCopies | None = None) -> Table:
        """The cache's variables, with the attrs that they had before they were stored."""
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
        return from_fields(fields, attrs | own).rooted(CacheRoot(token, self.checksum, description))

    def missing_shards(self) -> list[str]:
        """The shards that a listing does not show."""
        missing = []
        for name, layout in self.layouts.items():
            present = set(self.store.child(name).names())
            expected = map(layout.file_name, range(layout.shards))
            missing += [f"{name}/{file}" for file in expected if file not in present]
        return missing

    @property
    def nbytes(self) -> int:
        return sum(info.size for each in self.shard_infos.values() for info in each)


def _layout(node: dict[str, Any]) -> ShardLayout:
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
    return ShardLayout(shape, dtype, chunk_rows, shard_rows, compression)
