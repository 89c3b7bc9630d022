"""Which arrays lie along `sample`, and what the other dimensions are called."""

from collections.abc import Mapping

from lazyds.errors import SourceError
from lazyds.model.column import TEXT
from lazyds.model.table import SAMPLE, ragged_names
from lazyds.sources.hdf5.arrays.variables import Stored

# Lengths closer than this ratio look like one length and a mistake.
_NEAR = 0.8
# Other arrays count as constants while they hold this share of the samples' values, or this many.
_SMALL_SHARE, _SMALL_SIZE = 0.1, 64
_MOST_LISTED = 8


def sample_names(variables: Mapping[str, Stored], label: str, *, chosen: bool) -> set[str]:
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

    def is_apart(each: Stored) -> bool:
        """Whether the file itself puts an array on another dimension."""
        scale = each.scales[0]
        return scale in later - {dimension} or bool(dimension and scale and scale != dimension)

    along = {name: each for name, each in along.items() if not is_apart(each)}
    others = [each for name, each in arrays.items() if name not in along and not is_apart(each)]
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


def unequal(arrays: Mapping[str, Stored], label: str) -> SourceError:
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
    variables: Mapping[str, Stored], along: set[str], label: str, group: str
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
