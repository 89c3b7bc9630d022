"""What functions, classes and objects refer to, and whose code they are."""

import contextlib
import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

# Code that users do not edit, and that gives the same values in every version that matters.
# lazyds imports the first few, so no module of a user's can have taken their names.
_IMPORTED = {"numpy", "dask", "xarray", "pandas", "lazyds"}
_OPTIONAL = {"distributed", "toolz", "cytoolz", "tlz"}
_STANDARD_FOLDERS = (
    os.path.join(os.path.realpath(os.path.dirname(dis.__file__)), ""),
    os.path.join(os.path.realpath(sysconfig.get_config_var("DESTSHARED") or dis.__file__), ""),
    os.path.join(os.path.realpath(sys.base_exec_prefix), "DLLs", ""),
)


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
    """Whether code is Python's or an array library's. A user's module may have such a name."""
    package, file = module_of(value).partition(".")[0], _file_of(value)
    if package in sys.stdlib_module_names:
        return file is None or _is_standard(file)
    return package in _IMPORTED or (package in _OPTIONAL and (not file or is_installed(file)))


def is_library(value: Any) -> bool:
    """Whether code is a library's. Following all that a library refers to would never end."""
    return is_trusted(value) or is_installed(_file_of(value) or "")


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(_folders(file))


@functools.cache
def _folders(file: str) -> tuple[str, ...]:
    return PurePath(file).parts


@functools.cache
def _is_standard(file: str) -> bool:
    return os.path.realpath(file).startswith(_STANDARD_FOLDERS) and not is_installed(file)


def _file_of(value: Any) -> str | None:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(module_of(value))
    if isinstance(value, types.FunctionType) and not is_named(value):
        return value.__globals__.get("__file__")
    return getattr(module, "__dict__", {}).get("__file__")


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
    loaded = (
        step.argval
        for step in steps_of(function.__code__)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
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
    if is_compiled(value):
        return [value.__wrapped__]
    return [*state_of(value).values(), kind]


def state_of(value: Any) -> dict[str, Any]:
    """An object's own attributes, without asking a `__getattr__` that may answer anything."""
    with contextlib.suppress(AttributeError):
        return dict(object.__getattribute__(value, "__dict__"))
    return {}


def is_compiled(value: Any) -> bool:
    """Whether it is numba's. Its state is a compiler's, and its pickle has a random number."""
    return module_of(type(value)).startswith("numba.") and "__wrapped__" in state_of(value)


def attributes_of(function: types.FunctionType) -> dict[str, Any]:
    """What was assigned to a function, as in `scale.factor = 2`."""
    return {name: each for name, each in vars(function).items() if not name.startswith("__")}


def steps_of(code: types.CodeType) -> list[dis.Instruction]:
    """The instructions of some code, and of all that is nested in it."""
    return [step for each in _codes(code) for step in dis.get_instructions(each)]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
