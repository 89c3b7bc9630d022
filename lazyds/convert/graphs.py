"""Dask graphs in one plain form, and under names that nothing else has."""

import uuid
from collections.abc import Container, Iterable, Mapping
from typing import Any, TypeAlias

import dask.array as da
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Alias, DataNode, GraphNode, List, Task, TaskRef

Graph: TypeAlias = dict[Any, Any]


class LayerGroup:
    """The layers of arrays that agree on what each name means, each turned into nodes once."""

    def __init__(self) -> None:
        self.layers: dict[str, Any] = {}
        self.entries: Graph = {}
        self.annotations: dict[Any, dict[str, Any]] = {}
        self.suffix = uuid.uuid4().hex

    def nodes(self, array: da.Array, known: Container[Any]) -> Graph:
        """The nodes that an array needs beyond those `known`. Futures stay as they are."""
        return needed(self.entries, block_keys(array), known)


def group_of(array: da.Array, groups: list[LayerGroup]) -> LayerGroup:
    """The first of some groups that an array fits, or else a new one. Its layers are added."""
    layers = getattr(array.dask, "layers", {array.name: array.dask})
    for group in groups:
        new = layers.keys() - group.layers.keys()
        if all(group.layers.get(name, layer) is layer for name, layer in layers.items()):
            break
    else:
        groups.append(group := LayerGroup())
        new = layers.keys()
    for name in (name for name in layers if name in new) if new else ():
        group.layers[name] = layer = layers[name]
        group.entries.update(layer.items())
        if notes := getattr(layer, "annotations", None):
            for key in layer:
                group.annotations[key] = {n: v(key) if callable(v) else v for n, v in notes.items()}
    return group


def needed(entries: Graph, keys: Iterable[Any], known: Container[Any] = ()) -> Graph:
    """The nodes that some keys need, up to those that are `known`."""
    found: Graph = {}
    pending = list(keys)
    while pending:
        key = pending.pop()
        if key not in found and key not in known and key in entries:
            found[key] = node = _node(key, entries[key], entries)
            pending += node.dependencies if isinstance(node, GraphNode) else ()
    return found


class AnnotatedGraph(Graph):
    """Nodes, and what `dask.annotate` said of each, such as the resources that it needs."""

    def __init__(self, nodes: Graph, annotations: Mapping[Any, dict[str, Any]]) -> None:
        super().__init__(nodes)
        self.annotations = dict(annotations)

    def layers(self, name: str) -> dict[str, Any]:
        """The nodes as dask's layers, one for each way of being annotated."""
        alike: dict[str, tuple[Any, Graph]] = {"None": (None, {})}
        for key, node in self.items():
            notes = self.annotations.get(key)
            alike.setdefault(repr(notes), (notes, {}))[1][key] = node
        return {
            f"{name}-{number}" if number else name: MaterializedLayer(nodes, annotations=notes)
            for number, (notes, nodes) in enumerate(alike.values())
        }


def block_keys(array: da.Array) -> list[Any]:
    """The keys of an array's blocks, in C order."""
    keys: list[Any] = array.__dask_keys__()
    while keys and isinstance(keys[0], list):
        keys = [key for row in keys for key in row]
    return list(keys)


def merged(arrays: Mapping[str, da.Array]) -> tuple[AnnotatedGraph, dict[str, str]]:
    """One graph for several arrays, and what each array's blocks are called in it.

    Dask's names cannot be trusted: `xarray.map_blocks` gives different functions the same one.
    Every key is therefore renamed, so that no result that a cluster holds is taken for ours, and
    arrays share work only where they hold the very same layers.
    """
    groups: list[LayerGroup] = []
    renamed: dict[str, dict[Any, Any]] = {}
    graph, names = AnnotatedGraph({}, {}), {}
    for name, array in arrays.items():
        group = group_of(array, groups)
        suffix, new = group.suffix, renamed.setdefault(group.suffix, {})
        own = group.nodes(array, new)
        new.update({key: _renamed(key, suffix) for key in own})
        graph.annotations.update(
            {new[k]: group.annotations[k] for k in own if k in group.annotations}
        )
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
