"""Deciding which keys, records and conformers stay, and saving the index of them."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyds.errors import SourceError
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import SLAB_BYTES, Array
from lazyds.model.runs import Rows, offsets_of
from lazyds.model.table import RECORD, SAMPLE, Table, ragged_names
from lazyds.progress import progress
from lazyds.sources.hdf5.names import collision, name_text, variable_name
from lazyds.sources.hdf5.records.keys import UNKNOWN
from lazyds.sources.hdf5.records.kinds import Axes
from lazyds.sources.hdf5.records.layout import ConformerRuns, dims_of, lay_out, table_of
from lazyds.sources.hdf5.records.options import AxisKind, RecordOptions
from lazyds.sources.hdf5.records.survey import Survey, survey_files
from lazyds.sources.hdf5.records.variables import Variable, key_variables
from lazyds.sources.saved_index import SavedIndex
from lazyds.storage.local import LocalFile

Mask: TypeAlias = NDArray[np.bool_]
# Raise it whenever the same files and options would give another index.
FORMAT = 2
_MOST_NAMED = 20
_REASONS = {
    "missing_key": "lacking a key",
    "empty": "without conformers or steps",
    "elements": "by the element filter",
    "nan": "with NaN",
}


def build(files: Sequence[LocalFile], options: RecordOptions, index: SavedIndex) -> None:
    """Fill an empty index of some files."""
    choice = _Choice(survey_files(files, options), options)
    description, arrays = lay_out(choice.survey, choice.variables, choice.runs)
    index.save({**description, "attrs": choice.attrs()}, **arrays)


def label_of(files: Sequence[LocalFile]) -> str:
    """Some files, for messages."""
    return files[0].label + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def describe_dropped(attrs: Mapping[str, Any]) -> str:
    """A sentence about all that was left out, or nothing."""
    parts = [
        f"{count} {noun}{'s' * (count != 1)} {_REASONS[reason]}"
        for noun in ("record", "conformer")
        for reason, count in attrs.get(f"dropped_{noun}s", {}).items()
    ]
    parts += [f"{name!r} ({why})" for name, why in attrs.get("dropped_keys", {}).items()]
    return f"left out {', '.join(parts)}." if parts else ""


class _Choice:
    """The variables and the samples that some options choose, in the order that modelforge does."""

    def __init__(self, survey: Survey, options: RecordOptions) -> None:
        self.survey, self.options, self.label = survey, options, label_of(survey.files)
        self.records: dict[str, int] = {}
        self.conformers: dict[str, int] = {}
        self.keys = dict.fromkeys(survey.strays[:_MOST_NAMED], "no key of a record")
        if len(survey.strays) > _MOST_NAMED:
            self.keys["..."] = f"{len(survey.strays) - _MOST_NAMED} more like those"

        paths = self._paths()
        declared_kinds = self._declared_kinds(paths)
        kept = self._complete(paths)
        self.axes = Axes(survey, paths, declared_kinds, self.label)
        counts = self.axes.conformers
        counts = np.ones(len(survey), np.int64) if counts is None else counts
        for record in kept[counts[kept] == UNKNOWN][:1]:
            raise SourceError(
                f"Nothing in {survey.where(record)} says how many conformers or steps it has. "
                "Ask for a key that has one value for each, or pass kinds='per_record'."
            )
        kept = self._drop("empty", kept, counts[kept] > 0)
        self.variables = [
            variable
            for name, path in paths.items()
            for variable in key_variables(self.axes, path, name, kept)
        ]
        _check_names(self.variables)
        self.runs = ConformerRuns(kept, np.zeros_like(kept), counts[kept])
        if options.elements:
            self._filter_elements()
        if options.on_nan != "keep":
            self._filter_nan()

    def attrs(self) -> dict[str, Any]:
        """The record of what was left out."""
        found = {"records": self.records, "conformers": self.conformers, "keys": self.keys}
        return {f"dropped_{noun}": counts for noun, counts in found.items() if counts}

    def _paths(self) -> dict[str, str]:
        """The path of each variable's key, by name."""
        keys, asked = self.survey.keys, self.options.keys
        for path in (asked or {}).values():
            if path in keys and keys[path].problem:
                raise SourceError(
                    f"{path!r} in {self.label} cannot be read: {keys[path].problem}. Leave it out "
                    "of keys=."
                )
            if path not in keys or not keys[path].forms:
                raise SourceError(
                    f"No record of {self.label} has values for {path!r}. The first, "
                    f"{self.survey.names[0]!r}, has {self.survey.key_names(0)[:100]}."
                )
        if asked:
            return dict(asked)
        _check_depth(self.survey)
        paths: dict[str, str] = {}
        for path, key in sorted(keys.items()):
            if key.problem or not key.forms:
                self.keys[path] = key.problem or "it holds no value"
            elif paths.setdefault(variable_name(path), path) != path:
                raise collision(variable_name(path), paths[variable_name(path)], path)
        return paths

    def _declared_kinds(self, paths: dict[str, str]) -> dict[str, AxisKind]:
        """The kinds that the user gave, by path."""
        kinds, keys = self.options.kinds or {}, self.survey.keys
        if isinstance(kinds, str):
            # A scalar has no axes to explain.
            arrays = {path for path in paths.values() if any(f.shape for f in keys[path].forms)}
            return {p: AxisKind(kinds) if p in arrays else AxisKind.RECORD for p in paths.values()}
        for name in kinds:
            if paths.get(name, name) not in keys:
                raise SourceError(
                    f"kinds= names {name!r}, which is not among the keys read from {self.label}: "
                    f"{sorted(paths)[:100]}."
                )
        return {paths.get(name, name): AxisKind(kind) for name, kind in kinds.items()}

    def _complete(self, paths: dict[str, str]) -> Rows:
        """The records that have every key. Keys that are dropped instead leave `paths`."""
        survey = self.survey
        complete = np.ones(len(survey), bool)
        # A record without conformers goes whatever it has.
        excused = np.array(survey.counts) == 0
        for name, path in list(paths.items()):
            lacking = (survey.keys[path].by_record(len(survey)).form == UNKNOWN) & ~excused
            share = f"{lacking.sum()} of {len(survey)} records"
            if lacking.any() and self.options.on_missing == "raise":
                raise SourceError(
                    f"{path!r} is missing from {share}, first from {survey.where(lacking.argmax())}"
                    ". Give lazyds.Records on_missing='skip' to leave out such records, "
                    "on_missing='drop_key' to leave out such keys, or others as keys=."
                )
            if lacking.any() and self.options.on_missing == "drop_key":
                self.keys[name] = f"missing from {share}"
                del paths[name]
            else:
                complete &= ~lacking
        if not paths:
            raise self._nothing_left("key")
        kept = self._drop("missing_key", np.arange(len(survey)), complete)
        return self._drop("empty", kept, ~excused[kept])

    def _drop(self, reason: str, records: Rows, keep: Mask) -> Rows:
        if not keep.all():
            self.records[reason] = self.records.get(reason, 0) + int((~keep).sum())
        if not keep.any():
            raise self._nothing_left("record")
        return records[keep]

    def _nothing_left(self, noun: str) -> SourceError:
        report = describe_dropped(self.attrs()) or "the groups are empty."
        return SourceError(
            f"No {noun} of {self.label} is left: {report} Check group=, keys= and the filters."
        )

    def _narrow(self, reason: str, keep: Mask) -> None:
        before = np.unique(self.runs.record)
        self.runs = kept_runs(self.runs, keep)
        if not keep.all() and self.axes.conformers is not None:
            self.conformers[reason] = int((~keep).sum())
        self._drop(reason, before, np.isin(before, self.runs.record))

    def _table(self, variables: Sequence[Variable]) -> Table:
        description, arrays = lay_out(self.survey, variables, self.runs)
        return table_of(description, lambda name: MemoryColumn(arrays[name]), self.survey.files)

    def _filter_elements(self) -> None:
        path, survey = self.axes.numbers, self.survey
        needs = "The element filter needs integer atomic numbers, in a key named 'atomic_numbers'"
        if path is None or any(form.dtype.kind not in "iuf" for form in survey.keys[path].forms):
            raise SourceError(
                f"{needs}, and {self.label} has none. If they have another name, such as z, pass "
                "keys={'atomic_numbers': 'z', ...}."
            )
        kept = self.runs.record
        for record in kept[survey.keys[path].by_record(len(survey)).form[kept] == UNKNOWN][:1]:
            raise SourceError(
                f"{needs}, which {survey.where(record)} lacks. Add {path!r} to keys=, and pass "
                "on_missing='skip'."
            )
        table = self._table(list(key_variables(self.axes, path, "numbers", kept)))
        self._narrow("elements", fits_elements(table, "numbers", self.options.elements))

    def _filter_nan(self) -> None:
        # Metadata is no conformer's, unless the whole record is the sample.
        suspects = [
            variable
            for variable in self.variables
            if variable.leaf.dtype.kind in "fc"
            and (variable.has_conformers or self.axes.conformers is None)
        ]
        table = self._table(suspects)
        keep = np.ones(len(table), bool)
        try:
            for variable in suspects:
                keep &= ~samples_with(table, variable.name, [np.isnan])[0]
                if self.options.on_nan == "raise" and not keep.all():
                    raise self._has_nan(variable.name, int(keep.argmin()))
        finally:
            table.release()
        self._narrow("nan", keep)

    def _has_nan(self, name: str, sample: int) -> SourceError:
        bounds = offsets_of(self.runs.length)
        run = np.searchsorted(bounds, sample, "right") - 1
        return SourceError(
            f"{name!r} holds a NaN in conformer {self.runs.first[run] + sample - bounds[run]} of "
            f"{self.survey.where(self.runs.record[run])}. Pass on_nan='skip' to leave out such "
            "conformers, or on_nan='keep'."
        )


