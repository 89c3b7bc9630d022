"""The reads that a computation makes of other libraries' lazy arrays."""

import contextlib
import io
import math
import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr
import zarr
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from xarray.backends import BackendArray
from xarray.core import indexing

from lazyds.fingerprint.code import module_of, state_of
from lazyds.model.column import SLAB_BYTES, Array
from lazyds.threads import cached_property


def is_reader(value: Any) -> bool:
    """Whether it is the array at the bottom of another library's lazy one."""
    return isinstance(value, BackendArray | zarr.Array) and "lazyds_identity" not in state_of(value)


def _readers_in(value: Any) -> list[Any]:
    """The readers that a pickle of something would hold."""
    found = {}

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, each: Any) -> int | None:
            if is_reader(each):
                found[id(each)] = each
            is_bulky = isinstance(each, np.ndarray) or module_of(type(each)).startswith("pandas.")
            return 0 if is_bulky or id(each) in found else None

    with open(os.devnull, "wb") as nowhere, contextlib.suppress(Exception):
        Finder(nowhere).dump(value)
    return list(found.values())


class _Asked(Exception):
    """Carries the index that reached a reader."""


class _Probe(BackendArray):
    def __init__(self, reader: Any) -> None:
        self.shape, self.dtype = reader.shape, reader.dtype

    def __getitem__(self, key: Any) -> Any:
        raise _Asked(key.tuple)


class LazyArray:
    """An array as NumPy indexes it, with all of xarray's decoding and choosing.

    Attributes:
        readers: What it reads through. There are none if it is in memory, or lazyds's own.
    """

    def __init__(self, array: Any) -> None:
        if isinstance(array, BackendArray):
            dims = list(map(str, range(array.ndim)))
            array = xr.Variable(dims, indexing.LazilyIndexedArray(array))
        elif isinstance(array, xr.Variable):
            array = array.copy(deep=False)
            array.attrs, array.encoding = {}, {}
        self.array, self.readers = array, _readers_in(array)

    @property
    def is_stock(self) -> bool:
        """Whether its readers are xarray's or zarr-python's. Another may read what it likes."""
        return all(module_of(type(each)).startswith(("xarray.", "zarr.")) for each in self.readers)

    @cached_property
    def _probed(self) -> Any:
        """A copy with a probe for its one reader. xarray's deep copies keep the reader."""
        (reader,), buffer = self.readers, io.BytesIO()

        class Writer(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, each: Any) -> int | None:
                return 0 if each is reader else None

        class Reader(pickle.Unpickler):
            def persistent_load(self, number: Any) -> _Probe:
                return _Probe(reader)

        Writer(buffer).dump(self.array)
        return Reader(io.BytesIO(buffer.getvalue())).load()

    def stored_index(self, index: tuple[slice, ...]) -> tuple[Any, ...] | None:
        """What a read asks of the stored array, axis by axis, if that can be told."""
        if isinstance(self.array, zarr.Array):
            return index
        if len(self.readers) == 1 and self.is_stock and isinstance(self.readers[0], BackendArray):
            try:
                np.asarray(self._probed[index])
            except _Asked as asked:
                return tuple(asked.args[0])
        return None


@dataclass(frozen=True, eq=False)
class LazyRead:
    """Part of a lazy array. An empty index is all of it."""

    lazy: LazyArray
    index: tuple[slice, ...] = ()

    def slabs(self) -> Iterator[Array]:
        array = self.lazy.array
        if self.index or not array.shape:
            yield np.asarray(array[self.index])
            return
        step = max(1, 8 * SLAB_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
        for start in range(0, array.shape[0], step):
            yield np.asarray(array[start : start + step])


def with_reads(graph: Mapping[Any, Any], lazies: dict[int, LazyArray]) -> dict[Any, Any]:
    """A graph in which each task that cuts a block from a lazy array is a `LazyRead`.

    So only the blocks that are needed count. `lazies` keeps what is learnt of each array, by id.
    """
    result, replaced = dict(graph), set()
    for key, node in graph.items():
        if not _is_getter(node):
            continue
        held = (
            graph.get(each.key) if isinstance(each, TaskRef) else each for each in node.args[:2]
        )
        array, index = (each.value if isinstance(each, DataNode) else each for each in held)
        if not module_of(type(array)).startswith(("xarray.core.", "zarr.")):
            continue
        if id(array) not in lazies:
            lazies[id(array)] = LazyArray(array)
        if lazies[id(array)].readers and type(index) is tuple and {*map(type, index)} <= {slice}:
            result[key] = DataNode(key, LazyRead(lazies[id(array)], index))
            replaced.update(node.dependencies)
    for node in result.values() if replaced else ():
        replaced -= node.dependencies if isinstance(node, GraphNode) else set()
    return {key: node for key, node in result.items() if key not in replaced}


def _is_getter(node: Any) -> bool:
    return (
        isinstance(node, Task)
        and len(node.args) >= 2
        and module_of(node.func).startswith("dask.array.")
        and getattr(node.func, "__name__", "").startswith(("getter", "getitem"))
    )
