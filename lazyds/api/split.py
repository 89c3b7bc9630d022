"""`split`: seeded, disjoint views that together hold every sample."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from lazyds.convert.dataset import from_dataset, to_dataset
from lazyds.errors import DatasetError, warn
from lazyds.model.column import Array
from lazyds.model.draws import draw, seed_of
from lazyds.model.runs import Rows, group_by
from lazyds.model.table import RECORD, SAMPLE, Table
from lazyds.views.overlap import groups_of_windows
from lazyds.views.selection import codes_of, select_rows, values_of
from lazyds.views.stable_parts import stable_parts, without_archives

_NAME = "name"
# With this many groups, a part's share is typically off by 5% of the whole.
_FEW_NAMES = 100


def split(
    ds: xr.Dataset,
    fractions: Sequence[float],
    *,
    seed: int,
    by: Any = None,
    stratify: Any = None,
    stable: bool = False,
) -> list[xr.Dataset]:
    """Split a dataset at random into views that copy nothing. Samples keep their order.

    Each part's size is rounded down, and the samples that are left over go to the parts in turn.
    The same seed gives the same parts on any machine. lazyds warns if a part comes out empty
    though its fraction is not 0. Windows that overlap are split by whole runs, or else refused.

    Args:
        ds: Any dataset with a `sample` dimension.
        fractions: Each part's share. They add up to 1. With `by`, they are shares of the groups.
        seed: Decides the parts.
        by: A variable's name, or a value for each sample. Samples with equal values are a group,
            which stays in one part. The default is `record` if the dataset has it. `"sample"`
            places each sample alone.
        stratify: A variable's name, or a class for each sample. Each part gets its share of each
            class.
        stable: Keep each sample in its part as the data grows. Its part then depends only on the
            seed, the fractions and its `by` value, so the parts' sizes are approximate. `by`
            defaults to `record`, or else to `name` without its archive's path. `by="sample"` uses
            the sample's position.

    Examples:
        >>> import lazyds, xarray as xr
        >>> ds = xr.Dataset({"label": ("sample", [0, 1] * 5)})
        >>> train, test = lazyds.split(ds, [0.8, 0.2], seed=0, stratify="label")
        >>> train.sizes["sample"], sorted(test.label.values.tolist())
        (8, [0, 1])
    """
    shares = np.asarray(fractions, float)
    if shares.ndim != 1 or (shares < 0).any() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise DatasetError(
            f"The fractions {fractions} must not be negative, and must add up to 1, as "
            "[0.8, 0.1, 0.1] does."
        )
    if stable and stratify is not None:
        raise DatasetError(
            "stable=True places each sample whatever the others are, so it cannot also give each "
            "part an exact share of each class. Leave out one of stable and stratify."
        )
    table, seed = from_dataset(ds), operator.index(seed)
    if whole_runs := groups_of_windows(table, by):
        by = whole_runs[0]
    elif by is None and RECORD in table.item_names():
        by = RECORD
    elif by is None:
        by = _lasting_names(table) if stable else SAMPLE
    is_alone = isinstance(by, str) and by == SAMPLE
    if stable:
        values = np.arange(len(table)) if is_alone else values_of(table, by)
        parts = stable_parts(values, shares, seed)
    else:
        alone = np.arange(len(table))
        values = whole_runs[1] if whole_runs else alone if is_alone else codes_of(table, by)
        parts = _dealt(table, values, shares, seed, stratify)
    if len(empty := np.flatnonzero((shares > 0) & ~np.isin(np.arange(len(shares)), parts))):
        warn(_empty_parts(shares[empty].tolist(), len(set(values.tolist())), by))
    chosen = (np.flatnonzero(parts == part) for part in range(len(shares)))
    return [to_dataset(select_rows(table, rows)) for rows in chosen]


def _lasting_names(table: Table) -> Array:
    """What tells a sample from the others, however many archives there come to be."""
    if _NAME not in table.item_names():
        raise DatasetError(
            "stable=True needs a value that stays with each sample, and the dataset has no "
            f"'name' or 'record'. Pass by= with one of {table.item_names()}, or by='sample' to go "
            "by position, if new samples only ever come last."
        )
    names = values_of(table, _NAME)
    inner = without_archives(names)
    if (count := len(set(inner.tolist()))) < _FEW_NAMES and count < len(set(names.tolist())):
        warn(
            f"The archives repeat each other's names, and have only {count} in all. Samples of one "
            "name stay together, so the parts may be far from their fractions. by='name' counts "
            "the archive's path too, and is stable while new archives join those in one folder."
        )
    return inner


def _dealt(table: Table, groups: Rows, shares: Any, seed: int, stratify: Any) -> Rows:
    """Each sample's part, such that each part has exactly its share of the groups."""
    strata = np.zeros(groups.max(initial=-1) + 1, np.int64)
    if stratify is not None:
        classes = codes_of(table, stratify)
        strata[groups] = classes
        if (strata[groups] != classes).any():
            raise DatasetError(
                "Some groups hold samples of several classes, so they cannot be both kept whole "
                "and stratified. Pass by='sample', or stratify by something constant in a group."
            )
    shuffled = np.argsort(draw(seed_of("split", seed), np.arange(len(strata))))
    parts = np.empty(len(strata), np.int64)
    given = np.zeros(len(shares), np.int64)
    for _, members in group_by(strata[shuffled]):
        sizes = _sizes(shares / shares.sum(), len(members), given, stratify is not None)
        parts[shuffled[members]] = np.repeat(np.arange(len(shares)), sizes)
        given += sizes
    return parts[groups]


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
