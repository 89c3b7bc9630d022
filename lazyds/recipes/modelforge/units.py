"""Converting variables to the units that modelforge trains in."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from lazyds.errors import SourceError
from lazyds.model.table import Field
from lazyds.model.views import ElementwiseView

# By `property_type`, spelled as modelforge writes them, so that its own files need no pint.
TARGETS = {
    "length": "nanometer",
    "area": "nanometer ** 2",
    "energy": "kilojoule_per_mole",
    "force": "kilojoule_per_mole / nanometer",
    "charge": "elementary_charge",
    "dipole_moment": "elementary_charge * nanometer",
    "quadrupole_moment": "elementary_charge * nanometer ** 2",
    "octupole_moment": "elementary_charge * nanometer ** 3",
    "polarizability": "nanometer ** 3",
    "frequency": "gigahertz",
    "wavenumber": "1 / centimeter",
    "heat_capacity": "kilojoule_per_mole / kelvin",
}


def converted(field: Field, label: str) -> Field:
    """A variable in its target unit, if it has one. `label` is for messages."""
    units, about = field.attrs.get("units", ""), field.attrs.get("property_type")
    # The old schema has no property types. No two targets measure the same thing, so try each.
    targets = [target for name, target in TARGETS.items() if about in (name, None)]
    if not targets or units in ("", "dimensionless", *targets):
        return field
    if field.column.dtype.kind not in "iufc":
        return field
    for target in targets:
        if (factor := _factor(units, target, label)) is not None:
            # Floats keep their precision, and integers become float64.
            scale, dtype = (
                functools.partial(np.multiply, factor),
                np.result_type(field.column.dtype, factor),
            )
            column = field.column if factor == 1 else ElementwiseView(field.column, scale, dtype)
            return replace(field, column=column, attrs={**field.attrs, "units": target})
    if about is None:
        return field
    raise SourceError(
        f"{label} is of type {about!r}, but its units, {units!r}, do not convert to "
        f"{targets[0]!r}. Correct its attrs, or read it as it is with lazyds.Records."
    )


def _factor(units: str, target: str, label: str) -> float | None:
    registry = _registry()
    try:
        one = registry.Quantity(1.0, units)
    except Exception as error:
        # pint's parser raises many unrelated types.
        raise SourceError(
            f"{label} has units {units!r}, which pint cannot read ({error}). Correct its attrs, "
            "or read it as it is with lazyds.Records."
        ) from error
    # Avogadro's number bridges per-particle and molar units.
    for bridge in ("1", "avogadro_constant"):
        bridged = registry.Quantity(1.0, one.units * registry.Unit(bridge))
        if bridged.dimensionality == registry.Unit(target).dimensionality:
            return float(bridged.to(target).magnitude)
    return None


@functools.cache
def _registry() -> Any:
    try:
        import pint
    except ImportError as error:
        raise ImportError(
            "Converting units needs pint: install the `modelforge` extra of lazyds."
        ) from error
    registry: Any = pint.UnitRegistry()
    # modelforge takes its units from OpenFF, which has these, with any prefix.
    registry.define("joule_per_mole = joule / mole = _ = joules_per_mole")
    registry.define("calorie_per_mole = calorie / mole = _ = calories_per_mole")
    return registry
