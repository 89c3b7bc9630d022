"""Which variables of a table hold images, and in what form."""

import functools
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from lazyds.errors import DatasetError
from lazyds.model.column import Column
from lazyds.model.table import SAMPLE, Field, Table

Layout: TypeAlias = Literal["encoded", "chw", "hwc", "hw"]
_CHANNELS = (1, 3, 4)


def layout_of(field: Field) -> Layout | None:
    """How a variable holds images, or `None` if it cannot be holding any."""
    shape = field.column.shape
    if field.column.dtype != np.uint8:
        return None
    if len(shape) == 1 and str(field.attrs.get("encoded")) == "image":
        return "encoded"
    if field.dims[:1] != (SAMPLE,):
        return None
    if len(shape) == 4 and "channel" in field.dims[1::2]:
        return "chw" if field.dims[1] == "channel" else "hwc"
    if len(shape) == 4:
        return "chw" if shape[1] in _CHANNELS else "hwc" if shape[3] in _CHANNELS else None
    return "hw" if len(shape) == 3 else None


def find_image(table: Table, key: str | None = None) -> str:
    """The name of the image variable: `key`, else `image`, else the only one there is."""
    found = [name for name, field in table.fields.items() if layout_of(field)]
    if key is None and ("image" in found or len(found) == 1):
        return "image" if "image" in found else found[0]
    if key is not None and key in found:
        return key
    problem = (
        "Cannot tell which variable holds the images"
        if key is None
        else (f"{key!r} holds no images")
    )
    remedy = (
        f"Name one of {found}."
        if found
        else f"None of {list(table.fields)} does: scale floats to 0..255 and use astype('uint8')."
    )
    raise DatasetError(f"{problem}: that takes encoded files or uint8 pixels. {remedy}")


def name_of(table: Table) -> Callable[[int], str]:
    """How an error names the image in a row: by its member's name, where the table has that."""
    field = table.fields.get("name")
    named = field and field.dims == (SAMPLE,) and not field.column.uses_dask
    return functools.partial(_describe, field.column if field and named else None)


def _describe(names: Column | None, row: int) -> str:
    return f"sample {row}" if names is None else f"{names.read(row, row + 1)[0]} (sample {row})"
