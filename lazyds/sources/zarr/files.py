"""The files of a store, and those of one in a folder or a zip."""

import contextlib
import functools
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import xxhash

from lazyds.errors import MissingFileError, SourceError
from lazyds.storage.checksums import BLOCK_BYTES
from lazyds.storage.local import LocalFile, Stamp
from lazyds.storage.stamping import stamper_for
from lazyds.storage.store import LocalStore
from lazyds.threads import cached_property

# The files that describe a node, in the order in which zarr-python prefers them.
NODE_FILES = ("zarr.json", ".zarray", ".zgroup")
# An offset, which counts from the end if it is negative, and a length.
Span: TypeAlias = tuple[int, int]


class StoreFiles(Protocol):
    """Files by relative names with `/`. It pickles, and holds no handle.

    Attributes:
        label: Where they are, without credentials.
        is_remote: Whether each call is a request.
    """

    @property
    def label(self) -> str: ...

    @property
    def is_remote(self) -> bool: ...

    def read(self, name: str, span: Span | None = None) -> bytes | None:
        """A file or a part of it, which is short if the file is. `None` if there is no file."""

    def names(self, folder: str) -> list[str]:
        """What lies directly in a folder."""

    def states(self, names: Sequence[str], all_of: str | None = None) -> list[str]:
        """For each file, a text that changes whenever it does, and is empty if it is absent.

        `all_of` names a folder of which these are all the files that there can be.
        """

    def digest(self, name: str) -> str:
        """What stands for a file's content in a key."""


def join_path(*parts: str) -> str:
    return "/".join(filter(None, parts))


@dataclass(frozen=True)
class FolderFiles:
    """A store in a folder."""

    label: str
    is_remote = False

    def read(self, name: str, span: Span | None = None) -> bytes | None:
        with self._unless_absent(name) as path, open(path, "rb") as file:
            if span is None:
                return file.read()
            size = os.fstat(file.fileno()).st_size
            start = min(size, span[0]) if span[0] >= 0 else max(0, size + span[0])
            file.seek(start)
            return file.read(min(span[1], size - start))
        return None

    def names(self, folder: str) -> list[str]:
        with self._unless_absent(folder):
            return LocalStore(self.label).child(folder).names()
        return []

    def states(self, names: Sequence[str], all_of: str | None = None) -> list[str]:
        stamps = [self._stamp(name) for name in names]
        if newest := max(filter(None, stamps), key=lambda stamp: stamp.ctime_ns, default=None):
            newest.settle()
        return ["-".join(map(str, stamp or ())) for stamp in stamps]

    def digest(self, name: str) -> str:
        digest = xxhash.xxh3_128()
        with self._unless_absent(name) as path, open(path, "rb", buffering=0) as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    @cached_property
    def _stamp_of(self) -> Callable[[os.stat_result], Stamp]:
        return stamper_for(self.label)

    def _stamp(self, name: str) -> Stamp | None:
        with self._unless_absent(name) as path:
            return self._stamp_of(os.stat(path))
        return None

    @contextlib.contextmanager
    def _unless_absent(self, name: str) -> Iterator[str]:
        path = f"{self.label}/{name}"
        try:
            yield path
        except (FileNotFoundError, NotADirectoryError):
            # git-annex leaves a broken link for a file that it has not fetched. That must not
            # read as an absent chunk, which means fill values.
            if os.path.islink(path):
                raise MissingFileError(
                    f"{path} is a link to a file that does not exist. Fetch or restore that file."
                ) from None
        except OSError as error:
            raise SourceError(
                f"{path} cannot be read: {error.strerror}. Check its permissions and its disk."
            ) from error


@dataclass(frozen=True)
class ZipFiles:
    """A store in a zip: at its top, or in its only folder."""

    file: LocalFile
    is_remote = False

    @property
    def label(self) -> str:
        return self.file.label

    def read(self, name: str, span: Span | None = None) -> bytes | None:
        member = _members(self.file).get(name)
        if member is None:
            return None
        size = member.file_size
        start, length = span or (0, size)
        start = min(size, start) if start >= 0 else max(0, size + start)
        length = min(length, size - start)
        with _unzipping(self.label), self.file.open() as handle:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                return zipfile.ZipFile(handle).read(member)[start : start + length]
            # Not through ZipFile, which would parse the whole directory for each read.
            handle.seek(member.header_offset + 26)
            handle.seek(sum(struct.unpack("<HH", handle.read(4))), os.SEEK_CUR)
            if member.compress_type == zipfile.ZIP_STORED and length < size:
                handle.seek(start, os.SEEK_CUR)
                return handle.read(length)
            content = handle.read(member.compress_size)
            if member.compress_type == zipfile.ZIP_DEFLATED:
                content = zlib.decompress(content, -zlib.MAX_WBITS)
            if zlib.crc32(content) != member.CRC:
                raise zipfile.BadZipFile(f"{name} fails its CRC")
            return content[start : start + length]

    def names(self, folder: str) -> list[str]:
        return sorted(_folders(self.file).get(folder, ()))

    def states(self, names: Sequence[str], all_of: str | None = None) -> list[str]:
        self.file.check()
        members, stamp = _members(self.file), "-".join(map(str, self.file.stamp))
        return [stamp if name in members else "" for name in names]

    def digest(self, name: str) -> str:
        return xxhash.xxh3_128_hexdigest(self.read(name) or b"")


@functools.lru_cache(16)
def _members(file: LocalFile) -> dict[str, zipfile.ZipInfo]:
    with _unzipping(file.label), file.open() as handle:
        # Zarr writes a file again by appending it, so the last of a name counts.
        members = {each.filename: each for each in zipfile.ZipFile(handle).infolist()}
    tops = {
        top
        for top, _, rest in (name.partition("/") for name in members)
        if rest in NODE_FILES and top != "__MACOSX"
    }
    top = f"{tops.pop()}/" if len(tops) == 1 and members.keys().isdisjoint(NODE_FILES) else ""
    return {name.removeprefix(top): each for name, each in members.items() if name.startswith(top)}


@functools.lru_cache(1)
def _folders(file: LocalFile) -> dict[str, set[str]]:
    inside: dict[str, set[str]] = {}
    for path in _members(file):
        while path:
            path, _, name = path.rpartition("/")
            inside.setdefault(path, set()).update([name] if name else ())
    return inside


@contextlib.contextmanager
def _unzipping(label: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, struct.error, RuntimeError, EOFError) as error:
        raise SourceError(
            f"{label} cannot be read as a zip ({error}). A Zarr store is a folder, or a zip of "
            "one. If it is that, copy or download it again."
        ) from error
