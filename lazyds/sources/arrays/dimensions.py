"""What dimensions are called: first as `dims` says, and at last for each variable."""

import fnmatch
from collections.abc import Mapping
from dataclasses import replace

from lazyds.errors import SourceError
from lazyds.model.table import SAMPLE, ragged_names
from lazyds.sources.arrays.options import EACH_FILE, ArrayOptions
from lazyds.sources.arrays.stored import ArrayFile, StoredArray
from lazyds.sources.variable_names import variable_name


def with_dims(file: ArrayFile, options: ArrayOptions) -> ArrayFile:
    """A file whose axes have the names that `dims` gives. The first pattern that fits counts."""
    named: dict[str, StoredArray] = {}
    sizes: dict[str, tuple[int, str]] = {}
    for pattern, dims in options.dims:
        found = [n for n in file.arrays if fnmatch.fnmatchcase(n, variable_name(pattern))]
        if not found:
            raise SourceError(
                f"The pattern {pattern!r} in dims= fits no array of {file.label}, which has "
                f"{list(file.arrays)[:40]}. Change the pattern, or add its arrays to keys=."
            )
        own = dims[dims[:1] == (SAMPLE,) :] if options.sample_dim == EACH_FILE else dims
        for name in (name for name in found if name not in named):
            each = file.arrays[name]
            if len(own) != len(each.shape):
                raise SourceError(
                    f"dims= gives the {len(own)} names {own} to {each.label}, which has shape "
                    f"{each.shape}. Give one for each axis, or narrow the pattern {pattern!r}."
                )
            named[name] = replace(each, dims=own)
            for dim, size in zip(own, each.shape, strict=True):
                if sizes.setdefault(dim, (size, each.label))[0] != size:
                    raise SourceError(
                        f"dims= puts {sizes[dim][0]} values of {sizes[dim][1]} and {size} of "
                        f"{each.label} on one dimension, {dim!r}. Give them different names."
                    )
    for dim, (size, _) in sizes.items():
        if dim in file.arrays and dim not in named and file.arrays[dim].shape == (size,):
            named[dim] = replace(file.arrays[dim], dims=(dim,))
    # Where `dims` renames a file's dimension to `sample`, all the arrays on it follow.
    renamed = {
        old
        for name, each in named.items()
        for old, new in zip(file.arrays[name].dims, each.dims, strict=False)
        if old and new == SAMPLE and options.sample_dim != EACH_FILE
    }
    arrays = {}
    for name, each in (file.arrays | named).items():
        each = replace(each, is_coord=each.is_coord or each.dims == (name,))
        if name not in named and sum(dim in renamed for dim in each.dims) == 1:
            each = replace(each, dims=tuple(SAMPLE if d in renamed else d for d in each.dims))
        arrays[name] = each
    return replace(file, arrays=arrays)


def name_dimensions(
    arrays: Mapping[str, StoredArray], along: set[str], label: str, group: str
) -> dict[str, tuple[str, ...]]:
    """Each variable's dimensions. Two share one only where the file or `dims` says that they do."""
    if SAMPLE in arrays:
        each = arrays[SAMPLE]
        if SAMPLE not in along or len(each.shape) > 1 or each.ragged:
            raise SourceError(
                f"{label} has an array named {SAMPLE!r}, which is the name of the first dimension. "
                f"Give it another with keys={{'new_name': {SAMPLE!r}, ...}}."
            )
    taken = {SAMPLE, *arrays}
    shared: dict[tuple[str, int], str] = {}

    def fresh(name: str) -> str:
        while taken.intersection((name, *ragged_names(name))):
            name += "_"
        taken.update((name, *ragged_names(name)))
        return name

    def declared(dim: str, size: int) -> str:
        if (dim, size) not in shared:
            name = dim.removeprefix(f"{group}.")
            own = arrays.get(name)
            # Only a dimension's coordinate may have its name.
            is_coord = own and name not in along and (own.dims, own.shape) == ((dim,), (size,))
            shared[dim, size] = name if is_coord else fresh(name)
        return shared[dim, size]

    dims = {}
    for name, each in sorted(arrays.items()):
        dims[name] = [SAMPLE] if name in along else []
        if each.ragged:
            dims[name] = [
                declared(each.ragged_dim, -1) if each.ragged_dim else fresh(f"{name}_values")
            ]
        for axis in range(len(dims[name]), len(each.shape)):
            given = each.dims[axis] or (each.axis_labels and each.axis_labels[axis])
            dim = declared(given, each.shape[axis]) if given else None
            dims[name].append(dim if dim and dim not in dims[name] else fresh(f"{name}_dim{axis}"))
    return {name: tuple(each) for name, each in dims.items()}
