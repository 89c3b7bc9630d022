"""Columns whose values are plain arrays: in memory, in a `.npy` file, or all the same."""

import contextlib
import errno
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lazyds.errors import CacheError
from lazyds.model.column import TEXT, Array, Column
from lazyds.model.crops import Shape, crop_array
from lazyds.model.provenance import Provenance
from lazyds.model.runs import Rows, offsets_of
from lazyds.threads import cached_property


class MemoryColumn(Column):
    """An array in memory."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape, self.dtype = array.shape, array.dtype

    def take(self, rows: Rows) -> Array:
        if self.array.flags.c_contiguous:
            return self.array.take(rows, axis=0)
        # `take` would first copy the whole of an array that is not contiguous.
        return np.ascontiguousarray(self.array[rows])

    def read(self, start: int, stop: int) -> Array:
        return self.array[start:stop].copy()

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        return crop_array(self.array, rows, corners, shape)

    def load(self) -> Array:
        return self.array.copy()

    def part(self, start: int, stop: int) -> Column:
        return MemoryColumn(self.array[start:stop])

    def pick(self, rows: Rows) -> Column:
        # Tasks may carry a few labels, but a view must not copy a payload.
        return MemoryColumn(self.take(rows)) if self.row_bytes <= 16 else super().pick(rows)


class NpyColumn(Column):
    """A `.npy` file in a stage. It is mapped, so processes share one copy, and pickles by path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.shape, self.dtype = self.array.shape, self.array.dtype

    @cached_property
    def array(self) -> Array:
        """The read-only values."""
        with reading_index(self.path):
            return np.asarray(np.load(self.path, mmap_mode="r", allow_pickle=False))

    def take(self, rows: Rows) -> Array:
        return self.array.take(rows, axis=0)

    def read(self, start: int, stop: int) -> Array:
        return self.array[start:stop].copy()

    def release(self) -> None:
        self.__dict__.pop("array", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "array"}


@contextlib.contextmanager
def reading_index(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise CacheError(
                f"The index {path} does not fit in this process's address space. Raise `ulimit -v`."
            ) from error
        raise CacheError(
            f"The index {path} cannot be read ({error}). Delete its folder if that is still "
            "there, and open the source again."
        ) from error


class ConstantColumn(Column):
    """One integer, in every row."""

    def __init__(self, value: int, length: int) -> None:
        self.value = value
        self.shape, self.dtype = (length,), np.dtype(np.int64)

    def take(self, rows: Rows) -> Array:
        return np.full(len(rows), self.value, self.dtype)

    @cached_property
    def provenance(self) -> Provenance:
        return ("constant", self.value, len(self))


class PackedTextColumn(Column):
    """Strings as UTF-8 bytes end to end, which processes can share as they cannot share `str`."""

    def __init__(self, utf8: Column, offsets: Column) -> None:
        self.inputs = self.utf8, self.offsets = utf8, offsets
        self.shape, self.dtype = (len(offsets) - 1,), TEXT
        self.string_bytes = math.ceil(len(utf8) / max(1, len(self)))

    def take(self, rows: Rows) -> Array:
        starts = self.offsets.take(rows)
        counts = self.offsets.take(rows + 1) - starts
        packed, edges = self.utf8.runs(starts, counts).tobytes(), offsets_of(counts).tolist()
        texts = [packed[begin:end].decode() for begin, end in itertools.pairwise(edges)]
        return np.array(texts, TEXT)


def pack_text(texts: Iterable[str]) -> tuple[Array, Rows]:
    """The bytes and the offsets that `PackedTextColumn` reads."""
    encoded = [text.encode() for text in texts]
    counts = np.fromiter(map(len, encoded), np.int64, len(encoded))
    return np.frombuffer(bytearray().join(encoded), np.uint8), offsets_of(counts)
