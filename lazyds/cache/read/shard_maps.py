"""One process's maps of a variable's shards, and copying from them.

All of a process's maps lie in one address space. So one look-up gives each row's address, and one
NumPy call then copies a whole batch, however many shards and caches it spans.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from operator import itemgetter
from time import perf_counter
from typing import NamedTuple

import numpy as np
import psutil
from numpy.lib.stride_tricks import as_strided

from lazyds.cache.format import shards
from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.shards import ShardInfo
from lazyds.cache.read.chunk_grid import ChunkGrid
from lazyds.cache.read.file_map import map_file
from lazyds.cache.read.paging import Paging, disk_activity, will_need
from lazyds.model.column import Array
from lazyds.model.crops import Shape, gather_boxes
from lazyds.model.runs import Rows, offsets_of

# Linux allows a process 65,530 maps of all kinds.
_MOST_MAPS = 32768
# A read that is as quick as this has not waited for a disk, or not so that it matters.
_QUICK_SECONDS = 100e-6
# For rows past this size, a Python loop costs little beside the copying.
_LOOP_BYTES = 256 << 10
# Labels and the like.
_SMALL_ROW_BYTES = 16
_open_maps: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()
_check_round = 0


def check_again() -> None:
    """Have this process check each chunk anew, since a file may be damaged after it was mapped."""
    global _check_round
    _check_round += 1


def _has_addresses_for(size: int) -> bool:
    """Whether a map leaves half of what `ulimit -v` allows: batches and threads need some too."""
    if sys.platform != "win32":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
            return bool(psutil.Process().memory_info().vms + size <= limit // 2)
    return True


class _Span(NamedTuple):
    """The bytes from the lowest map of so many shards to the end of the highest.

    They include whatever lies between the maps, and to read that kills the process. So no view
    of them all ever leaves this module.
    """

    shards: int
    low: Array
    content: Array
    rows_by_size: dict[int, Array]


class ShardMaps:
    """One process's maps of a variable, in one cache or in several that are joined.

    Threads may race to fill it: all write equal values.

    Attributes:
        addresses: Where in memory each chunk is, or zero while its shard is not mapped.
    """

    def __init__(self, layouts: Sequence[ShardLayout]) -> None:
        self.grid = ChunkGrid(layouts)
        self.addresses = np.zeros(self.grid.first_chunks[-1], np.int64)
        # Where row 0 would be if all rows lay as this chunk's do, or zero until it is checked.
        self._origins = np.zeros_like(self.addresses)
        self._check_round = _check_round
        # NumPy takes an array sooner than a Python number, and widens narrower rows to its type.
        self._row_bytes = np.array(self.grid.row_bytes, np.int64)
        self._paging = Paging(self.grid.nbytes)
        self._shards: dict[tuple[int, int], tuple[Array, int]] = {}
        self._span: _Span | None = None
        self._refused = self._slow = False

    def has_room(self) -> bool:
        if self._refused:
            return False
        # Small variables get room of their own, so that a large one cannot crowd them out.
        is_small = self.grid.shards <= 2 or self.grid.row_bytes <= _SMALL_ROW_BYTES
        return len(_open_maps) < _MOST_MAPS * (1.25 if is_small else 1)

    def add(self, cache: int, shard: int, path: str, info: ShardInfo) -> None:
        """Map a shard, if its size and its footer are as `info` says, and the system lets us."""
        layout = self.grid.layouts[cache]
        with open(path, "rb", buffering=0) as file:
            shards.check_size(os.fstat(file.fileno()).st_size, info)
            content = None
            # Address space runs out, and some file systems cannot map at all.
            with contextlib.suppress(OSError):
                if _has_addresses_for(info.size):
                    content = map_file(file.fileno(), info.size)
        if content is None:
            self._refused = True
            return
        address = content.ctypes.data
        self._paging.advise(address, info.size)
        edges = shards.read_footer(layout, shard, content[-shards.footer_bytes(layout) :], info)
        # No address may lie outside the map, whatever the metadata claims.
        stored_bytes = layout.chunk_rows * self.grid.row_bytes + shards.CRC_BYTES
        if edges[0] or (np.diff(edges) != stored_bytes).any():
            raise shards.DamageError("its chunks are not of the size that the metadata says")
        _open_maps[address] = content
        # Of two threads' maps of one shard, the addresses must only ever be in the one kept.
        _, address = self._shards.setdefault((cache, shard), (content, address))
        first = self.grid.first_chunks[cache] + shard * layout.chunks_per_shard
        self.addresses[first:][: len(edges) - 1] = address + edges[:-1]

    def unchecked(self, numbers: Rows) -> Array:
        """Whether each of some chunks has yet to pass its CRC check."""
        if self._check_round != (latest := _check_round):
            self._origins[:] = 0
            self._check_round = latest
        unchecked: Array = self._origins[numbers] == 0
        return unchecked

    def mark_checked(self, numbers: Rows) -> None:
        offsets = self.grid.first_rows(numbers) * self.grid.row_bytes
        self._origins[numbers] = self.addresses[numbers] - offsets

    def quick_rows(self, rows: Rows) -> Array | None:
        """The bytes of some rows, if all are checked and reads are quick. Else None.

        A batch of small rows is copied in microseconds, so here each call counts.
        """
        if self._slow or self._check_round != _check_round:
            return None
        addresses = self._origins.take(self.grid.chunks_of(rows))
        if np.count_nonzero(addresses) < len(rows):
            return None
        addresses += rows * self._row_bytes
        start = perf_counter()
        copies = self.gather(addresses, self.grid.row_bytes)
        self._slow = perf_counter() - start > _QUICK_SECONDS
        return copies

    @contextlib.contextmanager
    def reading(self, numbers: Rows) -> Iterator[None]:
        """Around a read of some chunks: have them fetched well, if reads are going to the disk."""
        grid, paging, before, start = self.grid, self._paging, disk_activity(), perf_counter()
        if paging.cold:
            used = int(np.count_nonzero(self._origins)) * grid.most_chunk_rows * grid.row_bytes
            paging.review(used, self._extents)
        if paging.cold and not paging.in_bulk:
            numbers = np.unique(numbers)
            will_need(self.addresses[numbers], grid.chunk_bytes(numbers) + shards.CRC_BYTES)
        yield
        paging.cold = disk_activity() != before
        self._slow = paging.cold or perf_counter() - start > _QUICK_SECONDS

    def gather(self, addresses: Rows, size: int) -> Array:
        """A row of `size` bytes from each address, as an array of any type."""
        _, low, span, by_size = self._spanned()
        if (rows := by_size.get(size)) is None:
            count = len(span) - size + 1
            if size > _LOOP_BYTES or count * size >= 2**62:
                return self.copy(addresses, np.full(len(addresses), size)).reshape(-1, size)
            # A row starts at every byte of these views. NumPy copies opaque items with less
            # overhead, but for a batch of them it keeps the GIL.
            if size < 1024:
                rows = np.ndarray((count,), f"V{size}", span, strides=(1,))
            else:
                rows = np.ndarray((count, size), np.uint8, span, strides=(1, 1))
            by_size[size] = rows
        copies: Array = rows[addresses - low]
        return copies

    def boxes(self, addresses: Rows, shape: Shape) -> Array:
        """The box of a row's values that starts at each address."""
        (_, low, span, _), layout = self._spanned(), self.grid.layouts[0]
        return gather_boxes(span, addresses - low, shape, layout.shape[1:], layout.dtype)

    def copy(self, addresses: Rows, sizes: Rows) -> Array:
        """Stretches of bytes, end to end."""
        (_, low, span, _), edges = self._spanned(), offsets_of(sizes).tolist()
        out = np.empty(edges[-1], np.uint8)
        for start, begin, end in zip((addresses - low).tolist(), edges, edges[1:], strict=False):
            out[begin:end] = span[start : start + end - begin]
        return out

    def views(self, addresses: Rows, sizes: Rows) -> list[Array]:
        """Stretches of bytes, read-only and not copied."""
        _, low, span, _ = self._spanned()
        pairs = zip((addresses - low).tolist(), sizes.tolist(), strict=True)
        return [span[at : at + size] for at, size in pairs]

    def _extents(self) -> list[tuple[int, int]]:
        return [(address, len(content)) for content, address in list(self._shards.values())]

    def _spanned(self) -> _Span:
        span = self._span
        if span is None or span.shards != len(self._shards):
            mapped = list(self._shards.values())
            first, low = min(mapped, key=itemgetter(1))
            last, high = max(mapped, key=itemgetter(1))
            content = as_strided(first, (high + len(last) - low,), writeable=False)
            span = self._span = _Span(len(mapped), np.array(low, np.int64), content, {})
        return span
