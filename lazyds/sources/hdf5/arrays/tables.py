"""From what was found in each file to one table."""

from collections.abc import Mapping, Sequence
from typing import Any

from lazyds.errors import SourceError, warn
from lazyds.fetch.workspace import Workspace
from lazyds.model.attrs import is_packing, join_attrs, same_value
from lazyds.model.column import TEXT, Column
from lazyds.model.table import SAMPLE, Field, Table, ragged_names
from lazyds.model.views import JoinedView
from lazyds.sources.hdf5.arrays.columns import ragged_of, variable_column
from lazyds.sources.hdf5.arrays.variables import FileVariable
from lazyds.sources.hdf5.arrays.walk import ArrayWalk
from lazyds.sources.hdf5.sizes import declared_bytes, hollow, is_hollow

LEFT_OUT = "left_out"
# Lengths closer than this ratio look like one length and a mistake.
_NEAR = 0.8
# Other arrays count as constants while they hold this share of the samples' values, or this many.
_SMALL_SHARE, _SMALL_SIZE = 0.1, 64
_MOST_LISTED = 8
# What may be declared and never written: of an array, of one row, and of what opening must read.
_HOLLOW_BYTES, _HOLLOW_ROW_BYTES, _HOLLOW_INDEX_BYTES = 1 << 44, 1 << 32, 1 << 27


def join_files(
    workspace: Workspace, walks: Sequence[ArrayWalk], group: str, *, chosen: bool
) -> Table:
    """The files' variables, joined along `sample`. What is left out is reported once."""
    for walk in walks:
        for name, each in walk.variables.items():
            _check_size(name, each)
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
            columns = [variable_column(workspace, part) for part in parts]
            if name not in along:
                _check_equal(name, parts, columns)
            column = JoinedView(columns) if name in along and len(parts) > 1 else columns[0]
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


def _check_size(name: str, variable: FileVariable) -> None:
    storage, itemsize = variable.storage, variable.storage.dtype.itemsize
    size = declared_bytes(storage.shape, itemsize)
    files = {storage.file, *(b.file for b in storage.backing), *(s[0] for s in storage.segments)}
    stored = sum(file.stamp.size for file in files)
    is_index = variable.is_ragged or variable.is_scale or name == SAMPLE
    if is_hollow(size, stored, _HOLLOW_INDEX_BYTES if is_index else _HOLLOW_BYTES) or is_hollow(
        declared_bytes(storage.shape[1:], itemsize), stored, _HOLLOW_ROW_BYTES
    ):
        raise hollow(f"{storage.label}, of shape {storage.shape},", size, stored)


def _check_alike(walk: ArrayWalk, model: ArrayWalk, along: set[str]) -> None:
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


def _form(variable: FileVariable, is_along: bool) -> str:
    sizes = [SAMPLE if is_along and not axis else str(n) for axis, n in enumerate(variable.shape)]
    kind = "text" if variable.dtype == TEXT else variable.dtype
    return f"{'ragged ' * variable.is_ragged}{kind} of shape ({', '.join(sizes)})"


def _check_equal(name: str, parts: Sequence[FileVariable], columns: Sequence[Column]) -> None:
    first = columns[0].load() if len(columns) > 1 else None
    for part, column in zip(parts[1:], columns[1:], strict=True):
        if not same_value(first, column.load()):
            raise SourceError(
                f"{name!r} is not along 'sample', so it cannot be joined, yet it differs between "
                f"{parts[0].storage.file.label} and {part.storage.file.label}. Leave it out with "
                "keys=."
            )


def _common(
    parts: Sequence[FileVariable | ArrayWalk], name: str, left_out: dict[str, str]
) -> dict[str, Any]:
    all_attrs = [part.attrs for part in parts]
    common, differing = join_attrs(all_attrs)
    for attr in differing:
        if isinstance(first := parts[0], FileVariable) and is_packing(attr, all_attrs):
            raise SourceError(
                f"{first.storage.label} has another {attr} than in other files, so the joined "
                "numbers could not be decoded. Open each file alone, apply xarray.decode_cf, and "
                "join them with lazyds.concat."
            )
        left_out[f"{name}@{attr}"] = "the files do not agree on this attr"
    return common


