"""How one variable is cut into shards and chunks."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from lazyds.model.column import TEXT
from lazyds.model.text import LONG_STRING_BYTES
from lazyds.threads import cached_property

Compression: TypeAlias = Literal["zstd"] | None

# A shuffled read checks or decodes a whole chunk, so chunks stay small.
CHUNK_BYTES = 64 << 10
SHARD_BYTES = 128 << 20
# A small variable gets up to this many shards, since each is one writer's work.
_WRITERS = 16
_SMALLEST_SHARD_BYTES = 8 << 20
# All short text is laid out alike, so that its checksum does not depend on a measured size.
_ASSUMED_STRING_BYTES = 128


@dataclass(frozen=True)
class ShardLayout:
    """Shards hold whole chunks, and chunks hold whole rows. A scalar counts as one row.

    Attributes:
        string_bytes: For text, the mean size of a string if that is known.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int
    shard_rows: int
    compression: Compression
    string_bytes: int | None = None

    @classmethod
    def plan(
        cls,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        compression: Compression,
        shard_bytes: int | None = None,
        string_bytes: int | None = None,
    ) -> Self:
        """The layout for a variable. It depends on nothing else, such as who builds it."""
        unit = cls(shape, dtype, 1, 1, compression, string_bytes)
        rows, row_bytes = max(1, unit.rows), max(1, unit.row_bytes)
        if shard_bytes is None:
            shard_bytes = min(max(rows * row_bytes // _WRITERS, _SMALLEST_SHARD_BYTES), SHARD_BYTES)
        chunk_rows = min(rows, max(1, min(CHUNK_BYTES, shard_bytes) // row_bytes))
        chunks = math.ceil(rows / chunk_rows)
        shards = math.ceil(chunks / math.ceil(shard_bytes / (chunk_rows * row_bytes)))
        shard_rows = math.ceil(chunks / shards) * chunk_rows
        return cls(shape, dtype, chunk_rows, shard_rows, compression, string_bytes)

    @cached_property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @cached_property
    def is_text(self) -> bool:
        return bool(self.dtype == TEXT)

    @cached_property
    def row_bytes(self) -> int:
        """Exact, except for text."""
        size = _ASSUMED_STRING_BYTES if self.is_text else self.dtype.itemsize
        if self.string_bytes and self.string_bytes > LONG_STRING_BYTES:
            size = self.string_bytes
        return math.prod(self.shape[1:]) * size

    @property
    def shards(self) -> int:
        return math.ceil(self.rows / self.shard_rows) if self.row_bytes else 0

    @property
    def chunks_per_shard(self) -> int:
        return self.shard_rows // self.chunk_rows

    def span(self, shard: int) -> tuple[int, int]:
        """The first row of a shard, and the one after its last."""
        return shard * self.shard_rows, min((shard + 1) * self.shard_rows, self.rows)

    def chunks_in(self, shard: int) -> int:
        start, stop = self.span(shard)
        return math.ceil((stop - start) / self.chunk_rows)

    def raw_bytes(self, shard: int) -> int:
        """About what a shard takes before compression."""
        return self.chunks_in(shard) * (self.chunk_rows * self.row_bytes + 20)

    def file_name(self, shard: int) -> str:
        """Zarr's key for a shard. Dots, not slashes, spare each shard its own nest of folders."""
        return ".".join(["c", str(shard), *"0" * (len(self.shape) - 1)]) if self.shape else "c"
