"""Masks: pictures whose values are ids, and so must never be converted, scaled or blended."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from lazyds.imaging.decode import ImageBytes, decoding_errors, load_image, upright_turn
from lazyds.imaging.png import palette_indices
from lazyds.model.column import Array

# The attrs of a ragged byte variable that holds masks' files, and of masks as (sample, y, x).
ENCODED_MASK_ATTRS: Mapping[str, Any] = MappingProxyType({"encoded": "mask"})
DECODED_MASK_ATTRS: Mapping[str, Any] = MappingProxyType({"is_mask": True})
# The attr that names an array's y and x, where it seems to lie over an image, as a depth map does.
PIXEL_DIMS = "pixel_dims"

_NPY_MAGIC = b"\x93NUMPY"
_PNG_DEPTH_AT = 24
_WHITE_IS_ZERO, _SIGNED = 0, 2
_NETPBM_MAXIMUM = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}")
_NETPBM_HEADER_BYTES = 4096


def decode_mask(data: ImageBytes, *, name: str = "a mask", exif_orientation: bool = False) -> Array:
    """The ids in an image or `.npy` file, as (y, x): uint8 up to 8 bits, then uint16, then int32.

    A palette file gives its indices. Alpha is dropped, and a colour file whose three channels are
    equal gives that one value.

    Raises:
        SourceError: It does not decode, or holds colours or fractions. The message calls it `name`.
    """
    if not exif_orientation and (indices := palette_indices(data)) is not None:
        return indices
    with decoding_errors(name, data):
        if bytes(data[: len(_NPY_MAGIC)]) == _NPY_MAGIC:
            return _saved_ids(np.load(io.BytesIO(bytes(data)), allow_pickle=False))
        image = load_image(data)
        if image.format == "TIFF":
            _check_one_page(data)
        turn = upright_turn(image) if exif_orientation else None
        ids = np.asarray(image if turn is None else image.transpose(turn))
        if image.mode in ("P", "PA"):
            return ids if ids.ndim == 2 else ids[..., 0].copy()
        return _as_stored(_one_channel(ids, image.mode), image, data)


def _check_one_page(data: ImageBytes) -> None:
    """Smaller pages are previews. Others are classes or slices, which would be lost."""
    with Image.open(io.BytesIO(bytes(data)), formats=["TIFF"]) as pages:
        size = pages.size
        with suppress(EOFError):
            pages.seek(1)
            if pages.size == size:
                raise ValueError(
                    "a mask is one plane of ids, and this TIFF has several pages. The kind 'array' "
                    "of lazyds.Samples reads them all, and the adapters' masks= moves them"
                )


def _saved_ids(ids: Array) -> Array:
    if ids.ndim != 2 or ids.dtype.kind not in "biu" or not ids.size:
        raise ValueError(
            f"a mask holds one whole number for each pixel, and this array is {ids.dtype} of shape "
            f"{ids.shape}"
        )
    dtype = next((each for each in ("u1", "u2") if np.can_cast(ids.dtype, each)), "i4")
    if ((narrowed := ids.astype(dtype, order="C")) != ids).any():
        raise ValueError("its ids do not fit in 32 bits")
    return narrowed


def _one_channel(pixels: Array, mode: str) -> Array:
    if mode == "F":
        raise ValueError("a mask holds whole numbers, and its samples are floating")
    if pixels.ndim == 2:
        return pixels
    is_grey = mode.startswith("RGB") and (pixels[..., 1:3] == pixels[..., :1]).all()
    if not (is_grey or mode == "LA"):
        raise ValueError(
            "a mask holds one id for each pixel, and this file holds colours. Save the ids as a "
            "palette or grey PNG, as Pillow's quantize(palette=) makes from your colours"
        )
    ids = pixels[..., 0].copy()
    if mode.endswith("A") and np.ptp(pixels[..., -1]) and not np.ptp(ids):
        raise ValueError(
            "it is of one colour, and its shapes are only in its transparency. Save that as a grey "
            "PNG, as Pillow's getchannel('A') gives it"
        )
    return ids


def _as_stored(ids: Array, image: Image.Image, data: ImageBytes) -> Array:
    """Undo what Pillow does to show grey values: it stretches them to white, and may invert."""
    tags = getattr(image, "tag_v2", {})
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    if image.mode == "1":
        # Pillow's true is the byte 255. A PBM file's ones are black.
        is_white: Array = ids.view(np.uint8) > 0
        return (~is_white if is_inverted or image.format == "PPM" else is_white).view(np.uint8)
    most = _stored_maximum(image, data)
    if image.format == "TIFF":
        # Pillow takes all bytes for unsigned, and all 32-bit numbers for signed.
        is_signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == _SIGNED
        if is_signed and ids.dtype == np.uint8:
            return ids.view(np.int8).astype(np.int32)
        if not is_signed and ids.dtype.kind == "i" and ids.min() < 0:
            raise ValueError("its ids do not fit in 32 bits with a sign")
    if ids.dtype == np.uint8:
        if most > 255:
            raise ValueError("it has several channels of 16 bits. Save the ids as a grey PNG")
        ids = 255 - ids if is_inverted else ids
        return ids if most == 255 else np.rint(ids * (most / 255)).astype(np.uint8)
    if image.format == "PPM":
        return np.rint(ids * (most / 65535)).astype(np.uint16)
    return ids.astype(ids.dtype.newbyteorder("="), copy=False)


def _stored_maximum(image: Image.Image, data: ImageBytes) -> int:
    """The largest value that the file could hold."""
    if image.format == "PNG":
        return (1 << int(data[_PNG_DEPTH_AT])) - 1
    if image.format == "TIFF":
        return (1 << int(getattr(image, "tag_v2", {})[ExifTags.Base.BitsPerSample][0])) - 1
    if image.format == "PPM":
        if not (header := _NETPBM_MAXIMUM.match(bytes(data[:_NETPBM_HEADER_BYTES]))):
            raise ValueError("its header does not say what its largest value is")
        return int(header[1])
    return 255


def resample_mask(mask: Array, box: tuple[float, float, float, float], size: int) -> Array:
    """A region of the last two axes at `size` by `size`, by the value under each pixel's centre.

    Args:
        box: The region's top, left, height and width, in pixels and fractions of them.
    """
    top, left, height, width = box
    halves = np.arange(1, 2 * size, 2)
    # Dividing last keeps a centre that lies on an edge exactly there.
    rows = (top + halves * height / (2 * size)).astype(np.intp)
    columns = (left + halves * width / (2 * size)).astype(np.intp)
    return mask.take(rows, axis=-2).take(columns, axis=-1)


def square_mask(mask: Array, size: int) -> Array:
    """The central square, resized: the geometry that `square` gives an image."""
    height, width = mask.shape[-2:]
    side = min(height, width)
    top, left = round((height - side) / 2), round((width - side) / 2)
    return resample_mask(mask, (top, left, side, side), size)