def sample_names(variables: Mapping[str, FileVariable], label: str, *, chosen: bool) -> set[str]:
    """The variables along `sample`. If the user has `chosen` them, that is all but scalars."""
    arrays = {name: each for name, each in variables.items() if each.shape}
    if not arrays:
        return set()
    main = arrays[max(arrays, key=lambda name: (arrays[name].size, arrays[name].shape[0], name))]
    length, dimension = main.shape[0], main.scales[0]
    along = {name: each for name, each in arrays.items() if each.shape[0] == length}
    if chosen:
        if len(along) < len(arrays):
            raise unequal(arrays, label)
        return set(along)
    later = {scale for each in along.values() for scale in each.scales[1:] if scale}

    def is_on_other_dim(each: FileVariable) -> bool:
        """Whether the file itself puts an array on another dimension."""
        scale = each.scales[0]
        return scale in later - {dimension} or bool(dimension and scale and scale != dimension)

    along = {name: each for name, each in along.items() if not is_on_other_dim(each)}
    others = [
        each for name, each in arrays.items() if name not in along and not is_on_other_dim(each)
    ]
    widths = {size for each in along.values() for size in each.shape[1:]}
    constants = []
    for each in others:
        rows = each.shape[0]
        is_table = each.dtype == TEXT or (rows in widths and len(each.shape) == 1)
        if min(rows, length) >= _NEAR * max(rows, length) or not (is_table or 2 * rows < length):
            raise unequal(arrays, label)
        constants.append(0 if is_table else each.size)
    if sum(constants) > max(_SMALL_SIZE, _SMALL_SHARE * sum(e.size for e in along.values())):
        raise unequal(arrays, label)
    return set(along)


def unequal(arrays: Mapping[str, FileVariable], label: str) -> SourceError:
    """The error that lists the arrays by length, and says how to choose among them."""
    by_length: dict[int, list[str]] = {}
    for name, each in sorted(arrays.items(), key=lambda item: -item[1].size):
        by_length.setdefault(each.shape[0], []).append(name)
    parts = [f"{length} rows in {_some(names)}" for length, names in by_length.items()]
    more = "; and more" if len(parts) > _MOST_LISTED else ""
    example = sorted(next(iter(by_length.values()))[:_MOST_LISTED])
    groups = {name.partition(".")[0] for name in arrays if "." in name}
    records = " If it has one group for each record, use lazyds.Records." * (len(groups) > 1)
    return SourceError(
        f"The arrays in {label} have unequal lengths: {'; '.join(parts[:_MOST_LISTED])}{more}. "
        f"If they should be equal, the file is incomplete. Otherwise choose arrays of one length, "
        f"such as keys={example}, or one group with group=.{records}"
    )


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(map(repr, names[:_MOST_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def name_dimensions(
    variables: Mapping[str, FileVariable], along: set[str], label: str, group: str
) -> dict[str, tuple[str, ...]]:
    """Each variable's dimensions. Two share one only where the file says that they do."""
    if SAMPLE in variables:
        each = variables[SAMPLE]
        if SAMPLE not in along or len(each.shape) > 1 or each.is_ragged:
            raise SourceError(
                f"{label} has an array named {SAMPLE!r}, which is the name of the first dimension. "
                f"Give it another with keys={{'new_name': {SAMPLE!r}, ...}}."
            )
    taken = {SAMPLE, *variables}
    shared: dict[tuple[str, int], str] = {}

    def fresh(name: str) -> str:
        while taken.intersection((name, *ragged_names(name))):
            name += "_"
        taken.update((name, *ragged_names(name)))
        return name

    def declared(scale: str, size: int) -> str:
        if (scale, size) not in shared:
            name = scale.removeprefix(f"{group}.")
            own = variables.get(name)
            # Only a dimension's coordinate may have its name.
            is_coord = own and name not in along and (own.scales, own.shape) == ((scale,), (size,))
            shared[scale, size] = name if is_coord else fresh(name)
        return shared[scale, size]

    dims = {}
    for name, each in sorted(variables.items()):
        if each.is_ragged:
            dims[name] = [fresh(f"{name}_values")]
            continue
        dims[name] = [SAMPLE] if name in along else []
        for axis in range(len(dims[name]), len(each.shape)):
            given = each.scales[axis] or each.labels[axis]
            dim = declared(given, each.shape[axis]) if given else None
            dims[name].append(dim if dim and dim not in dims[name] else fresh(f"{name}_dim{axis}"))
    return {name: tuple(each) for name, each in dims.items()}
