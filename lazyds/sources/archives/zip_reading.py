"""The content of a zip's members, inflated and held to their CRCs."""

from collections.abc import Callable

import numpy as np

# Its CRC is ten times as fast as zlib's, which takes longer than reading the bytes does.
from zlib_ng import zlib_ng

from lazyds.errors import SourceError
from lazyds.fetch.unpack import GRACE_BYTES, LIMIT_VARIABLE, chosen_limit
from lazyds.model.runs import Rows
from lazyds.progress import format_bytes, printable
from lazyds.sources.archives.zip_directory import (
    DEFLATED,
    ENCRYPTED,
    HEADER_BYTES,
    STORED,
)
from lazyds.storage.ranges import RangeReader

_OFFSET, _HEADER, _PACKED_SIZE = 3, 5, 6
# Deflated data starts with its codes, which take less than this.
_CODE_TABLE_BYTES = 1024
_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "zstd", 95: "xz", 98: "PPMd"}


class BadMemberError(SourceError):
    """One member of a zip cannot be read. The others may be sound."""


def refuse_unreadable(packings: Rows, sizes: Rows, name_of: Callable[[int], str]) -> None:
    """Raise for the first member that the directory alone shows to be unreadable."""
    _, packed_sizes, methods, _ = packings.T
    limit = chosen_limit() or GRACE_BYTES
    sound = np.where(methods == STORED, sizes == packed_sizes, methods == DEFLATED)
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
    raise BadMemberError(f"{printable(name_of(row))} {finding}.")


def read_members(
    file: RangeReader, end: int, out: memoryview, reads: Rows, name_of: Callable[[int], str]
) -> None:
    """Fill `out` from a zip of `end` bytes. A part of a member is checked by reading the whole.

    Args:
        reads: A row for each member: where it begins and ends in `out`, how much of its content
            to skip, its likely offset, its size, and then its `Packing`.
    """
    if not len(failed := _read_all(file, out, reads)):
        return
    again = reads[failed]
    offsets = _true_offsets(file, again)
    hopeless = (offsets == again[:, _OFFSET]) | (offsets + again[:, _PACKED_SIZE] > end)
    again[:, _OFFSET] = offsets
    bad = np.flatnonzero(hopeless) if hopeless.any() else _read_all(file, out, again)
    if len(bad):
        raise _damaged(name_of(int(failed[bad[0]])))


def peek_members(
    file: RangeReader, end: int, out: memoryview, reads: Rows, name_of: Callable[[int], str]
) -> None:
    """`read_members` for the first bytes of each member, without the rest and so unchecked."""
    begins, ends, _, _, _, _, packed_sizes, methods, _ = reads.T
    offsets = np.minimum(_true_offsets(file, reads), end)
    lengths = np.minimum(2 * (ends - begins) + _CODE_TABLE_BYTES, packed_sizes)
    buffers = [np.empty(each, np.uint8).data for each in np.minimum(lengths, end - offsets)]
    file.read_into(zip(offsets.tolist(), buffers, strict=True))
    for row, (begin, stop, data) in enumerate(zip(begins, ends, buffers, strict=True)):
        head = (data if methods[row] == STORED else _inflated(data, stop - begin))[: stop - begin]
        if len(head) == stop - begin:
            out[begin:stop] = head
        else:
            read_members(file, end, out, reads[row : row + 1], lambda _: name_of(row))  # noqa: B023


def _true_offsets(file: RangeReader, reads: Rows) -> Rows:
    headers = np.empty((len(reads), HEADER_BYTES), np.uint8)
    file.read_into(zip(reads[:, _HEADER].tolist(), (row.data for row in headers), strict=True))
    # A header ends with the lengths of the name and of the extra fields that follow it.
    lengths = headers[:, -4:].copy().view("<u2").sum(axis=1, dtype=np.int64)
    offsets: Rows = reads[:, _HEADER] + HEADER_BYTES + lengths
    return offsets


def _read_all(file: RangeReader, out: memoryview, reads: Rows) -> Rows:
    """Read each member at its offset, and tell which did not come out right."""
    begins, ends, _, offsets, sizes, _, _, methods, crcs = reads.T
    buffers = list(map(out.__getitem__, map(slice, begins.tolist(), ends.tolist())))
    # Whole stored members, the usual case, go straight to their place.
    indirect = np.flatnonzero((methods != STORED) | (ends - begins != sizes)).tolist()
    for row in indirect:
        buffers[row] = np.empty(reads[row, _PACKED_SIZE], np.uint8).data
    file.read_into(zip(offsets.tolist(), buffers, strict=True))
    found = np.fromiter(map(zlib_ng.crc32, buffers), np.int64, len(buffers))
    for row, read in zip(indirect, reads[indirect].tolist(), strict=True):
        begin, end, skip, _, size, _, _, method, _ = read
        content = buffers[row] if method == STORED else _inflated(buffers[row], size)
        if len(content) == size:
            out[begin:end] = content[skip : skip + end - begin]
        found[row] = zlib_ng.crc32(content) if len(content) == size else -1
    return np.flatnonzero(found != crcs)


def _inflated(data: memoryview, size: int) -> memoryview:
    """A member's content. It stops one byte past `size`, so a false size wastes no memory."""
    try:
        return memoryview(zlib_ng.decompressobj(-zlib_ng.MAX_WBITS).decompress(data, size + 1))
    except zlib_ng.error:  # type: ignore[misc]  # Its stubs do not make this an exception.
        return memoryview(b"")


def _damaged(member: str) -> BadMemberError:
    return BadMemberError(
        f"{printable(member)} is damaged: its content does not have the CRC and the size that "
        "the zip states. Download or copy the zip again."
    )
