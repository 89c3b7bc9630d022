"""Reading a stored variable by ranges of bytes, from any store and with any codec."""

import bisect
import contextlib
import copy
import itertools
import math
import sys
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lazyds.cache.format import shards
from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.shards import DamageError, ShardInfo
from lazyds.cache.read.shard_copies import ShardCopies
from lazyds.cache.read.text_sizes import stored_string_bytes
from lazyds.errors import CacheError
from lazyds.model.column import TEXT, Allowance, Array, Column, SliceView
from lazyds.model.runs import Rows, cut_runs, group_by, offsets_of
from lazyds.storage.store import Store
from lazyds.threads import cached_property

# How much is asked for in one go, unless the store is told what room there is.
_FETCH_BYTES = 32 << 20
# Requests of this size keep several connections busy, and are not dominated by their latency.
_REQUEST_BYTES = 4 << 20
# A variable this small, such as a label, keeps its decoded chunks: each batch needs most of them.
_SMALL_BYTES = 64 << 20
_KEPT_BYTES = 256 << 20
# The numbers of shorter rows would take much of the room themselves.
_BOUNDED_ROW_BYTES = 512
Decoder: TypeAlias = Callable[[ShardLayout, Array], Any]
# From neighbouring chunks and their edges, to parts that are each numbered by their first chunk.
StretchDecoder: TypeAlias = Callable[[ShardLayout, Array, list[int]], Iterator[tuple[int, Any]]]


class _DamagedShardError(CacheError):
    """A shard is wrong or missing, as against out of reach."""


