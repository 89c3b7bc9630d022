"""Attrs in Zarr's JSON: readable by any tool, harmless to stock xarray, and exact for lazyds."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

NESTED = "source_attrs"
# Stock xarray acts on these, and on many names with a leading underscore. It would give other
# values or dtypes than lazyds does.
_ACTED_ON = {
    "add_offset",
    "calendar",
    "coordinates",
    "dtype",
    "endian",
    "least_significant_digit",
    "missing_value",
    "scale_factor",
    NESTED,
}
_TIME_UNITS = re.compile(r"since|^(day|hour|minute|(milli|micro|nano)?second)s?$", re.IGNORECASE)


def to_stored(
    attrs: Mapping[Any, Any], reserved: Collection[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attrs for Zarr, and the exact form of each value that those only approximate."""
    stored: dict[str, Any] = {}
    exact = {}
    for name, value in zip(map(str, attrs), attrs.values(), strict=True):
        timelike = name == "units" and _TIME_UNITS.search(str(value))
        hidden = timelike or name in _ACTED_ON or name in reserved or name.startswith("_")
        (stored.setdefault(NESTED, {}) if hidden else stored)[name] = plain(value)
        if not _is_json(value):
            exact[name] = tagged(value)
    return stored, exact


def from_stored(stored: Mapping[str, Any], exact: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `to_stored`."""
    attrs = {name: value for name, value in stored.items() if name != NESTED}
    return {**attrs, **stored.get(NESTED, {}), **{n: _untag(value) for n, value in exact.items()}}


def plain(value: Any) -> Any:
    """The nearest thing to a value in strict JSON."""
    if isinstance(value, np.ndarray | np.generic):
        wide = value.dtype.kind in "fc" and not np.can_cast(value.dtype, np.complex128)
        return plain((value.astype(str) if wide or value.dtype.kind in "mM" else value).tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(each) for each in value), key=str)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return value if _is_json(value) else str(value)


def tagged(value: Any) -> Any:
    """A value as `[type, ...]` in strict JSON. An object of an unknown type becomes its text."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "OTV":
            return ["objects", array.shape, [tagged(each) for each in array.reshape(-1).tolist()]]
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return [kind, array.dtype.str, array.shape, array.tobytes().hex()]
    if isinstance(value, Mapping):
        return ["dict", [[tagged(key), tagged(each)] for key, each in value.items()]]
    if isinstance(value, list | tuple):
        return ["tuple" if isinstance(value, tuple) else "list", [tagged(each) for each in value]]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, float | complex):
        return [type(value).__name__, repr(value)]
    return ["json", value if isinstance(value, str) else plain(value)]


def _untag(value: Any) -> Any:
    match value:
        case ["scalar" | "array" as kind, dtype, shape, content]:
            array = np.frombuffer(bytearray.fromhex(content), dtype).reshape(shape)
            return array[()] if kind == "scalar" else array
        case ["objects", shape, items]:
            return np.fromiter(map(_untag, items), object, len(items)).reshape(shape)
        case ["dict", pairs]:
            return {_untag(key): _untag(each) for key, each in pairs}
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(map(_untag, items))
        case ["bytes", content]:
            return bytes.fromhex(content)
        case ["float" | "complex" as kind, text]:
            return (float if kind == "float" else complex)(text)
    return value[1]


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is str:
        return bool(plain(value) == value)
    return (
        value is None
        or type(value) in (bool, int)
        or (type(value) is float and math.isfinite(value))
    )
