"""The record, for people to read, of what a derived cache was made from."""

import graphlib
from collections.abc import Iterable
from typing import Any, TypeAlias

from dask.utils import key_split

from lazyds.convert.columns import DaskColumn
from lazyds.model.column import Column
from lazyds.model.provenance import Root
from lazyds.model.table import Table

Description: TypeAlias = dict[str, Any]
# Older generations are listed side by side, since JSON cannot be nested without end.
_NESTED_GENERATIONS = 8


def parents_of(roots: Iterable[Root]) -> list[Description]:
    described = (root.lineage() for root in roots)
    return list({each["key"]: each for each in described if each}.values())


def lineage_of(table: Table, parents: list[Description], functions: Iterable[str]) -> Description:
    """Each ancestor is described once, where it first comes up. Elsewhere it is only named."""
    steps: dict[frozenset[str], list[str]] = {}
    lineage: Description = {
        "parents": parents,
        "operations": {name: _operations(f.column, steps) for name, f in table.fields.items()},
        "functions": sorted(functions),
    }
    unplaced, ancestors = _described(parents), []
    pending = [(lineage, 1)]
    for holder, generation in pending:
        placed = []
        for parent in holder["parents"]:
            name = {field: parent[field] for field in ("kind", "name", "key")}
            whole = unplaced.pop(parent["key"], None)
            placed.append(whole if whole and generation <= _NESTED_GENERATIONS else name)
            ancestors += [whole] if whole and generation > _NESTED_GENERATIONS else []
            if whole and whole.get("lineage"):
                pending.append((whole["lineage"], generation + 1))
        holder["parents"] = placed
    return lineage | ({"ancestors": ancestors} if ancestors else {})


def ancestor_keys(lineage: Description | None) -> frozenset[str]:
    """The key of every source and cache that a lineage names, however far back."""
    pending = [*lineage["parents"], *lineage.get("ancestors", ())] if lineage else []
    for each in pending:
        pending += (each.get("lineage") or {}).get("parents", ())
    return frozenset(each["key"] for each in pending)


def _described(parents: list[Description]) -> dict[str, Description]:
    """A copy of every ancestor's description, by its key."""
    found: dict[str, Description] = {}
    pending = list(parents)
    for each in pending:
        if "sources" in each and each["key"] not in found:
            found[each["key"]] = each = dict(each)
            if each.get("lineage"):
                each["lineage"] = lineage = dict(each["lineage"])
                pending += [*lineage["parents"], *lineage.pop("ancestors", ())]
    return found


def _operations(column: Column, known: dict[frozenset[str], list[str]]) -> list[str]:
    """The steps that made a variable. `known` has those below each set of dask's layers."""
    if isinstance(column, DaskColumn):
        needs, last = getattr(column.array.dask, "dependencies", {}), column.array.name
        below = frozenset(needs.get(last, ()))
        if below not in known:
            order = graphlib.TopologicalSorter({k: sorted(needs[k]) for k in sorted(needs)})
            names = (key_split(name) for name in order.static_order() if name != last)
            known[below] = list(dict.fromkeys(names))
        steps = *known[below], key_split(last)
        return list(dict.fromkeys("read" if step == "lazyds" else step for step in steps))
    steps_back, node = [], column.provenance
    while isinstance(node, tuple) and isinstance(node[0], str):
        steps_back.append({"joined": "concat", "windows": "windows"}.get(node[0], "select"))
        node = node[1]
    return ["read", *reversed(steps_back)]
