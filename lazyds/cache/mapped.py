"""Reading an uncompressed variable from a disk as fast as memory: map the shards, and gather.

A table holds the address of each chunk that has passed its CRC check, and zero for the others.
One look-up thus tells where a row is and whether it may be used, and one NumPy call then copies
a whole batch, however many shards it spans.
"""

import math
import mmap
import os
import sys
import weakref
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lazyds.cache import shards
from lazyds.cache.chunked import Chunked
from lazyds.files.store import LocalStore
from lazyds.model.column import Array
from lazyds.model.runs import Rows, cut_runs, group_by, offsets_of

# For rows past this size a Python loop costs nothing beside the copying.
_LOOP_BYTES = 256 << 10
_open_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()

if sys.platform == "win32":

    def _map(descriptor: int) -> mmap.mmap:
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)

    def _most_maps() -> int:
        return 4096

    def _disk_reads() -> int:
        return 0

    def _advise(mapping: mmap.mmap, start: int, length: int) -> None:
        """Windows has no `madvise`."""

else:
    import resource

    def _map(descriptor: int) -> mmap.mmap:
        if sys.version_info >= (3, 13):
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ, trackfd=False)
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)

    def _most_maps() -> int:
        # Before Python 3.13 each map holds a file descriptor. Linux allows 65,530 maps in all.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return 16384 if sys.version_info >= (3, 13) or files < 0 else min(16384, files // 4)

    def _disk_reads() -> int:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_majflt + usage.ru_inblock

    def _advise(mapping: mmap.mmap, start: int, length: int) -> None:
        slack = start % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_WILLNEED, start - slack, length + slack)


class _Maps:
    """One process's maps of one variable. Threads may race to fill it: all write equal values."""

    def __init__(self, chunks: int) -> None:
        self.addresses = np.zeros(chunks, np.int64)
        self.shards: dict[int, tuple[mmap.mmap, Array, int]] = {}
        self.cold = False
        self._span: tuple[int, int, Array] | None = None

    def span(self) -> tuple[int, Array]:
        """The lowest mapped address, and a view of bytes from there to the end of the last map.

        The view also covers whatever lies between the maps, so only addresses from the table
        may be read through it.
        """
        span, mapped = self._span, list(self.shards.values())
        if span is None or span[0] != len(mapped):
            _, first, low = min(mapped, key=lambda each: each[2])
            high = max(address + len(content) for _, content, address in mapped)
            span = self._span = len(mapped), low, as_strided(first, (high - low,), writeable=False)
        return span[1], span[2]


class Mapped(Chunked):
    """Shuffled reads go through maps. Stretches are read as files, which holds nothing open."""

    store: LocalStore

    def release(self) -> None:
        super().release()
        self.__dict__.pop("_maps", None)

    @cached_property
    def _maps(self) -> _Maps:
        return _Maps(math.ceil(self.layout.rows / self.layout.chunk_rows))

    def take(self, rows: Rows) -> Array:
        size, row_bytes = self.layout.chunk_rows, self.layout.row_bytes
        if not (len(rows) and row_bytes):
            return self.empty(len(rows))
        maps, reads = self._maps, _disk_reads()
        numbers = rows // size
        starts = self._locate(maps, numbers)
        if starts.all():
            out = self._gather(maps, starts + (rows - numbers * size) * row_bytes)
        else:
            out, mapped = self.empty(len(rows)), starts != 0
            out[~mapped] = super().take(rows[~mapped])
            out[mapped] = self.take(rows[mapped])
        maps.cold = _disk_reads() != reads
        return out

    def long_runs(self, starts: Rows, counts: Rows) -> Array:
        maps, reads, row_bytes = self._maps, _disk_reads(), self.layout.row_bytes
        numbers, within, lengths = cut_runs(self.layout.chunk_rows, starts, counts)
        if not (len(numbers) and row_bytes and (addresses := self._locate(maps, numbers)).all()):
            return super().long_runs(starts, counts)
        out = self._copy(maps, addresses + within * row_bytes, lengths * row_bytes)
        maps.cold = _disk_reads() != reads
        return out

    def _gather(self, maps: _Maps, addresses: Rows) -> Array:
        (low, span), size = maps.span(), self.layout.row_bytes
        if size > _LOOP_BYTES or len(span) * size >= 2**62:
            return self._copy(maps, addresses, np.full(len(addresses), size))
        count = len(span) - size + 1
        # A row starts at every byte of these views. NumPy copies opaque items with less overhead,
        # but for a batch of them it keeps the GIL.
        if size < 1024:
            rows = np.ndarray((count,), f"V{size}", span, strides=(1,))
        else:
            rows = np.ndarray((count, size), np.uint8, span, strides=(1, 1))
        return rows[addresses - low].view(self.dtype).reshape(len(addresses), *self.shape[1:])

    def _copy(self, maps: _Maps, addresses: Rows, sizes: Rows) -> Array:
        (low, span), edges = maps.span(), offsets_of(sizes).tolist()
        out = np.empty(edges[-1], np.uint8)
        for start, begin, end in zip((addresses - low).tolist(), edges, edges[1:], strict=False):
            out[begin:end] = span[start : start + end - begin]
        return out.view(self.dtype).reshape(-1, *self.shape[1:])

    def _locate(self, maps: _Maps, numbers: Rows) -> Rows:
        """The address of each chunk, now checked, or zero where its shard cannot be mapped."""
        addresses = maps.addresses[numbers]
        if not maps.cold and addresses.all():
            return addresses
        layout = self.layout
        stride = layout.chunk_rows * layout.row_bytes + shards.CRC_BYTES
        wanted = np.unique(numbers if maps.cold else numbers[addresses == 0])
        owners, chunks = np.divmod(wanted, layout.chunks_per_shard)
        groups = [
            (shard, mapped, wanted[at], chunks[at] * stride)
            for shard, at in group_by(owners)
            if (mapped := maps.shards.get(shard) or self._open(maps, shard))
        ]
        if maps.cold:
            # Asked for together, reads overlap. Page faults would wait for them one by one.
            for _, (mapping, _, _), _, offsets in groups:
                for offset in offsets.tolist():
                    _advise(mapping, offset, stride)
        for shard, (_, content, address), own, offsets in groups:
            with self.blaming(shard):
                for offset in offsets[maps.addresses[own] == 0].tolist():
                    shards.checked(content[offset : offset + stride])
            maps.addresses[own] = address + offsets
        return maps.addresses[numbers]

    def _open(self, maps: _Maps, shard: int) -> tuple[mmap.mmap, Array, int] | None:
        # Small variables get room of their own, so that a large one cannot crowd them out.
        if len(_open_maps) >= _most_maps() * (1.5 if self.layout.shards <= 2 else 1):
            return None
        layout, receipt = self.layout, self.receipts[shard]
        with self.blaming(shard):
            with open(self.store.path(layout.file_name(shard)), "rb", buffering=0) as file:
                shards.check_size(os.fstat(file.fileno()).st_size, receipt)
                mapping = _map(file.fileno())
            content = np.frombuffer(mapping, np.uint8)
            shards.read_footer(layout, shard, content[-shards.footer_bytes(layout) :], receipt)
        _open_maps.add(mapping)
        # Of two threads' maps of one shard, the table must only ever point into the one kept.
        return maps.shards.setdefault(shard, (mapping, content, content.ctypes.data))
