"""Files on this machine, tied to the state in which lazyds first saw them."""

import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from typing import NamedTuple, Self

from lazyds.errors import MissingFileError, SourceError
from lazyds.storage.ranges import Range, changed_since_opened, fill_ranges

_ON_WINDOWS = sys.platform == "win32"


class Stamp(NamedTuple):
    """What changes whenever a file's content does. A user can restore mtime, but not ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        ctime = status.st_ctime_ns
        if _ON_WINDOWS:
            # From Python 3.12, `stat` gives the time of creation there, and `fstat` that of change.
            ctime = getattr(status, "st_birthtime_ns", ctime)
        return cls(status.st_size, status.st_mtime_ns, ctime, status.st_ino)

    def settle(self) -> None:
        """Wait for the file system's clock to tick: an edit within one tick leaves no trace."""
        latest = max(self.mtime_ns, self.ctime_ns)
        tick = 2.0 if latest % 10**9 == 0 else 0.02
        age = time.time() - latest / 1e9
        if -tick < age < tick:
            time.sleep(tick - age)


@dataclass(frozen=True)
class LocalFile:
    """A file that refuses to be read once it has changed. It holds no handle, so it pickles.

    Attributes:
        path: Where the bytes are, which may be in the cache folder.
        label: What the user calls the file. Messages use this.
        stamp: The state that reads insist on.
    """

    path: str
    label: str
    stamp: Stamp

    @classmethod
    def at(cls, path: str, label: str | None = None) -> Self:
        """The file at `path`, as it is now."""
        with _file_errors(label or path):
            status = os.stat(path)
        # Opening a pipe would wait for ever, and its bytes can be read only once.
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise SourceError(
                f"{label or path} is a pipe or a device, and lazyds reads files by offset. Save "
                "its content to a file, and name that."
            )
        stamp = Stamp.of(status)
        stamp.settle()
        return cls(path, label or path, stamp)

    def check(self) -> None:
        """Raise unless the file is still as it was."""
        with _file_errors(self.label):
            self._expect(os.stat(self.path))

    @contextmanager
    def open(self) -> Iterator[FileIO]:
        """An unbuffered handle of the caller's own, so no thread or fork shares its offset."""
        with _file_errors(self.label):
            handle = FileIO(self.path)
        with handle:
            try:
                yield handle
            except Exception:
                # A change explains a failed read better than the failure does.
                self._expect(os.fstat(handle.fileno()))
                raise
            self._expect(os.fstat(handle.fileno()))

    def read_into(self, ranges: Iterable[Range]) -> None:
        with self.open() as handle:
            fill_ranges(handle, ranges, self.label)

    def _expect(self, status: os.stat_result) -> None:
        if Stamp.of(status) != self.stamp:
            raise changed_since_opened(self.label)


@contextmanager
def _file_errors(label: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"{label} does not exist. Check the path.") from None
    except OSError as error:
        raise SourceError(
            f"{label} cannot be read: {error.strerror}. Name a file that you may read."
        ) from error
