"""From an image file's bytes to 8-bit pixels."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from lazyds.errors import SourceError
from lazyds.imaging.tiff import TIFF_MAGIC, check_tiff, why_unidentified
from lazyds.progress import printable

ImageBytes: TypeAlias = bytes | memoryview | NDArray[Any]
# Just under the size at which Pillow itself refuses, so that its setting can stay as it is.
MAX_PIXELS = 175_000_000
CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
# Pillow knows more, and hands some of those, such as EPS, to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(
    data: ImageBytes, *, mode: str = "RGB", exif_orientation: bool = False, name: str = "an image"
) -> Image.Image:
    """An image file's first frame, fully loaded, in `mode`. The bytes tell the format.

    Alpha is dropped, not blended, unless `mode` has it. Deeper samples keep their top 8 bits.

    Raises:
        SourceError: It does not decode. The message calls it `name`.
    """
    with decoding_errors(name, data):
        image = _eight_bit(loaded := load_image(data))
        turn = upright_turn(loaded) if exif_orientation else None
        if image.mode == "P" and "transparency" in image.info:
            # The same colours, without Pillow's warning about the lost transparency.
            image = image.convert("RGBA")
        if image.mode != mode:
            image = image.convert(mode)
        return image if turn is None else image.transpose(turn)


@dataclass(frozen=True)
class ImageDecoder:
    """How the image files of a variable are to be decoded. Its attrs say so."""

    mode: str
    exif_orientation: bool

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> Self:
        return cls(str(attrs.get("mode", "RGB")), bool(attrs.get("exif_orientation")))

    def attrs(self) -> dict[str, Any]:
        """The attrs that mark a ragged byte variable as image files."""
        return {"encoded": "image", "mode": self.mode, "exif_orientation": self.exif_orientation}

    def decode(self, data: ImageBytes, name: Callable[[int], str], row: int) -> Image.Image:
        """`decode_image`, which asks for the name only on failure: that may be a remote read."""
        mode, upright = self.mode, self.exif_orientation
        with suppress(SourceError):
            return decode_image(data, mode=mode, exif_orientation=upright)
        return decode_image(data, mode=mode, exif_orientation=upright, name=name(row))


def check_image(data: ImageBytes, *, name: str = "an image") -> None:
    """Raise what `decode_image` would. A JPEG is read to its end, but gives few pixels."""
    with decoding_errors(name, data):
        image = _eight_bit(load_image(data, reduced=True))
        if image.mode not in {*CHANNELS, "P"}:
            image.convert("RGB")


def image_size(data: ImageBytes, *, name: str = "an image") -> tuple[int, int]:
    """An image's stored width and height, from its header."""
    with decoding_errors(name, data):
        return _open(io.BytesIO(_buffer(data))).size


def size_and_turn(
    data: ImageBytes, *, name: str = "an image"
) -> tuple[tuple[int, int], Image.Transpose | None]:
    """`image_size`, and the turn that `exif_orientation` gives the image."""
    with decoding_errors(name, data):
        image = _open(io.BytesIO(_buffer(data)))
        # Pillow turns a TIFF by itself, and would decode a whole PNG in search of EXIF data.
        is_plain = image.format == "TIFF" or (image.format == "PNG" and not _has_exif(image, data))
        return image.size, None if is_plain else upright_turn(image)


def _has_exif(png: Image.Image, data: ImageBytes) -> bool:
    names = {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"}
    return bool(names & png.info.keys()) or b"eXIf" in bytes(data)


class _Strict(io.BytesIO):
    """Raises at its end once armed, where Pillow would make up the rest of the image."""

    armed = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.armed and size and not data:
            raise ValueError("image file is truncated")
        return data


def _buffer(data: ImageBytes) -> bytes | memoryview:
    return np.ascontiguousarray(data).data if isinstance(data, np.ndarray) else data


def _open(stream: io.BytesIO) -> Image.Image:
    check_tiff(stream)
    image = Image.open(stream, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def load_image(data: ImageBytes, *, reduced: bool = False) -> Image.Image:
    """An image file's first frame, in the mode that Pillow gives it."""
    # Many training scripts set this flag. What a cache holds must not depend on it.
    kind = _Strict if ImageFile.LOAD_TRUNCATED_IMAGES else io.BytesIO
    image = _open(stream := kind(_buffer(data)))
    if reduced:
        image.draft("L", (1, 1))
    if isinstance(stream, _Strict):
        stream.armed = image.format in {"JPEG", "MPO", "PNG", "BMP", "GIF"}
    image.load()
    return image


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow clips deep grey samples at 255, which turns them nearly all white."""
    if image.mode[0] not in "IF":
        return image
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("its samples are signed, 32-bit or floating, so white has no set value")
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    return Image.fromarray((np.asarray(image) >> (bits - 8)).astype(np.uint8))


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    """What the image's EXIF orientation asks for."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        # Damaged EXIF names no orientation, and the pixels are sound all the same.
        return None


class BadImageError(SourceError):
    """An image does not decode, as opposed to its file being missing or changed."""


@contextmanager
def decoding_errors(name: str, data: ImageBytes) -> Iterator[None]:
    """Make whatever decoding raises a `BadImageError` that names the file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        # Pillow's readers raise whatever a damaged file happens to trip.
        if isinstance(error, Image.DecompressionBombError):
            most = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
            cause = f"it has more than {most:,} pixels, which is the limit"
        elif isinstance(error, UnidentifiedImageError) and bytes(data[:4]) in TIFF_MAGIC:
            cause = why_unidentified(io.BytesIO(_buffer(data)))
        elif isinstance(error, UnidentifiedImageError):
            known = f"its bytes are none of {', '.join(FORMATS)}"
            cause = known if len(data) else "the file is empty"
        else:
            cause = str(error) or type(error).__name__
        raise BadImageError(
            f"Cannot decode {printable(name)}: {cause}. Replace it, or leave it out with "
            'lazyds.select, or in an archive with on_error="skip".'
        ) from error
