"""`show`: a look at a dataset's images or fields, or at how many each class has."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from PIL import Image

from lazyds.convert.dataset import from_dataset
from lazyds.errors import DatasetError
from lazyds.imaging.frame_files import decoded_frames, frame_sizes, holds_frame_files
from lazyds.imaging.mask_fields import checked_masks, find_masks, marked_as_masks
from lazyds.imaging.overlays import Overlay, OverlayReader
from lazyds.imaging.panels import Panel, PanelReader, captions_along, find_drawn, is_plain_image
from lazyds.imaging.pictures import Picture, PictureReader, as_rgb
from lazyds.model.column import Column
from lazyds.model.runs import Rows
from lazyds.model.table import SAMPLE, Field, Table
from lazyds.views.selection import as_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN = 256
_THUMBNAIL = 384
_MOST_COLUMNS = 12


def show(
    ds: xr.Dataset,
    rows: Any = None,
    *,
    n: int = 18,
    seed: int = 0,
    columns: int | None = None,
    key: str | None = None,
    masks: Sequence[str] | None = None,
    label: str | None = None,
    counts: bool = False,
) -> "Figure":
    """Draw a labelled grid of images or fields, reading only those, or plot the class counts.

    A notebook displays the figure once. Elsewhere, call its `savefig`.

    Args:
        ds: A dataset with images, or with fields of numbers, which get a panel for each channel
            and step. For `counts` it needs only labels.
        rows: The samples, as for `select`. The default is `n` random ones, or all with `counts`.
        n: How many random samples to show, at most 256.
        seed: Chooses the random samples.
        columns: How many images go in a row.
        key: The variable with the images or fields, if it is not `image` or the only one.
        masks: The masks to draw over the images, each in a copy of its own. The default is those
            that `lazyds.Samples` marks.
        label: The variable with the classes, if it is not `label` or `labels`.
        counts: Plot how many samples each class has, in place of the images.

    Examples:
        >>> import lazyds, numpy as np, xarray as xr
        >>> noise = np.random.default_rng(0).integers(0, 256, (20, 3, 8, 8), "uint8")
        >>> ds = xr.Dataset({"image": (("sample", "channel", "y", "x"), noise)})
        >>> lazyds.show(ds, n=3).savefig("noise.png")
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
    usual = [name for name in ("label", "labels") if name in table.fields]
    if counts:
        label = label or next(iter(usual), "label")
        return figures.bars(_class_counts(table, label, chosen)).displayed()

    drawn = find_masks(table) if masks is None else checked_masks(table, masks)
    table = marked_as_masks(table, drawn)
    key = find_drawn(table, key)
    is_bare = key in find_masks(table)
    layers = [OverlayReader(table, name, key) for name in ([key] if is_bare else drawn)]
    reader, channels, steps = None, [""], [""]
    if is_bare:
        if (count := layers[0].steps()) > 1:
            steps = [f"step {n}" for n in range(count)]
    elif holds_frame_files(table.fields[key]):
        sizes = frame_sizes(table, key)
        steps = captions_along(table, sizes.dims[1], sizes.column.shape[1])
    elif not is_plain_image(table.fields[key]):
        reader = PanelReader(table, key)
        channels, steps = reader.channels, reader.steps
    names = [layer.name for layer in layers] if len(layers) > 1 else [""]
    each = len(names) * len(channels) * len(steps)
    if chosen is None:
        # Of samples with many panels, as many as fit.
        wanted = min(n, len(table), n if each == 1 else max(1, MOST_SHOWN // each))
        _check_count(wanted, each)
        chosen = np.sort(np.random.default_rng(seed).choice(len(table), wanted, replace=False))
    _check_count(len(chosen), each)
    label = label or next((name for name in usual if _is_single(table.fields[name])), None)
    captions = [
        (title, " ".join(filter(None, (place, name, channel, step))))
        for title, place in _captions(table, label, chosen)
        for name, channel, step in itertools.product(names, channels, steps)
    ]
    images: Iterable[tuple[Image.Image | Panel, tuple[int, ...]]]
    if reader:
        images = ((panel, reader.size) for panel in reader.take(chosen))
    else:
        if is_bare:
            shapes = (ids.shape for row in chosen.tolist() for ids in layers[0].ids(row))
            pictures: Iterable[Picture] = (np.full((*shape, 1), 255, np.uint8) for shape in shapes)
        elif holds_frame_files(table.fields[key]):
            pictures = decoded_frames(table, key, chosen)
        else:
            pictures = PictureReader(table, key).take(chosen)
        images = ((_thumbnail(picture), picture.shape[:2]) for picture in pictures)
    cells = _cells(list(images), layers, chosen, len(steps))
    # Rows hold whole samples, or else whole runs of steps.
    group = next((size for size in (each, len(steps)) if 1 < size <= _MOST_COLUMNS), None)
    columns = columns or (group and group * max(1, 6 // group))
    return figures.grid(cells, captions, columns).displayed()


def _cells(
    images: Sequence[tuple[Image.Image | Panel, tuple[int, ...]]],
    layers: Sequence[OverlayReader],
    rows: Rows,
    steps: int,
) -> list[tuple[Image.Image | Panel, Overlay | None]]:
    """Each sample's images, which come with their stored sizes, under each of its masks."""
    if not layers:
        return [(image, None) for image, _ in images]
    cells: list[tuple[Image.Image | Panel, Overlay | None]] = []
    each = len(images) // len(rows)
    for at, row in enumerate(rows.tolist()):
        own, sizes = zip(*images[at * each : (at + 1) * each], strict=True)
        for layer in layers:
            cells += zip(own, itertools.cycle(layer.over(row, sizes[:steps])))
    return cells


def _check_count(samples: int, each: int) -> None:
    if samples * each > MOST_SHOWN:
        cut = f" Each sample has {each:,} steps and channels: choose some with isel." * (each > 1)
        raise DatasetError(
            f"show draws at most {MOST_SHOWN} images, not {samples * each:,}. Choose fewer.{cut}"
        )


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


def _is_single(field: Field) -> bool:
    return field.dims[:1] == (SAMPLE,) and math.prod(field.column.shape[1:]) == 1


def _labels(table: Table, label: str) -> Column:
    if label not in (known := [name for name, each in table.fields.items() if _is_single(each)]):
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
