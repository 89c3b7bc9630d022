"""From a key and its kind to variables: one dtype, one unit and one row shape for all records."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazyds.errors import SourceError
from lazyds.imaging.decode import ImageDecoder
from lazyds.model.column import TEXT
from lazyds.model.runs import Rows
from lazyds.sources.dtypes import Leaf
from lazyds.sources.hdf5.records.keys import Form, Key, plain_leaves
from lazyds.sources.hdf5.records.kinds import Axes, agree, differing, varies
from lazyds.sources.hdf5.records.options import AxisKind

ATOM, RECORD_ATOM, ATOM_PAIR = "atom", "record_atom", "atom_pair"
_ATOM_AXES = {AxisKind.ATOM: 1, AxisKind.PAIR: 2, AxisKind.RECORD_ATOM: 1}


@dataclass(frozen=True)
class Variable:
    """How a key, or one field of it, is cut into rows.

    Attributes:
        dim: The ragged dimension, or `None` if each sample has one row.
        rows: For each record, how many rows it has, or each of its conformers has.
        row_shape: The axes of the key that a row spans. Those of `leaf` follow them.
    """

    name: str
    key: Key
    leaf: Leaf
    has_conformers: bool
    dim: str | None
    rows: Rows
    row_shape: tuple[int, ...]
    attrs: dict[str, Any]


def key_variables(axes: Axes, path: str, name: str, kept: Rows) -> Iterator[Variable]:
    """The variables that a key gives, once it is seen to be alike in all the `kept` records."""
    key = axes.survey.keys[path]
    used, first = np.unique(key.by_record(len(axes.survey)).form[kept], return_index=True)
    examples = sorted(zip(kept[first].tolist(), used.tolist(), strict=True))
    forms = [(axes.survey.where(record), key.forms[form]) for record, form in examples]
    if path not in axes.sizes:
        shapes = {len(form.shape): form.shape[: -1 if key.is_image else None] for form in key.forms}
        raise SourceError(
            f"{name!r} has different numbers of axes in the records of {axes.label}: "
            f"{list(shapes.values())}. Mend the records, or leave it out with keys=."
        )
    kind = axes.kind(path, name)
    _check_counts(axes, path, name, kind, kept)
    inner = axes.sizes[path][:, int(kind.has_conformers) :]
    ragged = 1 if key.is_image else _ragged_axes(axes, path, name, kind, inner[kept], kept)
    rows = inner[:, :ragged].clip(0).prod(axis=1)
    # Where every kept record is empty, only the others know the shape of a row.
    sizes = [inner[kept, axis].max() for axis in range(ragged, inner.shape[1])]
    row_shape = tuple(int(n if n >= 0 else inner[:, ragged + i].max()) for i, n in enumerate(sizes))
    _check_packing(name, forms)
    # modelforge calls metadata "dimensionless" where it was given no units, which is no claim.
    stated = [
        each for each in forms if key.tag != AxisKind.RECORD or each[1].units != "dimensionless"
    ]
    which = "units_where_stated" if 0 < len(stated) < len(forms) else "units"
    attrs = {which: _units(name, stated or forms), "property_type": key.property_type}
    attrs = {attr: value for attr, value in attrs.items() if value is not None}
    if key.is_image:
        attrs |= ImageDecoder("RGB", False).attrs()
    dim = _dimension(axes, name, kind, ragged, inner[kept], kept)
    for leaf in _promoted(name, forms):
        # SPICE wraps each SMILES string in a list of one.
        lone_text = leaf.dtype == TEXT and kind == AxisKind.RECORD and math.prod(row_shape) == 1
        full_name = ".".join((name, *leaf.field)).replace("/", ".")
        shape = () if lone_text else row_shape
        yield Variable(full_name, key, leaf, kind.has_conformers, dim, rows, shape, attrs)


def _check_counts(axes: Axes, path: str, name: str, kind: AxisKind, kept: Rows) -> None:
    expected = [(axes.conformers, "conformers or steps")] * kind.has_conformers
    expected += [(axes.atoms, "atoms")] * _ATOM_AXES.get(kind, 0)
    sizes = axes.sizes[path]
    if sizes.shape[1] < len(expected):
        raise SourceError(
            f"{name!r} has shape {axes.shape(path, kept[0])} in {axes.survey.where(kept[0])}, "
            f"which is too few axes for {kind}. Give it another kind with kinds=."
        )
    for axis, (counts, what) in enumerate(expected):
        assert counts is not None
        for record in kept[differing(sizes[kept, axis], counts[kept])[:1]]:
            raise axes.misfit(path, name, record, f"{counts[record]} {what}")


def _ragged_axes(axes: Axes, path: str, name: str, kind: AxisKind, inner: Rows, kept: Rows) -> int:
    """How many of the axes after the conformers' are flattened into the ragged dimension."""
    stated = _ATOM_AXES.get(kind, 0)
    varying = [axis for axis in range(inner.shape[1]) if varies(inner[:, axis])]
    ragged = max([stated, *(axis + 1 for axis in varying)])
    # A square matrix can be had back from its count. Any other shape would be lost.
    if ragged > 2 or (ragged == 2 and len(differing(inner[:, 0], inner[:, 1]))):
        sizes = inner[:, varying[-1]]
        one, other = (
            kept[sizes.argmax()],
            kept[differing(sizes, np.full_like(sizes, sizes.max()))[0]],
        )
        raise SourceError(
            f"{name!r} has shape {axes.shape(path, one)} in {axes.survey.where(one)} and "
            f"{axes.shape(path, other)} in {axes.survey.where(other)}. Only the first axis of a "
            "sample's value may vary, or both axes of a square matrix. Leave it out with keys=, "
            "or give it another kind with kinds=."
        )
    return ragged


