"""Reading an uncompressed variable from a disk as fast as memory: map the shards, and gather.

All of a process's maps lie in one address space. So one look-up gives each row's address, and one
NumPy call then copies a whole batch, however many shards and caches it spans.
"""

import contextlib
import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import psutil
from numpy.lib.stride_tricks import as_strided

from lazyds.cache.format import shards
from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.shards import ShardInfo
from lazyds.cache.read.chunk_grid import ChunkGrid
from lazyds.cache.read.paging import Paging, disk_activity, will_need
from lazyds.cache.read.ranges import RangeReadColumn
from lazyds.model.column import Allowance, Array, Column, RowsView
from lazyds.model.crops import Shape, byte_strides, gather_boxes
from lazyds.model.runs import Rows, offsets_of
from lazyds.model.views import JoinedView
from lazyds.storage.store import LocalStore
from lazyds.threads import cached_property

# For runs past this length, a Python loop costs little beside the copying.
_LOOP_ROWS = 64
# Linux allows a process 65,530 maps of all kinds.
_MOST_MAPS = 16384
# For rows past this size, a Python loop costs little beside the copying.
_LOOP_BYTES = 256 << 10
# Labels and the like.
_SMALL_ROW_BYTES = 16
_open_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
_check_round = 0


def check_again() -> None:
    """Have this process check each chunk anew, since a file may be damaged after it was mapped."""
    global _check_round
    _check_round += 1


