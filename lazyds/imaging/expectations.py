"""Checking a dataset's resolution and labels, for `lazyds info --resolution` and `--classes`."""

import xarray as xr

from lazyds.convert.dataset import from_dataset
from lazyds.errors import DatasetError
from lazyds.imaging.fields import find_image, find_label, layout_of
from lazyds.model.table import Table


def check_images(
    ds: xr.Dataset, *, resolution: int | None = None, classes: int | None = None
) -> list[str]:
    """The ways in which a dataset is not as expected. No pixel is read.

    Args:
        resolution: The side that the images must have. This reads only metadata.
        classes: Labels must lie from 0 to one below this. This reads the labels.
    """
    table, problems = from_dataset(ds), []
    for check, expected in ((_resolution_problem, resolution), (_label_problem, classes)):
        try:
            if expected is not None and (problem := check(table, expected)):
                problems.append(problem)
        except DatasetError as error:
            problems.append(str(error))
    return problems


def _resolution_problem(table: Table, resolution: int) -> str | None:
    name = find_image(table)
    layout, shape = layout_of(table.fields[name]), table.fields[name].column.shape
    if layout == "encoded":
        return f"{name!r} holds image files of any size, not {resolution}x{resolution} pixels."
    height, width = shape[2:] if layout == "chw" else shape[1:3]
    if height == width == resolution:
        return None
    return f"{name!r} is {width}x{height} pixels, not {resolution}x{resolution}."


def _label_problem(table: Table, classes: int) -> str | None:
    name = find_label(table)
    lows, highs, outside = [], [], 0
    for _, labels in table.fields[name].column.slabs():
        lows.append(int(labels.min()))
        highs.append(int(labels.max()))
        outside += int(((labels < 0) | (labels >= classes)).sum())
    if not outside:
        return None
    return (
        f"{name!r} runs from {min(lows)} to {max(highs)}: {outside} of its {len(table)} values "
        f"are not from 0 to {classes - 1}."
    )
