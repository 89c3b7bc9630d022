"""A folder that lazyds writes to, on a disk or on an object store."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self, TypeAlias

from lazyds.errors import CacheError

Write: TypeAlias = Callable[[bytes | memoryview], object]
TEMPORARY_SUFFIX = ".tmp"


class AccessDeniedError(CacheError):
    """A store answered 403. A user who may not list the store gets that for a missing file."""


class FileInfo(NamedTuple):
    """One file in a listing.

    Attributes:
        inode: For a file with several hard links, the device and number that they all have.
    """

    size: int
    mtime: float
    inode: tuple[int, int] | None = None


class Store(Protocol):
    """Files under one location, by relative names with `/`. A store pickles.

    Reading a file that is not there raises `FileNotFoundError`.
    """

    @property
    def location(self) -> str:
        """The path or URL, without credentials."""

    def child(self, name: str) -> Self:
        """The store for a folder inside this one."""

    def parent(self) -> Self:
        """The store for the folder that holds this one."""

    def read(self, name: str) -> bytes:
        """A whole file."""

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """The bytes at each `(name, start, stop)`. They are short where a file ends early."""

    def arriving_ranges(
        self, ranges: Sequence[tuple[str, int, int]], room: int
    ) -> Iterator[tuple[int, bytes]]:
        """The same, numbered and in any order. It holds `room` bytes at most, or else one range."""

    def writing(self, name: str) -> contextlib.AbstractContextManager[Write]:
        """Write a file that appears whole and durable when the block ends, or not at all."""

    def create(self, name: str, content: bytes) -> bool:
        """Write a file atomically unless it exists. Return whether it was written."""

    def touch(self, name: str) -> None:
        """Make an empty file, or renew its time."""

    def names(self) -> list[str]:
        """The names of the files and folders directly inside. Empty if there is no such folder."""

    def files(self, *, recursive: bool = True) -> dict[str, FileInfo]:
        """Each file's size and time."""

    def move(self, old: str, new: str) -> None:
        """Rename a file."""

    def link(self, old: str, new: str) -> None:
        """Give a file a second name that outlives the first: a hard link, or else a whole copy."""

    def remove(self, name: str) -> None:
        """Delete a file or a whole folder, if it is there."""

    def remove_empty_folders(self) -> None:
        """Delete each folder that holds no file at any depth, this one too."""

    def sync(self) -> None:
        """Make the names of all the files inside durable."""

    def free_bytes(self) -> int | None:
        """The space left, where that is known."""


def write(store: Store, name: str, content: bytes) -> None:
    """Replace one small file atomically."""
    with store.writing(name) as put:
        put(content)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """The name for a new file, which takes the place of `path` durably if the block ends well."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{temporary_name()}"
    try:
        yield draft
        sync_file(draft)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def temporary_name() -> str:
    return uuid.uuid4().hex[:12] + TEMPORARY_SUFFIX


def sync_file(path: str | os.PathLike[str]) -> None:
    """Make a closed file's content durable."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


@dataclass(frozen=True)
class LocalStore:
    """A `Store` on a disk. It uses plain `open` and `mkdir`, which honour umask and setgid."""

    location: str

    def path(self, name: str) -> str:
        return os.path.join(self.location, *name.split("/"))

    def child(self, name: str) -> Self:
        return type(self)(self.path(name))

    def parent(self) -> Self:
        return type(self)(os.path.dirname(self.location))

    def read(self, name: str) -> bytes:
        try:
            with open(self.path(name), "rb") as file:
                return file.read()
        except NotADirectoryError as error:
            raise FileNotFoundError(self.path(name)) from error

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        pieces = []
        for name, start, stop in ranges:
            with open(self.path(name), "rb") as file:
                file.seek(start)
                pieces.append(file.read(stop - start))
        return pieces

    def arriving_ranges(
        self, ranges: Sequence[tuple[str, int, int]], room: int
    ) -> Iterator[tuple[int, bytes]]:
        return enumerate(self.read_ranges([each])[0] for each in ranges)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Write]:
        with replacing(self.path(name)) as draft, open(draft, "xb") as file:
            yield file.write

    def create(self, name: str, content: bytes) -> bool:
        draft = f"{name}.{temporary_name()}"
        write(self, draft, content)
        try:
            os.link(self.path(draft), self.path(name))
        except OSError:
            if os.path.exists(self.path(name)):
                return False
            # Some file systems have no hard links. The last of two racing writers then wins.
            self.move(draft, name)
        finally:
            self.remove(draft)
        return True

    def touch(self, name: str) -> None:
        os.makedirs(self.location, exist_ok=True)
        with open(self.path(name), "ab"):
            os.utime(self.path(name))

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.location))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self, *, recursive: bool = True) -> dict[str, FileInfo]:
        found = {}
        for folder, _, names in os.walk(self.location):
            inside = folder[len(self.location) + 1 :].replace(os.sep, "/")
            for name in names:
                # Another process may remove its temporary files while we list.
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(os.path.join(folder, name))
                    inode = (status.st_dev, status.st_ino) if status.st_nlink > 1 else None
                    found[f"{inside}/{name}".lstrip("/")] = FileInfo(
                        status.st_size, status.st_mtime, inode
                    )
            if not recursive:
                break
        return found

    def move(self, old: str, new: str) -> None:
        os.makedirs(os.path.dirname(self.path(new)), exist_ok=True)
        os.replace(self.path(old), self.path(new))

    def link(self, old: str, new: str) -> None:
        os.makedirs(os.path.dirname(self.path(new)), exist_ok=True)
        self.remove(new)
        try:
            os.link(os.path.realpath(self.path(old)), self.path(new))
        except OSError:
            # Some file systems have no hard links, and Linux allows none to another user's file.
            with replacing(self.path(new)) as draft:
                shutil.copyfile(self.path(old), draft)

    def remove(self, name: str) -> None:
        path = self.path(name)
        with contextlib.suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.remove(path)

    def remove_empty_folders(self) -> None:
        for folder, _, _ in os.walk(self.location, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def sync(self) -> None:
        for folder, _, _ in os.walk(self.location):
            # Windows and some network file systems cannot sync a folder.
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def free_bytes(self) -> int:
        folder = self.location
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        return shutil.disk_usage(folder).free
