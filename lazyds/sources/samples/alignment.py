"""Whether a sample's masks and arrays lie over its image, pixel for pixel."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from PIL.Image import Transpose

from lazyds.errors import SourceError
from lazyds.imaging.decode import BadImageError, size_and_turn
from lazyds.imaging.masks import decode_mask
from lazyds.model.column import Array
from lazyds.model.runs import Rows
from lazyds.progress import printable
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.zip_reading import BadMemberError
from lazyds.sources.samples.contents import is_npy

_PROBED_SAMPLES = 32
# An array with a side this short is a table of boxes or points.
_MOST_COLUMNS = 8
_SIDEWAYS = (Transpose.ROTATE_90, Transpose.ROTATE_270, Transpose.TRANSPOSE, Transpose.TRANSVERSE)


def decode_aligned_masks(
    index: MemberIndex, masks: Rows, images: Sequence[Rows], exif_orientation: bool | None
) -> Iterator[Array]:
    """Each mask's ids, or an error if it does not lie over its image.

    `images` has the members of each field that could be that image.
    """
    files = [index.read_named(members) for members in (masks, *images)]
    for (data, name), *pictures in zip(*files, strict=True):
        mask = decode_mask(data, name=name, exif_orientation=bool(exif_orientation))
        _check_fit(mask, name, pictures, exif_orientation)
        yield mask


def _check_fit(
    mask: Array, name: str, images: Sequence[tuple[memoryview, str]], exif_orientation: bool | None
) -> None:
    """A mask must be as large as one of these images, if there are any."""
    size, sizes, hint = mask.shape[::-1], [], ""
    for data, image in images:
        stored, turn = size_and_turn(data, name=image)
        upright = stored[::-1] if turn in _SIDEWAYS else stored
        sizes.append(upright if exif_orientation else stored)
        if turn is not None and exif_orientation is None and size == upright:
            raise SourceError(
                f"The EXIF data of {printable(image)} says to turn it, and its mask "
                f"{printable(name)} may have been drawn before or after that. Pass "
                "exif_orientation=True if masks fit the images as a photo viewer shows them, or "
                "False if they fit the stored pixels. lazyds.show draws one over the other."
            )
        if size != sizes[-1] and size in (stored, upright):
            hint = f" With exif_orientation={not exif_orientation} they would."
    if sizes and size not in sizes:
        raise BadMemberError(
            f"The mask {printable(name)} is {size[0]}x{size[1]} pixels, but its image "
            f"{printable(images[0][1])} is {sizes[0][0]}x{sizes[0][1]}, so their pixels do not "
            f"correspond.{hint} Save them at one size, or leave the sample out with "
            'on_error="skip".'
        )


def probe_orientation(index: MemberIndex, masks: Rows, images: Sequence[Rows]) -> None:
    """Raise if one of a few samples needs `exif_orientation`. The adapters would not notice."""
    for row in np.unique(np.linspace(0, len(masks) - 1, _PROBED_SAMPLES).astype(np.int64)):
        own = [members[row : row + 1] for members in images]
        with suppress(BadImageError, BadMemberError):
            files = (file for members in own for file in index.read_named(members))
            if any(size_and_turn(data)[1] is not None for data, _ in files):
                next(decode_aligned_masks(index, masks[row : row + 1], own, None))


def pixel_axis(index: MemberIndex, picture: Rows, shape: Sequence[int]) -> int | None:
    """The y axis of an array whose y and x have the proportions of this image or mask, if any."""
    with suppress(BadImageError, BadMemberError):
        (data,) = index.read_each(picture)
        width, height = decode_mask(data).shape[::-1] if is_npy(data) else size_and_turn(data)[0]
        sides = list(enumerate(itertools.pairwise(shape)))[::-1]
        equal = [axis for axis, each in sides if each in ((height, width), (width, height))]
        scaled = [a for a, (y, x) in sides if y * width == x * height and min(y, x) > _MOST_COLUMNS]
        return next(iter(equal + scaled), None)
    return None
