"""Which variables of a table hold images and labels, and in what form."""

import functools
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from lazyds.errors import DatasetError
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Column
from lazyds.model.table import RECORD, SAMPLE, Field, Table
from lazyds.views.windows import ENCODED_FRAMES, FRAMES_DIM

ImageLayout: TypeAlias = Literal["encoded", "chw", "hwc", "hw"]
_CHANNELS = (1, 3, 4)


def layout_of(field: Field) -> ImageLayout | None:
    """How a variable holds images, or `None` if it cannot be holding any."""
    shape = field.column.shape
    if field.column.dtype != np.uint8 or is_mask(field):
        return None
    if len(shape) == 1 and str(field.attrs.get("encoded")) == "image":
        return "encoded"
    if field.dims[:1] != (SAMPLE,) or _has_frames_dim(field):
        return None
    if len(shape) == 4 and "channel" in field.dims[1::2]:
        return "chw" if field.dims[1] == "channel" else "hwc"
    if len(shape) == 4:
        return "chw" if shape[1] in _CHANNELS else "hwc" if shape[3] in _CHANNELS else None
    return "hw" if len(shape) == 3 else None


def is_mask(field: Field) -> bool:
    """Whether a variable is marked as holding masks, as files or as ids."""
    return holds_mask_files(field) or str(field.attrs.get("is_mask")) in ("True", "1")


def holds_mask_files(field: Field) -> bool:
    is_bytes = field.column.dtype == np.uint8 and len(field.column.shape) == 1
    return is_bytes and str(field.attrs.get("encoded")) == "mask"


def _has_frames_dim(field: Field) -> bool:
    return field.dims[1:2] == (str(field.attrs.get(FRAMES_DIM)),)


def frame_of(field: Field) -> Field | None:
    """A variable like one frame of this one, if it holds windows of images."""
    shape, frame = field.column.shape, None
    if str(field.attrs.get("encoded")) == ENCODED_FRAMES:
        frame = Field(field.dims, field.column, field.attrs | {"encoded": "image"})
    elif _has_frames_dim(field):
        none = MemoryColumn(np.empty((0, *shape[2:]), field.column.dtype))
        frame = Field((field.dims[0], *field.dims[2:]), none, field.attrs)
    return frame if frame and layout_of(frame) else None


def find_image(table: Table, key: str | None = None, *, or_frames: bool = False) -> str:
    """The name of the image variable: `key`, else `image`, else the only one there is."""
    windows = [name for name, field in table.fields.items() if frame_of(field)]
    found = [name for name, field in table.fields.items() if layout_of(field)]
    if or_frames:
        found += windows
    elif key in windows or (key is None and windows and (not found or "image" in windows)):
        raise DatasetError(
            f"{windows} hold windows of several images for each sample, and this takes one. Use "
            "the dataset that they are windows of."
        )
    if key is None and ("image" in found or len(found) == 1):
        return "image" if "image" in found else found[0]
    if key is not None and key in found:
        return key
    problem = f"{key!r} holds no images" if key else "Cannot tell which variable holds the images"
    remedy = (
        f"Name one of {found}."
        if found
        else f"None of {list(table.fields)} does: scale floats to 0..255 and use astype('uint8')."
    )
    masks = [name for name, field in table.fields.items() if is_mask(field)]
    if masks and (key in masks if key else not found):
        remedy += f" {masks} count as masks, by masks= or by their attr 'is_mask' or 'encoded'."
    if masks and or_frames and key not in masks and (key or not found):
        remedy += (
            " To crop and flip other numbers with a mask, name them in masks=, and give them and "
            "the mask one list: augment={name: steps, ...}."
        )
    if not found or key:
        remedy += " If a key holds image files, such as JPEGs, name it in the source's images=."
    raise DatasetError(f"{problem}: that takes encoded files or uint8 pixels. {remedy}")


def name_of(table: Table) -> Callable[[int], str]:
    """How an error names the image in a row: by its member's or record's name, if it has one."""
    field = table.fields.get("name") or table.fields.get(RECORD)
    named = field and field.dims == (SAMPLE,) and not field.column.uses_dask
    return functools.partial(_describe, field.column if field and named else None)


def _describe(names: Column | None, row: int) -> str:
    return f"sample {row}" if names is None else f"{names.read(row, row + 1)[0]} (sample {row})"


def find_label(table: Table) -> str:
    """The name of the label variable: `label`, `labels`, or the only integer of each sample."""
    found = [
        name
        for name, each in table.fields.items()
        if each.dims[:1] == (SAMPLE,)
        and each.column.dtype.kind in "iu"
        and set(each.column.shape[1:]) <= {1}
    ]
    named: list[str] = [name for name in ("label", "labels") if name in table.fields]
    candidates = named[:1] or [name for name in found if not table.fields[name].is_coord]
    if len(candidates) == 1 and candidates[0] in found:
        return candidates[0]
    if named:
        column = table.fields[named[0]].column
        raise DatasetError(
            f"{named[0]!r} is {column.dtype} of shape {column.shape}, but labels are one integer "
            "for each sample. Convert it."
        )
    remedy = f"Rename one of {candidates}" if candidates else "Add a variable, and name it"
    raise DatasetError(
        f"Cannot tell which of {table.item_names()} holds the labels. {remedy} 'label'."
    )
