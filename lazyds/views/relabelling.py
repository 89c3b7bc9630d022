"""One class map for tables that each have their own, and their labels under it."""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from lazyds.convert.blocks import fold_into_graph
from lazyds.digests import digest_json
from lazyds.errors import DatasetError
from lazyds.model.attrs import same_value
from lazyds.model.column import Array, Column
from lazyds.model.runs import Rows
from lazyds.model.table import Table
from lazyds.model.views import ElementwiseView
from lazyds.views.legends import class_map_in, described_variable, is_class_map

# For each number of a dataset's own, its names or its number in the union.
Names: TypeAlias = dict[int, list[str]]
Renumbering: TypeAlias = dict[int, int]


def with_union_of_classes(tables: list[Table]) -> list[Table]:
    """The same samples of tables that are alike, with equal numbers for equal class names."""
    owners = [None, *tables[0].item_names()]
    places = dict.fromkeys(
        (owner, attr)
        for owner in owners
        for table in tables
        for attr in _attrs_of(table, owner)
        if is_class_map(attr, on_variable=owner is not None)
    )
    if not places:
        raise DatasetError(
            "classes='union' matches classes by name, but no dataset names its classes. Set "
            "attrs['class_to_index'] = {name: number} on each, or leave classes= out."
        )
    done: dict[str, list[Renumbering]] = {}
    for owner, attr in places:
        found = [_attrs_of(table, owner) for table in tables]
        agree = all(attr in each and same_value(each[attr], found[0][attr]) for each in found)
        if agree or not (name := owner or _labels_of(tables[0], attr)):
            continue
        where = f"the attribute {attr!r}{f' of {owner!r}' if owner else ''}"
        union, changes = _union([_names(each, attr, where, n) for n, each in enumerate(found)])
        if name not in done:
            tables = _relabelled(tables, name, changes, set(union.values()))
        if done.setdefault(name, changes) != changes:
            raise DatasetError(
                f"{name!r} has two class maps that disagree. Delete {where}, or the other one."
            )
        tables = [_with_attr(table, owner, attr, dict(union)) for table in tables]
    return tables


def _attrs_of(table: Table, owner: str | None) -> dict[str, Any]:
    return table.attrs if owner is None else table.fields[owner].attrs


def _with_attr(table: Table, owner: str | None, attr: str, value: object) -> Table:
    attrs = _attrs_of(table, owner) | {attr: value}
    if owner is None:
        return replace(table, attrs=attrs)
    return replace(table, fields=table.fields | {owner: replace(table.fields[owner], attrs=attrs)})


def _labels_of(table: Table, attr: str) -> str | None:
    """The variable that a dataset's class map describes."""
    wanted = described_variable(attr)
    found = [name for name in table.item_names() if name in (wanted, f"{wanted}s")]
    if not found and attr != "class_to_index":
        # Its labels were dropped. If they were renamed, the check of legends refuses them.
        return None
    if len(found) != 1:
        raise DatasetError(
            f"Cannot tell which of {table.item_names()} holds the classes of {attr!r}. Give just "
            f"one the name {wanted!r}, or move {attr!r} to that variable's own attrs."
        )
    field = table.fields[found[0]]
    row = dict(zip(field.dims[1:], field.column.shape[1:], strict=True))
    # A window has a label for each of its steps.
    if any(size != 1 and dim not in ("step", f"{found[0]}_step") for dim, size in row.items()):
        raise DatasetError(
            f"{found[0]!r} has rows of shape {row}, which may be one-hot, so it cannot be "
            "relabelled. If each value is a class number, move 'class_to_index' to that "
            "variable's own attrs. Otherwise convert it with argmax."
        )
    return found[0]


def _names(attrs: Mapping[str, Any], attr: str, where: str, dataset: int) -> Names:
    if not (legend := class_map_in(attrs, attr)):
        raise DatasetError(
            f"classes='union' matches classes by name, but dataset {dataset} has no names in "
            f"{where}. Set it to a mapping from each name to its number."
        )
    names: Names = {}
    for number, name in sorted(legend):
        names.setdefault(number, []).append(name)
    return names


def _union(all_names: Sequence[Names]) -> tuple[dict[str, int], list[Renumbering]]:
    """A dataset whose numbers fit those before it keeps them. Others' new classes come last."""
    # macOS stores an accent apart from its letter.
    same = functools.partial(unicodedata.normalize, "NFC")
    known: dict[str, tuple[str, int]] = {}
    changes = []
    for dataset, names in enumerate(all_names):
        taken = {number for _, number in known.values()}
        change = {}
        for own, group in names.items():
            numbers = {known[name][1] for name in map(same, group) if name in known}
            if len(numbers) > 1:
                raise DatasetError(
                    f"Dataset {dataset} gives {group} the one number {own}, but an earlier dataset "
                    "tells them apart. Put this dataset first to make one class of them."
                )
            if numbers:
                change[own] = numbers.pop()
        new = [own for own in names if own not in change]
        fits = taken.isdisjoint(new) and all(own == now for own, now in change.items())
        free = max([-1, *taken]) + 1
        for own in new:
            # A negative number marks samples to ignore, which it should go on doing.
            keeps = fits or (own < 0 and own not in taken)
            change[own], free = (own, free) if keeps else (free, free + 1)
        for own, group in names.items():
            for name in group:
                known.setdefault(same(name), (name, change[own]))
        changes.append(change)
    return dict(sorted(known.values(), key=lambda pair: pair[1])), changes


def _relabelled(
    tables: list[Table], name: str, changes: list[Renumbering], classes: set[int]
) -> list[Table]:
    dtype = tables[0].fields[name].column.dtype
    if dtype.kind not in "iubf":
        # Labels that are text are names already.
        return tables
    numbers = np.array(sorted(classes), np.int64)
    with np.errstate(over="ignore"):
        if not np.array_equal(numbers.astype(dtype), numbers):
            dtype = np.dtype(np.float64 if dtype.kind == "f" else np.int64)
    results = []
    for table, change in zip(tables, changes, strict=True):
        field = table.fields[name]
        if dtype != field.column.dtype or change != {number: number for number in classes}:
            field = replace(field, column=_renumbered(field.column, name, change, numbers, dtype))
        results.append(replace(table, fields=table.fields | {name: field}))
    return results


def _renumbered(
    column: Column, name: str, change: Renumbering, classes: Rows, dtype: np.dtype[Any]
) -> Column:
    old, new = np.array(sorted(change.items()), np.int64).T
    function = functools.partial(renumber, name, old.copy(), new.astype(dtype), classes)
    view = ElementwiseView(column, function, dtype)
    rule = digest_json([old.tolist(), new.tolist(), classes.tolist(), str(dtype)])
    view.provenance = ("relabelled", column.provenance, rule)
    return fold_into_graph(view)


def renumber(name: str, old: Rows, new: Array, classes: Rows, labels: Array) -> Array:
    """Labels under the union. One without a name, such as -1, stays unless it would get one."""
    at = np.minimum(np.searchsorted(old, labels), len(old) - 1)
    unnamed, results = old[at] != labels, new[at]
    if unnamed.any():
        kept = labels[unnamed]
        if (clashes := np.isin(kept, classes)).any():
            raise DatasetError(
                f"{name!r} holds {kept[clashes][0]}, which its dataset's class map does not name, "
                "and which is another dataset's class in the union. Add it to that class map, or "
                "leave those samples out with lazyds.select."
            )
        results[unnamed] = kept
    return results