def _map(descriptor: int) -> mmap.mmap:
    if sys.platform != "win32" and sys.version_info >= (3, 13):
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ, trackfd=False)
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def _most_maps() -> int:
    if sys.platform != "win32" and sys.version_info < (3, 13):
        import resource

        # Each map holds a file descriptor. A negative limit is none.
        if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            return min(_MOST_MAPS, files // 4)
    return _MOST_MAPS


def _has_addresses_for(size: int) -> bool:
    """Whether a map leaves half of what `ulimit -v` allows: batches and threads need some too."""
    if sys.platform != "win32":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
            return bool(psutil.Process().memory_info().vms + size <= limit // 2)
    return True


class ShardMaps:
    """One process's maps of a variable, in one cache or in several that are joined.

    Threads may race to fill it: all write equal values.

    Attributes:
        addresses: Where in memory each chunk is, or zero while its shard is not mapped.
        checked: Whether each chunk has passed its CRC check, in the round `check_round`.
    """

    def __init__(self, layouts: Sequence[ShardLayout]) -> None:
        self.grid = ChunkGrid(layouts)
        self.addresses = np.zeros(self.grid.first_chunks[-1], np.int64)
        self.checked = np.zeros(len(self.addresses), bool)
        self.check_round = _check_round
        self._paging = Paging(self.grid.nbytes)
        self._shards: dict[tuple[int, int], tuple[mmap.mmap, Array, int]] = {}
        self._span: tuple[int, int, Array] | None = None
        self._refused = False

    def has_room(self) -> bool:
        if self._refused:
            return False
        # Small variables get room of their own, so that a large one cannot crowd them out.
        is_small = self.grid.shards <= 2 or self.grid.row_bytes <= _SMALL_ROW_BYTES
        return len(_open_maps) < _most_maps() * (1.5 if is_small else 1)

    def add(self, cache: int, shard: int, path: str, info: ShardInfo) -> None:
        """Map a shard, if its size and its footer are as `info` says, and the system lets us."""
        layout = self.grid.layouts[cache]
        with open(path, "rb", buffering=0) as file:
            shards.check_size(os.fstat(file.fileno()).st_size, info)
            mapping = None
            # Address space runs out, and some file systems cannot map at all.
            with contextlib.suppress(OSError):
                mapping = _map(file.fileno()) if _has_addresses_for(info.size) else None
        if mapping is None:
            self._refused = True
            return
        self._paging.advise(mapping)
        content = np.frombuffer(mapping, np.uint8)
        edges = shards.read_footer(layout, shard, content[-shards.footer_bytes(layout) :], info)
        # No address may lie outside the map, whatever the metadata claims.
        stored_bytes = layout.chunk_rows * self.grid.row_bytes + shards.CRC_BYTES
        if edges[0] or (np.diff(edges) != stored_bytes).any():
            raise shards.DamageError("its chunks are not of the size that the metadata says")
        _open_maps.add(mapping)
        # Of two threads' maps of one shard, the addresses must only ever be in the one kept.
        kept = self._shards.setdefault((cache, shard), (mapping, content, content.ctypes.data))
        first = self.grid.first_chunks[cache] + shard * layout.chunks_per_shard
        self.addresses[first:][: len(edges) - 1] = kept[2] + edges[:-1]

    @contextlib.contextmanager
    def reading(self, numbers: Rows) -> Iterator[None]:
        """Around a read of some chunks: have them fetched well, if reads are going to the disk."""
        grid, paging, before = self.grid, self._paging, disk_activity()
        if paging.cold:
            used = int(np.count_nonzero(self.checked)) * grid.most_chunk_rows * grid.row_bytes
            paging.review(used, (mapping for mapping, _, _ in list(self._shards.values())))
        if paging.cold and not paging.in_bulk:
            numbers = np.unique(numbers)
            spans = np.column_stack([self.addresses[numbers], grid.chunk_bytes(numbers)]).tolist()
            for shard, (address, size) in zip(grid.shards_of(numbers), spans, strict=True):
                mapping, _, start = self._shards[shard]
                will_need(mapping, address - start, size + shards.CRC_BYTES)
        yield
        paging.cold = disk_activity() != before

    def gather(self, addresses: Rows, size: int) -> Array:
        """A row of `size` bytes from each address."""
        low, span = self._spanned()
        count = len(span) - size + 1
        if size > _LOOP_BYTES or count * size >= 2**62:
            return self.copy(addresses, np.full(len(addresses), size)).reshape(-1, size)
        # A row starts at every byte of these views. NumPy copies opaque items with less overhead,
        # but for a batch of them it keeps the GIL.
        rows: Array
        if size < 1024:
            rows = np.ndarray((count,), f"V{size}", span, strides=(1,))
        else:
            rows = np.ndarray((count, size), np.uint8, span, strides=(1, 1))
        return rows[addresses - low].view(np.uint8).reshape(-1, size)

    def boxes(self, addresses: Rows, shape: Shape) -> Array:
        """The box of a row's values that starts at each address."""
        (low, span), layout = self._spanned(), self.grid.layouts[0]
        return gather_boxes(span, addresses - low, shape, layout.shape[1:], layout.dtype)

    def copy(self, addresses: Rows, sizes: Rows) -> Array:
        """Stretches of bytes, end to end."""
        (low, span), edges = self._spanned(), offsets_of(sizes).tolist()
        out = np.empty(edges[-1], np.uint8)
        for start, begin, end in zip((addresses - low).tolist(), edges, edges[1:], strict=False):
            out[begin:end] = span[start : start + end - begin]
        return out

    def views(self, addresses: Rows, sizes: Rows) -> list[Array]:
        """Stretches of bytes, read-only and not copied."""
        low, span = self._spanned()
        pairs = zip((addresses - low).tolist(), sizes.tolist(), strict=True)
        return [span[at : at + size] for at, size in pairs]

    def _spanned(self) -> tuple[int, Array]:
        """The lowest mapped address, and a view of bytes from there to the end of the last map.

        The view also covers whatever lies between the maps, and to read that kills the
        process. So it never leaves this class.
        """
        span = self._span
        if span is None or span[0] != len(self._shards):
            mapped = list(self._shards.values())
            _, first, low = min(mapped, key=lambda each: each[2])
            high = max(address + len(content) for _, content, address in mapped)
            span = self._span = len(mapped), low, as_strided(first, (high - low,), writeable=False)
        return span[1], span[2]


class _MappedColumn(Column):
    """Shuffled reads through maps. The next base class reads what there is no room to map."""

    @property
    def _stored(self) -> Sequence["MmapColumn"]:
        """The variable in each cache."""
        raise NotImplementedError

    @cached_property
    def _maps(self) -> ShardMaps:
        return ShardMaps([each.layout for each in self._stored])

    def release(self) -> None:
        super().release()
        self.__dict__.pop("_maps", None)

    def keeping(self, allowance: Allowance) -> Column:
        # What is mapped is not kept, and a copy would have to map and check it all again.
        return self if self._maps.has_room() else super().keeping(allowance)

    def take(self, rows: Rows) -> Array:
        maps = self._maps
        if not (len(rows) and (row_bytes := maps.grid.row_bytes)):
            return self.empty(len(rows))
        numbers, within = maps.grid.locate(rows)
        starts = self._map(maps, numbers)
        if not starts.all():
            out, mapped = self.empty(len(rows)), starts != 0
            out[~mapped] = super().take(rows[~mapped])
            out[mapped] = self.take(rows[mapped])
            return out
        with maps.reading(numbers):
            copies = maps.gather(starts + within * row_bytes, row_bytes)
            self._check(maps, numbers, copies if maps.grid.most_chunk_rows == 1 else None)
        return copies.view(self.dtype).reshape(len(rows), *self.shape[1:])

    def runs(self, starts: Rows, counts: Rows) -> Array:
        maps = self._maps
        row_bytes, (numbers, within, lengths) = maps.grid.row_bytes, maps.grid.cut(starts, counts)
        if not (len(numbers) and row_bytes and (addresses := self._map(maps, numbers)).all()):
            return super().runs(starts, counts)
        addresses, sizes = addresses + within * row_bytes, lengths * row_bytes
        with maps.reading(numbers):
            if lengths.sum() > _LOOP_ROWS * len(lengths):
                copies = maps.copy(addresses, sizes)
            else:
                offsets = offsets_of(sizes)
                each_row = np.repeat(addresses - offsets[:-1], lengths)
                each_row += np.arange(0, offsets[-1], row_bytes)
                copies = maps.gather(each_row, row_bytes)
            self._check(maps, numbers)
        return copies.view(self.dtype).reshape(-1, *self.shape[1:])

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        maps = self._maps
        row_bytes, (numbers, within) = maps.grid.row_bytes, maps.grid.locate(rows)
        if not (len(rows) and row_bytes and (starts := self._map(maps, numbers)).all()):
            return super().crops(rows, corners, shape)
        strides = np.array(byte_strides(self.shape[1:], self.dtype))
        with maps.reading(numbers):
            boxes = maps.boxes(starts + within * row_bytes + corners @ strides, shape)
            self._check(maps, numbers)
        return boxes

    def _map(self, maps: ShardMaps, numbers: Rows) -> Rows:
        """The address of each chunk, or zero where there is no room to map its shard."""
        addresses = maps.addresses[numbers]
        if addresses.all() or not maps.has_room():
            return addresses
        for cache, shard in sorted(set(maps.grid.shards_of(np.unique(numbers[addresses == 0])))):
            if not maps.has_room():
                break
            stored = self._stored[cache]
            with stored.blaming(shard):
                path = stored.store.path(stored.layout.file_name(shard))
                maps.add(cache, shard, path, stored.shard_infos[shard])
        return maps.addresses[numbers]

    def _check(self, maps: ShardMaps, numbers: Rows, copies: Array | None = None) -> None:
        """Check the chunks that are new to this process.

        Where each is one row, its copy is checked: that is still in the processor's cache.
        """
        if maps.check_round != (latest := _check_round):
            maps.checked[:] = False
            maps.check_round = latest
        if maps.checked[numbers].all():
            return
        new, places = np.unique(numbers, return_index=True)
        unchecked = ~maps.checked[new]
        new = new[unchecked]
        addresses, sizes = maps.addresses[new], maps.grid.chunk_bytes(new)
        if copies is None:
            chunks = maps.views(addresses, sizes)
        else:
            chunks = [copies[place] for place in places[unchecked].tolist()]
        failing = shards.failing(chunks, maps.gather(addresses + sizes, shards.CRC_BYTES))
        for cache, shard in maps.grid.shards_of(new[failing]) if len(failing) else ():
            with self._stored[cache].blaming(shard):
                raise shards.DamageError("a chunk fails its CRC32C check")
        maps.checked[new] = True


class MmapColumn(_MappedColumn, RangeReadColumn):
    """Shuffled reads go through maps. Stretches are read as files, which holds nothing open."""

    store: LocalStore

    @property
    def _stored(self) -> Sequence["MmapColumn"]:
        return [self]

    def joint_reader(self, columns: Sequence[Column]) -> Column | None:
        if len(columns) == 1:
            return self
        are_mapped = all(isinstance(each, MmapColumn) for each in columns)
        return _JoinedMmapColumn(columns) if are_mapped else None


class _JoinedMmapColumn(_MappedColumn, JoinedView):
    """One variable of several caches, whose rows one call gathers as if they were in one."""

    inputs: Sequence[MmapColumn]
    # It is the joint reader.
    _joint = None

    @property
    def _stored(self) -> Sequence[MmapColumn]:
        return self.inputs

    def pick(self, rows: Rows) -> Column:
        # The tasks of one process then share the maps, and check each chunk once.
        return RowsView(self, rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.inputs,)
