"""Columns as dask arrays, and back."""

import functools
import itertools
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask.array as da
import dask.config
import numpy as np
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, DataNode, Task
from dask.utils import parse_bytes

from lazyds.convert.columns import DaskColumn, conform
from lazyds.convert.graphs import merged
from lazyds.convert.narrowing import narrow_reads
from lazyds.digests import digest_arrays
from lazyds.errors import DatasetError
from lazyds.model.column import Array, Column, ColumnView
from lazyds.model.holding import has_windows
from lazyds.model.provenance import ChunksRoot, Provenance, token_of, without_chunks
from lazyds.model.table import Table
from lazyds.threads import cached_property

Chunks: TypeAlias = int | str | Mapping[str, Any]
# Enough to keep a cluster busy, and few enough that the graph is instant to make.
_MOST_BLOCKS = 2048
# A century of days.
_MOST_KEYED_BLOCKS = 40_000
# Windows may be any number. Past this many blocks it is the blocks that grow, and not the graph.
_MOST_WINDOW_BLOCKS = 16384
# Dask lists each block of each variable, so a declared size alone could fill the memory.
BLOCK_LIMIT = 5_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Block:
    """What one task reads: its own rows of a column, and which rows of what they are."""

    part: Column
    provenance: Provenance
    start: int

    def __dask_tokenize__(self) -> object:
        return token_of(self.provenance), self.start, self.part.shape


def read_block(block: Block) -> Array:
    """The task at the bottom of every graph."""
    return block.part.read(0, len(block.part)) if block.part.shape else block.part.load()


class _ReadTasks(Mapping[Any, Any]):
    """A column's tasks, made when first needed: most views never run theirs."""

    def __init__(self, name: str, column: Column, lengths: tuple[int, ...]) -> None:
        self.name, self.column, self.lengths = name, column, lengths
        self.mark = _layer(name, column)

    @cached_property
    def tasks(self) -> dict[Any, Any]:
        name, column, provenance = self.name, self.column, self.column.provenance
        tasks = dict(self.mark)
        if not column.shape:
            tasks[(name,)] = Task((name,), read_block, Block(column, provenance, 0))
        edges = np.cumsum((0, *self.lengths)).tolist()
        rest, whole = without_chunks(provenance), set(column.chunk_keyed())
        for index, (start, stop) in enumerate(itertools.pairwise(edges)):
            key = (name, index, *(0 for _ in column.shape[1:]))
            part = column.part(start, stop)
            # A key then covers the chunks of just the blocks that a graph needs. Parts that still
            # read through a whole column share its provenance, so that it is hashed once.
            is_narrow = whole and whole.isdisjoint(part.chunk_keyed())
            own = (rest, ChunksRoot(part)) if is_narrow else provenance
            tasks[key] = Task(key, read_block, Block(part, own, start))
        return tasks

    def __getitem__(self, key: Any) -> Any:
        return (self.mark if key in self.mark else self.tasks)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)

    def __reduce__(self) -> tuple[Any, ...]:
        # A cluster's scheduler may not have the index files that cutting a column reads.
        return dict, (self.tasks,)


class _ReadLayer(MaterializedLayer):
    """The layer at the bottom of every graph."""

    def cull(self, *args: Any, **kwargs: Any) -> Any:
        # Dask culls just before it computes. Threads that compute at once can lose a callback.
        _NARROWING.register()
        return super().cull(*args, **kwargs)


def _part_read_by(task: Task) -> Column | None:
    block = task.args[0] if task.func is read_block else None
    return block.part if isinstance(block, Block) and block.part.shape else None


_NARROWING = Callback(start=functools.partial(narrow_reads, part_read_by=_part_read_by))


def to_dask(column: Column, lengths: tuple[int, ...] | None = None) -> da.Array:
    """A column as a dask array that keys can identify, with blocks of these numbers of rows."""
    if isinstance(column, DaskColumn):
        array = column.array
        return array if lengths is None else array.rechunk((lengths, *[-1] * (array.ndim - 1)))
    lengths = auto_lengths([column]) if lengths is None else lengths
    name = "lazyds-" + token_of((column.provenance, digest_arrays([np.array(lengths, np.int64)])))
    layer = _ReadLayer(_ReadTasks(name, column, lengths))
    chunks = (lengths, *((size,) for size in column.shape[1:])) if column.shape else ()
    meta = np.empty((0,) * len(column.shape), column.dtype)
    return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, chunks, meta=meta)


