"""The pass over all images that `on_error="skip"` and `max_side` need at the first opening."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lazyds.imaging.decode import BadImageError, check_image, decode_image, image_size
from lazyds.model.runs import Rows
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.zip_reading import BadMemberError
from lazyds.sources.images.sidecars import BadSidecarError, texts_of
from lazyds.threads import map_files

SHRUNK_FILE = "shrunk.bin"
# Where there are several such files, the higher bits of an offset say which it is in.
OFFSET_BITS = 44


@dataclass(frozen=True)
class DecodeOptions:
    """The options that say what becomes of each image file."""

    mode: str
    exif_orientation: bool
    skip: bool
    max_side: int | None
    quality: int

    @property
    def surveyed(self) -> bool:
        """Whether every image has been decoded by the time that its dataset is open."""
        return self.skip or self.max_side is not None


def survey_images(
    index: MemberIndex, rows: Rows, captions: Sequence[Rows], decoding: DecodeOptions, folder: Path
) -> tuple[Rows, Rows | None, dict[int, str]]:
    """Look at some of the index's images, given by their places in its order.

    Returns:
        Each image's size as it will be stored. With `max_side`, each one's offset in the file of
        shrunk images that this writes to `folder`, or -1. What is wrong with each bad one.
    """
    order = index["order"]
    sizes, shrunk, bad = index["sizes"][order], np.full(len(order), -1), {}
    if not decoding.surveyed:
        index.check(order[rows])
        # An empty file has no bytes, so no later read would come across it.
        for name in index.described(order[rows[sizes[rows] == 0][:1]]):
            check_image(b"", name=name)
        return sizes, None, {}

    def inspect(position: int) -> bytes | str | None:
        row = rows[position : position + 1]
        try:
            ((data, name),) = index.read_named(order[row])
            for members in captions if decoding.skip else ():
                texts_of(index, members[row])
            return _shrink(data, name, decoding)
        except (BadImageError, BadMemberError, BadSidecarError) as error:
            if not decoding.skip:
                raise
            return str(error)

    verb = "Checking" if decoding.max_side is None else "Shrinking"
    with (folder / SHRUNK_FILE).open("xb") as file:
        results = map_files(inspect, len(rows), f"{verb} images")
        for row, result in zip(rows.data, results, strict=True):
            if isinstance(result, str):
                bad[row] = result
            elif result is not None:
                shrunk[row], sizes[row] = file.tell(), len(result)
                file.write(result)
    return sizes, None if decoding.max_side is None else shrunk, bad


def _shrink(data: memoryview, name: str, decoding: DecodeOptions) -> bytes | None:
    """A smaller file for an image that is too large. Any other is only checked."""
    side = decoding.max_side
    if side is None or max(image_size(data, name=name)) <= side:
        check_image(data, name=name)
        return None
    image = decode_image(
        data, mode=decoding.mode, exif_orientation=decoding.exif_orientation, name=name
    )
    width, height = (max(1, round(edge * side / max(image.size))) for edge in image.size)
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    # The pixels are upright and in their mode, so the old orientation and profile must not follow.
    image.info.clear()
    stream = io.BytesIO()
    image.save(stream, "PNG" if decoding.mode == "RGBA" else "JPEG", quality=decoding.quality)
    return stream.getvalue()
