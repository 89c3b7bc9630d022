"""`windows`: a view whose samples are stretches or patches of a dataset."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from lazyds.convert.dataset import from_dataset, to_dataset
from lazyds.views.windows import window_table


def windows(
    ds: xr.Dataset,
    offsets: Mapping[str, Any],
    *,
    by: Any = None,
    stride: int | Mapping[str, int] = 1,
    pad: Any = None,
) -> xr.Dataset:
    """A view with a sample for each anchor, which holds the values at some offsets from it.

    Anchors are in C order: `sample` first, then the other dimensions as `offsets` lists them. A
    window along `sample` adds the dimension `step`. One along another dimension shortens that, and
    `<dimension>_anchor` says where it lies. No window crosses the end of a run.

    Args:
        ds: Any dataset with a `sample` dimension: a source, a cache or a view.
        offsets: For each dimension, a list of offsets, or `n` for `range(n)`. Or a mapping from
            variable to those: each then gets a dimension of its own, such as `<variable>_step`,
            and the other variables are read at the anchor.
        by: A variable's name, a list of names, or an array. A run is a stretch of equal values.
            Among times, a step that is not positive or is over 1.5 times the median ends one. The
            default is `record` and a lone time coordinate. Unless it is an array, rows that
            `select` or `split` left out end a run too.
        stride: The distance between anchors, counted from the start of each run. A number is for
            each dimension in `offsets`.
        pad: `"edge"` or a number keeps the anchors whose windows do not fit, and adds the boolean
            `<variable>_valid`. Coordinates, text and times always repeat their edge.

    Examples:
        >>> import lazyds, xarray as xr
        >>> ds = xr.Dataset({"x": ("sample", range(5)), "episode": ("sample", [0, 0, 0, 1, 1])})
        >>> lazyds.windows(ds, {"sample": 2}, by="episode").x.values.tolist()
        [[0, 1], [1, 2], [3, 4]]
    """
    return to_dataset(window_table(from_dataset(ds), offsets, by, stride, pad))
