"""From what was found in each file to one table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyds.errors import SourceError, warn
from lazyds.files.workspace import Workspace
from lazyds.model.column import TEXT, Column
from lazyds.model.table import SAMPLE, Field, Table
from lazyds.model.views import Joined
from lazyds.sources.hdf5.axes import name_dimensions, sample_names, unequal
from lazyds.sources.hdf5.columns import column_of
from lazyds.sources.hdf5.ragged import ragged_of
from lazyds.sources.hdf5.stored import Stored
from lazyds.sources.hdf5.walk import Walk

LEFT_OUT = "left_out"
_MOST_LISTED = 5


def table_of(workspace: Workspace, walks: Sequence[Walk], group: str, *, chosen: bool) -> Table:
    """The files' variables, joined along `sample`. What is left out is reported once."""
    # A last file may have so few rows that it would not show which arrays hold the samples.
    model = max(walks, key=lambda walk: sum(each.size for each in walk.variables.values()))
    label = model.file.label
    along = sample_names(model.variables, label, chosen=chosen)
    for walk in walks:
        _check_alike(walk, model, along)
    left_out = {name: why for walk in walks for name, why in walk.left_out.items()}
    variables = {}
    for name, each in model.variables.items():
        if each.is_ragged and name not in along:
            left_out[name] = "its rows vary in length, and are not one for each sample"
        else:
            variables[name] = each
    dims = name_dimensions(variables, along, label, group)
    fields, ragged = {}, {}
    for name, each in variables.items():
        parts = [walk.variables[name] for walk in walks]
        if each.is_ragged:
            column, ragged[dims[name][0]] = ragged_of(workspace, parts)
        else:
            columns = [column_of(workspace, part) for part in parts]
            if name not in along:
                _check_equal(name, parts, columns)
            column = Joined(columns) if name in along and len(parts) > 1 else columns[0]
        attrs = _common([part.attrs for part in parts], f"{name}@", left_out)
        is_coord = name == SAMPLE or (each.is_scale and len(each.shape) == 1 and not each.fields)
        fields[name] = Field(dims[name], column, attrs, is_coord and not each.is_ragged)
    attrs = _common([walk.attrs for walk in walks], "@", left_out)
    if left_out:
        attrs[LEFT_OUT] = left_out = dict(sorted(left_out.items()))
        shown = "; ".join(f"{name!r}: {why}" for name, why in [*left_out.items()][:_MOST_LISTED])
        warn(f"Left {len(left_out)} out of {label}, all in attrs[{LEFT_OUT!r}]. {shown}.")
    elif not fields:
        warn(f"{label} holds no datasets{f' under {group!r}' if group else ''}.")
    return Table(fields, ragged, attrs)


def _check_alike(walk: Walk, model: Walk, along: set[str]) -> None:
    remedy = "Files are joined only if they agree. Choose what they share with keys=."
    for name in sorted(walk.variables.keys() ^ model.variables.keys()):
        has, lacks = (walk, model) if name in walk.variables else (model, walk)
        raise SourceError(f"{name!r} is in {has.file.label} but not {lacks.file.label}. {remedy}")
    for name, each in walk.variables.items():
        found, expected = (_form(v, name in along) for v in (each, model.variables[name]))
        if found != expected:
            raise SourceError(
                f"{name!r} is {expected} in {model.file.label} but {found} in {walk.file.label}. "
                f"{remedy}"
            )
    arrays = {name: walk.variables[name] for name in sorted(along)}
    if len({each.shape[0] for each in arrays.values()}) > 1:
        raise unequal(arrays, walk.file.label)


def _form(variable: Stored, is_along: bool) -> str:
    sizes = [SAMPLE if is_along and not axis else str(n) for axis, n in enumerate(variable.shape)]
    kind = "text" if variable.dtype == TEXT else variable.dtype
    return f"{'ragged ' * variable.is_ragged}{kind} of shape ({', '.join(sizes)})"


def _check_equal(name: str, parts: Sequence[Stored], columns: Sequence[Column]) -> None:
    first = columns[0].load() if len(columns) > 1 else None
    for part, column in zip(parts[1:], columns[1:], strict=True):
        if not _same(first, column.load()):
            raise SourceError(
                f"{name!r} is not along 'sample', so it cannot be joined, yet it differs between "
                f"{parts[0].storage.file.label} and {part.storage.file.label}. Leave it out with "
                "keys=."
            )


def _common(
    each: Sequence[dict[str, Any]], prefix: str, left_out: dict[str, str]
) -> dict[str, Any]:
    """The attrs that all files agree on. One file's units would be wrong for another's rows."""
    common = {}
    for key in dict.fromkeys(key for attrs in each for key in attrs):
        if all(key in attrs and _same(attrs[key], each[0].get(key)) for attrs in each):
            common[key] = each[0][key]
        else:
            left_out[prefix + key] = "the files do not agree on this attr"
    return common


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray | np.generic) and isinstance(b, np.ndarray | np.generic):
        return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc" and b.dtype.kind in "fc")
    return type(a) is type(b) and a == b
