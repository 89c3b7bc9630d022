"""The fast way through an ordinary palette PNG. Anything unusual or damaged is left to Pillow."""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray

from lazyds.imaging.decode import MAX_PIXELS, ImageBytes

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_FIRST_CHUNK_AT = 8
# Eight bits, a palette, the only compression and filter methods, and no interlacing.
_PLAIN_PALETTE = bytes([8, 3, 0, 0, 0])
_HEADER, _CHUNK_HEAD = struct.Struct(">II5s"), struct.Struct(">I4s")


def palette_indices(file: ImageBytes) -> NDArray[np.uint8] | None:
    """The (y, x) indices of a palette PNG whose rows are not filtered, or else `None`.

    Writers follow the standard's advice not to filter such rows, so inflating is all the work.
    """
    data = np.ascontiguousarray(file).data if isinstance(file, np.ndarray) else memoryview(file)
    if data[: len(_START)] != _START or len(data) < len(_START) + _HEADER.size:
        return None
    width, height, kind = _HEADER.unpack_from(data, len(_START))
    if kind != _PLAIN_PALETTE or not 0 < width * height <= MAX_PIXELS:
        return None
    # The chunks' CRCs cover the stream, so its own checksum, a third of the time, is passed by.
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), height * (width + 1)
    try:
        inflated = inflater.decompress(_compressed(data)[2:], size + 1)
    except zlib.error:
        return None
    if len(inflated) != size or not inflater.eof:
        return None
    rows = np.frombuffer(inflated, np.uint8).reshape(height, width + 1)
    return None if rows[:, 0].any() else rows[:, 1:]


def _compressed(data: memoryview) -> bytes:
    """The zlib stream of a file that is whole and has the right CRCs, or else nothing."""
    at = _FIRST_CHUNK_AT
    parts: list[memoryview] = []
    while at + 12 <= len(data):
        length, name = _CHUNK_HEAD.unpack_from(data, at)
        end = at + _CHUNK_HEAD.size + length
        if zlib.crc32(data[at + 4 : end]).to_bytes(4, "big") != data[end : end + 4]:
            break
        if name == b"IEND":
            return b"".join(parts)
        if name == b"IDAT":
            parts.append(data[at + _CHUNK_HEAD.size : end])
        at = end + 4
    return b""
