"""Deciding which keys, records and conformers stay, and saving the index of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lazyds.errors import SourceError
from lazyds.fetch.in_place import SourceFile
from lazyds.fetch.locate import File
from lazyds.model.arrays import MemoryColumn
from lazyds.model.runs import Rows, offsets_of
from lazyds.model.table import RECORD, SAMPLE, Table, ragged_names
from lazyds.sources.hdf5.records.depth import check_depth, deeper_advice
from lazyds.sources.hdf5.records.filters import Mask, fits_elements, kept_runs, samples_with
from lazyds.sources.hdf5.records.keys import ATOMIC_NUMBERS, UNKNOWN
from lazyds.sources.hdf5.records.kinds import Axes
from lazyds.sources.hdf5.records.layout import ConformerRuns, dims_of, lay_out, table_from_index
from lazyds.sources.hdf5.records.options import AxisKind, RecordOptions
from lazyds.sources.hdf5.records.survey import RecordSurvey
from lazyds.sources.hdf5.records.variables import Variable, key_variables
from lazyds.sources.saved_index import SavedIndex
from lazyds.sources.variable_names import collision, name_text, variable_name

# Raise it whenever the same files and options would give another index.
FORMAT = 3
_MOST_NAMED = 20
_REASONS = {
    "missing_key": "lacking a key",
    "empty": "without conformers or steps",
    "elements": "by the element filter",
    "nan": "with NaN",
}


def save_index(survey: RecordSurvey, options: RecordOptions, index: SavedIndex) -> None:
    """Fill an empty index of the files that were surveyed."""
    if not options.keys:
        check_depth(survey, options)
    try:
        choice = _Choice(survey, options)
    except SourceError as error:
        if advice := deeper_advice(survey, options):
            raise SourceError(f"{error} {advice}") from None
        raise
    description, arrays = lay_out(choice.survey, choice.variables, choice.runs)
    index.save({**description, "attrs": choice.attrs()}, **arrays)


def label_of(files: Sequence[SourceFile] | Sequence[File]) -> str:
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
    report = ", ".join(parts)
    return f"left out {report}.{_images_advice(report)}" if parts else ""


def _images_advice(problem: str) -> str:
    """Variable-length and opaque types, which are not read otherwise, may hold image files."""
    could_be = "its type, object," in problem or "its type, |V" in problem
    return " If a key holds image files, name it in images=." * could_be


class _Choice:
    """The variables and the samples that some options choose, in the order that modelforge does."""

    def __init__(self, survey: RecordSurvey, options: RecordOptions) -> None:
        self.survey, self.options, self.label = survey, options, label_of(survey.files)
        self.records: dict[str, int] = {}
        self.conformers: dict[str, int] = {}
        self.keys = dict.fromkeys(survey.strays[:_MOST_NAMED], "no key of a record")
        if len(survey.strays) > _MOST_NAMED:
            self.keys["..."] = f"{len(survey.strays) - _MOST_NAMED} more like those"

        for path, key in survey.keys.items() if options.record else ():
            # Attrs describe their record or file, so they have no say in what counts its steps.
            if key.is_attr and path not in ATOMIC_NUMBERS:
                key.tag = AxisKind.RECORD
        paths = self._paths()
        self._check_images(paths)
        declared_kinds = self._declared_kinds(paths)
        declared_kinds = self._evident_kinds(paths, declared_kinds) | declared_kinds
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
        _check_names(self.variables, self.label)
        self.runs = ConformerRuns(kept, np.zeros_like(kept), counts[kept])
        if options.elements:
            self._filter_elements()
        if options.on_nan != "keep":
            self._filter_nan()

    def attrs(self) -> dict[str, Any]:
        """The attrs that say what was left out."""
        found = {"records": self.records, "conformers": self.conformers, "keys": self.keys}
        return {f"dropped_{noun}": counts for noun, counts in found.items() if counts}

    def _paths(self) -> dict[str, str]:
        """The path of each variable's key, by name."""
        keys, asked = self.survey.keys, self.options.keys
        for path in (asked or {}).values():
            if path in keys and keys[path].problem:
                raise SourceError(
                    f"{path!r} in {self.label} cannot be read: {keys[path].problem}. Leave it out "
                    f"of keys=.{_images_advice(str(keys[path].problem))}"
                )
            if path not in keys or not keys[path].forms:
                raise SourceError(
                    f"No record of {self.label} has values for {path!r}. The first, "
                    f"{self.survey.names[0]!r}, has {self.survey.key_names(0)[:100]}."
                )
        if asked:
            return dict(asked)
        paths: dict[str, str] = {}
        for path, key in sorted(keys.items()):
            if key.problem or not key.forms:
                self.keys[path] = key.problem or "it holds no value"
            elif paths.setdefault(variable_name(path), path) != path:
                name = variable_name(path)
                raise collision(name, repr(paths[name]), f"{path!r} in {self.label}")
        return paths

    def _check_images(self, paths: dict[str, str]) -> None:
        known = {*paths, *map(variable_name, paths.values())}
        for name in self.options.images or ():
            if name not in known:
                raise SourceError(
                    f"images= names {name!r}, which is not among the keys read from {self.label}: "
                    f"{sorted({*paths, *self.keys} & {*paths, *self.survey.keys})[:100]}."
                )

    def _evident_kinds(
        self, paths: dict[str, str], declared: dict[str, AxisKind]
    ) -> dict[str, AxisKind]:
        """The kinds of images, which their shapes decide."""
        kinds = {}
        for name, path in paths.items():
            if not (key := self.survey.keys[path]).is_image:
                continue
            is_several = any(len(form.shape) > 1 for form in key.forms)
            kind = kinds[path] = AxisKind.SYSTEM if is_several else AxisKind.RECORD
            if declared.get(path, kind) != kind:
                raise SourceError(
                    f"{name!r} in {self.label} holds one image for each "
                    f"{'step' if is_several else 'record'}, and a sample has one, so it cannot be "
                    f"{declared[path]}. Give kinds= as a mapping that leaves it out."
                )
        return kinds

    def _declared_kinds(self, paths: dict[str, str]) -> dict[str, AxisKind]:
        """The kinds that the user gave, by path."""
        kinds, keys = self.options.kinds or {}, self.survey.keys
        if isinstance(kinds, str):
            # A scalar has no axes to explain, and nor has one image, or a record's attr.
            arrays = {
                path
                for path in paths.values()
                if any(len(form.shape) > keys[path].is_image for form in keys[path].forms)
                and not (self.options.record and keys[path].is_attr)
            }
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
        return table_from_index(
            description, lambda name: MemoryColumn(arrays[name]), self.survey.files
        )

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
        # A NaN in a record's metadata drops no conformer, unless the record is the sample.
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


def _check_names(variables: Sequence[Variable], label: str) -> None:
    taken = {RECORD: "The names of the records", SAMPLE: "A dimension"}
    for variable in variables:
        taken.update(dict.fromkeys(dims_of(variable), "A dimension"))
        taken.update(
            dict.fromkeys(ragged_names(variable.dim) if variable.dim else (), "A coordinate")
        )
    for variable in variables:
        path = repr(name_text(variable.key.path))
        if variable.name in taken:
            raise collision(variable.name, taken[variable.name], f"{path} in {label}")
        taken[variable.name] = path
