"""`map_batches`: new lazy variables from a function of batches, such as a model's embeddings."""

import math
import operator
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import dask.array as da
import numpy as np
import xarray as xr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from numpy.typing import DTypeLike

from lazyds.cache.write.scheduling import run
from lazyds.convert.blocks import fold_into_graph, to_dask, with_distinct_names
from lazyds.convert.columns import plain_dtype
from lazyds.convert.dataset import from_dataset, item_table, to_dataset
from lazyds.convert.graphs import Graph, merged
from lazyds.convert.outputs import Spec, check_rows, concatenate, rows_of, spec_of
from lazyds.convert.setups import Setup, keep_together
from lazyds.errors import DatasetError
from lazyds.imaging.decode import ImageDecoder
from lazyds.imaging.fields import holds_mask_files, layout_of
from lazyds.imaging.masks import decode_mask
from lazyds.model.batches import Batch, Values, check_companions, companion_names
from lazyds.model.column import Array
from lazyds.model.runs import offsets_of
from lazyds.model.table import SAMPLE, Table
from lazyds.model.views import RunsView
from lazyds.views.added_variables import with_variables

Outputs: TypeAlias = Mapping[str, tuple[DTypeLike, tuple[int | None, ...]]]
_BLOCK_BYTES = 64 << 20
# Enough blocks to share among a cluster's workers, unless they would pass `_BLOCK_BYTES`.
_BLOCKS = 256


def map_batches(
    function: Callable[..., Mapping[str, Any]],
    ds: xr.Dataset,
    *,
    keys: Sequence[str] | None = None,
    batch_size: int = 64,
    setup: Callable[[], Any] | None = None,
    decode: Literal["array", "pil"] | None = "array",
    outputs: Outputs | None = None,
) -> xr.Dataset:
    """A lazy dataset of the variables that a function makes from batches of samples.

    It has the attrs of `ds`, such as `class_to_index`, and none of its variables. Add it to
    `ds` with `ds.merge`.

    A list of arrays that differ in their first axis makes a ragged variable. Its length is known
    only at the end, so the function then runs on every batch now, and all its outputs are held in
    memory.

    Args:
        function: Takes a dict of NumPy arrays, and what `setup` gave if there is one. Returns a
            dict of arrays, CPU tensors or lists with one row for each sample. A ragged variable
            `v` comes concatenated, with `v_count` and `v_index`.
        ds: Any dataset with a `sample` dimension.
        keys: The variables to read. The default is all that lie along the samples.
        batch_size: The most samples in one call.
        setup: Runs once in each worker process, to load a model for example. Threads share it.
        decode: How the function gets encoded images: `"array"` gives a list of CHW uint8 arrays,
            `"pil"` of PIL images, and `None` of bytes. Encoded masks come as `(y, x)` arrays of
            ids, or as bytes for `None`.
        outputs: Each new variable's `(dtype, shape of one row)`. A ragged one's shape starts with
            `None`. Without it, the function runs on the first batch now, to find out.

    Examples:
        >>> import lazyds, xarray as xr
        >>> ds = xr.Dataset({"x": ("sample", [1, 2, 3])})
        >>> squares = lazyds.map_batches(lambda batch: {"square": batch["x"] ** 2}, ds)
        >>> ds.merge(squares).square.values.tolist()
        [1, 4, 9]
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be positive, not {batch_size!r}.")
    if decode not in ("array", "pil", None):
        raise ValueError(f"decode must be 'array', 'pil' or None, not {decode!r}.")
    table = item_table(ds, keys)
    check_companions(table)
    if not len(table):
        raise DatasetError("The dataset has no samples to map over. Check what selected them.")
    edges = _edges(table, batch_size)
    inputs = _inputs(table, edges)
    images = {
        n: dict(f.attrs)
        for n, f in table.fields.items()
        if layout_of(f) == "encoded" or holds_mask_files(f)
    }
    ragged = tuple(filter(table.ragged_dim, table.fields))
    mapper = _Mapper(
        function,
        Setup(setup) if setup else None,
        tuple(inputs),
        ragged,
        images,
        decode,
        batch_size,
    )

    def blocks(names: Mapping[str, str], number: int) -> List:
        return List(*(TaskRef((names[n], number, *[0] * (a.ndim - 1))) for n, a in inputs.items()))

    if mapper.setup:
        keep_together(inputs.values(), mapper.setup)
    if outputs is None:
        nodes, renamed = merged(inputs)
        (outputs,) = run("probe", [(_probe, mapper, blocks(renamed, 0))], nodes)
    spec = {name: (plain_dtype(np.dtype(d)), tuple(shape)) for name, (d, shape) in outputs.items()}
    if any(None in shape[1:] for _, shape in spec.values()):
        raise ValueError(f"Only the first axis of a shape may be None, but outputs is {outputs}.")
    if any(None in shape for _, shape in spec.values()):
        nodes, renamed = merged(inputs)
        calls = (
            (_map_values, mapper, spec, first, blocks(renamed, n))
            for n, first in enumerate(edges[:-1])
        )
        parts = run("map_batches", calls, nodes)
        found = {key: concatenate([part.pop(key) for part in parts]) for key in spec}
        return to_dataset(with_variables(Table({}, {}, table.attrs), found, from_dataset(ds)))
    name, names = f"map_batches-{uuid.uuid4().hex}", {n: a.name for n, a in inputs.items()}
    layer: Graph = {
        (name, n): Task((name, n), _map, mapper, spec, edges[n], blocks(names, n))
        for n in range(len(edges) - 1)
    }
    layer.update(mapper.setup.marks(name) if mapper.setup else {})
    arrays: list[Any] = list(inputs.values())
    graph = HighLevelGraph.from_collections(name, layer, arrays)
    lengths = tuple(np.diff(edges).tolist())
    variables = {key: _variable(graph, name, key, *spec[key], lengths) for key in spec}
    return xr.Dataset(variables, attrs=table.attrs)


def _edges(table: Table, batch_size: int) -> list[int]:
    batches = math.ceil(len(table) / batch_size)
    batch_bytes = sum(column.nbytes for _, column in table.columns()) / batches
    per_block = max(1, min(batches // _BLOCKS, int(_BLOCK_BYTES / max(1, batch_bytes))))
    return [*range(0, len(table), per_block * batch_size), len(table)]


def _inputs(table: Table, edges: list[int]) -> dict[str, da.Array]:
    """Each variable, and each ragged one's counts, in blocks of the same samples."""
    inputs, lengths = {}, tuple(np.diff(edges).tolist())
    for name, field in table.fields.items():
        if dim := table.ragged_dim(name):
            ragged = table.ragged[dim]
            counts = ragged.count.load()
            values = fold_into_graph(RunsView(field.column, ragged.start.load(), counts))
            inputs[name] = to_dask(values, tuple(np.diff(offsets_of(counts)[edges]).tolist()))
            inputs[companion_names(name)[0]] = to_dask(ragged.count, lengths)
        else:
            inputs[name] = to_dask(field.column, lengths)
    return dict(zip(inputs, with_distinct_names(inputs.values()), strict=True))


