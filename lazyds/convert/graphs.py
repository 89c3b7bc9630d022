"""Dask graphs in one plain form, and under names that nothing else has."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import dask.array as da
from dask.task_spec import Alias, DataNode, GraphNode, List, Task, TaskRef

Graph: TypeAlias = dict[Any, Any]


def graph_of(array: da.Array) -> Graph:
    """The nodes that an array needs. Results that a cluster holds stay as the futures they are."""
    whole = dict(array.__dask_graph__())
    needed: Graph = {}
    pending = block_keys(array)
    while pending:
        key = pending.pop()
        if key not in needed and key in whole:
            needed[key] = node = _node(key, whole[key], whole)
            pending += node.dependencies if isinstance(node, GraphNode) else ()
    return needed


def block_keys(array: da.Array) -> list[Any]:
    """The keys of an array's blocks, in C order."""
    keys: list[Any] = array.__dask_keys__()
    while keys and isinstance(keys[0], list):
        keys = [key for row in keys for key in row]
    return list(keys)


def merged(arrays: Mapping[str, da.Array]) -> tuple[Graph, dict[str, str]]:
    """One graph for several arrays, and what each array's blocks are called in it.

    Dask's names cannot be trusted: `xarray.map_blocks` gives different functions the same one.
    Every key is therefore renamed, so that no result that a cluster holds is taken for ours, and
    arrays share work only where they hold the very same layers.
    """
    groups: list[tuple[str, dict[str, object]]] = []
    graph: Graph = {}
    names = {}
    for name, array in arrays.items():
        layers = getattr(array.dask, "layers", {array.name: array.dask})
        for suffix, held in groups:  # noqa: B007
            if all(held.get(each, layer) is layer for each, layer in layers.items()):
                break
        else:
            groups.append((suffix := uuid.uuid4().hex, held := {}))
        held.update(layers)
        own = graph_of(array)
        new = {key: _renamed(key, suffix) for key in own}
        for key, node in own.items():
            if isinstance(node, GraphNode):
                changes = {each: new[each] for each in node.dependencies if each in new}
                graph[new[key]] = node.substitute(changes, key=new[key])
            else:
                graph[key], graph[new[key]] = node, Alias(new[key], key)
        names[name] = f"{array.name}-{suffix}"
    return graph, names


def _renamed(key: Any, suffix: str) -> Any:
    if isinstance(key, tuple):
        return (f"{key[0]}-{suffix}", *key[1:])
    # A cluster finds the barrier of a peer-to-peer rechunk by its name.
    return key if "shuffle-barrier" in str(key) else f"{key}-{suffix}"


def _node(key: Any, value: Any, graph: Graph) -> Any:
    """A graph's entry as a node. xarray, among others, still writes tasks as tuples."""
    if isinstance(value, GraphNode) or (isinstance(value, TaskRef) and value.key == key):
        return value
    parsed = _argument(value, graph)
    if isinstance(parsed, TaskRef):
        return Alias(key, parsed.key)
    return Task(key, _same, parsed) if isinstance(parsed, GraphNode) else DataNode(key, value)


def _argument(value: Any, graph: Graph) -> Any:
    if type(value) is tuple and value and callable(value[0]):
        return Task(None, value[0], *(_argument(each, graph) for each in value[1:]))
    if _is_key(value, graph):
        return TaskRef(value)
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        parsed = [_argument(each, graph) for each in items]
        if _has_nodes(parsed):
            return Task(None, type(value), List(*parsed))
    return value


def _is_key(value: Any, graph: Graph) -> bool:
    try:
        return isinstance(value, str | tuple) and value in graph
    except TypeError:
        return False


def _has_nodes(values: Iterable[Any]) -> bool:
    return any(isinstance(value, GraphNode | TaskRef) for value in values)


def _same(value: Any) -> Any:
    return value