def _dimension(
    axes: Axes, name: str, kind: AxisKind, ragged: int, inner: Rows, kept: Rows
) -> str | None:
    if not ragged:
        return None
    atoms = None if axes.atoms is None else axes.atoms[kept]
    if ragged == 2 and kind.has_conformers and agree(inner[:, 0], atoms):
        return ATOM_PAIR
    if ragged == 1 and kind in _ATOM_AXES:
        return ATOM if kind.has_conformers or axes.conformers is None else RECORD_ATOM
    return f"{name}_value"


def _check_packing(name: str, forms: list[tuple[str, Form]]) -> None:
    where, first = forms[0]
    for elsewhere, form in forms:
        if form.packing != first.packing:
            raise SourceError(
                f"{name!r} has {first.packing or 'no packing'} in {where}, but "
                f"{form.packing or 'none'} in {elsewhere}, so the joined numbers could not be "
                "decoded. Use lazyds.HDF5(path, decode_cf=True), or leave it out with keys=."
            )


def _units(name: str, forms: list[tuple[str, Form]]) -> str | None:
    def spelling(form: Form) -> str:
        return "".join((form.units or "").split()).replace("^", "**")

    where, first = forms[0]
    for elsewhere, form in forms:
        if spelling(form) != spelling(first):
            raise SourceError(
                f"The units of {name!r} are {first.units!r} in {where}, but {form.units!r} in "
                f"{elsewhere}. Store it in one unit, spelled alike, or leave it out with keys=."
            )
    return first.units


def _promoted(name: str, forms: list[tuple[str, Form]]) -> list[Leaf]:
    """Each field with a dtype that holds the values of every record."""
    # `[]` is float64 whatever the others hold, so an empty array has no say.
    forms = [(where, form) for where, form in forms if 0 not in form.shape] or forms
    where, first = forms[0]
    promoted = plain_leaves(first.dtype)
    for elsewhere, form in forms:
        found = plain_leaves(form.dtype)
        if _outline(found) != _outline(promoted):
            raise SourceError(
                f"{name!r} has type {first.dtype} in {where}, but {form.dtype} in {elsewhere}, and "
                "no type holds both. Mend the records, or leave it out with keys=."
            )
        promoted = [
            leaf._replace(dtype=np.promote_types(leaf.dtype, other.dtype))
            for leaf, other in zip(promoted, found, strict=True)
        ]
    return promoted


def _outline(found: list[Leaf]) -> list[object]:
    return [(leaf.field, leaf.shape, leaf.dtype == TEXT) for leaf in found]
