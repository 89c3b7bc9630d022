"""The index itself: some arrays and their description, and the table that they stand for.

Its size goes by the number of records, however many conformers they have. Only images of
variable length are listed one by one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyds.fetch.in_place import SourceFile
from lazyds.model.arrays import PackedTextColumn, pack_text
from lazyds.model.column import TEXT, Array, Column
from lazyds.model.runs import Rows, expand_runs, offsets_of
from lazyds.model.table import RECORD, SAMPLE, Field, Ragged, Table
from lazyds.sources.hdf5.records.columns import (
    BOUND,
    HeldArray,
    KeyLocation,
    RecordColumn,
    RepeatedColumn,
    SteppedColumn,
)
from lazyds.sources.hdf5.records.survey import RecordSurvey
from lazyds.sources.hdf5.records.variables import Variable


class ConformerRuns(NamedTuple):
    """The samples, as runs of consecutive conformers. A record with gaps has several runs."""

    record: Rows
    first: Rows
    length: Rows


def dims_of(variable: Variable) -> list[str]:
    """The names of a variable's dimensions."""
    later = len(variable.row_shape) + len(variable.leaf.shape)
    return [variable.dim or SAMPLE, *(f"{variable.name}_dim{i + 1}" for i in range(later))]


def lay_out(
    survey: RecordSurvey, variables: Sequence[Variable], runs: ConformerRuns
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The description, as JSON, and the arrays by name."""
    records, owners = np.unique(runs.record, return_inverse=True)
    whole = ConformerRuns(records, np.zeros_like(records), np.ones_like(records))

    def stepped(first: Rows, step: Rows | int, lengths: Rows = runs.length) -> Array:
        table = np.zeros((3, len(first) + 1), np.int64)
        table[0], table[1, :-1], table[2, :-1] = offsets_of(lengths), first, step
        return table

    arrays: dict[str, Array] = {"owners": stepped(owners, 0)}
    file_of = np.array(survey.file_of)
    within = np.arange(len(file_of)) - np.searchsorted(file_of, file_of)
    arrays["runs"] = np.stack([file_of[runs.record], within[runs.record], runs.first, runs.length])
    arrays["name_bytes"], arrays["name_bounds"] = pack_text(survey.names[each] for each in records)
    groups = survey.groups + survey.holders
    arrays["group_bytes"] = np.frombuffer(b"".join(groups), np.uint8)
    arrays["group_bounds"] = offsets_of(np.fromiter(map(len, groups), np.int64))
    described: list[dict[str, Any]] = []
    ragged: list[str] = []
    for number, variable in enumerate(variables):
        own, rows = _sized_runs(survey, variable, runs if variable.has_conformers else whole)
        pieces, stored = _pieces(survey, variable, own, rows)
        arrays[f"pieces_{number}"] = pieces
        if variable.dim and variable.dim not in ragged:
            starts = pieces[BOUND, :-1]
            arrays[f"start_{len(ragged)}"], arrays[f"count_{len(ragged)}"] = (
                (stepped(starts, rows, own.length), stepped(rows, 0, own.length))
                if variable.has_conformers
                else (stepped(starts[owners], 0), stepped(rows[owners], 0))
            )
            ragged.append(variable.dim)
        leaf = variable.leaf
        described.append(
            {
                "name": variable.name,
                "dims": dims_of(variable),
                "attrs": variable.attrs,
                "dtype": "text" if leaf.dtype == TEXT else leaf.dtype.str,
                "row_shape": [*variable.row_shape, *leaf.shape],
                "is_repeated": not variable.has_conformers and not variable.dim,
                "has_conformers": variable.has_conformers,
                "path": variable.key.path.hex(),
                "field": leaf.field,
                "stored": stored,
                "is_image": variable.key.is_image,
                "row_elements": math.prod(variable.row_shape),
            }
        )
    return {"variables": described, "ragged": ragged}, arrays


def _sized_runs(
    survey: RecordSurvey, variable: Variable, runs: ConformerRuns
) -> tuple[ConformerRuns, Rows]:
    """Runs whose conformers have equally many rows, and how many. Images may each be a run."""
    forms, rows = variable.key.forms, variable.rows[runs.record]
    if all(form.lengths is None for form in forms):
        return runs, rows
    numbers = variable.key.by_record(len(survey)).form[runs.record]
    sizes = [
        np.full(length, width) if (own := forms[number].lengths) is None else own[at : at + length]
        for number, width, at, length in zip(numbers, rows, runs.first, runs.length, strict=True)
    ]
    records = np.repeat(runs.record, runs.length)
    singles = ConformerRuns(records, expand_runs(runs.first, runs.length), np.ones_like(records))
    return singles, np.concatenate(sizes)


def _pieces(
    survey: RecordSurvey, variable: Variable, runs: ConformerRuns, rows: Rows
) -> tuple[Array, list[str]]:
    """What `RecordColumn` reads: a table with a piece for each run, and its dtypes in order."""
    key, records = variable.key, runs.record
    entries, groups = key.by_record(len(survey)), np.arange(len(survey))
    heirs, holders = np.array(key.inherited, np.int64).reshape(-1, 2).T
    groups[heirs] = len(survey) + holders
    stored, numbers = np.unique([form.dtype.str for form in key.forms], return_inverse=True)
    table = np.zeros((6, len(records) + 1), np.int64)
    table[BOUND] = offsets_of(runs.length * rows)
    table[1:, :-1] = (
        np.array(survey.file_of)[records],
        groups[records],
        entries.offset[records],
        numbers[entries.form[records]],
        entries.skip[records] + runs.first * variable.rows[records] * math.prod(variable.row_shape),
    )
    return table, stored.tolist()


def table_from_index(
    description: dict[str, Any], load: Callable[[str], HeldArray], files: Sequence[SourceFile]
) -> Table:
    """The table that an index stands for. `load` gives its arrays by name."""
    held = functools.cache(load)
    owners, fields = SteppedColumn(held("owners")), {}
    for number, each in enumerate(description["variables"]):
        place = KeyLocation(
            bytes.fromhex(each["path"]),
            tuple(each["field"]),
            tuple(map(np.dtype, each["stored"])),
            each["row_elements"],
            held("group_bytes"),
            held("group_bounds"),
            each.get("is_image", False),
        )
        dtype = TEXT if each["dtype"] == "text" else np.dtype(each["dtype"])
        pieces, row_shape = held(f"pieces_{number}"), tuple(each["row_shape"])
        column: Column = RecordColumn(dict(enumerate(files)), pieces, place, row_shape, dtype)
        if each["is_repeated"]:
            column = RepeatedColumn(column, owners)
        fields[each["name"]] = Field(tuple(each["dims"]), column, dict(each["attrs"]))
    names = PackedTextColumn(held("name_bytes"), held("name_bounds"))
    fields[RECORD] = Field((SAMPLE,), RepeatedColumn(names, owners))
    ragged = {
        dim: Ragged(SteppedColumn(held(f"start_{number}")), SteppedColumn(held(f"count_{number}")))
        for number, dim in enumerate(description["ragged"])
    }
    return Table(fields, ragged, description.get("attrs", {}))
