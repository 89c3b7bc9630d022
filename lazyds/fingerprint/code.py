"""What functions, classes and objects refer to, and whose code they are."""

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

# Code that users do not edit, and that gives the same values in every version that matters.
_TRUSTED = {"numpy", "dask", "distributed", "xarray", "pandas", "toolz", "cytoolz", "tlz", "lazyds"}
_TRUSTED |= sys.stdlib_module_names


def module_of(value: Any) -> str:
    """The module that some code belongs to."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType) and not is_named(value):
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None))


def is_named(function: types.FunctionType) -> bool:
    """Whether its name leads to it. That of a closure does not, even one copied by `wraps`."""
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is function


def is_trusted(value: Any) -> bool:
    return module_of(value).partition(".")[0] in _TRUSTED


def is_library(value: Any) -> bool:
    """Whether code is a library's. Following all that a library refers to would never end."""
    file = getattr(sys.modules.get(module_of(value)), "__file__", "")
    return is_trusted(value) or "-packages" in str(file)


def cells_of(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


def members_of(kind: type) -> dict[str, Any]:
    """A class's own methods and constants, without Python's bookkeeping."""
    found = {}
    for name, member in vars(kind).items():
        if isinstance(member, functools.cached_property | functools.singledispatchmethod):  # noqa: TID251
            member = member.func
        elif isinstance(member, property):
            member = member.fget
        elif isinstance(member, staticmethod | classmethod):
            member = member.__func__
        special = name.startswith(("__", "_abc")) or isinstance(member, types.MemberDescriptorType)
        if isinstance(member, types.FunctionType) or not special:
            found[name] = member
    return found


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function loads, and what it names in the user's own modules."""
    steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
    loaded = (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    found = {name: function.__globals__[name] for name in loaded if name in function.__globals__}
    names = [name for code in _codes(function.__code__) for name in code.co_names]
    pending, seen = [*found.values(), *cells_of(function)], set()
    for module in pending:
        if isinstance(module, types.ModuleType) and module not in seen and not is_library(module):
            seen.add(module)
            named = {f"{module.__name__}.{n}": vars(module)[n] for n in names if n in vars(module)}
            found.update(named)
            pending += named.values()
    return found


def held_by(value: Any) -> list[Any]:
    """What a container, or a user's function or object, holds directly."""
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        named = {} if is_library(value) else globals_of(value)
        return [*cells_of(value), *defaults, *named.values()]
    if isinstance(value, type):
        return [] if is_library(value) else [*members_of(value).values(), *value.__bases__]
    kind = type(value)
    if is_trusted(kind) and not module_of(kind).startswith(("lazyds", "types", "argparse")):
        return []
    return [*getattr(value, "__dict__", {}).values(), kind]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
