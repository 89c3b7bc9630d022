"""`keys`, for formats whose arrays are cheap to list."""

from collections.abc import Iterator
from dataclasses import replace

from lazyds.errors import SourceError
from lazyds.sources.arrays.ragged import require_stored_by_row, sparse_prefixes
from lazyds.sources.arrays.stored import ArrayFile, StoredArray
from lazyds.sources.variable_names import Keys, collision, paths_by_name, variable_name


def choose_arrays(file: ArrayFile, keys: Keys) -> ArrayFile:
    """The arrays and groups that `keys` names, under their new names, with their coordinates."""
    if (paths := paths_by_name(keys)) is None:
        return file
    arrays: dict[str, StoredArray] = {}
    attrs, taken = dict(file.attrs), set()
    for name, path in paths.items():
        old = variable_name(path)
        if old in file.left_out:
            raise SourceError(
                f"{path!r} in {file.label} cannot be read: {file.left_out[old]}. Leave it out of "
                "keys=."
            )
        found = [each for each in file.arrays if each == old or each.startswith(f"{old}.")]
        if not found:
            raise SourceError(
                f"{file.label} has no array {path!r}. Choose keys from {list(file.arrays)[:40]}."
            )
        for each in found:
            array = file.arrays[each]
            if (other := arrays.setdefault(name + each[len(old) :], array)) is not array:
                raise collision(name + each[len(old) :], other.label, array.label)
        taken.update(found)
        attrs |= {name + n[len(old) :]: v for n, v in file.attrs.items() if n.startswith(f"{old}.")}
    # Checked now, since the array that gives a sparse matrix's format may not be among the keys.
    for prefix in sparse_prefixes(sorted(taken)):
        require_stored_by_row(file, prefix)
    asked = set(arrays)
    for name in [each for array in arrays.values() for each in coordinate_names(array)]:
        if name in file.arrays and name not in taken:
            arrays.setdefault(name, file.arrays[name])
    return replace(file, arrays=arrays, attrs=attrs, left_out={}, unasked=arrays.keys() - asked)


def without_misfit_scales(file: ArrayFile) -> ArrayFile:
    """A file without the dimension scales that nobody asked for and that have the wrong length."""
    misfits = {
        dim
        for name, each in file.arrays.items()
        for dim, size in zip(each.dims, each.shape, strict=False)
        if name not in file.unasked
        and dim in file.unasked & file.arrays.keys()
        and file.arrays[str(dim)].shape != (size,)
    }
    return replace(file, arrays={n: e for n, e in file.arrays.items() if n not in misfits})


def coordinate_names(array: StoredArray) -> Iterator[str]:
    """The names that an array's coordinates would have: its dimensions', and any that it lists."""
    yield from filter(None, array.dims)
    yield from str(array.attrs.get("coordinates", "")).split()
