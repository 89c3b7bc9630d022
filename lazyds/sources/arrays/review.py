"""Signs, in a finished table, that the wrong axis was taken for `sample`.

They go by names, shapes and attrs alone, so that a cache gives the same warnings as its files.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator

from lazyds.model.table import SAMPLE, Field, Table
from lazyds.source_protocol import Review
from lazyds.sources.arrays.axes import records_call
from lazyds.sources.arrays.options import ArrayOptions
from lazyds.sources.arrays.ragged import sparse_prefixes
from lazyds.sources.arrays.table import LEFT_OUT

_PLACES = {"lat", "latitude", "lon", "longitude", "degrees_north", "degrees_east"}
_SPLITS = re.compile(r"(?i)(?<![a-z])(train|training|test|testing|val|valid|validation)(?![a-z])")
_MANY_DATASETS, _MANY_GROUPS = 16, 4


def review_arrays(
    table: Table, options: ArrayOptions, label: str, files: int, *, chosen: bool
) -> Review:
    """Doubts about a table, and whether its cache is outdated. `files` is how many were read."""
    along = {name: each for name, each in table.fields.items() if each.dims[:1] == (SAMPLE,)}
    doubts = []
    if along and not options.names_layout:
        doubts = [*_wrong_axis(table, along, files), *(() if chosen else _side_by_side(along))]
    ending = "If it is right as it is, pass sample_dim=0."
    return Review([f"{label}: {each} {ending}" for each in doubts], _is_outdated(table, along))


def _is_outdated(table: Table, along: dict[str, Field]) -> bool:
    """Whether a cache shows a misreading that has since been mended.

    Those are a sparse matrix with a sample for each non-zero value, and packed numbers or times
    that were joined without the attrs that decode them.
    """
    prefixes = sparse_prefixes(list(table.fields))
    by_value = any(f"{p}data" in along and f"{p}indptr" not in along for p in prefixes)
    dropped = table.attrs.get(LEFT_OUT)
    names = [name.rpartition("@") for name in dropped] if isinstance(dropped, dict) else []
    packed = ("scale_factor", "add_offset", "calendar")
    return by_value or any(
        owner and (attr in packed or (attr == "units" and "time" in owner))
        for owner, _, attr in names
    )


def _largest(along: dict[str, Field]) -> str:
    return max(along, key=lambda name: math.prod(along[name].column.shape))


def _wrong_axis(table: Table, along: dict[str, Field], files: int) -> Iterator[str]:
    name = _largest(along)
    shape, count = along[name].column.shape, len(table)
    rows = [n for n, f in table.fields.items() if n not in along and f.column.shape[:-1] == (1,)]
    # Beside a tall matrix, a single row is more likely its columns' means.
    may_be_reversed = shape[-1] > count or "MATLAB_class" in along[name].attrs
    for row in rows:
        size = table.fields[row].column.shape[1]
        if size > 1 and (size == count or (size == shape[-1] and may_be_reversed)):
            option = f"dims={{{row!r}: ('one', 'sample')}}" if size == count else "sample_dim=-1"
            yield (
                f"{row!r} has shape (1, {size}), as MATLAB stores a column, and is in no sample. "
                f"If it has a value for each, pass {option}."
            )
            return
    if "MATLAB_class" in along[name].attrs and len(shape) == 2 and shape[1] > count:
        yield (
            f"MATLAB reverses axes, so the {count} samples are the columns of its matrix {name!r}. "
            "For its rows, pass sample_dim=-1."
        )
    times = [n for n, f in table.fields.items() if "time" in n and math.prod(f.column.shape) == 1]
    for place, each in along.items() if times and count > 1 else ():
        if each.is_coord and {place.lower(), str(each.attrs.get("units"))} & _PLACES:
            yield (
                f"The samples run along {place!r}, beside a single {times[0]!r}. For one sample a "
                "file, pass sample_dim='file'."
            )
            return
    each_has, rest = divmod(count, files)
    is_image = len(shape) == 3 and shape[1] > 8 and shape[1] == shape[2] and each_has in (3, 4)
    is_image |= len(shape) in (2, 3, 4) and each_has == shape[1] > 8
    if files > 1 and not rest and is_image and all(len(f.dims) > 1 for f in along.values()):
        yield (
            f"Each file's {name!r} has shape {(each_has, *shape[1:])}, as one image has, but gives "
            f"{each_has} samples. For one sample a file, pass sample_dim='file'."
        )


def _side_by_side(along: dict[str, Field]) -> Iterator[str]:
    names = list(along)
    splits = {word[:3].lower() for name in names for word in _SPLITS.findall(name)}
    # Beside larger data, such names are those of masks that say which split a sample is in.
    if len(splits) > 1 and _SPLITS.search(_largest(along)):
        yield (
            f"Each sample has a row of all of {[n for n in names if _SPLITS.search(n)][:6]}, which "
            "look like separate splits. Choose one with group= or keys=."
        )
        return
    numbered = [name for name in names if re.search(r"\d", name)]
    leaves = Counter(name.rpartition(".")[2] for name in numbered if "." in name)
    rows = [name for name in numbered if len(along[name].dims) > 1 or "." in name]
    shapes = Counter(along[name].column.shape for name in rows)
    many = max(leaves.values(), default=0) >= _MANY_GROUPS
    if (many or max(shapes.values(), default=0) >= _MANY_DATASETS) and (
        call := records_call(names)
    ):
        yield (
            f"Each sample has a row of all of {len(numbered)} arrays such as {numbered[:2]}. If "
            f"those belong to separate records, use {call}."
        )
