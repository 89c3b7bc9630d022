"""Fields of numbers as flat panels to draw: one for each sample, channel and step."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyds.errors import DatasetError
from lazyds.imaging.fields import layout_of
from lazyds.imaging.frame_files import holds_frame_files
from lazyds.imaging.mask_fields import find_masks, pixel_axes
from lazyds.model.runs import Rows
from lazyds.model.table import SAMPLE, Field, Table

_STEP = re.compile(r"(.+_)?step|t|time")
_IMAGE_NAME = re.compile("image|img|rgb", re.IGNORECASE)
# More than a cell of the figure has pixels for.
_MOST_SIDE = 768


@dataclass(eq=False)
class Scale:
    """The range of the values in the panels that share a colour bar."""

    label: str
    low: float = math.inf
    high: float = -math.inf

    def limits(self) -> tuple[float, float]:
        if self.low < self.high:
            return self.low, self.high
        middle = self.low if self.low == self.high else 0.5
        return middle - max(0.5, abs(middle) / 2), middle + max(0.5, abs(middle) / 2)


@dataclass(frozen=True)
class Panel:
    """A `(y, x)` field or a `(y, x, 3)` picture, in which what is missing is NaN."""

    values: NDArray[np.float64]
    scale: Scale


def find_drawn(table: Table, key: str | None) -> str:
    """The variable to draw: `key`, else `image`, else the only images, else the only field."""
    masks = find_masks(table)
    others = {name: each for name, each in table.fields.items() if name not in masks}
    images = [name for name, f in others.items() if is_plain_image(f) or holds_frame_files(f)]
    fields = [name for name, each in others.items() if _is_field(each) and name not in images]
    if key is None:
        floats = [name for name in fields if table.fields[name].column.dtype.kind == "f"]
        found = ["image"] if "image" in images + fields else images or floats or fields or masks
        key = found[0] if len(found) == 1 else None
    drawable = images + fields + masks
    if key is not None and key in drawable:
        return key
    problem = f"{key!r} holds no images" if key else "Cannot tell which variable holds the images"
    remedy = f"Name one of {drawable} with key=." if drawable else "None does."
    raise DatasetError(
        f"{problem}: show draws encoded files, and real numbers with two to four dimensions after "
        f"'sample'. {remedy}"
    )


def is_plain_image(field: Field) -> bool:
    """Whether a variable has one picture for each sample, which needs no scale."""
    if (layout := layout_of(field)) not in ("chw", "hwc"):
        return layout is not None
    channels = field.column.shape[1 if layout == "chw" else 3]
    return channels in (1, 3, 4) and not is_step(field.dims[1])


def is_step(dim: str) -> bool:
    """Whether a dimension counts the steps of a sample, going by its name."""
    return bool(_STEP.fullmatch(dim))


def _is_field(field: Field) -> bool:
    shape = field.column.shape
    fits = field.dims[:1] == (SAMPLE,) and 3 <= len(shape) <= 5 and all(shape[1:])
    return fits and field.column.dtype.kind in "fiub"


class PanelReader:
    """One variable's panels. Those of a channel share a scale, over all samples and steps.

    Attributes:
        steps: The caption of each step.
        channels: The caption of each channel. Three that are drawn as colour count as one.
        size: The height and width of a panel, as stored.
    """

    def __init__(self, table: Table, key: str) -> None:
        self.field = field = table.fields[key]
        dims, shape = field.dims[1:], field.column.shape[1:]
        axes = list(range(len(dims)))
        has_steps = len(dims) == 4 or (len(dims) == 3 and is_step(dims[0]))
        step = axes.pop(0) if has_steps else None
        channel = None
        if len(axes) == 3:
            plane = {field.dims[axis] for axis in pixel_axes(field, {})}
            channel = next(axis for axis in axes if dims[axis] not in plane)
            axes.remove(channel)
        self._order = [axis for axis in (channel, step, *axes) if axis is not None]
        self._shape = [1 if axis is None else shape[axis] for axis in (channel, step, *axes)]
        self.size = tuple(self._shape[2:])
        self._is_colour = (
            channel is not None
            and shape[channel] == 3
            and dims[channel] not in table.fields
            and bool(dims[channel] == "channel" or _IMAGE_NAME.search(key))
        )
        self.steps, self.channels = (
            [""] if axis is None else captions_along(table, dims[axis], shape[axis])
            for axis in (step, None if self._is_colour else channel)
        )
        units = f" ({field.attrs['units']})" if "units" in field.attrs else ""
        self._scales = [Scale(f"{key}{units} {each}".strip()) for each in self.channels]

    def take(self, rows: Rows) -> list[Panel]:
        """The panels by sample, channel and step. Samples are read singly: one may be large."""
        panels = [panel for row in rows.tolist() for panel in self._panels(row)]
        scale, white = self._scales[0], 1 if self.field.column.dtype.kind in "fb" else 255
        if self._is_colour and scale.low >= 0 and scale.high <= white:
            # Pixels in the usual range are shown as they are.
            scale.low, scale.high = 0, white
        return panels

    def _panels(self, row: int) -> Iterator[Panel]:
        sample = self.field.column.take(np.array([row]))[0]
        sample = sample.transpose(self._order).reshape(self._shape)
        if self._is_colour:
            sample = np.moveaxis(sample, 0, -1)[None]
        stride = math.ceil(max(self._shape[2:]) / _MOST_SIDE)
        for channel, step in np.ndindex(sample.shape[:2]):
            values, scale = self._known(sample[channel, step]), self._scales[channel]
            scale.low = float(np.fmin.reduce(values, None, initial=scale.low))
            scale.high = float(np.fmax.reduce(values, None, initial=scale.high))
            yield Panel(values[::stride, ::stride].copy(), scale)

    def _known(self, stored: NDArray[Any]) -> NDArray[np.float64]:
        missing = ~np.isfinite(stored)
        for attr in ("_FillValue", "missing_value"):
            if (fill := np.asarray(self.field.attrs.get(attr))).dtype.kind in "fiu":
                missing |= np.isin(stored, fill.astype(stored.dtype))
        return np.where(missing, np.nan, stored.astype(np.float64))


def captions_along(table: Table, dim: str, size: int) -> list[str]:
    """A caption for each place along a dimension, from its coordinate if it has one."""
    coord = table.fields.get(dim)
    values = coord.column.load() if coord and coord.dims == (dim,) else np.arange(size)
    if values.dtype.kind == "T":
        return list(values)
    name = "step" if dim.endswith("_step") else dim
    return [f"{name} {each:g}" if values.dtype.kind == "f" else f"{name} {each}" for each in values]
