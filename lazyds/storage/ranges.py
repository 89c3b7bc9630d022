"""Reading ranges of a file's bytes. All sources that read samples by offset do it through this."""

from collections.abc import Iterable
from io import FileIO
from typing import Protocol, TypeAlias

from lazyds.errors import SourceError

# An offset in a file, and the buffer to fill from there.
Range: TypeAlias = tuple[int, memoryview]


class RangeReader(Protocol):
    """A file that pickles, holds no handle, and raises if it has changed."""

    def read_into(self, ranges: Iterable[Range]) -> None:
        """Fill every buffer. A read gives all its ranges at once, so that they can be merged."""


def changed_since_opened(label: str) -> SourceError:
    """The error that a `RangeReader` raises once its file has changed."""
    return SourceError(
        f"{label} has changed since lazyds opened it, so old and new data could mix. Open it again."
    )


def fill_ranges(handle: FileIO, ranges: Iterable[Range], label: str) -> None:
    """`read_into`, for an open file."""
    for offset, room in ranges:
        handle.seek(offset)
        while (size := handle.readinto(room)) != len(room):
            if not size:
                raise SourceError(
                    f"{label} ends before byte {handle.tell() + len(room)}, where its data should. "
                    "It is damaged or cut short. Copy or download it again."
                )
            room = room[size:]
