"""Where each file of a tar lies.

`tarfile` is several times slower, keeps an object for each member, and ends without a word at a
damaged header or a cut between members.
"""

import itertools
import posixpath
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from lazyds.errors import SourceError
from lazyds.progress import printable

# In place of the offset of a link whose data is not in the archive.
NO_DATA = -1
MAX_NAME_BYTES = 4096
_MAX_EXTENSION_BYTES = 16 << 20
# Writers pad to a record of some kilobytes. More is the empty tail of an unfinished download.
_MAX_PADDING_BYTES = 16 << 20
_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_REGULAR, _WITHOUT_DATA, _EXTENSIONS, _PIECEWISE = b"0\x007", b"123456", b"LKxX", b"SM"
_HARD_LINK, _SYMBOLIC_LINK, _LONG_NAME, _LONG_LINK = b"12LK"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive. Unzip it, and name the folder",
    b"\x89HDF": "an HDF5 file. Open it with lazyds.HDF5",
    b"version https://git-lfs": "a Git LFS pointer. Fetch its data with `git lfs pull`",
}


def members(file: BinaryIO, start: int, stop: int, label: str) -> Iterator[tuple[bytes, int, int]]:
    """The name, offset and size of each file in the tar that spans `start` to `stop` of `file`.

    A hard link has its target's data. Each read seeks, so the caller may use `file` meanwhile.
    """
    earlier: dict[bytes, tuple[int, int]] | None = None
    for count, (kind, name, link, offset, size) in enumerate(_entries(file, start, stop, label)):
        if kind == _HARD_LINK:
            if earlier is None:
                # Few archives have hard links, so the rest are spared the memory.
                before = itertools.islice(_entries(file, start, stop, label), count)
                earlier = {each[1]: each[3:] for each in before if each[0] in _REGULAR}
            offset, size = earlier.get(normal_name(link), (NO_DATA, 0))
        elif kind == _SYMBOLIC_LINK:
            offset = NO_DATA
        elif kind not in _REGULAR:
            continue
        if earlier is not None:
            earlier[name] = offset, size
        yield name, offset, size


def _entries(
    file: BinaryIO, start: int, stop: int, label: str
) -> Iterator[tuple[int, bytes, bytes, int, int]]:
    """The type, name, link target, offset and size of each entry, with its extensions applied."""
    at = start
    extended: dict[bytes, bytes] = {}
    while True:
        file.seek(at)
        header = file.read(min(_BLOCK, stop - at))
        if header == _ZEROS and not extended:
            _check_end(file, at, stop, label)
            return
        if not _is_header(header):
            raise _not_a_tar(header, label) if at == start else _bad_header(header, at, label)
        kind, offset = header[156], at + _BLOCK
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        try:
            size = 0 if kind in _WITHOUT_DATA else _number(header[124:136])
            if b"size" in extended and kind in _REGULAR:
                size = int(extended[b"size"])
            if size < 0 or (kind in _EXTENSIONS and size > _MAX_EXTENSION_BYTES):
                raise ValueError(size)
            after = offset + (size + _BLOCK - 1) // _BLOCK * _BLOCK
            if kind in _EXTENSIONS and after <= stop:
                extended.update(_extension(kind, file.read(size)))
        except ValueError:
            raise _bad_header(header, at, label) from None
        if after > stop:
            member = member_text(extended.get(b"path", name))
            raise _damaged(label, f"it is cut short at byte {stop}, inside {printable(member)}")
        if kind not in _EXTENSIONS:
            name = normal_name(extended.get(b"path") or name)
            if len(name) > MAX_NAME_BYTES or kind in _PIECEWISE or b"sparse" in extended:
                raise _unsupported(label, at, name)
            link = b""
            if kind == _HARD_LINK:
                link = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
            extended.clear()
            yield kind, name, link, offset, size
        at = after


def member_text(name: bytes) -> str:
    r"""A file's name as text, with `\xe4` for a byte that is no UTF-8."""
    return name.decode(errors="backslashreplace")


def normal_name(name: bytes) -> bytes:
    """A member's name without `./`, `//` or a leading slash."""
    if b"./" in name or b"//" in name:
        name = posixpath.normpath(name)
    return name.lstrip(b"/")


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _is_header(header: bytes) -> bool:
    """Whether a block has the sum that it states, with the stated sum counted as eight spaces."""
    if len(header) < _BLOCK:
        return False
    field = header[148:156]
    try:
        total = _number(field) + sum(field) - 8 * ord(" ")
    except ValueError:
        return False
    # The low half of Adler-32 is one more than the sum of the bytes, modulo 65521.
    if zlib.adler32(header) & 0xFFFF == (total + 1) % 65521:
        return True
    # Some old writers summed signed bytes.
    return total == sum(memoryview(header).cast("b"))


def _extension(kind: int, body: bytes) -> dict[bytes, bytes]:
    """What a GNU or pax extension says of the next entry, in pax's terms."""
    if kind in (_LONG_NAME, _LONG_LINK):
        return {b"path" if kind == _LONG_NAME else b"linkpath": body.partition(b"\0")[0]}
    records, at = {}, 0
    while at < len(body) and body[at]:
        space = body.index(b" ", at)
        end = at + int(body[at:space])
        if end <= space or body[end - 1 : end] != b"\n":
            raise ValueError(at)
        key, _, value = body[space + 1 : end - 1].partition(b"=")
        records[b"sparse" if key.startswith(b"GNU.sparse.") else key] = value
        at = end
    return records


def _check_end(file: BinaryIO, at: int, stop: int, label: str) -> None:
    """Only zeros may follow. A header that was wiped looks just like the end marker."""
    rest = file.read(min(stop - at - _BLOCK, _MAX_PADDING_BYTES))
    if more := len(rest.lstrip(b"\0")):
        raise SourceError(
            f"{label} has an end marker at byte {at}, but more data at byte "
            f"{at + _BLOCK + len(rest) - more}: it is damaged, or several tars joined with `cat`. "
            "Copy it again, or name each tar."
        )
    if len(rest) < _BLOCK:
        raise _damaged(label, f"it is cut short at byte {stop}, inside its end marker")
    if len(rest) == _MAX_PADDING_BYTES:
        raise _damaged(label, f"it is blank from byte {at}, as an unfinished download is")


def _damaged(label: str, finding: str) -> SourceError:
    return SourceError(f"{label} is a damaged tar: {finding}. Download or copy it again.")


def _bad_header(header: bytes, at: int, label: str) -> SourceError:
    if len(header) < _BLOCK:
        return _damaged(label, f"it is cut short at byte {at + len(header)}, before its end marker")
    return _damaged(label, f"the header at byte {at} is not valid")


def _not_a_tar(header: bytes, label: str) -> SourceError:
    for magic, what in _OTHER_FORMATS.items():
        if header.startswith(magic):
            return SourceError(f"{label} is not a tar archive but {what}.")
    finding = f"it begins with {header[:16]!r}" if header else "it is empty"
    return SourceError(
        f"{label} is not a tar archive, or its header at byte 0 is damaged: {finding}. Name a tar, "
        "a zip or a folder of images."
    )


def _unsupported(label: str, at: int, name: bytes) -> SourceError:
    if len(name) > MAX_NAME_BYTES:
        return SourceError(
            f"{label} has a name of {len(name)} bytes at byte {at}, and the limit is "
            f"{MAX_NAME_BYTES}. Shorten it, and make the tar again."
        )
    return SourceError(
        f"{label} stores {printable(member_text(name))} (at byte {at}) in pieces, as a sparse or "
        "multi-volume file. Extract the tar and name the folder, or make it again without --sparse."
    )
