"""Which axis of each array counts the samples."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from lazyds.errors import SourceError
from lazyds.model.column import TEXT, Column
from lazyds.model.table import SAMPLE
from lazyds.sources.arrays.options import EACH_FILE, ArrayOptions
from lazyds.sources.arrays.stored import ArrayFile, StoredArray, axis_first

Arrays: TypeAlias = Mapping[str, StoredArray]
# Lengths closer than this ratio look like one length and a mistake.
_NEAR = 0.8
# Other arrays count as constants while they hold this share of the samples' values, or this many.
_SMALL_SHARE, _SMALL_SIZE = 0.1, 64
_MOST_LISTED = 8


def sample_axes(file: ArrayFile, options: ArrayOptions, *, chosen: bool) -> dict[str, int]:
    """For each array that lies along `sample`, which of its axes does."""
    arrays = {name: each for name, each in file.arrays.items() if each.shape}
    asked = SAMPLE if options.sample_dim == EACH_FILE else options.sample_dim
    if not arrays and asked is None:
        return {}
    given = {dim for _, dims in options.dims for dim in dims}
    if asked is None and file.names_axes and (dim := _largest(arrays).dims[0]):
        asked = SAMPLE if any(SAMPLE in each.dims for each in arrays.values()) else dim
    names = [asked, SAMPLE] if SAMPLE in given else [asked]
    named_axes = {n: e.dims.index(d) for n, e in arrays.items() for d in names if d and d in e.dims}
    if isinstance(asked, str):
        if not named_axes:
            known = sorted({dim for each in arrays.values() for dim in each.dims if dim})
            raise SourceError(
                f"No array of {file.label} has a dimension {asked!r}. Its dimensions are {known}. "
                "Give sample_dim one of those or an axis number, or name the axes with dims=."
            )
        lengths = {arrays[name].shape[axis] for name, axis in named_axes.items()}
        # Labels that `dims` does not mention follow the samples, whatever it calls those.
        alike = [n for n, e in arrays.items() if not any(e.dims) and e.shape[0] in lengths]
        return dict.fromkeys(alike if options.sample_dim in given else (), 0) | named_axes
    axes = dict.fromkeys(arrays, 0) | named_axes
    if asked is not None:
        axes = _numbered_axes(arrays, asked, file.label) | named_axes
    moved = {name: with_axis_first(each, axes[name]) for name, each in arrays.items()}
    leaders = named_axes or (moved if asked is None else _having_axis(arrays, asked))
    main = _largest({name: moved[name] for name in leaders})
    other_dims = given - {SAMPLE, main.dims[0]}
    along = _along_samples(
        {n: e for n, e in moved.items() if e.dims[0] not in other_dims}, main, file, chosen
    )
    return {name: axes[name] for name in along} | named_axes


def with_axis_first(array: StoredArray, axis: int) -> StoredArray:
    if not axis:
        return array
    shape, dims = axis_first(array.shape, axis), axis_first(array.dims, axis)
    labels = axis_first(array.axis_labels, axis)
    column = functools.partial(_along_axis, array, axis)
    return replace(array, shape=shape, dims=dims, axis_labels=labels, column=column)


def _along_axis(array: StoredArray, axis: int, _: int) -> Column:
    return array.column(axis)


def _largest(arrays: Arrays) -> StoredArray:
    def weight(name: str) -> tuple[int, int, str]:
        each = arrays[name]
        return len(each.column(0)) if each.ragged_dim else each.size, each.shape[0], name

    return arrays[max(arrays, key=weight)]


def _having_axis(arrays: Arrays, axis: int) -> Arrays:
    return {n: e for n, e in arrays.items() if -len(e.shape) <= axis < len(e.shape)}


def _numbered_axes(arrays: Arrays, axis: int, label: str) -> dict[str, int]:
    """Each array's sample axis, given that of the largest by its number.

    In the others it is the axis on the same dimension, or else of the same number. If that has
    another length, and just one axis has the right one, it is that axis.
    """
    if not (having := _having_axis(arrays, axis)):
        shapes = {name: each.shape for name, each in list(arrays.items())[:_MOST_LISTED]}
        raise SourceError(
            f"No array of {label} has an axis {axis}: the shapes are {shapes}. Give sample_dim "
            "the number of an axis that they have."
        )
    main, axes = _largest(having), {}
    for name, each in arrays.items():
        own = axis % len(each.shape) if name in having else 0
        alike = [at for at, size in enumerate(each.shape) if size == main.shape[axis]]
        if main.dims[axis] and main.dims[axis] in each.dims:
            own = each.dims.index(main.dims[axis])
        axes[name] = alike[0] if len(alike) == 1 and own not in alike else own
    return axes


def _along_samples(arrays: Arrays, main: StoredArray, file: ArrayFile, chosen: bool) -> set[str]:
    """The arrays whose first axis is `main`'s. Those of other lengths must look like constants."""
    length, dimension = main.shape[0], main.dims[0]
    along = {name: each for name, each in arrays.items() if each.shape[0] == length}
    later = {dim for each in along.values() for dim in each.dims[1:] if dim}

    def is_on_other_dim(each: StoredArray) -> bool:
        dim = each.dims[0]
        return dim in later - {dimension} or bool(dimension and dim and dim != dimension)

    along = {name: each for name, each in along.items() if not is_on_other_dim(each)}
    if any(each.ragged_dim for each in along.values()):
        # What lies beside a sparse matrix describes its columns, or how it was made.
        return set(along)
    others = [e for name, e in arrays.items() if name not in along and not is_on_other_dim(e)]
    # Bin edges are one longer than their axis.
    widths = {size + edge for each in along.values() for size in each.shape[1:] for edge in (0, 1)}
    fields = {each.shape[at:] for each in along.values() for at in range(1, len(each.shape))}
    constants = []
    for each in others:
        rows = each.shape[0]
        is_fixed = (rows in widths and len(each.shape) == 1) or (
            length > 1 and each.shape in fields
        )
        is_table = is_fixed or (each.dtype == TEXT and not chosen)
        is_small = 2 * rows < length and not chosen
        if min(rows, length) >= _NEAR * max(rows, length) or not (is_table or is_small):
            raise unequal_lengths(arrays, file.label)
        constants.append(0 if is_table else each.size)
    if sum(constants) > max(_SMALL_SIZE, _SMALL_SHARE * sum(e.size for e in along.values())):
        raise unequal_lengths(arrays, file.label)
    return set(along)


