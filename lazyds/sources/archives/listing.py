"""Which files of some archives or of a folder are images or sidecars."""

import os
import re
import stat
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from lazyds.errors import MissingFileError, SourceError
from lazyds.fetch.in_place import SourceFile, buffered, refuse_compressed
from lazyds.model.runs import Rows
from lazyds.progress import printable, progress
from lazyds.sources.archives import tar
from lazyds.sources.archives.report import Report
from lazyds.sources.archives.tar import member_text
from lazyds.sources.archives.zip_directory import ZIP_MAGIC, Packing, zip_members
from lazyds.sources.wording import some
from lazyds.storage.local import Stamp

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm"),
)
_MOST_FOLDER_DEPTH = 256
_UNREAD_EXAMPLES = 32
SIDECARS = ("cls", "txt", "json")
# A member's kind is IMAGE, or one more than its place among SIDECARS.
IMAGE = 0
TAR_NAME = re.compile(rb"(?i)\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz|tzst)$")
ZIP_NAME = re.compile(rb"(?i)\.zip$")
# How many tars may lie one inside another, the outermost included.
MAX_DEPTH = 4
_KINDS = {name.encode(): kind for kind, name in enumerate(SIDECARS, 1)}
_HIDDEN = re.compile(rb"/(?:\.(?!\./)|__MACOSX/)")
_UNREAD_IMAGE = re.compile(rb"(?i)\.(hei[cf]|jp2|jxl|exr|svg|psd|tga|dcm|dng|cr[23]|nef|arw)$")


class MemberFilter(NamedTuple):
    """The endings of the files wanted, in lower case, and whether sidecars count.

    The empty ending stands for every file that is not an archive.
    """

    suffixes: tuple[str, ...]
    sidecars: bool


class Archive(NamedTuple):
    """A tar or a zip that is ready to read. `prefix` and `stem` are those of its `Scope`."""

    file: SourceFile
    prefix: str
    stem: str


class Scope(NamedTuple):
    """One zip, one tar, which may lie inside another, or the folder.

    Attributes:
        file: Which of the files on disk holds it.
        prefix: What makes its members' names unambiguous.
        stem: The class of a member that is in no folder.
        rank: Its place in the order that breaks ties between names.
    """

    file: int
    prefix: str
    stem: str
    rank: int = 0
    is_zip: bool = False


