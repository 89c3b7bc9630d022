"""Arrays that stand for rows of varying length: sparse matrices, and encoded images."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lazyds.errors import SourceError
from lazyds.imaging.decode import ImageDecoder
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Array, Column, RunColumn
from lazyds.model.runs import Rows, cut_runs, offsets_of
from lazyds.model.table import SAMPLE, Ragged
from lazyds.sources.arrays.axes import with_axis_first
from lazyds.sources.arrays.options import ArrayOptions, SampleDim
from lazyds.sources.arrays.stored import ArrayFile, StoredArray
from lazyds.sources.variable_names import variable_name

# The attrs in which a sparse matrix's group says how it is stored.
FORMAT_ATTRS = ("encoding-type", "h5sparse_format")
_NOT_BY_ROW = {"csc": "column", "coo": "single value", "bsr": "block", "dia": "diagonal"}


def ragged_from(counts: Sequence[int] | Rows) -> Ragged:
    """Rows of these lengths, end to end."""
    lengths = np.asarray(counts, np.int64)
    return Ragged(MemoryColumn(offsets_of(lengths)[:-1]), MemoryColumn(lengths))


def sparse_prefixes(names: Sequence[str]) -> list[str]:
    """What the names of each compressed sparse matrix's three arrays start with."""
    found = (name.removesuffix("indptr") for name in names if f".{name}".endswith(".indptr"))
    return [prefix for prefix in found if {f"{prefix}data", f"{prefix}indices"} <= set(names)]


def with_sparse_rows(file: ArrayFile) -> ArrayFile:
    """A file in which each sparse matrix's `data` and `indices` are ragged, with a row each."""
    arrays, attrs = dict(file.arrays), dict(file.attrs)
    for prefix in (name.removesuffix("format") for name in arrays if name.endswith("format")):
        if {f"{prefix}data", f"{prefix}shape"} <= arrays.keys():
            require_stored_by_row(file, prefix)
    for prefix in sparse_prefixes(list(arrays)):
        data, indices, edges = (arrays[prefix + name] for name in ("data", "indices", "indptr"))
        if any(len(each.shape) != 1 or each.ragged for each in (data, indices, edges)):
            continue
        require_stored_by_row(file, prefix)
        bounds = edges.column(0).load()
        counts: Array = np.diff(bounds.astype(np.int64) if bounds.dtype.kind in "iu" else [0, -1])
        if (counts < 0).any() or bounds[:1].any() or not counts.sum() == data.size == indices.size:
            raise SourceError(
                f"{edges.label} does not rise from 0 to the {data.size} values of its sparse "
                "matrix, so the rows cannot be told apart. Write the file again."
            )
        del arrays[f"{prefix}indptr"]
        # The number of rows differs between files, and is the number of samples anyway.
        shape = list(np.ravel(attrs.pop(f"{prefix}shape", ())))
        if (own := arrays.get(f"{prefix}shape")) and own.shape == (2,):
            shape = arrays.pop(f"{prefix}shape").column(0).load().tolist()
        width = {"width": int(sum(shape) - len(counts))} if len(shape) == 2 else {}
        for name, each in (("data", data), ("indices", indices)):
            arrays[prefix + name] = replace(
                each,
                shape=counts.shape,
                dims=(None,),
                attrs=each.attrs | width,
                ragged=functools.partial(ragged_from, counts),
                ragged_dim=f"{prefix.rstrip('.') or 'matrix'}_values",
            )
    return replace(file, arrays=arrays, attrs=attrs)


def require_stored_by_row(file: ArrayFile, prefix: str) -> None:
    """Raise if a sparse matrix says that it is in a format other than CSR.

    One that names no format passes. 10x Genomics writes those, with a sample for each `indptr`
    entry, although it calls them columns.
    """
    said = [file.attrs.get(prefix + name) for name in FORMAT_ATTRS]
    if (own := file.arrays.get(f"{prefix}format")) and not own.shape:
        said.append(own.column(0).load())
    for layout in {str(each).partition("_")[0] for each in said} & _NOT_BY_ROW.keys():
        name = f" {prefix.rstrip('.')!r}" if prefix else ""
        raise SourceError(
            f"The sparse matrix{name} in {file.label} is stored by {_NOT_BY_ROW[layout]}, so its "
            "rows cannot be read one by one. Save it as CSR, with .tocsr(), or leave it out with "
            "keys=."
        )


def with_images(file: ArrayFile, options: ArrayOptions) -> ArrayFile:
    """A file in which the named arrays are ragged bytes, marked as image files."""
    arrays = dict(file.arrays)
    for name in map(variable_name, options.images):
        if name not in arrays:
            raise SourceError(
                f"images= names {name!r}, which is not among the arrays read from {file.label}: "
                f"{list(arrays)[:40]}."
            )
        each = given = arrays[name]
        each = each.as_bytes() if each.as_bytes else each
        if each.dtype != np.uint8 or len(each.shape) != (1 if each.ragged else 2):
            raise SourceError(
                f"{given.label} has shape {given.shape} and type {given.dtype}, so it does not "
                "hold one image file for each sample: that takes variable-length uint8, padded "
                "rows of uint8, or fixed byte strings. Leave it out of images=. For a file or a "
                "group of frames for each episode, use lazyds.Records."
            )
        if not each.ragged:
            if len(given.shape) == 2 and _has_images_in_columns(given, options.sample_dim):
                each = with_axis_first(each, 1)
            # Decoders ignore the padding, and some formats may end in zeros of their own.
            rows = functools.partial(ragged_from, np.full(each.shape[0], each.shape[1]))
            flat = functools.partial(_flattened, each)
            each = replace(each, shape=each.shape[:1], dims=each.dims[:1], column=flat, ragged=rows)
        arrays[name] = replace(each, attrs=each.attrs | ImageDecoder("RGB", False).attrs())
    return replace(file, arrays=arrays)


def _has_images_in_columns(array: StoredArray, sample_dim: SampleDim) -> bool:
    return sample_dim in (1, -1) or array.dims[1] in {SAMPLE, sample_dim} - {None}


def _flattened(array: StoredArray, axis: int) -> Column:
    return FlatRowsColumn(array.column(0))


class FlatRowsColumn(RunColumn):
    """The rows of a two-dimensional column, end to end."""

    def __init__(self, rows: Column) -> None:
        self.inputs, self.width = [rows], max(1, rows.shape[1])
        self.shape, self.dtype = (len(rows) * rows.shape[1],), rows.dtype
        self.grain = rows.grain * self.width
        self.block_rows = rows.block_rows and rows.block_rows * self.width

    def runs(self, starts: Rows, counts: Rows) -> Array:
        pieces = runs_in_rows(self.inputs[0].take, self.width, starts, counts)
        return np.concatenate([self.empty(0), *pieces])


def runs_in_rows(
    take: Callable[[Rows], Array], bounds: Rows | int, starts: Rows, counts: Rows
) -> list[Array]:
    """Runs of the values of rows laid end to end, as a piece for each row that a run crosses.

    `take` is asked once, for distinct rows. `bounds` is where each row starts, or their one length.
    """
    rows, within, lengths = cut_runs(bounds, starts, counts)
    distinct, inverse = np.unique(rows, return_inverse=True)
    values = take(distinct)
    pieces = zip(inverse.tolist(), within.tolist(), lengths.tolist(), strict=True)
    return [values[row][at : at + length] for row, at, length in pieces]