class RangeReadColumn(Column):
    """A stored variable. Each read fetches, checks and decodes each chunk that it needs once."""

    def __init__(
        self,
        store: Store,
        layout: ShardLayout,
        shard_infos: Mapping[int, ShardInfo],
        shard_copies: ShardCopies | None = None,
    ) -> None:
        self.store, self.layout, self.shard_infos, self.shard_copies = (
            store,
            layout,
            shard_infos,
            shard_copies,
        )
        self.shape, self.dtype, self.grain = layout.shape, layout.dtype, layout.chunk_rows
        self._room: int | None = None
        self.release()

    def release(self) -> None:
        self._edges: dict[int, Rows] = {}
        self._kept: dict[int, Any] = {}
        self._allowance = Allowance(_KEPT_BYTES)

    @cached_property
    def string_bytes(self) -> int:
        return stored_string_bytes(self.store, self.layout, self.shard_infos)

    def keeping(self, allowance: Allowance) -> Column:
        twin = copy.copy(self)
        twin._edges, twin._allowance = self._edges, allowance
        return twin

    def bounded(self, room: int) -> Column | None:
        if self.layout.is_text or self.row_bytes < _BOUNDED_ROW_BYTES:
            return None
        twin = copy.copy(self)
        vars(twin).update(vars(self), _room=max(2, room))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        measured = {name: value for name, value in vars(self).items() if name == "string_bytes"}
        return type(self), (self.store, self.layout, self.shard_infos, self.shard_copies), measured

    def part(self, start: int, stop: int) -> Column:
        size = self.layout.shard_rows
        needed = range(start // size, min(-(-stop // size), self.layout.shards))
        shard_infos = {shard: self.shard_infos[shard] for shard in needed}
        narrow = RangeReadColumn(self.store, self.layout, shard_infos, self.shard_copies)
        if self.layout.is_text:
            narrow.string_bytes = self.string_bytes
        return SliceView(narrow, start, stop)

    def load(self) -> Array:
        if self.shape:
            return super().load()
        ((_, chunk),) = self._chunks([0])
        return np.array(chunk[0], self.dtype)

    def read(self, start: int, stop: int) -> Array:
        if self.has_long_text:
            return self._take_long_text(np.arange(start, stop), keep=False)
        out, size = self.empty(stop - start), self.layout.chunk_rows
        if out.size:
            for number, chunk in self._chunks(range(start // size, (stop - 1) // size + 1)):
                begin, end = max(start, number * size), min(stop, (number + 1) * size)
                out[begin - start : end - start] = chunk[begin - number * size :][: end - begin]
        return out

    def take(self, rows: Rows) -> Array:
        if self.has_long_text:
            return self._take_long_text(rows, keep=True)
        if self.layout.is_text and len(self.shape) == 1 and len(rows):
            numbers, within = np.divmod(rows, self.layout.chunk_rows)
            return self._take_text(numbers.tolist(), within.tolist())
        self.take_into(rows, out := self.empty(len(rows)))
        return out

    def take_into(self, rows: Rows, out: Array) -> None:
        if not out.size:
            return
        if self.layout.is_text and (self.has_long_text or len(self.shape) == 1):
            return super().take_into(rows, out)
        numbers, within = np.divmod(rows, self.layout.chunk_rows)
        if not (self._is_small or self.layout.is_text) and (rows[1:] > rows[:-1]).all():
            return self._take_ascending(numbers, within, out)
        groups = dict(group_by(numbers))
        for number, chunk in self._recurring(groups):
            at = groups[number]
            out[at] = chunk if len(chunk) == 1 else chunk[within[at]]

    def long_runs(self, starts: Rows, counts: Rows) -> Array:
        numbers, within, lengths = cut_runs(self.layout.chunk_rows, starts, counts)
        offsets, groups = offsets_of(lengths), dict(group_by(numbers))
        out = self.empty(int(offsets[-1]))
        for number, chunk in self._recurring(groups) if out.size else ():
            for piece in groups[number].tolist():
                out[offsets[piece] : offsets[piece + 1]] = chunk[within[piece] :][: lengths[piece]]
        return out

    @contextlib.contextmanager
    def blaming(self, shard: int) -> Iterator[None]:
        """Turn what is wrong with a shard into an error that names it."""
        try:
            yield
        except (DamageError, FileNotFoundError) as error:
            raise self._damaged(self.layout.file_name(shard), error) from None

    def _damaged(self, name: str, error: Exception) -> CacheError:
        cause = error if isinstance(error, DamageError) else "it is missing"
        return _DamagedShardError(
            f"The shard {self.store.location}/{name} cannot be read: {cause}. Build the cache "
            "again with materialize(..., force=True), or copy it again."
        )

    @property
    def _is_small(self) -> bool:
        return self.nbytes <= _SMALL_BYTES

    def _take_ascending(self, numbers: Rows, within: Rows, out: Array) -> None:
        """Rows in stored order, as a stream reads its blocks: one copy for a stretch of chunks."""
        for first, chunks in self._stretches(np.unique(numbers).tolist(), shards.decode_chunks):
            begin, end = numbers.searchsorted([first, first + len(chunks)]).tolist()
            if end - begin == chunks.shape[0] * chunks.shape[1]:
                # Splitting one axis in two always gives a view.
                out[begin:end].reshape(chunks.shape)[...] = chunks
            else:
                out[begin:end] = chunks[numbers[begin:end] - first, within[begin:end]]

    def _take_text(self, numbers: list[int], within: list[int]) -> Array:
        # Kept as one string and its offsets, a chunk takes a third of the room of its strings.
        chunks = {number: self._kept.get(number) for number in numbers}
        for number, texts in self._chunks(sorted(n for n, kept in chunks.items() if kept is None)):
            edges = array("q", itertools.accumulate(map(len, texts), initial=0))
            joined = "".join(texts)
            chunks[number] = joined, edges
            if self._allowance.claim(sys.getsizeof(joined) + 8 * len(edges)):
                self._kept[number] = joined, edges
        picked = []
        for number, row in zip(numbers, within, strict=True):
            joined, edges = chunks[number]  # type: ignore[misc]
            picked.append(joined[edges[row] : edges[row + 1]])
        return np.array(picked, TEXT)

    def _take_long_text(self, rows: Rows, *, keep: bool) -> Array:
        """Only the strings that are asked for are decoded: an old chunk holds 512 of any size."""
        out, width = self.empty(len(rows)), math.prod(self.shape[1:])
        numbers, within = np.divmod(rows, self.layout.chunk_rows)
        groups, flat = dict(group_by(numbers)), out.reshape(-1)

        def fill(number: int, payload: Array, edges: Sequence[int]) -> None:
            for at, row in zip(
                groups[number].tolist(), within[groups[number]].tolist(), strict=True
            ):
                strings = shards.strings_in(payload, edges, row * width, width)
                flat[at * width : (at + 1) * width] = strings

        known = {number: chunk for number in groups if (chunk := self._kept.get(number))}
        for number, chunk in known.items():
            fill(number, *chunk)
        unknown = [number for number in groups if number not in known]
        for number, (payload, edges) in self._chunks(unknown, shards.index_text):
            fill(number, payload, edges)
            if keep and self._allowance.claim(payload.nbytes + 8 * len(edges)):
                self._kept[number] = payload.copy(), edges
            del payload
        return out

    def _recurring(self, numbers: Iterable[int]) -> Iterator[tuple[int, Array]]:
        """Like `_chunks`, for reads that are likely to want the same chunks again."""
        if not self._is_small or self.layout.is_text:
            yield from self._chunks(numbers)
            return
        known = {number: self._kept.get(number) for number in numbers}
        yield from ((number, chunk) for number, chunk in known.items() if chunk is not None)
        for number, chunk in self._chunks(n for n, chunk in known.items() if chunk is None):
            # Nothing is evicted: under a shuffle no chunk is likelier to be next than another.
            if self._allowance.claim(chunk.nbytes):
                self._kept[number] = chunk.copy()
            yield number, chunk

    def _chunks(
        self, numbers: Iterable[int], decoder: Decoder = shards.decode_chunk
    ) -> Iterator[tuple[int, Any]]:
        """Some chunks, given in ascending order, decoded. They come in any order."""

        def one_by_one(
            layout: ShardLayout, stored: Array, cuts: list[int]
        ) -> Iterator[tuple[int, Any]]:
            for offset, (begin, end) in enumerate(itertools.pairwise(cuts)):
                yield offset, decoder(layout, stored[begin:end])

        return self._stretches(numbers, one_by_one)

    def _stretches(
        self, numbers: Iterable[int], decoder: StretchDecoder
    ) -> Iterator[tuple[int, Any]]:
        """What `decoder` makes of each stretch of neighbouring chunks, by the first's number."""
        row_bytes = max(self.layout.row_bytes, self.row_bytes)
        step = max(1, _FETCH_BYTES // (self.layout.chunk_rows * row_bytes))
        remaining = iter(numbers)
        while batch := list(itertools.islice(remaining, None if self._room else step)):
            try:
                yield from self._decode(batch, decoder)
            except _DamagedShardError:
                # The fault may be in a local copy, and not in the cache.
                if not (self.shard_copies and self.shard_copies.discard(self.store)):
                    raise
                yield from self._decode(batch, decoder)

    def _decode(self, numbers: list[int], decoder: StretchDecoder) -> Iterator[tuple[int, Any]]:
        layout, per_shard = self.layout, self.layout.chunks_per_shard
        chunks = np.array(numbers)
        breaks = np.flatnonzero((np.diff(chunks) != 1) | (chunks[1:] % per_shard == 0)) + 1
        runs = list(itertools.pairwise([0, *breaks.tolist(), len(numbers)]))
        edges = self._edges_of(sorted({numbers[begin] // per_shard for begin, _ in runs}))
        # Each request is a shard, a first chunk in it, and the chunk after the last.
        requests: list[tuple[int, int, int]] = []
        # One is still held while the next is read.
        most = min(_REQUEST_BYTES, (self._room or sys.maxsize) // 2)
        for begin, end in runs:
            shard, first = divmod(numbers[begin], per_shard)
            last = first + end - begin
            while first < last:
                stop = bisect.bisect_left(edges[shard], edges[shard][first] + most, first + 1, last)
                requests.append((shard, first, stop))
                first = stop
        pieces = self._fetch([(s, int(edges[s][a]), int(edges[s][b])) for s, a, b in requests])
        # Each is used while the others are on their way, and while the processor's cache has it.
        with contextlib.closing(pieces):
            for index, piece in pieces:
                shard, first, stop = requests[index]
                cuts = (edges[shard][first : stop + 1] - edges[shard][first]).tolist()
                with self.blaming(shard):
                    for offset, decoded in decoder(layout, piece, cuts):
                        yield shard * per_shard + first + offset, decoded
                        del decoded

    def _edges_of(self, wanted: list[int]) -> dict[int, Rows]:
        edges, size = self._edges, shards.footer_bytes(self.layout)
        new = [shard for shard in wanted if shard not in edges]
        ends = [(s, self.shard_infos[s].size - size, self.shard_infos[s].size) for s in new]
        footers = dict(self._fetch(ends)) if size and new else {}
        for index, shard in enumerate(new):
            footer = footers[index] if size else np.empty(0, np.uint8)
            with self.blaming(shard):
                edges[shard] = shards.read_footer(
                    self.layout, shard, footer, self.shard_infos[shard]
                )
        return edges

    def _fetch(
        self, ranges: list[tuple[int, int, int]]
    ) -> Generator[tuple[int, Array], None, None]:
        named = [(self.layout.file_name(shard), start, stop) for shard, start, stop in ranges]
        room = self._room or sys.maxsize
        try:
            if self.shard_copies:
                sizes = {self.layout.file_name(s): self.shard_infos[s].size for s, _, _ in ranges}
                pieces = self.shard_copies.arriving_ranges(self.store, named, sizes, room)
            else:
                pieces = self.store.arriving_ranges(named, room)
            for index, piece in pieces:
                yield index, np.frombuffer(piece, np.uint8)
        except FileNotFoundError as error:
            name = str(error.filename).replace("\\", "/").rpartition("/")[2]
            raise self._damaged(name, error) from None
