"""The fast way through an ordinary JPEG. Whatever is unusual or damaged is left to Pillow."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyds.imaging.decode import MAX_PIXELS

try:
    import simplejpeg
except ImportError as error:
    raise ImportError("lazyds.torch needs simplejpeg: install lazyds's 'torch' extra.") from error

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_SCAN, _RESTART_INTERVAL, _EXIF_OR_XMP = 0xDA, 0xDD, 0xE1
# Huffman and quantization tables, comments, and applications' segments.
_SKIPPED = frozenset({0xC4, 0xDB, 0xFE, *range(0xE0, 0xF0)})
# What libjpeg says last, when it has given every row asked for and then found nothing but
# compressed data up to the end-of-image marker.
_ROWS_LEFT_OVER = "extraneous bytes before marker 0xd9"


class Header(NamedTuple):
    """What a JPEG says before its pixels.

    Attributes:
        height_at: Where the height is written, if decoding can stop early; otherwise 0.
        may_turn: Whether it has metadata that can name an orientation.
    """

    height: int
    width: int
    height_at: int
    may_turn: bool


def read_header(file: NDArray[np.uint8]) -> Header | None:
    """The header of an 8-bit grey or colour JPEG, or `None` for any other bytes."""
    data = file.data
    if bytes(data[:2]) != b"\xff\xd8":
        return None
    at, frame, restarts, may_turn = 2, 0, False, False
    while at + 10 < len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _SCAN and frame:
            height = data[frame + 5] << 8 | data[frame + 6]
            width = data[frame + 7] << 8 | data[frame + 8]
            depth, components = data[frame + 4], data[frame + 9]
            if depth != 8 or components not in (1, 3) or not 0 < height * width <= MAX_PIXELS:
                return None
            one_scan = data[frame + 1] != _PROGRESSIVE and data[at + 4] == components
            return Header(height, width, frame + 5 if one_scan and not restarts else 0, may_turn)
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE) and not frame:
            frame = at
        elif marker == _RESTART_INTERVAL:
            restarts = True
        elif marker not in _SKIPPED:
            return None
        may_turn |= marker == _EXIF_OR_XMP
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None


def decode_rows(
    file: NDArray[np.uint8], header: Header, rows: int, shrink: int = 1
) -> NDArray[np.uint8] | None:
    """At least the first `rows` rows as (y, x, RGBX), or `None` if libjpeg has any complaint.

    Args:
        shrink: 1, 2, 4 or 8: how many times smaller the result is. `rows` counts at full size.
    """
    if shrink > 1 and header.width < 8:
        # The scale is asked for by its size, and with so few pixels several scales share one.
        return None
    # Colour is interpolated between rows, so the last one wanted must not be the last one decoded.
    height = min(rows + 2 * shrink, header.height) if header.height_at else header.height
    if height < header.height and not _can_stop_early():
        height = header.height
    pixels = np.empty((-(-height // shrink), -(-header.width // shrink), 4), np.uint8)
    return pixels if _decode_into(pixels, file, header, height, shrink) else None


def _decode_into(
    pixels: NDArray[np.uint8], file: NDArray[np.uint8], header: Header, height: int, shrink: int
) -> bool:
    if height < header.height:
        # Most of the time goes on entropy decoding, which can stop anywhere but cannot skip.
        # libjpeg stops when it has as many rows as the header names.
        file = file.copy()
        file.data[header.height_at : header.height_at + 2] = height.to_bytes(2, "big")
    least = {"min_height": pixels.shape[0], "min_width": pixels.shape[1]} if shrink > 1 else {}
    try:
        simplejpeg.decode_jpeg(file, "RGBX", buffer=pixels, strict=True, **least)
    except ValueError as error:
        return height < header.height and str(error).endswith(_ROWS_LEFT_OVER)
    return True


@functools.cache
def _can_stop_early() -> bool:
    """Whether simplejpeg has filled the buffer when it raises, which it does not promise."""
    noise = np.random.default_rng(0).integers(0, 256, (96, 32, 3), np.uint8)
    file = np.frombuffer(simplejpeg.encode_jpeg(noise, colorsubsampling="420"), np.uint8)
    header = read_header(file)
    assert header
    for shrink in (1, 2):
        whole, top = (np.zeros((n // shrink, 32 // shrink, 4), np.uint8) for n in (96, 32))
        _decode_into(whole, file, header, 96, shrink)
        stopped = _decode_into(top, file, header, 32, shrink)
        if not (stopped and top[-1].any() and np.array_equal(top[:-2], whole[: len(top) - 2])):
            return False
    return True
