"""A remote file as a file object, for readers that take a few bytes at a time."""

import contextlib
import io
from collections import OrderedDict
from typing import Any

from lazyds.storage.remote_file import RemoteFile

# About the size of a node of HDF5's metadata.
_BLOCK_BYTES = 4096
_MOST_KEPT_BLOCKS = (32 << 20) // _BLOCK_BYTES
# A larger read is data, which would only push the metadata out.
_MOST_KEPT_READ = 1 << 20
# Skipping less than this saves less time than the next request takes.
_NEAR_BYTES = 256 << 10
_MOST_AHEAD_BYTES = 4 << 20

# For the whole process, since a handle lasts for one read. It has no lock for a fork to copy held.
_blocks: OrderedDict[tuple[object, int], bytes] = OrderedDict()


class RemoteHandle(io.RawIOBase):
    """Keeps the blocks that it has read, and reads further ahead the longer reads go forward.

    Attributes:
        requests: How often the server was asked. Each answer showed the file to be unchanged.
        failure: The first error of a read, for a caller whose library may have swallowed it.
    """

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._stamp = file, file.stamp
        self._position = self._last_stop = self._ahead = self.requests = 0
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        room = memoryview(buffer).cast("B")[: max(0, self._file.size - start)]
        if self.failure:
            raise self.failure
        try:
            if len(room) > _MOST_KEPT_READ:
                self._file.read_into([(start, room)])
                self.requests += 1
            elif len(room):
                numbers = range(start // _BLOCK_BYTES, -(-(start + len(room)) // _BLOCK_BYTES))
                room[:] = self._read_blocks(numbers)[start % _BLOCK_BYTES :][: len(room)]
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(room)
        return len(room)

    def _read_blocks(self, numbers: range) -> bytes:
        found: list[bytes] = []
        for number in numbers:
            if (block := _blocks.get(key := (self._stamp, number))) is None:
                return b"".join([*found, self._fetch(number, numbers.stop)])
            # Another thread may have dropped it.
            with contextlib.suppress(KeyError):
                _blocks.move_to_end(key)
            found.append(block)
        return b"".join(found)

    def _fetch(self, first: int, stop: int) -> bytes:
        start, needed = first * _BLOCK_BYTES, (stop - first) * _BLOCK_BYTES
        self._last_stop = start + needed + self._blocks_ahead(start, needed) * _BLOCK_BYTES
        data = self._file.read(start, self._last_stop)
        self.requests += 1
        for number, at in enumerate(range(0, len(data), _BLOCK_BYTES), first):
            _blocks[self._stamp, number] = data[at : at + _BLOCK_BYTES]
        with contextlib.suppress(KeyError):
            while len(_blocks) > _MOST_KEPT_BLOCKS:
                _blocks.popitem(last=False)
        return data[:needed]

    def _blocks_ahead(self, start: int, needed: int) -> int:
        """How far to read ahead. That grows slowly, so that a short run of reads wastes little."""
        gap = start - self._last_stop
        if not (self.requests and 0 <= gap < _NEAR_BYTES):
            self._ahead //= 2
            return 0
        # Reads that skip, as from header to header of a tar, pay in bytes for what they save.
        growth = (self._ahead + needed) // (4 if gap <= 2 * _BLOCK_BYTES else 32)
        self._ahead = min(self._ahead + growth, _MOST_AHEAD_BYTES)
        return self._ahead // _BLOCK_BYTES if self._ahead > gap else 0