def computation_of(column: Column) -> da.Array:
    """The whole computation behind a column that `uses_dask`, with no graph inside a task."""
    if isinstance(column, ColumnView) and column.uses_dask:
        array: da.Array = column.apply(*with_distinct_names(map(computation_of, column.inputs)))
        return array
    array = to_dask(column)
    if array.dtype == column.dtype:
        return array
    meta = np.empty((0,) * array.ndim, column.dtype)
    array = array.map_blocks(conform, getattr(column, "name", ""), column.dtype, meta=meta)
    return array


def read_edges(column: Column, step: int) -> list[int]:
    """Where to cut a pass over a column: at each `step`, or so that dask repeats no block."""
    if column.uses_dask and len(column):
        return [0, *itertools.accumulate(computation_of(column).chunks[0])]
    return [*range(0, len(column), step), len(column)]


def fold_into_graph(view: ColumnView) -> Column:
    """A view, as part of the graph of any edited input: nothing but that graph identifies one."""
    for each in view.inputs:
        if isinstance(each, DaskColumn):
            return DaskColumn(
                view.apply(*with_distinct_names(map(to_dask, view.inputs))), each.name
            )
    return view


def cut_rows(array: da.Array, column: Column, sizes: list[Any]) -> da.Array:
    """A column's array with blocks along its later axes too. It still counts as untouched."""
    if all(size == -1 for size in sizes):
        return array
    cut = array.rechunk((array.chunks[0], *sizes), method="tasks")
    name = "lazyds-" + token_of((array.name, str(cut.chunks[1:])))
    layer = _layer(name, column)
    for index in np.ndindex(cut.numblocks):
        layer[(name, *index)] = Alias((name, *index), (cut.name, *index))
    graph = HighLevelGraph.from_collections(name, layer, [cut])
    return da.Array(graph, name, cut.chunks, meta=np.empty((0,) * cut.ndim, cut.dtype))


def _layer(name: str, column: Column) -> dict[Any, Any]:
    # No task depends on this entry, so dask drops it before it sends a graph anywhere.
    return {f"{name}-column": DataNode(f"{name}-column", column)}


def column_of(array: da.Array) -> Column | None:
    """The column behind an array that `to_dask` made and nothing has changed since.

    Every operation on a dask array, an assignment into it too, gives it a new name. Attrs and
    encoding prove nothing, since they survive edits.
    """
    node = getattr(array.dask, "layers", {}).get(array.name, {}).get(f"{array.name}-column")
    return node.value if isinstance(node, DataNode) and node.value.shape == array.shape else None


def columns_under(array: da.Array) -> list[Column]:
    """The columns that an array is computed from."""
    layers = getattr(array.dask, "layers", {}).items()
    ours = (layer.get(f"{name}-column") for name, layer in layers if name.startswith("lazyds-"))
    return [node.value for node in ours if isinstance(node, DataNode)]


def with_distinct_names(arrays: Iterable[da.Array]) -> list[da.Array]:
    """The same arrays, safe to put in one graph though dask may have given them one name."""
    held: dict[str, object] = {}
    safe = []
    for array in arrays:
        layers = getattr(array.dask, "layers", {array.name: array.dask})
        theirs = {name: layer for name, layer in layers.items() if not name.startswith("lazyds-")}
        if all(held.get(name, layer) is layer for name, layer in theirs.items()):
            held.update(theirs)
            safe.append(array)
        else:
            safe.append(_renamed(array))
    return safe


def _renamed(array: da.Array) -> da.Array:
    nodes, names = merged({"": array})
    marks = {f"lazyds-{uuid.uuid4().hex}": column for column in columns_under(array)}
    layers = nodes.layers(names[""]) | {name: _layer(name, each) for name, each in marks.items()}
    needs = {name: layers.keys() - {name} if name == names[""] else set() for name in layers}
    graph = HighLevelGraph(layers, needs)
    meta = np.empty((0,) * array.ndim, array.dtype)
    return da.Array(graph, names[""], array.chunks, meta=meta)


