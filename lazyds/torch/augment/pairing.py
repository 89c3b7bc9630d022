"""Which images each mask goes with, and a warning for what looks like a mask but is not one."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from lazyds.errors import DatasetError, warn
from lazyds.imaging.fields import frame_of, is_mask, layout_of
from lazyds.imaging.mask_fields import (
    MaskReader,
    find_masks,
    marked_pixel_dims,
    mask_form,
    pixel_axes,
    pixel_dims,
)
from lazyds.model.table import Table
from lazyds.torch.augment.geometry import Geometry
from lazyds.torch.augment.masks import MaskPipeline
from lazyds.torch.augment.steps import Augmentation, Normalize, Resizing

_MASK_NAME = re.compile(
    r"mask|seg|label|annot|trimap|depth|dispar|flow|(?<![a-z])gt(?![a-z])", re.IGNORECASE
)
# Where sizes cannot be compared, this tells a table of boxes or points from a mask.
_MOST_COLUMNS = 8

Steps: TypeAlias = Mapping[str, Sequence[Augmentation]]


def mask_pipelines(table: Table, steps: Steps) -> dict[str, MaskPipeline]:
    """A pipeline for each mask, given the checked steps of the variables that have any."""
    masks = find_masks(table)
    images = [name for name, each in table.fields.items() if layout_of(frame_of(each) or each)]
    moves = {name: Geometry(steps.get(name, ())).steps for name in images}
    moved = [name for name in images if moves[name]]
    pipelines: dict[str, MaskPipeline] = {}
    for name in masks:
        if name in steps:
            geometry = Geometry(steps[name])
            partners = [each for each in moved if moves[each] == geometry.steps]
            if geometry.steps and not partners:
                # Without an image, arrays that move alike must fit the first of them.
                partners = [n for n, p in pipelines.items() if p.geometry.steps == geometry.steps]
        elif len({moves[each] for each in moved}) > 1:
            raise DatasetError(
                f"{moved} are cropped or flipped in different ways, so the mask {name!r} cannot "
                f"follow them all. Give it the list of its image too: augment={{..., {name!r}: "
                "[...]}."
            )
        else:
            geometry = Geometry(moves[moved[0]] if moved else ())
            partners = moved or (["image"] if "image" in images else images)
        dims = pixel_dims(table.fields[partners[0]]) if partners else {}
        pipelines[name] = MaskPipeline(MaskReader(table, name, dims), geometry, partners)
    return pipelines


def warn_of_unnamed_masks(table: Table, steps: Steps) -> None:
    """Warn of variables that look like masks, and that these steps leave behind or blend."""
    moved = [n for n in steps if Geometry(steps[n]).steps and not is_mask(table.fields[n])]
    for name, field in table.fields.items():
        images = [each for each in moved if each != name]
        if is_mask(field) or not any(_looks_like_mask(table, name, each) for each in images):
            continue
        if name not in steps:
            fault = f"{images[0]!r} is cropped or flipped while {name!r} stays as it is"
        elif _MASK_NAME.search(name) and any(
            isinstance(step, Resizing | Normalize) for step in steps[name]
        ):
            fault = f"{name!r} is resized or normalised as an image, which changes its ids"
        else:
            continue
        warn(
            f"{name!r} looks like a mask, but {fault}. Pass masks=[{name!r}] to move it with its "
            "image and keep its values, or masks=[] if it is no mask."
        )


def _looks_like_mask(table: Table, name: str, image: str) -> bool:
    """Whether it lies over the image, by its source's word, its name or its size."""
    field, form, is_named = table.fields[name], mask_form(table, name), _MASK_NAME.search(name)
    if form and marked_pixel_dims(field):
        return True
    if form == "rows":
        return bool(is_named) and field.column.shape[1] > _MOST_COLUMNS
    if form != "arrays":
        return form in ("files", "frames") and bool(is_named)
    dims, shape = pixel_dims(table.fields[image]), field.column.shape
    size = tuple(shape[axis] for axis in pixel_axes(field, dims))
    if not dims:
        return bool(is_named) and min(size) > _MOST_COLUMNS
    steps = shape[1] if frame_of(table.fields[image]) and len(shape) > 3 else 1
    is_plane = math.prod(shape[1:]) == steps * math.prod(size)
    return size == tuple(dims.values()) and (is_plane or bool(is_named))
