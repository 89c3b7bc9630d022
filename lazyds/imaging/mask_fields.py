"""Which variables of a table hold masks, and their ids in whichever form they are stored."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyds.errors import DatasetError, SourceError
from lazyds.imaging.fields import frame_of, is_mask, layout_of
from lazyds.imaging.frame_files import holds_frame_files, split_frames
from lazyds.imaging.masks import DECODED_MASK_ATTRS, PIXEL_DIMS, decode_mask
from lazyds.model.batches import Batch
from lazyds.model.column import Array
from lazyds.model.table import Field, Table
from lazyds.threads import map_with_idle_threads
from lazyds.views.windows import FRAME_PAD, FRAME_VALID

# A file for each sample; a file for each step of a window; arrays of one height and width; or one
# array for each sample, which is ragged since its height varies.
MaskForm: TypeAlias = Literal["files", "frames", "arrays", "rows"]
# Heights and widths as (sample, frame, 2).
Sizes: TypeAlias = NDArray[np.int64]


def mask_form(table: Table, name: str) -> MaskForm | None:
    """How a variable would hold masks, or `None` if it cannot."""
    field = table.fields[name]
    rank, is_ragged = len(field.column.shape), bool(table.ragged_dim(name))
    if is_ragged and rank == 1 and field.column.dtype == np.uint8:
        if holds_frame_files(field):
            return "frames"
        return "files" if str(field.attrs.get("encoded")) in ("image", "mask") else None
    if field.column.dtype.kind not in "biuf" or name not in table.item_names():
        return None
    return "arrays" if rank > 2 else "rows" if is_ragged and rank == 2 else None


def find_masks(table: Table) -> list[str]:
    """The variables that are marked as masks. xarray also hands the mark on to, say, their sums."""
    return [name for name, each in table.fields.items() if is_mask(each) and mask_form(table, name)]


def checked_masks(table: Table, names: Sequence[str] | None) -> list[str]:
    """What a user gave as `masks=`, if those variables can be masks."""
    if isinstance(names, Mapping | bool):
        raise TypeError(f"masks takes a list of variables' names, not {names!r}.")
    found = [] if names is None else [names] if isinstance(names, str) else list(names)
    for name, field in table.only(found).fields.items():
        if not mask_form(table, name):
            raise DatasetError(
                f"{name!r} is {field.column.dtype} on {field.dims}, which cannot be masks: those "
                "are numbers with a height and a width, or image files. If it holds files, such "
                "as PNGs, name it in the source's images= too."
            )
    return found


def marked_as_masks(table: Table, names: Sequence[str]) -> Table:
    """The table with those of `names` that it has marked as masks, and so as no images."""
    fields = {
        name: replace(field, attrs={**field.attrs, **DECODED_MASK_ATTRS})
        if name in names
        else field
        for name, field in table.fields.items()
    }
    return replace(table, fields=fields)


def pixel_dims(field: Field) -> dict[str, int]:
    """The sizes of the y and x of a variable of decoded images by their names, or else nothing."""
    frame = frame_of(field) or field
    if (layout := layout_of(frame)) in (None, "encoded"):
        return {}
    at = slice(-3, -1) if layout == "hwc" else slice(-2, None)
    return dict(zip(frame.dims[at], frame.column.shape[at], strict=True))


class MaskReader:
    """The ids of one variable's masks in a batch. It holds no data.

    Args:
        image_dims: `pixel_dims` of the masks' images, which helps to find the masks' y and x.

    Attributes:
        axes: Where y and x are stored, in the form "arrays".
    """

    def __init__(self, table: Table, name: str, image_dims: Mapping[str, int]) -> None:
        field = table.fields[name]
        self.name, self.attrs, self.form = name, field.attrs, mask_form(table, name)
        self.axes = pixel_axes(field, image_dims) if self.form == "arrays" else (-2, -1)

    def read(self, batch: Batch, describe: Callable[[int], str]) -> Array | list[list[Array]]:
        """One array that ends in y and x, or each sample's frames as (y, x) arrays of one dtype."""
        if self.form == "arrays":
            return np.moveaxis(batch.values[self.name], self.axes, (-2, -1))
        if self.form == "rows":
            return [[piece] for piece in batch.pieces(self.name)]
        if self.form == "frames":
            files = split_frames(batch, self.name, self.attrs)
        else:
            files = [[piece] for piece in batch.pieces(self.name)]
        masks = map_with_idle_threads(
            lambda at: [self._decode(file, describe, at) for file in files[at]], len(files)
        )
        if self.form == "frames" and FRAME_VALID in self.attrs:
            for at, step in np.argwhere(~batch.values[self.attrs[FRAME_VALID]]).tolist():
                masks[at][step] = np.full_like(masks[at][step], self.attrs[FRAME_PAD])
        # Writers choose each file's depth by its largest id, and torch stacks only equal dtypes.
        dtype = np.result_type(np.uint8, *{mask.dtype for own in masks for mask in own})
        return [[mask.astype(dtype, copy=False) for mask in own] for own in masks]

    def _decode(self, file: Array, describe: Callable[[int], str], at: int) -> Array:
        upright = bool(self.attrs.get("exif_orientation"))
        # The name is asked for only on failure: that may be a remote read.
        with suppress(SourceError):
            return decode_mask(file, exif_orientation=upright)
        return decode_mask(file, exif_orientation=upright, name=f"{self.name!r} of {describe(at)}")