def block_lengths(table: Table, chunks: Chunks = "auto") -> dict[str, tuple[int, ...]]:
    """The blocks of each leading dimension. Its variables share them, as `map_blocks` needs."""
    along: dict[str, list[Column]] = {}
    for each in table.fields.values():
        if each.dims:
            along.setdefault(each.dims[0], []).append(each.column)
    for ragged in table.ragged.values():
        along.setdefault("sample", []).append(ragged.start)
    wanted: dict[str, Any] = {}
    for dim, columns in along.items():
        asked = chunks.get(dim, "auto") if isinstance(chunks, Mapping) else chunks
        # A number meant for samples would cut the bytes of a set of images into millions of blocks.
        if dim in table.ragged and isinstance(chunks, int) and chunks > 0:
            asked = "auto"
        if isinstance(asked, str):
            asked = _auto_rows(columns, None if asked == "auto" else asked)
        wanted[dim] = asked
    _check_blocks(
        (each.column.shape, [wanted[each.dims[0]], *later_cuts(each.dims, chunks)])
        for each in table.fields.values()
        if each.dims
    )
    return {
        dim: da.core.normalize_chunks((wanted[dim],), columns[0].shape[:1])[0]
        for dim, columns in along.items()
    }


def later_cuts(dims: tuple[str, ...], chunks: Chunks) -> list[Any]:
    """The blocks asked for along each axis but the first, with -1 for one that stays whole."""
    asked = chunks if isinstance(chunks, Mapping) else dict.fromkeys(dims, chunks)
    return [-1 if isinstance(cut := asked.get(dim, "auto"), str) else cut for dim in dims[1:]]


def auto_lengths(columns: list[Column]) -> tuple[int, ...]:
    """Blocks within dask's size limit, and smaller where rows are costly."""
    rows, shape = _auto_rows(columns, None), columns[0].shape[:1]
    _check_blocks([(shape, [rows])])
    return tuple(da.core.normalize_chunks((rows,), shape)[0])


def _auto_rows(columns: list[Column], limit: str | None) -> int:
    rows, fewest = _fitting_rows(columns, limit), -(-columns[0].shape[0] // _MOST_WINDOW_BLOCKS)
    is_vast = rows < fewest and any(map(has_windows, columns))
    return fewest if is_vast else rows


def _fitting_rows(columns: list[Column], limit: str | None) -> int:
    size = columns[0].shape[0]
    rows: int = parse_bytes(limit or dask.config.get("array.chunk-size"))
    rows = max(1, rows // max(1, *(column.row_bytes for column in columns)))
    heaviest = max(columns, key=lambda column: column.row_bytes)
    if list(heaviest.chunk_keyed()) and (unit := heaviest.block_rows):
        # Whole chunks, and as few as may be: a key covers all of each block that a slice is in.
        most = unit * max(1, math.ceil(size / unit / _MOST_KEYED_BLOCKS))
        return min(most, rows // unit * unit or rows)
    for step in filter(None, (column.block_rows for column in columns)):
        rows = min(rows, step * max(1, math.ceil(size / step / _MOST_BLOCKS)))
    return rows


def _check_blocks(variables: Iterable[tuple[tuple[int, ...], list[Any]]]) -> None:
    """Refuse shapes, each with its cuts, that make too many blocks, before any is listed."""

    def count(size: int, cut: Any) -> int:
        if isinstance(cut, tuple | list):
            return len(cut)
        return max(1, -(-size // int(cut))) if cut and cut > 0 else 1

    counts = [(math.prod(map(count, shape, cuts)), shape) for shape, cuts in variables]
    if (total := sum(blocks for blocks, _ in counts)) > BLOCK_LIMIT:
        raise DatasetError(
            f"The dataset would have {total:,} dask blocks, and the limit is {BLOCK_LIMIT:,}. The "
            f"variable with the most has the shape {max(counts)[1]}. If that is wrong, its file "
            "is damaged. If it is right, open it with larger chunks=, or with chunks=None."
        )
