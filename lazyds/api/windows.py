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
    """A view whose samples are windows: stretches of consecutive samples, or patches of one.

    A window holds the values at some offsets from a position, which is called its anchor. The
    anchors are in C order: `sample` first, then the other dimensions as `offsets` lists them.

    A window along `sample` adds the dimension `step`. It never crosses the end of a run, such as
    an episode or a record. A window along another dimension shortens that dimension, and
    `<dimension>_anchor` says where it lies.

    Args:
        ds: Any dataset with a `sample` dimension: a source, a cache or a view.
        offsets: For each dimension, a list of offsets, or `n` for `range(n)`. Or a mapping from
            variable to those: each then gets a dimension of its own, such as `<variable>_step`,
            and the other variables are read at the anchor.
        by: What divides the samples into runs: a variable's name, a list of names, or an array. A
            run is a stretch of equal values. For times, a run ends at a step that is not positive
            or is over 1.5 times the median. The default is `record`, and the time coordinate if
            there is only one. Unless `by` is an array, a run also ends where `select` or `split`
            left rows out.
        stride: The distance between anchors, counted from the start of each run. Give one number
            for all the dimensions in `offsets`, or a mapping from dimension to number.
        pad: `"edge"` or a number keeps the anchors whose windows do not fit, and adds the boolean
            `<variable>_valid`. Coordinates, text and times always repeat their edge.

    Examples:
        >>> import lazyds, xarray as xr
        >>> ds = xr.Dataset({"x": ("sample", range(5)), "episode": ("sample", [0, 0, 0, 1, 1])})
        >>> lazyds.windows(ds, {"sample": 2}, by="episode").x.values.tolist()
        [[0, 1], [1, 2], [3, 4]]
    """
    return to_dataset(window_table(from_dataset(ds), offsets, by, stride, pad))