def marked_pixel_dims(field: Field) -> list[str]:
    """The y and x that a source found in an array, if the array still has them."""
    names = field.attrs.get(PIXEL_DIMS)
    is_sound = isinstance(names, list) and len(names) == 2 and all(n in field.dims for n in names)
    return list(names or ()) if is_sound else []


def pixel_axes(field: Field, image_dims: Mapping[str, int]) -> tuple[int, int]:
    """Where an array has its y and x: by their names, else last, or before channels."""
    dims, shape = field.dims, field.column.shape
    for names in (marked_pixel_dims(field), list(image_dims), ["y", "x"]):
        if names and set(names) <= set(dims[1:]):
            return dims.index(names[0]), dims.index(names[1])
    if size := tuple(image_dims.values()):
        ends_in_channels = shape[-2:] != size and shape[-3:-1] == size
    else:
        # A last axis that is this short beside both of the others holds bands, not columns.
        side = min(shape[-3:-1]) if dims[-3:-2] != ("channel",) else 0
        ends_in_channels = shape[-1] < min(side, 5) or 2 * shape[-1] < side
    return (-3, -2) if len(dims) > 3 and (ends_in_channels or dims[-1] == "channel") else (-2, -1)


def sizes_of(masks: Array | list[list[Array]], samples: int) -> Sizes:
    """The sizes of what `MaskReader.read` gave."""
    if isinstance(masks, np.ndarray):
        return np.tile(masks.shape[-2:], (samples, 1, 1))
    return np.array([[mask.shape for mask in own] for own in masks], np.int64)


def check_sizes(
    name: str, sizes: Sizes, images: Mapping[str, Sizes], describe: Callable[[int], str]
) -> None:
    """Refuse a sample whose mask has the size of none of these images."""
    if not images or not len(sizes):
        return
    pairs = {}
    for image, theirs in images.items():
        # Windows of one length go step by step. Otherwise each frame has to fit every other.
        in_step = sizes.shape[1] == theirs.shape[1]
        pairs[image] = np.broadcast_arrays(
            sizes[:, :, None], theirs[:, :, None] if in_step else theirs[:, None]
        )
    differ = {image: (ours != theirs).any(-1) for image, (ours, theirs) in pairs.items()}
    wrong = np.logical_and.reduce([each.any((1, 2)) for each in differ.values()])
    if wrong.any():
        at, image = int(wrong.argmax()), next(iter(images))
        ours, theirs = (each[at][differ[image][at]][0].tolist() for each in pairs[image])
        cause = ""
        if ours == theirs[::-1]:
            cause = " One of them may be transposed, or turned by its EXIF orientation."
        raise DatasetError(
            f"In {describe(at)}, the mask {name!r} is {ours[1]}x{ours[0]} pixels and its image "
            f"{image!r} is {theirs[1]}x{theirs[0]}, so they cannot be laid over each other.{cause} "
            "Store both at one size, or leave the sample out with lazyds.select."
        )
