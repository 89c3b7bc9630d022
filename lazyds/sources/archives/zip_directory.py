"""Where each file of a zip lies, from the directory at its end. No member is touched.

`zipfile` is several times slower, keeps an object for each member, and garbles the UTF-8 names
that macOS and Info-ZIP write without their flag.
"""

import itertools
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from lazyds.errors import SourceError
from lazyds.progress import printable
from lazyds.sources.archives.tar import MAX_NAME_BYTES, NO_DATA, member_text, normal_name

# A member's own header, the end of a zip without members, and the first part of a split one.
ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08")
HEADER_BYTES = 30
STORED, DEFLATED = 0, 8
# In place of a method, whose numbers are not negative.
ENCRYPTED = -1

_END = struct.Struct("<4sHHHHIIH")
_END_64 = struct.Struct("<4s12xIIQQQQ")
_LOCATOR_BYTES = 20
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH6xHI")
_IN_ZIP64 = 0xFFFFFFFF
_ZIP64_FIELD, _UNICODE_PATH_FIELD = 0x0001, 0x7075
_IS_ENCRYPTED, _HAS_DESCRIPTOR, _IS_UTF8 = 1, 1 << 3, 1 << 11
# Far above any file, and low enough that sums of sizes do not overflow.
_MOST_BYTES = 1 << 44


class Packing(NamedTuple):
    """How a member is kept: the offset of its own header, its size in the zip, and so on."""

    header: int
    packed_size: int
    method: int
    crc: int


def zip_members(
    file: BinaryIO, stop: int, label: str, unsure_names: list[str]
) -> Iterator[tuple[bytes, int, int, tuple[int, int, int, int]]]:
    """The name, likely offset, size and `Packing` of each file in a zip of `stop` bytes.

    Only a member's own header tells where its data starts. But data nearly always ends where the
    next header begins, and a reader learns from the CRC when it does not.

    Args:
        unsure_names: Gets the first name whose encoding the zip does not state, if any.
    """
    start, end, count = _find_directory(file, stop, label)
    entries = _entries(file, start, end, count, label, unsure_names)
    last = [(b"", 0, 0, (start, 0, 0, 0))]
    for entry, following in itertools.pairwise(itertools.chain(entries, last)):
        name, trailer, size, packing = entry
        if name:
            offset = following[3][0] - trailer - packing[1]
            if offset < packing[0] + HEADER_BYTES:
                offset = packing[0]
            yield name, NO_DATA if size < 0 else offset, size, packing


def _find_directory(file: BinaryIO, stop: int, label: str) -> tuple[int, int, int]:
    """Where the directory starts and ends, and how many entries it states."""
    tail_start = max(0, stop - 0xFFFF - _END.size - _LOCATOR_BYTES - _END_64.size)
    file.seek(tail_start)
    tail = file.read(stop - tail_start)
    at = max(0, len(tail) - _END.size + 4)
    # A comment follows the end record, and may hold its signature. So may a zip stored in this one.
    while (at := tail.rfind(b"PK\x05\x06", 0, at)) >= 0:
        _, disk, _, _, count, size, start, _ = _END.unpack_from(tail, at)
        end, at_64 = at, at - _LOCATOR_BYTES - _END_64.size
        if at_64 >= 0 and tail.startswith(b"PK\x06\x07", at - _LOCATOR_BYTES):
            _, disk, _, _, count, size, start = _END_64.unpack_from(tail, end := at_64)
        if start + size == tail_start + end and not disk:
            return start, start + size, count
    raise _damaged(
        label,
        "the directory at its end is missing or misplaced, so it is cut short or one part of a "
        "split zip (which `zip -s 0` joins)",
    )


def _entries(
    file: BinaryIO, start: int, end: int, count: int, label: str, unsure_names: list[str]
) -> Iterator[tuple[bytes, int, int, tuple[int, int, int, int]]]:
    """Each entry's name, the length of what follows its data, its size and its packing.

    A folder has no name, and a symbolic link a negative size.
    """
    file.seek(at := start)
    found = total = 0
    while at < end:
        try:
            magic, flags, method, crc, packed, size, named, extended, commented, mode, header = (
                _ENTRY.unpack(file.read(_ENTRY.size))
            )
            if magic != b"PK\x01\x02":
                raise ValueError(magic)
            rest = file.read(named + extended + commented)
            name, trailer = rest[:named], 16 if flags & _HAS_DESCRIPTOR else 0
            if _IN_ZIP64 in (size, packed, header):
                field = _extra_field(rest[named : named + extended], _ZIP64_FIELD)
                size, packed, header = _widened(field, size, packed, header)
        except (ValueError, struct.error):
            raise _damaged(label, f"its directory is not valid at byte {at}") from None
        if not name.isascii() and not flags & _IS_UTF8:
            name = _as_utf8(name, rest[named : named + extended], unsure_names)
        total += packed
        if total > start or header + packed > start or size > _MOST_BYTES:
            member = printable(member_text(name[:200]))
            raise _damaged(label, f"{member} overlaps another member, or states a false size")
        if named > MAX_NAME_BYTES:
            raise SourceError(
                f"{label} has a name of {named} bytes at byte {at}, and the limit is "
                f"{MAX_NAME_BYTES}. Shorten it, and make the zip again."
            )
        # Windows PowerShell writes backslashes, though the format forbids them.
        name = name.replace(b"\\", b"/")
        yield (
            b"" if name.endswith(b"/") else normal_name(name),
            trailer,
            -1 if stat.S_ISLNK(mode) else size,
            (header, packed, ENCRYPTED if flags & _IS_ENCRYPTED else method, crc),
        )
        at += _ENTRY.size + named + extended + commented
        found += 1
    # Writers that know no zip64 let the count wrap, or leave it at its largest.
    if at != end or count not in (found, found & 0xFFFF, min(found, 0xFFFF)):
        raise _damaged(label, f"its directory states {count} entries and holds {found}")


def _extra_field(fields: bytes, wanted: int) -> bytes:
    at = 0
    while at + 4 <= len(fields):
        tag, size = struct.unpack_from("<HH", fields, at)
        at += 4 + size
        if tag == wanted:
            return fields[at - size : at]
    return b""


def _widened(field: bytes, *numbers: int) -> list[int]:
    """The zip64 field holds just the numbers that did not fit, in order."""
    wide = list(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", field))
    return [wide.pop(0) if number == _IN_ZIP64 else number for number in numbers]


def _as_utf8(name: bytes, fields: bytes, unsure_names: list[str]) -> bytes:
    """A name that lacks the UTF-8 flag."""
    field = _extra_field(fields, _UNICODE_PATH_FIELD)
    if field[5:] and int.from_bytes(field[1:5], "little") == zlib.crc32(name):
        return field[5:]
    try:
        name.decode()
    except UnicodeDecodeError:
        # The format says code page 437, but Windows writes that of its own language.
        name = name.decode("cp437").encode()
        unsure_names[:] = unsure_names or [name.decode()]
    return name


def _damaged(label: str, finding: str) -> SourceError:
    return SourceError(f"{label} is a damaged zip: {finding}. Download or copy it again.")