def unequal_lengths(arrays: Arrays, label: str) -> SourceError:
    """The error that lists the arrays by length, and says how to choose among them."""
    by_length: dict[int, list[str]] = {}
    for name, each in sorted(arrays.items(), key=lambda item: -item[1].size):
        by_length.setdefault(each.shape[0], []).append(name)
    parts = [f"{length} rows in {_some(names)}" for length, names in by_length.items()]
    more = "; and more" if len(parts) > _MOST_LISTED else ""
    example = sorted(next(iter(by_length.values()))[:_MOST_LISTED])
    call = records_call(list(arrays))
    records = f" If it has one group or dataset for each record, use {call}." if call else ""
    return SourceError(
        f"The arrays in {label} have unequal lengths: {'; '.join(parts[:_MOST_LISTED])}{more}. "
        f"If they should be equal, the file is incomplete. Otherwise choose arrays of one length, "
        f"such as keys={example}, or one group with group=, or say which axis counts the samples "
        f"with sample_dim= or dims=.{records}"
    )


def records_call(names: list[str]) -> str | None:
    """The call that reads a file as records, going by which group has the most members."""
    members: dict[tuple[str, bool], set[str]] = defaultdict(set)
    for parts in (name.split(".") for name in names):
        for depth, part in enumerate(parts):
            members["/".join(parts[:depth]), depth < len(parts) - 1].add(part)
    many = {key: len(each) for key, each in members.items() if len(each) >= (2 if key[1] else 16)}
    if not many:
        return None
    group, has_groups = max(many, key=lambda key: (key[1], many[key]))
    options = [f"group={group!r}"] * bool(group) + ["record='*'"] * (not has_groups)
    return f"lazyds.Records({', '.join(['path', *options])})"


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(map(repr, names[:_MOST_LISTED])) + (f" and {rest} more" if rest > 0 else "")