def _check_depth(survey: Survey) -> None:
    """Refuse to take the parent of the records for a record, as a forgotten `group` would."""
    if any(key.records > 1 for key in survey.keys.values()):
        return
    nested: set[int] = set()
    direct: set[int] = set()
    for key in survey.keys.values():
        if key.entries and not key.is_attr:
            (nested if b"/" in key.path else direct).add(key.entries[0])
    for record in sorted(nested - direct)[:1]:
        raise SourceError(
            f"The {survey.where(record)} holds only groups. If those are the records, pass "
            f"group={name_text(survey.groups[record])!r}. If not, list the keys= to read."
        )


def _check_names(variables: Sequence[Variable]) -> None:
    taken = {RECORD: "the names of the records", SAMPLE: "a dimension"}
    for variable in variables:
        taken.update(dict.fromkeys(dims_of(variable), "a dimension"))
        taken.update(
            dict.fromkeys(ragged_names(variable.dim) if variable.dim else (), "a coordinate")
        )
    for variable in variables:
        path = name_text(variable.key.path)
        if variable.name in taken:
            raise collision(variable.name, taken[variable.name], path)
        taken[variable.name] = path


def samples_with(table: Table, name: str, tests: Sequence[Callable[[Array], Mask]]) -> Mask:
    """For each test and each sample, whether any of the sample's values passes the test."""
    column, dim = table.fields[name].column, table.ragged_dim(name)
    ragged = table.ragged[dim] if dim else None
    longest = max((int(slab.max()) for _, slab in ragged.count.slabs()), default=1) if ragged else 1
    step = max(1, SLAB_BYTES // max(8, longest * column.row_bytes))
    found = np.zeros((len(tests), len(table)), bool)
    with progress(f"Checking {name}", len(table), unit=" samples") as advance:
        for low in range(0, len(table), step):
            high = min(low + step, len(table))
            starts = ragged.start.read(low, high) if ragged else np.arange(low, high)
            stops = starts + (ragged.count.read(low, high) if ragged else 1)
            values = column.read(int(starts[0]), int(stops[-1]))
            for row, test in zip(found, tests, strict=True):
                hits = offsets_of(test(values).sum(axis=tuple(range(1, values.ndim))))
                row[low:high] = hits[stops - starts[0]] > hits[starts - starts[0]]
            advance(high - low)
    return found


def fits_elements(table: Table, name: str, rules: list[list[int]]) -> Mask:
    """Whether each sample's atomic numbers fit any rule of an element filter."""
    numbers = sorted({abs(number) for rule in rules for number in rule})
    tests = [functools.partial(operator.eq, number) for number in numbers]
    has = dict(zip(numbers, samples_with(table, name, tests), strict=True))
    fits = np.zeros(len(table), bool)
    for rule in rules:
        fits |= np.all([has[abs(number)] == (number > 0) for number in rule], axis=0)
    return fits


def kept_runs(runs: ConformerRuns, keep: Mask) -> ConformerRuns:
    """The runs that are left of some, given whether each of their samples stays."""
    bounds = offsets_of(runs.length)
    edges = np.union1d(bounds, np.flatnonzero(keep[1:] != keep[:-1]) + 1)
    starts, lengths = edges[:-1], np.diff(edges)
    starts, lengths = starts[keep[starts]], lengths[keep[starts]]
    old = np.searchsorted(bounds, starts, "right") - 1
    return ConformerRuns(runs.record[old], runs.first[old] + starts - bounds[old], lengths)
