"""The TIFFs that Pillow cannot give as a picture, which it may not say."""

import io
from contextlib import suppress
from typing import Any

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_ALPHAS = ((1,), (2,))
_UNCOMPRESSED, _BAND_BY_BAND = 1, 2
_TAGS = (
    *(Tag.ImageWidth, Tag.StripOffsets, Tag.TileOffsets, Tag.Compression, Tag.PlanarConfiguration),
    *(Tag.SamplesPerPixel, Tag.BitsPerSample, Tag.ExtraSamples, Tag.PhotometricInterpretation),
)
_AS_ARRAY = "lazyds.Samples reads its stored values, with kinds={'image': 'array'}"


def check_tiff(stream: io.BytesIO) -> None:
    """Raise `ValueError` for a TIFF whose bands Pillow would drop or garble. Other files pass."""
    if not (tags := _first_tags(stream)):
        return
    bands, bits = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.BitsPerSample, (1,))[0]
    colours = tags.get(Tag.PhotometricInterpretation)
    has_alpha = bands == 2 and tags.get(Tag.ExtraSamples) in _ALPHAS
    if colours in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) and bands > 1 and not has_alpha:
        raise ValueError(f"it is a TIFF of {bands} bands that are not colours. {_AS_ARRAY}")
    # Pillow's own reader of such planes takes every sample for a plain byte, or a plain bit.
    is_plain = bits in (1, 8) and colours != _WHITE_IS_ZERO
    is_planar = tags.get(Tag.PlanarConfiguration) == _BAND_BY_BAND
    if is_planar and tags.get(Tag.Compression, _UNCOMPRESSED) == _UNCOMPRESSED and not is_plain:
        raise ValueError(
            f"it is an uncompressed planar TIFF of {bits} bits, which Pillow misreads. {_AS_ARRAY}"
        )


def why_unidentified(stream: io.BytesIO) -> str:
    """The cause, for a file that starts as a TIFF and that Pillow does not open."""
    tags = _first_tags(stream)
    if Tag.ImageWidth not in tags or not {Tag.StripOffsets, Tag.TileOffsets} & tags.keys():
        return "it is a TIFF that is damaged or cut short"
    bands, bits = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.BitsPerSample, (1,))[0]
    return (
        f"it is a TIFF whose kind of samples Pillow does not read (bands: {bands}, bits: {bits}, "
        f"compression: {tags.get(Tag.Compression, _UNCOMPRESSED)}). {_AS_ARRAY}"
    )


def _first_tags(stream: io.BytesIO) -> dict[int, Any]:
    """The tags that describe the first page, if it is a TIFF and they can be read."""
    header = stream.read(16)
    try:
        # What is wrong with a damaged one is for the decoder to say.
        with suppress(Exception):
            if header.startswith(TIFF_MAGIC):
                tags = ImageFileDirectory_v2(header if header[2:3] == b"+" else header[:8])
                stream.seek(tags.next)
                tags.load(stream)
                return {tag: tags[tag] for tag in _TAGS if tag in tags}
        return {}
    finally:
        stream.seek(0)
