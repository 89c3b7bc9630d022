"""The content of a zip's members, inflated and held to their CRCs."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

# Its CRC is ten times as fast as zlib's, which takes longer than reading the bytes does.
from zlib_ng import zlib_ng

from lazyds.errors import SourceError
from lazyds.fetch.unpack import GRACE_BYTES, LIMIT_VARIABLE, chosen_limit
from lazyds.model.column import Array
from lazyds.model.runs import Rows
from lazyds.progress import format_bytes, printable
from lazyds.sources.archives.zip_directory import (
    DEFLATED,
    ENCRYPTED,
    HEADER_BYTES,
    STORED,
    Packing,
)
from lazyds.storage.ranges import RangeReader

_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "zstd", 95: "xz", 98: "PPMd"}


class BadMemberError(SourceError):
    """One member of a zip cannot be read. The others may be sound."""


def refuse_unreadable(packings: Rows, sizes: Rows, describe: Callable[[int], str]) -> None:
    """Raise for the first member that the directory alone shows to be unreadable."""
    methods, limit = packings[:, 2], chosen_limit() or GRACE_BYTES
    sound = np.where(methods == STORED, sizes == packings[:, 1], methods == DEFLATED)
    sound &= (methods == STORED) | (sizes <= limit)
    if sound.all():
        return
    row = int(np.argmin(sound))
    method = int(methods[row])
    if method == ENCRYPTED:
        finding = "is encrypted. Extract the zip with its password, and name the folder"
    elif method == STORED:
        finding = "is damaged: the zip states two sizes for it. Download or copy the zip again"
    elif method == DEFLATED:
        finding = (
            f"inflates to {format_bytes(int(sizes[row]))}, and the limit for one member is "
            f"{format_bytes(limit)}. If you trust it, set {LIMIT_VARIABLE} to a larger number of "
            "bytes"
        )
    else:
        finding = (
            f"is compressed with {_METHODS.get(method, f'method {method}')}, and lazyds reads only "
            "stored and deflated members. Extract the zip, and name the folder"
        )
    raise BadMemberError(f"{printable(describe(row))} {finding}.")


class MemberRead(NamedTuple):
    """A member, and the buffer to fill with its content from `skip` on."""

    offset: int
    size: int
    packing: Sequence[int]
    skip: int
    room: memoryview


def read_members(
    file: RangeReader, end: int, reads: Sequence[MemberRead], describe: Callable[[int], str]
) -> None:
    """Fill each read's buffer from a zip of `end` bytes. A part is checked by reading the whole."""
    if not (failed := _read_all(file, reads)):
        return
    headers = [memoryview(bytearray(HEADER_BYTES)) for _ in failed]
    packings = [Packing(*reads[row].packing) for row in failed]
    file.read_into((each.header, room) for each, room in zip(packings, headers, strict=True))
    again = []
    for row, packing, header in zip(failed, packings, headers, strict=True):
        offset = packing.header + HEADER_BYTES + sum(struct.unpack("<HH", header[-4:]))
        if offset == reads[row].offset or offset + packing.packed_size > end:
            raise _damaged(describe(row))
        again.append(reads[row]._replace(offset=offset))
    for place in _read_all(file, again):
        raise _damaged(describe(failed[place]))


def _read_all(file: RangeReader, reads: Sequence[MemberRead]) -> list[int]:
    """Read each member at its offset, and tell which did not come out right."""
    buffers = [
        room if method == STORED and len(room) == size else _scratch(packed_size).data
        for _, size, (_, packed_size, method, _), _, room in reads
    ]
    file.read_into((read[0], data) for read, data in zip(reads, buffers, strict=True))
    failed = []
    for row, (_, size, (_, _, method, crc), skip, room) in enumerate(reads):
        content = buffers[row] if method == STORED else _inflated(buffers[row], size)
        if len(content) != size or zlib_ng.crc32(content) != crc:
            failed.append(row)
        elif content is not room:
            room[:] = content[skip : skip + len(room)]
    return failed


def _scratch(size: int) -> Array:
    return np.empty(size, np.uint8)


def _inflated(data: memoryview, size: int) -> memoryview:
    """It stops one byte past the stated size, so a member that lies about that costs nothing."""
    try:
        return memoryview(zlib_ng.decompressobj(-zlib_ng.MAX_WBITS).decompress(data, size + 1))
    except zlib_ng.error:
        return memoryview(b"")


def _damaged(member: str) -> BadMemberError:
    return BadMemberError(
        f"{printable(member)} is damaged: its content does not have the CRC and the size that "
        "the zip states. Download or copy the zip again."
    )