def _variable(
    graph: Any,
    source: str,
    key: str,
    dtype: np.dtype[Any],
    shape: tuple[Any, ...],
    lengths: tuple[int, ...],
) -> xr.Variable:
    name = f"map_batches-{uuid.uuid4().hex}"
    keys: list[Any] = [(name, n, *[0] * len(shape)) for n in range(len(lengths))]
    layer = {k: Task(k, operator.getitem, TaskRef((source, k[1])), key) for k in keys}
    whole = HighLevelGraph({**graph.layers, name: layer}, {**graph.dependencies, name: {source}})
    meta = np.empty((0,) * (1 + len(shape)), dtype)
    array = da.Array(whole, name, (lengths, *((size,) for size in shape)), meta=meta)
    return xr.Variable((SAMPLE, *(f"{key}_dim{n + 1}" for n in range(len(shape)))), array)


@dataclass(frozen=True)
class _Mapper:
    function: Callable[..., Mapping[str, Any]]
    setup: Setup | None
    names: tuple[str, ...]
    ragged: tuple[str, ...]
    images: dict[str, dict[str, Any]]
    decode: str | None
    batch_size: int

    def batches(self, arrays: list[Array]) -> list[tuple[Batch, int]]:
        values = dict(zip(self.names, arrays, strict=True))
        counts = {name: values.pop(companion_names(name)[0]) for name in self.ragged}
        size = len(next(iter((counts or values).values())))
        edges = [*range(0, size, self.batch_size), size]
        return list(zip(Batch(values, counts).cut(edges), np.diff(edges).tolist(), strict=True))

    def apply(self, batch: Batch, size: int, first: int) -> dict[str, Values]:
        # Copies, since other tasks may read the same blocks and the function may edit its input.
        given: dict[str, Any] = {
            n: v.copy() for n, v in batch.values.items() if n not in self.images
        }
        for name, counts in batch.counts.items():
            if name in self.images:
                pieces = enumerate(batch.pieces(name), first)
                given[name] = [self._image(name, piece, row) for row, piece in pieces]
            else:
                index = np.repeat(np.arange(size), counts)
                given.update(zip(companion_names(name), (counts.copy(), index), strict=True))
        result = self.function(given, *([self.setup.result()] if self.setup else []))
        arrays = (
            {n: rows_of(n, v) for n, v in result.items()} if isinstance(result, Mapping) else {}
        )
        shapes = {
            n: (array if counts is None else counts).shape for n, (array, counts) in arrays.items()
        }
        if not shapes or any(shape[:1] != (size,) for shape in shapes.values()):
            found = shapes or type(result).__name__
            raise DatasetError(
                f"The function given to map_batches returned {found} for {size} samples. It must "
                "return a dict of arrays with one row for each sample."
            )
        return arrays

    def _image(self, name: str, piece: Array, row: int) -> Any:
        if self.decode is None:
            return piece.tobytes()
        decoder = ImageDecoder.from_attrs(self.images[name])
        if self.images[name]["encoded"] == "mask":
            label = f"{name!r} of sample {row}"
            return decode_mask(piece, name=label, exif_orientation=decoder.exif_orientation).copy()
        image = decoder.decode(piece, "sample {}".format, row)
        return image if self.decode == "pil" else np.atleast_3d(np.array(image)).transpose(2, 0, 1)


def _probe(mapper: _Mapper, arrays: list[Array]) -> Outputs:
    result = mapper.apply(*mapper.batches(arrays)[0], 0)
    return {name: spec_of(values) for name, values in result.items()}


def _map(mapper: _Mapper, spec: Spec, first: int, arrays: list[Array]) -> dict[str, Array]:
    return {name: each.array for name, each in _map_values(mapper, spec, first, arrays).items()}


def _map_values(mapper: _Mapper, spec: Spec, first: int, arrays: list[Array]) -> dict[str, Values]:
    parts: dict[str, list[Values]] = {name: [] for name in spec}
    for batch, size in mapper.batches(arrays):
        result = mapper.apply(batch, size, first)
        if result.keys() != spec.keys():
            raise DatasetError(
                f"The function given to map_batches returned {list(result)}, where {list(spec)} "
                "were expected. Return the same keys for every batch."
            )
        for name in spec:
            parts[name].append(check_rows(result[name], name, spec))
        first += size
    return {name: concatenate(each) for name, each in parts.items()}
