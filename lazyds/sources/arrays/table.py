"""From the arrays of some files to one table."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lazyds.errors import DatasetError, SourceError, warn
from lazyds.model.arrays import MemoryColumn
from lazyds.model.attrs import is_packing, join_attrs, same_value
from lazyds.model.column import TEXT, Column, RowsView
from lazyds.model.runs import offsets_of
from lazyds.model.table import SAMPLE, Field, Ragged, Table
from lazyds.model.views import ElementwiseView, JoinedView
from lazyds.sources.arrays.axes import sample_axes, unequal_lengths, with_axis_first
from lazyds.sources.arrays.choosing import without_misfit_scales
from lazyds.sources.arrays.decoding import cf_decoded, with_common_floats
from lazyds.sources.arrays.dimensions import name_dimensions, with_dims
from lazyds.sources.arrays.each_file import as_single_samples
from lazyds.sources.arrays.options import EACH_FILE, ArrayOptions
from lazyds.sources.arrays.ragged import with_images, with_sparse_rows
from lazyds.sources.arrays.stored import ArrayFile, StoredArray
from lazyds.sources.variable_names import variable_name
from lazyds.views.legends import check_legends

LEFT_OUT = "left_out"
_MOST_LISTED = 8
_ONLY_IF_ALIKE = "Files are joined only if they agree. Choose what they share with keys=."


class _Disagreement(Exception):
    """Files differ in one variable, so that it cannot be joined."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class JoinedFiles(NamedTuple):
    """Some files as one table.

    Attributes:
        axes: For each array whose rows the files give in turn, which of its axes counts those.
        lengths: How many rows each file gives.
    """

    table: Table
    axes: dict[str, int]
    lengths: list[int]


def join_files(
    files: Sequence[ArrayFile], options: ArrayOptions, *, chosen: bool, group: str = ""
) -> JoinedFiles:
    """The files' variables, joined along `sample`. What is left out is reported once.

    Args:
        chosen: Whether the user has named the arrays, which are then all meant for the samples.
        group: What the names of the files' dimensions start with, and their arrays' names do not.
    """
    files = _prepared(files, options)
    # A coordinate that nobody asked for must not stop the join: it goes, and the join starts again.
    while True:
        try:
            return _join_once(files, options, chosen, group)
        except _Disagreement as error:
            name = error.name
            if not any(name in file.unasked for file in files):
                raise SourceError(*error.args) from None
            why = {name: f"the files do not agree on this coordinate ({error.args[0]})"}
        files = [
            replace(
                file,
                arrays={n: e for n, e in file.arrays.items() if n != name},
                left_out=file.left_out | why,
            )
            for file in files
        ]


def _join_once(
    files: Sequence[ArrayFile], options: ArrayOptions, chosen: bool, group: str
) -> JoinedFiles:
    # A last file may have so few rows that it would not show which arrays hold the samples.
    at = max(range(len(files)), key=lambda n: sum(each.size for each in files[n].arrays.values()))
    axes = sample_axes(files[at], options, chosen=chosen)
    files = [_aligned(file, files[at], axes) for file in files]
    model, along = files[at], set(axes)
    left_out = {name: why for file in files for name, why in file.left_out.items()}
    lengths = [file.arrays[min(along)].shape[0] for file in files] if along else []
    arrays, columns, rows = {}, {}, {}
    for name, each in model.arrays.items():
        parts = [file.arrays[name] for file in files]
        if each.ragged and name not in along:
            left_out[name] = "its rows vary in length, and are not one for each sample"
            continue
        if name in along:
            own = [part.column(0) for part in parts]
            columns[name] = JoinedView(own) if len(own) > 1 else own[0]
        else:
            columns[name] = _constant_column(name, parts, lengths)
            if columns[name].shape != each.shape:
                each = replace(each, shape=(0,), dims=(SAMPLE,))
                along.add(name)
        arrays[name] = replace(each, attrs=_common_attrs(parts, name, left_out))
        if each.ragged:
            rows[name] = [part.ragged() for part in parts if part.ragged]
    dims = name_dimensions(arrays, along, model.label, group)
    fields = {}
    for name, each in arrays.items():
        is_coord = each.is_coord or name == SAMPLE or each.dims == (name,)
        fields[name] = Field(dims[name], columns[name], each.attrs, is_coord and not each.ragged)
    ragged = {dims[name][0]: _joined_rows(parts) for name, parts in rows.items()}
    attrs = _common_attrs(files, "", left_out)
    if any("@" in name for name in left_out):
        _check_legends(files, Table(fields, ragged, attrs))
    if left_out:
        attrs[LEFT_OUT] = left_out = dict(sorted(left_out.items()))
        shown = "; ".join(f"{name!r}: {why}" for name, why in [*left_out.items()][:_MOST_LISTED])
        warn(f"Left {len(left_out)} out of {model.label}, all in attrs[{LEFT_OUT!r}]. {shown}.")
    elif not fields:
        warn(f"{model.label} holds no datasets{f' under {group!r}' if group else ''}.")
    return JoinedFiles(Table(fields, ragged, attrs), axes, lengths)


