"""From what was found in each file to one table."""

from collections.abc import Sequence
from typing import Any

from lazyds.errors import SourceError, warn
from lazyds.fetch.workspace import Workspace
from lazyds.model.attrs import is_packing, join_attrs, same_value
from lazyds.model.column import TEXT, Column
from lazyds.model.table import SAMPLE, Field, Table
from lazyds.model.views import Joined
from lazyds.sources.hdf5.arrays.axes import name_dimensions, sample_names, unequal
from lazyds.sources.hdf5.arrays.columns import column_of
from lazyds.sources.hdf5.arrays.ragged import ragged_of
from lazyds.sources.hdf5.arrays.variables import Stored
from lazyds.sources.hdf5.arrays.walk import Walk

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
        attrs = _common(parts, name, left_out)
        is_coord = name == SAMPLE or (each.is_scale and len(each.shape) == 1 and not each.fields)
        fields[name] = Field(dims[name], column, attrs, is_coord and not each.is_ragged)
    attrs = _common(walks, "", left_out)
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
        if not same_value(first, column.load()):
            raise SourceError(
                f"{name!r} is not along 'sample', so it cannot be joined, yet it differs between "
                f"{parts[0].storage.file.label} and {part.storage.file.label}. Leave it out with "
                "keys=."
            )


def _common(parts: Sequence[Stored | Walk], name: str, left_out: dict[str, str]) -> dict[str, Any]:
    all_attrs = [part.attrs for part in parts]
    common, differing = join_attrs(all_attrs)
    for attr in differing:
        if isinstance(first := parts[0], Stored) and is_packing(attr, all_attrs):
            raise SourceError(
                f"{first.storage.label} has another {attr} than in other files, so the joined "
                "numbers could not be decoded. Open each file alone, apply xarray.decode_cf, and "
                "join them with lazyds.concat."
            )
        left_out[f"{name}@{attr}"] = "the files do not agree on this attr"
    return common
