"""One array's chunks: which files hold them, their values, and a digest of them."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import xxhash

from lazyds.errors import LazydsError, MissingFileError, SourceError
from lazyds.model.column import Allowance, Array
from lazyds.model.runs import Rows, group_by
from lazyds.progress import progress
from lazyds.sources.zarr.codecs import ChunkFormat, format_of
from lazyds.sources.zarr.files import StoreFiles, join_path
from lazyds.sources.zarr.hierarchy import Node
from lazyds.sources.zarr.keys import (
    PAGE_FILES,
    DigestLog,
    KeyedStates,
    changed_error,
    keyed_states,
    state_code,
)
from lazyds.sources.zarr.remote import CONCURRENT_REQUESTS
from lazyds.threads import cached_property, read_ahead

# A place in the grid of chunks, or in that of files.
Cell: TypeAlias = tuple[int, ...]
# A chunk's bytes, and `ChunkFormat.decode` with errors that name it.
EncodedChunk: TypeAlias = tuple[bytes, Callable[[bytes, Array | None], Array]]
_ABSENT = 2**64 - 1
# Labels and coordinates have few, long chunks, which every batch needs. Such arrays stay decoded.
KEPT_BYTES = 8 << 20
# Neighbours in a shard are fetched together, up to this size.
_SPAN_BYTES = 8 << 20


class KeptChunks:
    """Decoded chunks of which a read used only a part, kept for later reads.

    A chunk's stored bytes are still read and compared each time, so none is ever stale.
    """

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self._chunks: dict[Cell, tuple[bytes, Array]] = {}

    def values(self, cell: Cell, encoded: EncodedChunk) -> Array:
        content, decode = encoded
        earlier = self._chunks.get(cell)
        if earlier and earlier[0] == xxhash.xxh3_128_digest(content):
            return earlier[1]
        values = decode(content, None)
        if self.allowance.left and self.allowance.claim(_size_of(values)):
            self._chunks[cell] = xxhash.xxh3_128_digest(content), values
        return values


class ChunkedArray:
    """An array in a store.

    Args:
        opening: Tells this opening of the store from any other.
        is_keyed: Whether keys cover its chunks.

    Attributes:
        before_read: Is called before the next read, and only that one.
    """

    before_read: Callable[[], object] | None = None

    def __init__(
        self, files: StoreFiles, node: Node, log: DigestLog, opening: str, *, is_keyed: bool
    ) -> None:
        self.files, self.log, self.opening, self.is_keyed = files, log, opening, is_keyed
        self.path, self.described_by = node.path, node.described_by
        self.document = json.dumps(node.document)
        self.label = f"{node.path!r} in {files.label}" if node.path else files.label

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("format", "keyed", "kept")}

    @cached_property
    def format(self) -> ChunkFormat:
        return format_of(self.document)

    @cached_property
    def keyed(self) -> KeyedStates:
        return keyed_states(f"{self.opening}/{self.path}")

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """How many chunks lie along each axis."""
        pairs = zip(self.format.shape, self.format.chunk_shape, strict=True)
        return tuple(-(-size // max(1, each)) for size, each in pairs)

    @cached_property
    def file_grid(self) -> tuple[int, ...]:
        pairs = zip(self.grid, self.format.per_file, strict=True)
        return tuple(-(-count // max(1, each)) for count, each in pairs)

    @cached_property
    def kept(self) -> KeptChunks:
        """What a reader without a budget keeps: all of a small array, and nothing of another."""
        form = self.format
        size = math.prod(self.grid) * math.prod(form.chunk_shape) * form.dtype.itemsize
        return KeptChunks(Allowance(size if size <= KEPT_BYTES else 0))

    def visit(
        self, cells: Sequence[Cell], use: Callable[[Cell, EncodedChunk | None], None]
    ) -> None:
        """Call `use`, perhaps on several threads, for each chunk: with `None` if it is absent."""
        if self.before_read:
            self.before_read()
            self.before_read = None
        by_file: dict[Cell, list[Cell]] = {}
        for cell in cells:
            file = tuple(at // n for at, n in zip(cell, self.format.per_file, strict=True))
            by_file.setdefault(file, []).append(cell)
        codes = [0] * len(by_file)
        if self.keyed.pages and by_file:
            places = np.array(list(by_file), np.int64).reshape(len(by_file), len(self.grid))
            codes = self.keyed.get(places @ self._strides()).tolist()
        jobs = (
            partial(self._visit_file, self._name(file), inside, code, use)
            for (file, inside), code in zip(by_file.items(), codes, strict=True)
        )
        threads = min(CONCURRENT_REQUESTS, len(by_file)) if self.files.is_remote else 0
        if not all(list(read_ahead(jobs, threads if threads > 1 else 0, 2 * threads))):
            self._check_presence()

    def file_numbers(self, axis: int, chunks: Rows | None) -> Rows:
        """The files that hold these chunks along an axis, or all, in ascending order."""
        along = [np.arange(count) for count in self.file_grid]
        if chunks is not None:
            along[axis] = np.unique(chunks // self.format.per_file[axis])
        numbers = np.zeros(1, np.int64)
        for places, stride in zip(along, self._strides(), strict=True):
            numbers = (numbers[:, None] + places * stride).reshape(-1)
        return numbers

    def digest(self, numbers: Rows | None = None) -> str:
        """A digest of some files, or all, as they are now. From here on, reads insist on that."""
        numbers = self.file_numbers(0, None) if numbers is None else numbers
        digest, is_whole = xxhash.xxh3_128(), len(numbers) == math.prod(self.file_grid)
        listed = None
        if is_whole and self.files.is_remote:
            listed = self.files.states(self._names(numbers), all_of=self.path)
        any_absent = False
        with progress(f"Hashing {self.label}", len(numbers), unit=" files") as advance:
            for page, at in group_by(numbers // PAGE_FILES):
                names = self._names(numbers[at])
                states = [listed[n] for n in at] if listed else self.files.states(names)
                found = states
                if not self.files.is_remote:
                    found = self.log.digests(self.files, page, names, states)
                self.keyed.set(numbers[at], np.array(list(map(state_code, states)), np.uint64))
                digest.update(json.dumps([numbers[at].tolist(), found]).encode())
                any_absent |= not all(states)
                advance(len(at))
        if any_absent:
            self._check_presence()
        return digest.hexdigest()

    def _strides(self) -> Rows:
        grid = self.file_grid
        return np.array([math.prod(grid[axis + 1 :]) for axis in range(len(grid))], np.int64)

    def _name(self, file: Cell) -> str:
        return join_path(self.path, self.format.file_name(file))

    def _names(self, numbers: Rows) -> list[str]:
        places = numbers[:, None] // np.maximum(1, self._strides()) % np.array(self.file_grid, int)
        return [self._name(tuple(file)) for file in places.tolist()]

    def _check_presence(self) -> None:
        """Raise if the whole store has gone. Its chunks would otherwise read as fill values."""
        if not self.files.states([self.described_by])[0]:
            raise MissingFileError(
                f"{self.label} has gone since lazyds opened it. Restore it, and open it again."
            )

    def _visit_file(
        self,
        name: str,
        cells: list[Cell],
        code: int,
        use: Callable[[Cell, EncodedChunk | None], None],
    ) -> bool:
        """Call `use` for these chunks of one file, and tell whether it held them all."""
        is_shard, is_full = self.format.index_span is not None, True
        if is_shard and not code and not self.files.is_remote:
            # The index and the chunks are separate reads, so the shard must not change between.
            code = state_code(self.files.states([name])[0])
        with self._requiring_state(name, code):
            pieces = (
                self._chunks_in_shard(name, cells)
                if is_shard
                else [(cells[0], self.files.read(name))]
            )
            for cell, content in pieces:
                is_full &= content is not None
                use(cell, None if content is None else (content, partial(self._decoded, name)))
        return is_full

    @contextlib.contextmanager
    def _requiring_state(self, name: str, code: int) -> Iterator[None]:
        def check() -> None:
            if code and code != state_code(self.files.states([name])[0]):
                raise changed_error(f"The chunk {name} of {self.label}")

        try:
            yield
        except LazydsError:
            # A change explains a failed read better than the failure does.
            check()
            raise
        check()

    def _chunks_in_shard(self, name: str, cells: list[Cell]) -> Iterator[tuple[Cell, bytes | None]]:
        form = self.format
        if (content := self.files.read(name, form.index_span)) is None:
            yield from zip(cells, itertools.repeat(None))
            return
        with self._decoding(f"The index of the shard {name}"):
            index = form.decode_index(content)
        inside = np.array(cells, np.int64).reshape(len(cells), -1) % np.array(form.per_file, int)
        entries = index[tuple(inside.T)].reshape(-1, 2).tolist()
        spans: list[list[tuple[int, int, Cell]]] = []
        for (start, length), cell in sorted(zip(entries, cells, strict=True)):
            if start == length == _ABSENT:
                yield cell, None
            elif spans and spans[-1][-1][1] == start < spans[-1][0][0] + _SPAN_BYTES:
                spans[-1].append((start, start + length, cell))
            else:
                spans.append([(start, start + length, cell)])
        for span in spans:
            first, size = span[0][0], span[-1][1] - span[0][0]
            content = self.files.read(name, (first, size)) or b""
            with self._decoding(f"The shard {name}"):
                if len(content) != size:
                    raise ValueError("it is shorter than its index says")
            for start, stop, cell in span:
                yield cell, content[start - first : stop - first]

    def _decoded(self, name: str, content: bytes, room: Array | None) -> Array:
        with self._decoding(f"The chunk {name}"):
            return self.format.decode(content, room)

    @contextlib.contextmanager
    def _decoding(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Each codec has errors of its own.
            raise SourceError(
                f"{what} of {self.label} does not decode ({str(error) or type(error).__name__}). "
                "It is damaged, cut short or still being written. Copy or write it again, or "
                "leave the array out with keys=."
            ) from error


def _size_of(values: Array) -> int:
    return values.nbytes + (sum(map(len, values.flat)) if values.dtype.hasobject else 0)
