"""Reading an uncompressed variable from a disk as fast as memory: map the shards, and gather.

All of a process's maps lie in one address space. So one look-up gives each row's address, and one
NumPy call then copies a whole batch, however many shards it spans.
"""

from functools import cached_property

import numpy as np

from lazyds.cache import shards
from lazyds.cache.chunked import Chunked
from lazyds.cache.maps import Maps
from lazyds.files.store import LocalStore
from lazyds.model.column import Array
from lazyds.model.runs import Rows, cut_runs, offsets_of

# For runs past this length, a Python loop costs little beside the copying.
_LOOP_ROWS = 64


class Mapped(Chunked):
    """Shuffled reads go through maps. Stretches are read as files, which holds nothing open."""

    store: LocalStore

    def release(self) -> None:
        super().release()
        self.__dict__.pop("_maps", None)

    @cached_property
    def _maps(self) -> Maps:
        return Maps(self.layout)

    def take(self, rows: Rows) -> Array:
        size, row_bytes = self.layout.chunk_rows, self.layout.row_bytes
        if not (len(rows) and row_bytes):
            return self.empty(len(rows))
        maps, numbers = self._maps, rows // size
        starts = self._map(maps, numbers)
        if not starts.all():
            out, mapped = self.empty(len(rows)), starts != 0
            out[~mapped] = super().take(rows[~mapped])
            out[mapped] = self.take(rows[mapped])
            return out
        with maps.reading(numbers):
            copies = maps.gather(starts + (rows - numbers * size) * row_bytes, row_bytes)
            self._check(maps, numbers, copies if size == 1 else None)
        return copies.view(self.dtype).reshape(len(rows), *self.shape[1:])

    def runs(self, starts: Rows, counts: Rows) -> Array:
        maps, row_bytes = self._maps, self.layout.row_bytes
        numbers, within, lengths = cut_runs(self.layout.chunk_rows, starts, counts)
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

    def _map(self, maps: Maps, numbers: Rows) -> Rows:
        """The address of each chunk, or zero where there is no room to map its shard."""
        addresses = maps.addresses[numbers]
        if addresses.all():
            return addresses
        for shard in np.unique(numbers[addresses == 0] // self.layout.chunks_per_shard).tolist():
            if not maps.has_room():
                break
            with self.blaming(shard):
                path = self.store.path(self.layout.file_name(shard))
                maps.add(shard, path, self.receipts[shard])
        return maps.addresses[numbers]

    def _check(self, maps: Maps, numbers: Rows, copies: Array | None = None) -> None:
        """Check the chunks that are new to this process.

        Where each is one row, its copy is checked: that is still in the processor's cache.
        """
        if maps.checked[numbers].all():
            return
        new, places = np.unique(numbers, return_index=True)
        unchecked = ~maps.checked[new]
        new, size = new[unchecked], maps.chunk_bytes
        if copies is None:
            chunks = maps.views(maps.addresses[new], size)
        else:
            chunks = [copies[place] for place in places[unchecked].tolist()]
        stored = maps.gather(maps.addresses[new] + size, shards.CRC_BYTES)
        for number in new[shards.failing(chunks, stored)].tolist():
            with self.blaming(number // self.layout.chunks_per_shard):
                raise shards.DamageError("a chunk fails its CRC32C check")
        maps.checked[new] = True