class Listing:
    """Members in the order found, as packed arrays: a million objects would cost ten times more.

    Attributes:
        places: Each member's offset in its archive, or the `stamp_code` of a file in a folder.
        folders: The folders directly inside a listed folder, the empty ones too.
        packings: Each member's `Packing`, end to end, up to the last one that is in a zip.
        tars: The paths of the tars directly inside a listed folder.
        zips: The same for zips.
        others: How many files are neither images nor sidecars.
        examples: The names of the first few of those.
        unread: The scope and name of the first such files, and of the first with each ending.
    """

    def __init__(self, wanted: MemberFilter) -> None:
        self.wanted = wanted
        self._suffixes = tuple(suffix.encode() for suffix in wanted.suffixes if suffix)
        self._takes_any = "" in wanted.suffixes
        self._sidecar_kinds = _KINDS if wanted.sidecars else {}
        self.utf8, self.edges = bytearray(), array("q", [0])
        self.places, self.sizes = array("q"), array("q")
        self.scope_ids, self.kinds = array("i"), array("b")
        self.scopes: list[Scope] = []
        self.folders: list[str] = []
        self.packings = array("q")
        self.tars: list[str] = []
        self.zips: list[str] = []
        self.others = 0
        self.examples: list[str] = []
        self.unread: list[tuple[int, bytes]] = []
        self._unread_endings: set[bytes] = set()
        self.report = Report()
        self._finished = 0

    def name(self, member: int) -> bytes:
        """A member's path inside its innermost tar, or inside the folder."""
        return bytes(self.utf8[self.edges[member] : self.edges[member + 1]])

    def images(self) -> Iterator[bytes]:
        """The name of each image."""
        return (self.name(member) for member, kind in enumerate(self.kinds) if kind == IMAGE)

    def state(self) -> str:
        """A digest that changes when a file of a folder comes, goes or changes."""
        digest = xxhash.xxh3_128()
        for part in (self.utf8, self.edges, self.places):
            digest.update(part)
        return digest.hexdigest()

    def add_archives(self, archives: Sequence[Archive]) -> None:
        """List the members of some tars or zips."""
        total = sum(each.file.stamp.size for each in archives)
        with progress("Indexing", total) as advance:
            for number, (file, prefix, stem) in enumerate(archives):
                scope, size = Scope(number, prefix, stem), file.stamp.size
                with buffered(file) as reader:
                    refuse_compressed(file, head := reader.read(16))
                    if head.startswith(ZIP_MAGIC):
                        self._add_zip(reader, size, file.label, scope)
                        advance(size)
                    else:
                        self._add_tar(reader, 0, size, file.label, scope, 1, advance)

    def _add_zip(self, reader: BinaryIO, stop: int, label: str, scope: Scope) -> None:
        number, unsure_names = len(self.scopes), list[str]()
        self.scopes.append(scope._replace(rank=self._finished, is_zip=True))
        self._finished += 1
        self.packings.frombytes(bytes(self.missing_packings() * self.packings.itemsize))
        for name, offset, size, packing in zip_members(reader, stop, label, unsure_names):
            kind = None if _HIDDEN.search(b"/" + name) else self._kind(name)
            if kind is None:
                self._pass_over(number, name)
            elif offset == tar.NO_DATA:
                self.report.leave_out("link", scope.prefix + member_text(name))
            else:
                self._add(kind, number, name, offset, size)
                self.packings.extend(packing)
        if unsure_names:
            self.report.note(
                f"Some names, such as {some([scope.prefix + unsure_names[0]])}, are in a code page "
                "that the zip does not state, and were read as code page 437. If they look wrong, "
                "extract the zip with `unzip -O <code page>`, and name the folder."
            )

    def missing_packings(self) -> int:
        """How many zeros would extend `packings` over the members that were since found in tars."""
        return len(self.sizes) * len(Packing._fields) - len(self.packings)

    def packing_rows(self) -> Rows:
        """A row for each member, which is zeros outside a zip. It is empty if there is no zip."""
        numbers = np.asarray(self.packings)
        if len(numbers):
            numbers = np.pad(numbers, (0, self.missing_packings()))
        return numbers.reshape(-1, len(Packing._fields))

    def _add_tar(
        self,
        reader: BinaryIO,
        start: int,
        stop: int,
        label: str,
        scope: Scope,
        depth: int,
        advance: Callable[[int], object],
    ) -> None:
        if depth > MAX_DEPTH:
            raise SourceError(
                f"{label} is nested {depth} tars deep, and the limit is {MAX_DEPTH}. Extract the "
                "outer tars first."
            )
        number, reported = len(self.scopes), start
        self.scopes.append(scope)
        for name, offset, size in tar.members(reader, start, stop, label):
            kind = None if _HIDDEN.search(b"/" + name) else self._kind(name)
            if kind is not None and offset != tar.NO_DATA:
                self._add(kind, number, name, offset, size)
            elif kind is not None:
                self.report.leave_out("link", scope.prefix + member_text(name))
            elif name[-4:].lower() == b".tar" and offset >= 0 and not _HIDDEN.search(b"/" + name):
                stem = member_text(name[:-4].rpartition(b"/")[2])
                child = Scope(scope.file, f"{scope.prefix}{member_text(name)}/", stem)
                inside = f"{label}/{printable(member_text(name))}"
                self._add_tar(reader, offset, offset + size, inside, child, depth + 1, int)
            else:
                self._pass_over(number, name)
            if offset - reported > 1 << 24:
                advance(offset - reported)
                reported = offset
        advance(stop - reported)
        # timm takes a tar's children before its own members.
        self.scopes[number] = scope._replace(rank=self._finished)
        self._finished += 1

    def add_folder(self, root: str, inside: Sequence[str]) -> None:
        """List some files and folders, by their paths from `root`. An empty one is `root`."""
        self.scopes.append(Scope(0, "", ""))
        newest = Stamp(0, 0, 0, 0)
        with progress("Listing", None, unit=" files") as advance:
            for each in (each for each in inside if "__MACOSX" not in each.split("/")):
                for name, status in self._walk(root, each, ()):
                    stamp = Stamp.of(status)
                    newest = stamp if stamp.ctime_ns > newest.ctime_ns else newest
                    self._add(self._kind(name) or IMAGE, 0, name, stamp_code(stamp), stamp.size)
                    advance(1)
        newest.settle()

    def _walk(
        self, root: str, relative: str, above: tuple[tuple[int, int], ...]
    ) -> Iterator[tuple[bytes, os.stat_result]]:
        path, name = os.path.join(root, relative), os.fsencode(relative)
        try:
            status = os.stat(path)
            entries = sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else None
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not os.path.islink(path):
                raise MissingFileError(
                    f"{printable(path)} does not exist. Check the path."
                ) from None
            if isinstance(error, PermissionError) or not os.path.islink(path):
                raise SourceError(
                    f"{printable(path)} cannot be read: {error.strerror}. Make it readable, or "
                    "move it out of the folder."
                ) from error
            self.report.leave_out("link", member_text(name))
            return
        if entries is not None:
            here = status.st_dev, status.st_ino
            if here in above and os.path.islink(path):
                return
            if len(above) > _MOST_FOLDER_DEPTH:
                raise SourceError(
                    f"{printable(root)} has folders more than {_MOST_FOLDER_DEPTH} deep. Move the "
                    "images up, or name a folder further down."
                )
            if relative and "/" not in relative:
                self.folders.append(member_text(name))
            for entry in entries:
                if not entry.startswith(".") and entry != "__MACOSX":
                    inner = f"{relative}/{entry}" if relative else entry
                    yield from self._walk(root, inner, (*above, here))
        elif self._kind(name) is not None and stat.S_ISREG(status.st_mode):
            yield name, status
        elif len(above) == 1 and TAR_NAME.search(name):
            self.tars.append(path)
        else:
            if len(above) == 1 and ZIP_NAME.search(name):
                self.zips.append(path)
            self._pass_over(0, name)

    def _kind(self, name: bytes) -> int | None:
        lowered = name.lower()
        if lowered.endswith(self._suffixes):
            return IMAGE
        if self._takes_any and not (TAR_NAME.search(name) or ZIP_NAME.search(name)):
            return IMAGE
        _, dot, suffix = lowered.rpartition(b".")
        return self._sidecar_kinds.get(suffix) if dot else None

    def _add(self, kind: int, scope: int, name: bytes, place: int, size: int) -> None:
        self.utf8 += name
        self.edges.append(len(self.utf8))
        self.places.append(place)
        self.sizes.append(size)
        self.scope_ids.append(scope)
        self.kinds.append(kind)

    def _pass_over(self, scope: int, name: bytes) -> None:
        prefix = self.scopes[scope].prefix
        self.others += 1
        if len(self.examples) < 3:
            self.examples.append(prefix + member_text(name))
        if _HIDDEN.search(b"/" + name):
            return
        if TAR_NAME.search(name) or ZIP_NAME.search(name):
            self.report.leave_out("archive", prefix + member_text(name))
        elif _UNREAD_IMAGE.search(name):
            self.report.leave_out("format", prefix + member_text(name))
        else:
            self.note_unread(scope, name)

    def note_unread(self, scope: int, name: bytes) -> None:
        if len(self.unread) < 2 * _UNREAD_EXAMPLES:
            base = name.rpartition(b"/")[2]
            ending = base if base.startswith(b"metadata.") else base.rpartition(b".")[2]
            if len(self.unread) < _UNREAD_EXAMPLES or ending not in self._unread_endings:
                self.unread.append((scope, name))
                self._unread_endings.add(ending)


def stamp_code(stamp: Stamp) -> int:
    """A stamp in 63 bits."""
    return xxhash.xxh3_64_intdigest(b"%d %d %d %d" % stamp) >> 1
