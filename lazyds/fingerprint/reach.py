"""All that a computation's code can get at, also by ways that no one function shows.

A function may be handed a module, and another read its attributes. So a module counts by each of
its attributes that any of the code names.
"""

import contextlib
import importlib
import importlib.util
import os
import types
from collections.abc import Iterable
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from lazyds.fingerprint.code import (
    attributes_of,
    globals_of,
    held_by,
    is_installed,
    is_library,
    is_named,
    module_of,
    steps_of,
)
from lazyds.model.column import Column

DATA = (xr.Dataset, xr.DataArray, xr.Variable, da.Array, Column, np.ndarray)
# Users register accessors on these.
_EXTENDED = (xr.Dataset, xr.DataArray, pd.DataFrame, pd.Series, pd.Index)
_LOOKUPS = {"getattr", "attrgetter", "vars", "__dict__", "dir"}
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"}
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)


class Reach:
    """What is found from some objects on, through users' code.

    Attributes:
        names: The globals and attributes that the code names.
        texts: The strings and paths that it holds.
        data: The datasets and arrays that it holds.
        indirect: By label, what hashing each function with its own globals leaves out.
        optional: The labels of those that only a computed name could get at.
        imported: The module and name of each thing that another process would import for itself.
        written: The names of the globals that the code itself changes, such as its caches.
        rebound: Those of them that it assigns to, such as a model that is loaded on first use.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.names: set[str] = set()
        self.texts: set[str] = set()
        self.indirect: dict[str, list[Any]] = {}
        self.optional: set[str] = set()
        self.imported: set[tuple[str, str]] = set()
        self.written: set[str] = set()
        self.rebound: set[str] = set()
        self.data: list[Any] = []
        self._modules: dict[str, types.ModuleType] = {}
        self._direct: set[str] = set()
        self._seen: dict[tuple[int, bool], object] = {}
        self._follow([(root, False) for root in roots])
        while found := self._named_attributes():
            self._follow(found)
        for label in self._direct & self.indirect.keys():
            del self.indirect[label]

    def _follow(self, pending: list[tuple[Any, bool]]) -> None:
        """Each value comes with whether it is reached through an import, and so not pickled."""
        for value, is_imported in pending:
            if (id(value), is_imported) in self._seen:
                continue
            self._seen[id(value), is_imported] = value
            if isinstance(value, str | os.PathLike):
                self.texts.add(os.fsdecode(value))
            elif isinstance(value, DATA):
                self.data.append(value)
            elif isinstance(value, types.ModuleType):
                if not is_library(value):
                    self._modules[value.__name__] = value
            else:
                held = held_by(value)
                if isinstance(value, types.FunctionType | type) and not is_library(value):
                    is_imported = self._definition(value, is_imported)
                    held += attributes_of(value).values() if not isinstance(value, type) else ()
                pending += ((each, is_imported) for each in held)

    def _definition(self, value: types.FunctionType | type, is_imported: bool) -> bool:
        module, name = module_of(value), value.__qualname__
        if module != "__main__" and (
            "<" not in name if isinstance(value, type) else is_named(value)
        ):
            self.imported.add((module, name.partition(".")[0]))
            is_imported = True
        if isinstance(value, type):
            return is_imported
        if attributes := attributes_of(value):
            self.indirect.setdefault(f"{name}()", []).append(attributes)
        for label in globals_of(value):
            owner, _, each = label.rpartition(".")
            self._direct.add(f"{owner or module}.{each}")
            if owner or is_imported:
                self.imported.add((owner or module, each))
        self._read_code(value)
        return is_imported

    def _read_code(self, function: types.FunctionType) -> None:
        steps = [step for step in steps_of(function.__code__) if step.opname != "EXTENDED_ARG"]
        # What an assignment or a call changes is the global that its expression starts with.
        starts = {_start(step): step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        for at, step in enumerate(steps):
            kind, argument = step.opname, step.argval
            if kind == "LOAD_CONST":
                constants = argument if isinstance(argument, tuple | frozenset) else [argument]
                self.texts.update(each for each in constants if isinstance(each, str))
            elif kind.endswith(("_ATTR", "_METHOD", "_GLOBAL", "_NAME", "_FROM")):
                self.names.add(argument)
            if kind == "IMPORT_NAME":
                self._import(function, "." * steps[at - 2].argval + argument, steps[at - 1].argval)
            elif kind == "STORE_GLOBAL":
                self.written.add(argument)
                self.rebound.add(argument)
            elif kind in ("STORE_SUBSCR", "STORE_ATTR") or (
                kind in ("LOAD_ATTR", "LOAD_METHOD") and argument in _MUTATORS
            ):
                self.written.update([starts[_start(step)]] if _start(step) in starts else ())

    def _import(self, function: types.FunctionType, name: str, members: Any) -> None:
        """Import a user's module as the function will, unless only workers can."""
        with contextlib.suppress(Exception):
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            spec = importlib.util.find_spec(top := name.partition(".")[0])
            if spec is None or is_installed(spec.origin or ""):
                return
            if not is_library(importlib.import_module(top)):
                module = importlib.__import__(name, fromlist=members or ["__name__"])
                self._modules.update({top: importlib.import_module(top), name: module})

    def _named_attributes(self) -> list[tuple[Any, bool]]:
        """The attributes of users' modules, and the accessors, that are named and still new."""
        found = {}
        for owner, module in self._modules.items():
            for name, value in list(vars(module).items()):
                wanted = name in self.names or not _LOOKUPS.isdisjoint(self.names)
                is_own = not (isinstance(value, _CODE) and is_library(value))
                if wanted and is_own and not name.startswith("__"):
                    found[f"{owner}.{name}"] = value
                    self.imported.add((owner, name))
                    (self.optional.discard if name in self.names else self.optional.add)(
                        f"{owner}.{name}"
                    )
        for kind in _EXTENDED:
            for name in self.names & vars(kind).keys():
                value = getattr(kind, name, None)
                if isinstance(value, types.FunctionType | type) and not is_library(value):
                    found[f"{kind.__name__}.{name}"] = value
        new = {label: value for label, value in found.items() if label not in self.indirect}
        self.indirect.update({label: [value] for label, value in new.items()})
        return [(value, True) for value in new.values()]


def _start(step: Any) -> tuple[int | None, int | None]:
    return step.positions.lineno, step.positions.col_offset
