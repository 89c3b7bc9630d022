"""Attrs that say what label numbers mean, and whether those of some tables agree.

Legends that differ may still agree, as when one lists more classes. They clash where they give one
number different names, or one name different numbers.
"""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lazyds.errors import DatasetError
from lazyds.model.table import SAMPLE, Field, Table

Legend: TypeAlias = frozenset[tuple[int, str]]

_SUBJECT = "(class|label|target|category|cat|synset|wnid|species|action|token)"
_LIST = "(classes|labels|categories|synsets|wnids|enum|legend|vocab|vocabulary|flag_meanings)"
_TABLE = "(names?|list|map|mapping|dict|table|lookup|index|indices|idx|ids?|encoding|levels)"
_NUMBER = "(index|idx|ids?|ix|int|num|number|code)"
# Matched against a name's last words, in lower case and joined by underscores.
_LEGEND_NAME = re.compile(
    rf"(^|_)({_LIST}|{_SUBJECT}(e?s)?_?{_TABLE}|[a-z]+_to_{_NUMBER}|{_NUMBER}_to_[a-z]+)$"
)
_LABEL_NAME = re.compile(rf"{_SUBJECT}|mask|seg|^y$", re.IGNORECASE)


def check_legends(tables: Sequence[Table], labels: Sequence[str] = ()) -> None:
    """Refuse tables with the same variables whose label numbers mean different things."""
    first = tables[0]
    fields = {n: first.fields[n] for n in first.item_names()}
    for name, each in fields.items():
        if each.column.dtype.kind in "iubf":
            all_attrs = [table.fields[name].attrs for table in tables]
            for attr in _names(all_attrs):
                _check(attr, all_attrs, name, labels)
    all_attrs = [table.attrs for table in tables]
    for attr in _names(all_attrs):
        # A dataset keeps its attrs when the labels that they describe are dropped.
        others = (other for other in first.attrs if other != attr)
        described = {described_variable(other) for other in others} - {described_variable(attr)}
        if any(_may_be_label(n, each) and n not in described for n, each in fields.items()):
            _check(attr, all_attrs, None, labels)


def _names(all_attrs: Sequence[Mapping[Any, Any]]) -> list[Any]:
    return list(dict.fromkeys(name for attrs in all_attrs for name in attrs))


def described_variable(attr: Any) -> str | None:
    """The variable of a source's class map: `coarse_label` for `coarse_class_to_index`."""
    stem, found, _ = str(attr).partition("class_to_index")
    return f"{stem}label" if found else None


def is_class_map(attr: Any, *, on_variable: bool) -> bool:
    """Whether an attr maps names to numbers in a way that `classes="union"` can rewrite."""
    return described_variable(attr) is not None or (on_variable and attr == "enum")


def class_map_in(attrs: Mapping[Any, Any], attr: str) -> Legend | None:
    """The numbers and names of a class map, however it is stored."""
    return _legend(attr, attrs, named=True, on_variable=True)


def _may_be_label(name: str, field: Field) -> bool:
    kind, single = field.column.dtype.kind, math.prod(field.column.shape[1:]) == 1
    if _LABEL_NAME.search(name):
        return kind in "iubf"
    return kind in "iub" and single and field.dims[0] == SAMPLE


def _check(
    attr: Any, all_attrs: Sequence[Mapping[Any, Any]], variable: str | None, labels: Sequence[str]
) -> None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", str(attr)).lower()
    words = re.sub("(?<=[a-z])2(?=[a-z])", "_to_", words)
    named = bool(_LEGEND_NAME.search(words)) or (variable is not None and words == "names")
    seen: dict[Legend, int] = {}
    for number, attrs in enumerate(all_attrs):
        legend = _legend(attr, attrs, named, variable is not None)
        if not legend or legend in seen:
            continue
        for earlier, whose in seen.items():
            # Under any other name, a list is taken for a legend only if it has been reordered.
            listed = not (named or isinstance(_parsed(attrs[attr]), Mapping))
            if listed and {name for _, name in legend} != {name for _, name in earlier}:
                continue
            if clash := _clash(earlier, legend):
                both = f"{labels[whose]} and {labels[number]}" if labels else None
                raise DatasetError(
                    f"{both or f'Datasets {whose} and {number}'} differ in the attribute {attr!r}"
                    f"{f' of {variable!r}' if variable else ''}: {clash}. Renumber the labels so "
                    "that they agree, or delete the attribute if it does not name them."
                    + ("" if labels else _union_advice(attr, variable))
                )
        seen[legend] = number


def _union_advice(attr: Any, variable: str | None) -> str:
    if is_class_map(attr, on_variable=variable is not None):
        return " concat(..., classes='union') renumbers them by name."
    return " With a 'class_to_index' in its place, concat(..., classes='union') renumbers them."


def _legend(attr: Any, attrs: Mapping[Any, Any], named: bool, on_variable: bool) -> Legend | None:
    """The numbers and names in an attr, if it has the form of a legend."""
    value = _parsed(attrs.get(attr))
    if attr == "flag_meanings" and isinstance(value, str | list):
        numbers = _parsed(attrs.get("flag_values", attrs.get("flag_masks")))
        numbers = re.findall(r"-?\d+", numbers) if isinstance(numbers, str) else numbers
        value = value.split() if isinstance(value, str) else value
        if numbers is not None:
            value = dict(zip(np.ravel(numbers).tolist(), value, strict=False))
    elif named and isinstance(value, str) and re.search(r"[,;|\n]", value):
        value = [each.strip() for each in re.split(r"[,;|\n]", value)]
    if isinstance(value, list) and (named or on_variable):
        return _pairs(enumerate(value))
    if not isinstance(value, Mapping):
        return None
    legend = _pairs(value.items()) or _pairs((each, key) for key, each in value.items())
    if legend and not named:
        # Counts and settings map names to numbers too, but only a legend numbers them off.
        numbers = sorted(number for number, _ in legend)
        counts_off = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
        return legend if len(numbers) > 1 and counts_off else None
    return legend


def _parsed(value: Any) -> Any:
    """An attr in plain Python. HDF5 has no mappings, so people store theirs as JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return list(value) if isinstance(value, tuple) else value


def _pairs(pairs: Any) -> Legend | None:
    found = set()
    for number, name in pairs:
        digits = re.fullmatch(r"(-?\d{1,30})(\.0)?", str(_parsed(number)))
        if not (digits and isinstance(name, str | bytes)):
            return None
        found.add(
            (int(digits[1]), name if isinstance(name, str) else name.decode(errors="replace"))
        )
    return frozenset(found)


def _clash(one: Legend, other: Legend) -> str | None:
    """The first number or name that both legends have, and in no pair that they share."""
    for side, verb in ((0, "means"), (1, "is")):
        ours, theirs = ({pair[side]: pair[1 - side] for pair in each} for each in (one, other))
        if keys := (ours.keys() & theirs.keys()) - {pair[side] for pair in one & other}:
            key = min(keys)
            return f"{key!r} {verb} {ours[key]!r} in one, and {theirs[key]!r} in the other"
    return None