def _prepared(files: Sequence[ArrayFile], options: ArrayOptions) -> list[ArrayFile]:
    if options.decode_cf:
        files = with_common_floats([cf_decoded(file) for file in files])
    files = [with_dims(without_misfit_scales(file), options) for file in files]
    if options.sample_dim == EACH_FILE:
        files = as_single_samples(files, list(map(variable_name, options.images)))
    else:
        files = list(map(with_sparse_rows, files))
    return [with_images(file, options) for file in files]


def _aligned(file: ArrayFile, model: ArrayFile, axes: dict[str, int]) -> ArrayFile:
    """A file with each array's sample axis first, if it has the same arrays as `model`."""
    for name in sorted(file.arrays.keys() ^ model.arrays.keys()):
        has, lacks = (file, model) if name in file.arrays else (model, file)
        raise _Disagreement(
            name, f"{name!r} is in {has.label} but not {lacks.label}. {_ONLY_IF_ALIKE}"
        )
    for name, each in file.arrays.items():
        found, expected = (
            _form_text(array, axes.get(name)) for array in (each, model.arrays[name])
        )
        # Files may order equally long axes differently, and only their names tell.
        others = model.arrays[name].dims
        if each.dims != others and sorted(map(str, each.dims)) == sorted(map(str, others)):
            found, expected = f"on {each.dims}", f"on {others}"
        if found != expected:
            raise _Disagreement(
                name,
                f"{name!r} is {expected} in {model.label} but {found} in {file.label}. "
                f"{_ONLY_IF_ALIKE}",
            )
    along = {name: with_axis_first(file.arrays[name], axes[name]) for name in sorted(axes)}
    if len({each.shape[0] for each in along.values()}) > 1:
        raise unequal_lengths(along, file.label)
    return replace(file, arrays=file.arrays | along)


def _form_text(array: StoredArray, sample_axis: int | None) -> str:
    sizes = [SAMPLE if axis == sample_axis else str(n) for axis, n in enumerate(array.shape)]
    kind = "text" if array.dtype == TEXT else array.dtype
    return f"{'ragged ' * bool(array.ragged)}{kind} of shape ({', '.join(sizes)})"


def _constant_column(name: str, parts: Sequence[StoredArray], lengths: list[int]) -> Column:
    """An array that is not along `sample`, and so must be equal in all the files.

    A scalar may differ. It then becomes a variable along `sample`, repeated for each file's rows.
    """
    column = parts[0].column(0)
    first = column.load() if len(parts) > 1 else None
    for part in parts[1:]:
        if not same_value(first, part.column(0).load()):
            if lengths and not part.shape:
                values = np.stack([each.column(0).load() for each in parts])
                return RowsView(MemoryColumn(values), np.repeat(np.arange(len(parts)), lengths))
            raise _Disagreement(
                name,
                f"{name!r} is not along 'sample', so it cannot be joined, yet it differs between "
                f"{parts[0].label} and {part.label}. Leave it out with keys=, or make each file "
                "one sample with sample_dim='file'.",
            )
    return column


def _joined_rows(parts: list[Ragged]) -> Ragged:
    if len(parts) == 1:
        return parts[0]
    before = offsets_of(np.array([part.count.load().sum() for part in parts], np.int64))
    starts = [
        ElementwiseView(part.start, functools.partial(np.add, at), np.int64)
        for part, at in zip(parts, before, strict=False)
    ]
    return Ragged(JoinedView(starts), JoinedView([part.count for part in parts]))


def _check_legends(files: Sequence[ArrayFile], table: Table) -> None:
    """Refuse files whose attrs say that their label numbers mean different things."""
    each_file = [
        replace(
            table,
            fields={
                n: replace(each, attrs=file.arrays[n].attrs) for n, each in table.fields.items()
            },
            attrs=file.attrs,
        )
        for file in files
    ]
    try:
        check_legends(each_file, [file.label for file in files])
    except DatasetError as error:
        raise SourceError(*error.args) from None


def _common_attrs(
    parts: Sequence[StoredArray | ArrayFile], name: str, left_out: dict[str, str]
) -> dict[str, Any]:
    all_attrs = [part.attrs for part in parts]
    common, differing = join_attrs(all_attrs)
    for attr in differing:
        if name and is_packing(attr, all_attrs):
            raise _Disagreement(
                name,
                f"{parts[0].label} has another {attr} than in other files, so the joined numbers "
                "could not be decoded. Pass decode_cf=True, which decodes each file first.",
            )
        left_out[f"{name}@{attr}"] = "the files do not agree on this attr"
    return common
