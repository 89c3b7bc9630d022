"""Whether another process has the same users' code as this one.

Functions travel to workers by name, so a worker runs whatever it imported, however long ago.
"""

import argparse
import ast
import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import psutil

from lazyds.digests import digest_arrays, digest_json
from lazyds.fingerprint.code import attributes_of, cells_of, is_library, members_of, state_of
from lazyds.fingerprint.reach import Reach

# By module and name: a digest of the code there, and one of the plain values unless they change.
Imports: TypeAlias = dict[tuple[str, str], tuple[str, str | None]]
_MOST_DEPTH = 12


def imports_of(shipped: object) -> Imports:
    """What a process that unpickles something would take from its own import of users' modules."""
    found: list[Any] = []

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, types.FunctionType | types.ModuleType | type):
                found.append(value)
            elif callable(value):
                found.append(state_of(value).get("__wrapped__"))
            return super().reducer_override(value)

    # What cannot be pickled is for the scheduler to report.
    with open(os.devnull, "wb") as nowhere, contextlib.suppress(Exception):
        Finder(nowhere, protocol=5, buffer_callback=lambda buffer: None).dump(shipped)
    reach, imports = Reach(found), {}
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    for module, name in reach.imported:
        held = getattr(sys.modules.get(module), "__dict__", {})
        if name in held and held.get("__file__") and not {module, module.split(".")[0]} & by_value:
            # What the code fills in as it runs differs between any two processes.
            is_definition = isinstance(held[name], types.FunctionType | type)
            if name not in reach.rebound and (is_definition or name not in reach.written):
                code, values = _digests(held[name])
                imports[module, name] = code, None if name in reach.written else values
    return imports


def differences(expected: Imports) -> dict[str, bool]:
    """Each name that means something else here, and whether it is certainly out of date.

    A value that a module computes when it is imported, such as a device, may rightly differ.
    """
    found = {}
    for (module, name), (code, values) in expected.items():
        try:
            held = vars(importlib.import_module(module))
        except ImportError:
            # A task that needs it fails by itself.
            continue
        own_code, own_values = _digests(held.get(name))
        if own_code != code or name not in held:
            found[f"{module}.{name}"] = True
        elif values not in (None, own_values):
            file = Path(held["__file__"])
            edited = not file.exists() or file.stat().st_mtime > psutil.Process().create_time()
            found[f"{module}.{name}"] = edited or _is_literal(file, name)
    return found


def _is_literal(file: Path, name: str) -> bool:
    """Whether a module spells a value out. An empty one is there to be filled in."""
    with contextlib.suppress(ValueError, SyntaxError):
        for node in reversed(ast.parse(file.read_bytes()).body):
            match node:
                case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(
                    ast.Name(target), _, value
                ):
                    if target == name and value:
                        return ast.literal_eval(value) not in (None, [], {})
    return False


def _digests(value: Any) -> tuple[str, str]:
    code: list[Any] = []
    values = _outline(value, code, 0)
    return digest_json(code), digest_json(values)


def _outline(value: Any, code: list[Any], depth: int, is_state: bool = False) -> Any:
    """The plain values in something, as JSON. The bytecode in it goes to `code`.

    A function that was made at run time and put in a list, a dict or an object counts as a value.
    """
    parts: Iterable[Any]
    if isinstance(value, str | bytes | int | float | complex | Path | range | np.generic | None):
        return repr(value)
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OV":
        return digest_arrays([value])
    if isinstance(value, types.CodeType):
        code.append([value.co_code.hex(), value.co_names, _outline(value.co_consts, code, 0)])
        return None
    if isinstance(value, set | frozenset):
        return sorted(digest_json(_outline(each, [], depth + 1)) for each in value)
    if isinstance(value, types.ModuleType) or depth > _MOST_DEPTH:
        return None
    if is_state and isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__:
        own: list[Any] = []
        return [_outline(value, own, depth), own]
    if isinstance(value, types.FunctionType | type) and is_library(value):
        parts = [value.__qualname__, vars(value).get("__wrapped__")]
    elif isinstance(value, types.FunctionType):
        # A method's cell for `super()` leads back to its class.
        cells = tuple(each for each in cells_of(value) if not isinstance(each, type))
        parts = (
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            cells,
            attributes_of(value),
        )
    elif isinstance(value, type):
        parts = members_of(value).items()
    elif isinstance(value, list | tuple | Mapping):
        parts = value.items() if isinstance(value, Mapping) else value
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, types.SimpleNamespace | argparse.Namespace) or not is_library(
        type(value)
    ):
        parts = state_of(value).items()
    else:
        parts = [state_of(value).get("__wrapped__")]
    is_state |= not isinstance(value, types.FunctionType | type | tuple | functools.partial)
    return [_outline(each, code, depth + 1, is_state) for each in parts]
