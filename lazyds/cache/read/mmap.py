"""Reading an uncompressed variable from a disk as fast as memory: map the shards, and gather."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyds.cache.format import joint_crc, shards
from lazyds.cache.read.ranges import RangeReadColumn
from lazyds.cache.read.shard_maps import ShardMaps
from lazyds.model.column import Allowance, Array, Column, RowsView
from lazyds.model.crops import Shape, byte_strides
from lazyds.model.runs import Rows, offsets_of
from lazyds.model.views import JoinedView
from lazyds.storage.store import LocalStore
from lazyds.threads import cached_property

# For runs past this length, a Python loop costs little beside the copying.
_LOOP_ROWS = 64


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
        if (copies := maps.quick_rows(rows)) is not None:
            return np.ndarray((len(rows), *self.shape[1:]), self.dtype, copies)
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

        Where each is one row, their copies are checked: those are still in the processor's cache.
        """
        unchecked = maps.unchecked(numbers)
        if not (count := np.count_nonzero(unchecked)):
            return
        jointly = copies is not None and 2 * count > len(numbers)
        new = numbers if jointly else np.unique(numbers[unchecked])
        addresses, sizes = maps.addresses[new], maps.grid.chunk_bytes(new)
        crcs = maps.gather(addresses + sizes, shards.CRC_BYTES).view("<u4")
        if copies is None or not jointly:
            failing = shards.failing(maps.views(addresses, sizes), crcs)
        else:
            failing = joint_crc.failing(copies.view(np.uint8).reshape(len(new), -1), crcs)
        for cache, shard in maps.grid.shards_of(new[failing]) if len(failing) else ():
            with self._stored[cache].blaming(shard):
                raise shards.DamageError("a chunk fails its CRC32C check")
        maps.mark_checked(new)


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
