"""`split`: seeded, disjoint views that together hold every sample."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from lazyds.convert.dataset import from_dataset, to_dataset
from lazyds.errors import DatasetError, warn
from lazyds.model.draws import draw, seed_of
from lazyds.model.runs import Rows, group_by
from lazyds.model.table import RECORD, SAMPLE
from lazyds.views.overlap import groups_of_windows
from lazyds.views.selection import codes_of, select_rows


def split(
    ds: xr.Dataset,
    fractions: Sequence[float],
    *,
    seed: int,
    by: Any = None,
    stratify: Any = None,
) -> list[xr.Dataset]:
    """Split a dataset at random into views that copy nothing. Samples keep their order.

    Each part gets the floor of its fraction, and what is left over goes to the parts in turn.
    The same seed gives the same parts on any machine. A part that comes out empty, though its
    fraction is not 0, gets a warning. Windows that overlap are split by whole runs, or refused.

    Args:
        ds: Any dataset with a `sample` dimension.
        fractions: Each part's share. They add up to 1, and count groups where there are any.
        seed: Decides the parts.
        by: A variable's name, or a value for each sample: equal values stay in one part. The
            default keeps records whole, where there are records; `"sample"` does not.
        stratify: Likewise, for classes that each part gets its share of.
    """
    shares = np.asarray(fractions, float)
    if shares.ndim != 1 or (shares < 0).any() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise DatasetError(
            f"The fractions {fractions} must not be negative, and must add up to 1, as "
            "[0.8, 0.1, 0.1] does."
        )
    table = from_dataset(ds)
    if whole_runs := groups_of_windows(table, by):
        by, groups = whole_runs
    else:
        if by is None:
            by = RECORD if RECORD in table.item_names() else SAMPLE
        alone = isinstance(by, str) and by == SAMPLE
        groups = np.arange(len(table)) if alone else codes_of(table, by)
    strata = np.zeros(groups.max(initial=-1) + 1, np.int64)
    if stratify is not None:
        classes = codes_of(table, stratify)
        strata[groups] = classes
        if (strata[groups] != classes).any():
            raise DatasetError(
                "Some groups hold samples of several classes, so they cannot be both kept whole "
                "and stratified. Pass by='sample', or stratify by something constant in a group."
            )
    shuffled = np.argsort(draw(seed_of("split", operator.index(seed)), np.arange(len(strata))))
    parts = np.empty(len(strata), np.int64)
    given = np.zeros(len(shares), np.int64)
    for _, members in group_by(strata[shuffled]):
        sizes = _sizes(shares / shares.sum(), len(members), given, stratify is not None)
        parts[shuffled[members]] = np.repeat(np.arange(len(shares)), sizes)
        given += sizes
    if len(empty := np.flatnonzero((shares > 0) & (given == 0))):
        warn(_empty_parts(shares[empty].tolist(), len(strata), by))
    chosen = (np.flatnonzero(parts[groups] == part) for part in range(len(shares)))
    return [to_dataset(select_rows(table, rows)) for rows in chosen]


def _empty_parts(shares: list[float], groups: int, by: Any) -> str:
    name = by if isinstance(by, str) else None
    noun = name if name in (SAMPLE, RECORD) else "group"
    remedy = "Use more even fractions, or more data."
    if name != SAMPLE:
        remedy += f" by='sample' lets one {noun}'s samples fall into different parts."
    if name == RECORD:
        remedy += (
            " If records of different files share a name, open them with lazyds.Records and "
            "record='*', or record='.' if each file is one."
        )
    return (
        f"split leaves the parts with the fractions {shares} empty, as there is too little to "
        f"share out: {groups} {noun}{'s' * (groups != 1)}. {remedy}"
    )


def _sizes(shares: Any, count: int, given: Rows, stratified: bool) -> Rows:
    sizes: Rows = np.floor(shares * count + 1e-9).astype(np.int64)
    # Over many small classes, leftovers must not all go to the first part.
    owed = shares * (given.sum() + count) - given - sizes if stratified else shares > 0
    sizes[np.argsort(-1.0 * owed, kind="stable")[: count - sizes.sum()]] += 1
    return sizes
