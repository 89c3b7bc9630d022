"""The drawing behind `show`. It goes around pyplot, which would keep every figure alive."""

import io
import math
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from numpy.typing import NDArray
from PIL import Image

from lazyds.imaging.overlays import Overlay
from lazyds.imaging.panels import Panel
from lazyds.progress import printable

# Without these, a name with `$` or `_` would be read as TeX.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_CELL_INCHES, _CAPTION_INCHES, _BAR_INCHES = 1.6, 0.38, 0.6
_MISSING_GREY = 0.8
_COLOURS = colormaps["viridis"].with_extremes(bad=str(_MISSING_GREY))
_MOST_BARS, _EXTREMES = 40, 10
# The strong colours of tab20, then its pale ones and tab20b. Its greys would hide in photographs.
_ID_COLOURS = np.concatenate(
    [
        colormaps["tab20"]([n for n in (*range(0, 20, 2), *range(1, 20, 2)) if n // 2 != 7]),
        colormaps["tab20b"](np.arange(20)),
    ]
)
_FILL_ALPHA, _KEY_LINE_INCHES, _KEY_ENTRY_INCHES = 0.4, 0.2, 0.7


class Sheet(Figure):
    """A figure that a notebook displays once, whether or not it is also the cell's result."""

    _displayed_in: int | None = None

    def displayed(self) -> Self:
        """Display it now, if this is a notebook."""
        if cell := _running_cell():
            self._ipython_display_()
            self._displayed_in = cell
        return self

    def _ipython_display_(self) -> None:
        if self._displayed_in is None or self._displayed_in != _running_cell():
            self.savefig(png := io.BytesIO(), format="png")
            bundle = {"image/png": png.getvalue(), "text/plain": repr(self)}
            sys.modules["IPython"].display.display(bundle, raw=True)


def _running_cell() -> int | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell.execution_count if shell and hasattr(shell, "kernel") else None


def grid(
    cells: Sequence[tuple[Image.Image | Panel, Overlay | None]],
    captions: Sequence[tuple[str, str]],
    columns: int | None,
) -> Sheet:
    """Images in rows, each above its two lines of text, and below them what the colours mean."""
    images, overlays = [image for image, _ in cells], [overlay for _, overlay in cells]
    ids = _ids_by_mask(overlays)
    columns = min(len(images), columns or max(6, math.isqrt(len(images))))
    cell_height = _CELL_INCHES
    if isinstance(first := images[0], Panel):
        # Panels have one shape, so wide ones, as maps are, need no square cells.
        cell_height *= min(1, 0.06 + 0.94 * first.values.shape[0] / first.values.shape[1])
    lines, pitch = math.ceil(len(images) / columns), cell_height + _CAPTION_INCHES
    flat = (each for each in images if isinstance(each, Panel) and each.values.ndim == 2)
    scales = list(dict.fromkeys(each.scale for each in flat))
    across = max(1, min(len(scales), columns // 2))
    keys_top = lines * pitch + math.ceil(len(scales) / across) * _BAR_INCHES
    per_line = int(columns * _CELL_INCHES / _KEY_ENTRY_INCHES)
    key_heights = [
        (1.5 + math.ceil(min(len(each), len(_ID_COLOURS)) / per_line)) * _KEY_LINE_INCHES
        for each in ids.values()
    ]
    size = columns * _CELL_INCHES, keys_top + sum(key_heights)
    sheet = Sheet(figsize=size)
    axes = sheet.add_axes((0, 0, 1, 1), xlim=(0, size[0]), ylim=(size[1], 0))
    axes.set_axis_off()
    for at, (image, (title, detail)) in enumerate(zip(images, captions, strict=True)):
        middle = (at % columns + 0.5) * _CELL_INCHES
        bottom = at // columns * pitch + cell_height
        sides = image.values.shape[1::-1] if isinstance(image, Panel) else image.size
        width, height = (0.94 * _CELL_INCHES * side / max(sides) for side in sides)
        extent = middle - width / 2, middle + width / 2, bottom, bottom - height
        look = _look(image) if isinstance(image, Panel) else {"X": image}
        axes.imshow(**look, extent=extent, origin="upper")
        if overlay := overlays[at]:
            axes.imshow(_layer(overlay.ids, ids[overlay.name]), extent=extent, origin="upper")
        style = {"ha": "center", "va": "baseline", **_PLAIN}
        axes.text(middle, bottom + 0.15, _fitted(title, 19), size=9, **style)
        below = bottom + (0.29 if title else 0.15)
        axes.text(middle, below, _fitted(detail, 25), size=7, color="0.45", **style)
    for at, scale in enumerate(scales):
        room = size[0] / across
        width, top = min(4, 0.8 * room), lines * pitch + at // across * _BAR_INCHES + 0.05
        box = (at % across + 0.5) * room - width / 2, top, width, 0.1
        bar = axes.inset_axes(box, transform=axes.transData)
        colours = ScalarMappable(Normalize(*scale.limits()), _COLOURS)
        sheet.colorbar(colours, bar, orientation="horizontal", ticks=MaxNLocator(4), format="%.6g")
        bar.tick_params(labelsize=7)
        bar.set_xlabel(_fitted(scale.label, int(room * 15)), size=8, labelpad=2, **_PLAIN)
    for at, (name, found) in enumerate(ids.items()):
        top = 1 - (keys_top + sum(key_heights[:at])) / size[1]
        _add_key(sheet, name, found, top, per_line)
    return sheet


def _ids_by_mask(overlays: Sequence[Overlay | None]) -> dict[str, NDArray[np.int64]]:
    """The ids that get a colour: all that are drawn but 0, in order."""
    found: dict[str, NDArray[np.int64]] = {}
    for each in filter(None, overlays):
        found[each.name] = np.union1d(found.get(each.name, 0), each.ids)
    return {name: ids[ids != 0] for name, ids in found.items()}


def _layer(ids: NDArray[np.int64], coloured: NDArray[np.int64]) -> NDArray[np.uint8]:
    """A mask as RGBA: translucent within a region, solid along its edge, and clear for 0."""
    rgba = _ID_COLOURS[np.searchsorted(coloured, ids) % len(_ID_COLOURS)]
    reach = math.ceil(max(ids.shape) / 200)
    around = np.pad(ids, reach, "edge")
    shifts = [(0, reach), (2 * reach, reach), (reach, 0), (reach, 2 * reach)]
    edge = np.any([around[y:, x:][: len(ids), : ids.shape[1]] != ids for y, x in shifts], 0)
    rgba[..., 3] = np.where(ids == 0, 0, np.where(edge, 1, _FILL_ALPHA))
    return np.asarray(np.rint(rgba * 255), np.uint8)


def _add_key(sheet: Sheet, name: str, ids: NDArray[np.int64], top: float, per_line: int) -> None:
    title = _fitted(name, 19)
    if len(ids) > len(_ID_COLOURS):
        title += f": {len(ids):,} ids share these"
    elif not len(ids):
        title += ": all 0"
    patches = [Patch(color=c, label=str(n)) for n, c in zip(ids, _ID_COLOURS, strict=False)]
    key = sheet.legend(
        handles=patches,
        title=title,
        loc="upper center",
        bbox_to_anchor=(0.5, top),
        ncols=per_line,
        frameon=False,
        fontsize=7,
        title_fontsize=8,
        handlelength=1,
        columnspacing=1,
        borderaxespad=0,
    )
    key.get_title().set(**_PLAIN)


def _look(panel: Panel) -> dict[str, Any]:
    """What `imshow` needs to draw a panel."""
    low, high = panel.scale.limits()
    if panel.values.ndim == 2:
        return {"X": panel.values, "cmap": _COLOURS, "vmin": low, "vmax": high}
    missing = np.isnan(panel.values).any(2, keepdims=True)
    return {"X": np.where(missing, _MISSING_GREY, (panel.values - low) / (high - low))}


def bars(classes: Sequence[tuple[str, int]]) -> Sheet:
    """A bar for each class, or for many classes their sizes by rank and the extremes by name."""
    sizes = np.array([count for _, count in classes])
    title = f"{sizes.sum():,} samples in {len(sizes):,} class{'es' * (len(sizes) > 1)}"
    if len(classes) <= _MOST_BARS:
        sheet = Sheet(figsize=(7, 1 + 0.22 * len(classes)), layout="constrained")
        _named_bars(sheet.add_subplot(), classes, title)
        return sheet
    sheet = Sheet(figsize=(9, 5.5), layout="constrained")
    above, below = np.ravel(np.array(sheet.subfigures(2)))
    ranked = sorted(classes, key=lambda each: -each[1])
    sizes = np.sort(sizes)[::-1]
    steps = np.flatnonzero(np.diff(sizes, prepend=-1))
    curve = above.add_subplot(xlim=(0, len(sizes)), ylabel="samples")
    curve.stairs(sizes[steps], np.append(steps, len(sizes)), fill=True)
    curve.set_xlabel("classes, from largest to smallest")
    curve.set_title(f"{title}: {sizes[-1]:,} to {sizes[0]:,} each, median {np.median(sizes):,g}")
    curve.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    left, right = below.subplots(1, 2, sharex=True)
    _named_bars(left, ranked[:_EXTREMES], "largest")
    _named_bars(right, ranked[-_EXTREMES:], "smallest")
    return sheet


def _named_bars(axes: Axes, classes: Sequence[tuple[str, int]], title: str) -> None:
    names, sizes = zip(*classes, strict=True)
    places = range(len(classes))
    axes.bar_label(axes.barh(places, sizes), [f"{size:,}" for size in sizes], padding=3, size=8)
    axes.set_yticks(places, [_fitted(name, 28) for name in names], size=9, **_PLAIN)
    axes.set(title=title, xlabel="samples", ylim=(len(classes) - 0.4, -0.6), xmargin=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _fitted(text: str, most: int) -> str:
    """Text without control characters, and without its middle if it is long."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
