"""`show`: a look at a dataset's images, or at how many each class has."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from PIL import Image

from lazyds.convert.dataset import from_dataset
from lazyds.errors import DatasetError
from lazyds.imaging.pictures import Picture, PictureReader, as_rgb
from lazyds.model.column import Column
from lazyds.model.runs import Rows
from lazyds.model.table import SAMPLE, Table
from lazyds.views.selection import as_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN = 256
_THUMBNAIL = 384


def show(
    ds: xr.Dataset,
    rows: Any = None,
    *,
    n: int = 18,
    seed: int = 0,
    columns: int | None = None,
    key: str | None = None,
    label: str | None = None,
    counts: bool = False,
) -> "Figure":
    """Draw a labelled grid of images, reading only those, or plot the class counts.

    A notebook displays the figure once. Elsewhere, call its `savefig`.

    Args:
        ds: A dataset with encoded or uint8 images. For `counts` it needs only labels.
        rows: The samples, as for `select`. The default is `n` random ones, or for `counts` all.
        n: How many random samples to show, at most 256.
        seed: Chooses the random samples.
        columns: How many images go in a row.
        key: The variable with the images, if it is not `image` or the only one.
        label: The variable with the classes, if it is not `label` or `labels`.
        counts: Plot how many samples each class has, in place of the images.
    """
    try:
        from lazyds.imaging import figures
    except ModuleNotFoundError as error:
        raise ImportError("show needs matplotlib: install lazyds's 'plot' extra.") from error
    for name, value in (("n", n), ("columns", 1 if columns is None else columns)):
        if not (isinstance(value, int | np.integer) and value > 0):
            raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
    table = from_dataset(ds)
    chosen = None if rows is None else as_rows(rows, len(table))
    if not len(table if chosen is None else chosen):
        raise DatasetError("There are no samples to show. Choose at least one.")
    label = label or next((name for name in ("label", "labels") if name in table.fields), None)
    if counts:
        return figures.bars(_class_counts(table, label or "label", chosen)).displayed()

    if (wanted := min(n, len(table)) if chosen is None else len(chosen)) > MOST_SHOWN:
        raise DatasetError(f"show draws at most {MOST_SHOWN} images, not {wanted:,}. Choose fewer.")
    if chosen is None:
        chosen = np.sort(np.random.default_rng(seed).choice(len(table), wanted, replace=False))
    captions = _captions(table, label, chosen)
    images = [_thumbnail(picture) for picture in PictureReader(table, key).take(chosen)]
    return figures.grid(images, captions, columns).displayed()


def _thumbnail(picture: Picture) -> Image.Image:
    image = Image.fromarray(picture if picture.shape[2] == 4 else as_rgb(picture))
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return image


def _captions(table: Table, label: str | None, rows: Rows) -> list[tuple[str, str]]:
    """Each sample's class, and its position and name."""
    classes, places = [""] * len(rows), [f"#{row}" for row in rows]
    if label:
        values, names = _labels(table, label).take(rows), _class_names(table, label)
        classes = [names.get(value, _text(value)) for value in values.ravel().tolist()]
    if (field := table.fields.get("name")) and field.dims == (SAMPLE,):
        files = (str(name).rpartition("/")[2] for name in field.column.take(rows))
        places = [f"{place} {file}" for place, file in zip(places, files, strict=True)]
    return list(zip(classes, places, strict=True))


def _class_counts(table: Table, label: str, rows: Rows | None) -> list[tuple[str, int]]:
    """Each class's name and size in the order of the labels, the empty classes among them."""
    column, names = _labels(table, label), _class_names(table, label)
    counted = Counter(dict.fromkeys(names, 0))
    for slab in (slab for _, slab in column.slabs()) if rows is None else [column.take(rows)]:
        if slab.dtype.kind in "fc" and not (slab == slab.round()).all():
            raise DatasetError(
                f"{label!r} holds fractions or NaN, which are no classes. Name another variable "
                "with label=."
            )
        counted.update(slab.ravel().tolist())
    return [(names.get(value, _text(value)), counted[value]) for value in sorted(counted)]


def _labels(table: Table, label: str) -> Column:
    def fits(name: str) -> bool:
        field = table.fields[name]
        return field.dims[:1] == (SAMPLE,) and math.prod(field.column.shape[1:]) == 1

    if label not in (known := list(filter(fits, table.fields))):
        raise DatasetError(
            f"The dataset has no variable {label!r} with one value for each sample. Name one of "
            f"{known} with label=."
        )
    return table.fields[label].column


def _class_names(table: Table, label: str) -> dict[Any, str]:
    """Names by label: `class_to_index` has `label`'s, `coarse_class_to_index` `coarse_label`'s."""
    stem, found, _ = label.removesuffix("s").rpartition("label")
    mapping = table.attrs.get(f"{stem}class_to_index") if found else None
    names: dict[Any, str] = {}
    if isinstance(mapping, Mapping) and table.fields[label].column.dtype.kind in "iuf":
        for name, index in mapping.items():
            names[index] = f"{names[index]}, {name}" if index in names else str(name)
    return names


def _text(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
