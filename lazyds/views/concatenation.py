"""Tables end to end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lazyds.convert.blocks import fold_into_graph
from lazyds.convert.columns import DaskColumn
from lazyds.errors import DatasetError
from lazyds.model.attrs import is_packing, join_attrs, same_value
from lazyds.model.column import Column
from lazyds.model.runs import offsets_of
from lazyds.model.table import CACHE_ATTRS, Field, Ragged, Table, make_origin
from lazyds.model.views import JoinedStartsColumn, JoinedView, join_flat
from lazyds.views.legends import check_legends
from lazyds.views.relabelling import with_union_of_classes

# Equal numbers mean different things in datasets that differ in one of these attrs.
_MEANING = {"class_to_index", "units", "u", "_FillValue", "missing_value"}
_MEANING |= {"encoded", "mode", "exif_orientation", "is_mask"}


def concat_tables(tables: list[Table], *, relabel: bool = False) -> Table:
    """The table of all the samples of some tables that are alike."""
    first = tables[0]
    for number, table in enumerate(tables):
        len(table)
        _check_alike(first, table, number)
    if relabel:
        tables = with_union_of_classes(tables)
    first, items = tables[0], first.item_names()
    fields = {}
    for name, each in first.fields.items():
        parts = [table.fields[name] for table in tables]
        column = _joined([part.column for part in parts]) if name in items else each.column
        attrs = _common([part.attrs for part in parts], f" of {name!r}")
        fields[name] = replace(each, column=column, attrs=attrs)
    ragged = {dim: _joined_ragged(tables, dim) for dim in first.ragged}
    attrs = _common([table.attrs for table in tables], "")
    check_legends(tables)
    if any("lazyds" in table.attrs for table in tables):
        attrs = {name: value for name, value in attrs.items() if name not in CACHE_ATTRS}
    return Table(fields, ragged, attrs)


def _check_alike(first: Table, other: Table, number: int) -> None:
    if first.fields.keys() != other.fields.keys():
        raise DatasetError(
            f"Dataset 0 has the variables {sorted(first.fields)}, but dataset {number} has "
            f"{sorted(other.fields)}. Keep those that all have, as ds[[...]]."
        )
    items = first.item_names()
    for name, ours in first.fields.items():
        theirs = other.fields[name]
        if _form(ours) != _form(theirs) or first.ragged_dim(name) != other.ragged_dim(name):
            raise DatasetError(
                f"{name!r} is {_form(ours)} in dataset 0, but {_form(theirs)} in dataset {number}. "
                "Make them alike with astype or rename, or drop the variable."
            )
        if name not in items and not same_value(ours.column.load(), theirs.column.load()):
            raise DatasetError(
                f"{name!r} has no 'sample' dimension, and differs between datasets 0 and {number}. "
                "Drop it with drop_vars."
            )


def _form(field: Field) -> str:
    return f"{field.column.dtype} on {field.dims} with rows of shape {field.column.shape[1:]}"


def _common(all_attrs: Sequence[dict[str, Any]], whose: str) -> dict[str, Any]:
    common, differing = join_attrs(all_attrs)
    for name in differing:
        if name in _MEANING or is_packing(name, all_attrs):
            remedy = (
                "Pass classes='union' to relabel them by name, or open images with one class_map."
                if name == "class_to_index"
                else "Open images with the same options, and convert other values to one scale."
            )
            raise DatasetError(
                f"The datasets differ in the attribute {name!r}{whose}, so equal numbers would "
                f"mean different things. {remedy}"
            )
    return common


def _joined(columns: list[Column]) -> Column:
    edited = any(isinstance(column, DaskColumn) for column in columns)
    # Keys hash the blocks of a graph, so there each input stays the one array that it was.
    return fold_into_graph(JoinedView(columns)) if edited else join_flat(columns)


def _joined_ragged(tables: list[Table], dim: str) -> Ragged:
    parts = [table.ragged[dim] for table in tables]
    shifts = offsets_of(np.array([table.sizes[dim] for table in tables]))
    starts = JoinedStartsColumn([part.start for part in parts], shifts[:-1])
    origin = make_origin([part.origin for part in parts], int(shifts[-1]))
    return Ragged(starts, join_flat([part.count for part in parts]), origin)
