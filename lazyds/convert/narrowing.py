"""Reading only the rows that a dask graph indexes, so that `ds.x[5].values` reads one row.

Keys hash a dataset's graph, and people key graphs that dask has optimized too. So neither is
changed. This works on the copy that a local scheduler is about to run, as a dask callback.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Alias, DataNode, GraphNode, Task, TaskRef

from lazyds.convert.graphs import Graph
from lazyds.model.column import Column
from lazyds.model.runs import Rows


@dataclass(frozen=True, eq=False)
class _PartialRead:
    """Some rows of a block, and the indexes that are then applied to them in turn."""

    part: Column
    rows: range | Rows
    indexes: tuple[tuple[Any, ...], ...] = ()
    has_rows: bool = True

    def then(self, index: Any) -> "_PartialRead | None":
        """This read, indexed. `None` where NumPy might not keep its rows on the first axis."""
        if not (self.has_rows and isinstance(index, tuple) and index):
            return None
        arrays = [each for each in index if not isinstance(each, slice | int | np.integer | None)]
        if arrays and not (
            sum(isinstance(each, slice) for each in index) == len(index) - 1
            and isinstance(arrays[0], np.ndarray)
            and (arrays[0].ndim, arrays[0].dtype.kind) in ((1, "i"), (1, "u"))
        ):
            return None
        first, rows = index[0], self.rows
        if first is None:
            return None
        if isinstance(first, slice):
            rows = rows[first]
        elif isinstance(first, np.ndarray):
            rows = _listed(rows)[first]
        else:
            row = int(rows[first])
            return _PartialRead(
                self.part, range(row, row + 1), (*self.indexes, (0, *index[1:])), False
            )
        return _PartialRead(self.part, rows, (*self.indexes, (slice(None), *index[1:])))

    def read(self) -> Any:
        rows = self.rows
        if isinstance(rows, range) and rows.step == 1 and rows:
            whole = self.part.read(rows.start, rows.stop)
        else:
            whole = self.part.take(_listed(rows)) if len(rows) else self.part.empty(0)
        values: Any = whole
        for index in self.indexes:
            values = values[index]
        # A narrow view would keep its whole rows in memory.
        narrow = isinstance(values, np.ndarray) and values.size < whole.size
        return values.copy() if narrow else values


def narrow_reads(graph: Graph, part_read_by: Callable[[Task], Column | None]) -> None:
    """Have each task that takes a few rows of a block read just those. Others keep their blocks.

    Args:
        graph: What a scheduler is about to run. It runs only the tasks that its results need.
        part_read_by: The column that a task reads whole, if it does.
    """
    if all(part_read_by(task) is None for task in _tasks_in(graph)):
        return
    changed: Graph = {}
    for key, node in graph.items():
        tasks = _tasks_in(_subgraph(node))
        if any(task.func in _indexers() or part_read_by(task) is not None for task in tasks):
            changed |= _unfused(key, node)
    reads = _last_reads({**graph, **changed}, part_read_by)
    by_block: dict[int, dict[Any, _PartialRead]] = defaultdict(dict)
    for key, read in reads.items():
        by_block[id(read.part)][key] = read
    narrowed = {
        key: Task(key, _PartialRead.read, read)
        for group in by_block.values()
        if _saves_reading(list(group.values()))
        for key, read in group.items()
    }
    if narrowed:
        graph.update(changed | narrowed)


def _last_reads(
    graph: Graph, part_read_by: Callable[[Task], Column | None]
) -> dict[Any, _PartialRead]:
    """The tasks that end a chain of indexing which starts at a block."""
    users: dict[Any, list[Any]] = defaultdict(list)
    pending = []
    for key, node in graph.items():
        if isinstance(node, Alias):
            users[node.target].append(key)
        elif isinstance(node, Task):
            if (part := part_read_by(node)) is not None:
                pending.append((key, key, _PartialRead(part, range(len(part)))))
            elif node.func in _indexers() and isinstance(node.args[0], TaskRef):
                users[node.args[0].key].append(key)
    reads: dict[Any, _PartialRead] = {}
    while pending:
        key, maker, read = pending.pop()
        for user in users[key]:
            if isinstance(graph[user], Alias):
                pending.append((user, maker, read))
            elif later := read.then(_index_of(graph[user], graph)):
                reads.pop(maker, None)
                reads[user] = later
                pending.append((user, user, later))
    return reads


def _saves_reading(reads: list[_PartialRead]) -> bool:
    """Whether some reads of one block cost less than it does. Several may decode a chunk again."""
    part = reads[0].part
    if len(reads) == 1:
        return len(reads[0].rows) < len(part)
    unit = max(part.grain, part.block_rows or 1)
    return 2 * unit * sum(len(np.unique(_listed(each.rows) // unit)) for each in reads) <= len(part)


class _IndexRecorder:
    def __getitem__(self, index: Any) -> "_IndexRecorder":
        self.index = index
        return self


def _index_of(task: Task, graph: Graph) -> Any:
    """What an indexing task puts between the brackets, or `None` if another task computes that."""
    recorder = _IndexRecorder()
    values = {}
    for key in task.dependencies - {task.args[0].key}:
        if not isinstance(graph.get(key), DataNode):
            return None
        values[key] = graph[key].value
    return recorder.index if task(values | {task.args[0].key: recorder}) is recorder else None


@functools.cache
def _indexers() -> tuple[Any, ...]:
    """The functions with which dask indexes a block. They have no public names, so it is asked."""
    array = da.empty(4, chunks=2)
    graphs = [dict(array[index].dask.layers[array[index].name]) for index in (0, [0, 3])]
    tasks = (task for graph in graphs for task in _tasks_in(graph))
    return tuple({task.func for task in tasks if (array.name, 0) in task.dependencies})


def _tasks_in(graph: Graph) -> list[Task]:
    """A graph's tasks, and those that have been fused into them."""
    tasks = [node for node in graph.values() if isinstance(node, Task)]
    return [
        *tasks,
        *(inner for task in tasks if (of := _subgraph(task)) for inner in _tasks_in(of)),
    ]


def _subgraph(node: Any) -> Graph:
    """The nodes that dask has fused into a task."""
    match node.args if isinstance(node, Task) else ():
        case [dict(inner), output, tuple(names), *inputs] if (
            all(isinstance(each, GraphNode) for each in inner.values())
            and all(isinstance(each, TaskRef) for each in inputs)
            and len(names) == len(inputs)
            and any(key == output for key in inner)
        ):
            return inner
    return {}


def _unfused(key: Any, task: Task) -> Graph:
    inner, output, names, *inputs = task.args
    new = {each: (f"lazyds-step-{n}", key) for n, each in enumerate(inner)} | {output: key}
    new |= {name: each.key for name, each in zip(names, inputs, strict=True)}
    return {
        new[each]: node.substitute({need: new[need] for need in node.dependencies}, key=new[each])
        for each, node in inner.items()
    }


def _listed(rows: range | Rows) -> Rows:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
