"""Shuffles and rechunks in bounded memory.

In those, each block is cut into pieces for many others, so dask holds every piece until the last
block is cut. Here a block's pieces are written to one file instead, and read when they are joined.
"""

import json
import uuid
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, GraphNode, List, Task, TaskRef

from lazyds.convert.graphs import AnnotatedGraph
from lazyds.model.column import TEXT
from lazyds.storage.store import Store

# With fewer pieces to a block, or blocks to a join, dask's own order of tasks does well enough.
_FEWEST_PIECES = 4


class _Place(NamedTuple):
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def spilled(graph: AnnotatedGraph, store: Store) -> AnnotatedGraph:
    """The same computation, with the pieces of each exchange between blocks kept in `store`."""
    users = defaultdict(list)
    for key, node in graph.items():
        for each in node.dependencies if isinstance(node, GraphNode) else ():
            users[each].append(key)

    def blocks(key: Any) -> list[Any]:
        needs = graph[key].dependencies if isinstance(graph[key], Task) else ()
        return [each for each in needs if not isinstance(graph.get(each), DataNode)]

    pieces = defaultdict(list)
    for join in graph:
        for piece in parts if len(parts := blocks(join)) >= _FEWEST_PIECES else ():
            is_plain = piece in graph and len(users[piece]) == 1 and piece not in graph.annotations
            if is_plain and len(cut := blocks(piece)) == 1:
                pieces[cut[0]].append(piece)
    result, reads = AnnotatedGraph(graph, graph.annotations), defaultdict(dict)  # type: ignore[var-annotated]
    for group in pieces.values():
        if len(group) >= _FEWEST_PIECES:
            key = f"spill-{uuid.uuid4().hex}"
            result[key] = Task(key, _write, store, key, List(*(graph[piece] for piece in group)))
            for number, piece in enumerate(group):
                reads[users[piece][0]][piece] = Task(None, _read, store, key, TaskRef(key), number)
    for join, changes in reads.items():
        result[join] = graph[join].substitute(changes)
    return result


def _write(store: Store, name: str, pieces: list[Any]) -> list[Any]:
    """Each piece's place in the file, or the piece itself if it is no plain array."""
    places, size = [], 0
    with store.writing(name) as put:
        for piece in pieces:
            if type(piece) is np.ndarray and (piece.dtype == TEXT or not piece.dtype.hasobject):
                is_text = piece.dtype == TEXT
                put(content := json.dumps(piece.tolist()).encode() if is_text else piece.tobytes())
                piece = _Place(size, size + len(content), piece.shape, piece.dtype)
                size += len(content)
            places.append(piece)
    return places


def _read(store: Store, name: str, places: list[Any], number: int) -> Any:
    if not isinstance(place := places[number], _Place):
        return place
    (content,) = (
        store.read_ranges([(name, place.start, place.stop)]) if place.stop > place.start else [b""]
    )
    if place.dtype == TEXT:
        return np.array(json.loads(content), TEXT).reshape(place.shape)
    return np.frombuffer(bytearray(content), place.dtype).reshape(place.shape)
