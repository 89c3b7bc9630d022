"""A digest of what a dask array computes, which is the same in any process.

Dask's own names will not do. `xarray.map_blocks` gives different functions the same one, and
`delayed` or a callable object gives a new one in each process. So each task is hashed by what it
holds, and each reference to another task by that task's hash.
"""

import copyreg
import functools
import graphlib
import hashlib
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import Alias, DataNode, GraphNode, Task, TaskRef

from lazyds.convert.blocks import Block
from lazyds.convert.columns import DaskColumn, GraphRoot
from lazyds.convert.dataset import ORIGIN_ATTR
from lazyds.convert.graphs import LayerGroup, block_keys, group_of
from lazyds.digests import digest_arrays
from lazyds.errors import LazydsError
from lazyds.fingerprint.code import (
    attributes_of,
    cells_of,
    globals_of,
    held_by,
    is_compiled,
    is_library,
    is_named,
    is_trusted,
    members_of,
    module_of,
    state_of,
)
from lazyds.fingerprint.reach import DATA
from lazyds.fingerprint.released_names import released_fields, released_name
from lazyds.model.column import Column
from lazyds.model.provenance import KnownRoot, Provenance, Root, key_of, roots_of

_ATOMS = (type(None), bool, int, float, complex, bytes, range, type(Ellipsis))


class UnidentifiedError(Exception):
    """Something in a computation cannot be told from another thing of its kind."""

    def __init__(self, what: str, *, is_data: bool, remedy: str | None = None) -> None:
        super().__init__(what)
        # No version may stand in for data.
        self.is_data = is_data
        self.remedy = remedy or (
            "Read it through a lazyds source to avoid that."
            if is_data
            else "Pass version= to avoid that, and change it when the computation changes."
        )


class Fingerprinter:
    """Hashes columns, and notes what it meets on the way.

    Args:
        file_digest: Gives the checksum of a file that a computation names.
        versioned: Whether a version stands in for users' functions and what they hold.

    Attributes:
        roots: The sources and caches that were read, by token.
        user_code: The names of functions and classes that a user could have edited.
        files: The strings that named files.
    """

    # The modules whose arrays count by their pickled state. Others' cannot be identified.
    wrapper_modules: tuple[str, ...] = ("xarray.core",)

    def __init__(self, file_digest: Callable[[str], str], *, versioned: bool) -> None:
        self.roots: dict[str, Root] = {}
        self.user_code: set[str] = set()
        self.files: set[str] = set()
        self._file_digest, self.versioned = file_digest, versioned
        # Each object is kept beside its digest, so that its id cannot be reused.
        self._memo: dict[int, tuple[object, str]] = {}
        self._groups: list[LayerGroup] = []
        self._digests: dict[LayerGroup, dict[Any, str]] = {}

    def of(self, value: Any) -> str:
        """The digest of a column, or of anything else that a task may hold."""
        if type(value) in _ATOMS:
            return repr(value)
        if id(value) not in self._memo:
            self._memo[id(value)] = value, "cycle"
            try:
                self._memo[id(value)] = value, _join(self._parts(value))
            except BaseException as error:
                del self._memo[id(value)]
                if isinstance(error, RecursionError):
                    raise UnidentifiedError("an object nested too deeply", is_data=False) from None
                explained = isinstance(error, LazydsError | UnidentifiedError)
                if (
                    explained
                    or isinstance(value, Column | Block)
                    or not isinstance(error, Exception)
                ):
                    raise
                # Looking into an object runs its own code, which may raise anything.
                if self.versioned and not isinstance(value, DATA):
                    return type(value).__name__
                what = f"a {type(value).__name__} object"
                raise UnidentifiedError(what, is_data=isinstance(value, DATA)) from error
        return self._memo[id(value)][1]

    def met(self) -> list[Any]:
        """Every object that has been hashed."""
        return [value for value, _ in self._memo.values()]

    def _parts(self, value: Any) -> Iterable[str]:
        kind = type(value)
        if kind is str or isinstance(value, os.PathLike):
            return self._text(os.fsdecode(value))
        if kind in (tuple, list, set, frozenset, dict):
            parts = [self.of(each) for each in (value.items() if kind is dict else value)]
            return [
                kind.__name__,
                *(sorted(parts) if isinstance(value, set | frozenset) else parts),
            ]
        if (data := self._data(value)) is not None:
            return data
        if isinstance(value, functools.partial):
            return map(self.of, ("partial", value.func, value.args, value.keywords))
        if isinstance(value, np.vectorize):
            # Its first call adds to its state.
            options = value.otypes, value.signature, value.excluded
            return map(self.of, ("vectorize", value.pyfunc, *options))
        if isinstance(value, types.CodeType):
            code = value.co_code, value.co_consts, value.co_names, value.co_varnames
            return map(
                self.of, (*code, value.co_exceptiontable, value.co_freevars, value.co_argcount)
            )
        if isinstance(value, types.ModuleType):
            return ["module", value.__name__]
        if isinstance(value, types.FunctionType | type):
            return self._definition(value)
        if isinstance(value, types.MethodType):
            return map(self.of, ("method", value.__func__, value.__self__))
        return self._instance(value)

    def _text(self, text: str) -> list[str]:
        if ("." in text or os.sep in text) and len(text) < 4096 and os.path.isfile(text):
            self.files.add(text)
            return ["file", os.path.basename(text), self._file_digest(text)]
        return ["text", text]

    def _data(self, value: Any) -> Iterable[str] | None:
        """The parts of a value that is data, or `None` for any other."""
        if isinstance(value, Block):
            return ["block", self._provenance(value.provenance), f"{value.start, value.part.shape}"]
        if isinstance(value, DaskColumn):
            return [self.of(value.array)]
        if isinstance(value, Column):
            return ["column", self._provenance(value.provenance)]
        if isinstance(value, da.Array):
            group = group_of(value, self._groups)
            digests = self._digests.setdefault(group, {})
            self._graph(group.nodes(value, digests), digests)
            return [f"{value.dtype}{value.chunks}", *(digests[key] for key in block_keys(value))]
        if isinstance(value, xr.Dataset | xr.DataArray):
            own = value.variables if isinstance(value, xr.Dataset) else {value.name: value.variable}
            # A cache's own record says when it was built, which is no part of its data.
            about = [each for each in value.attrs.items() if each[0] != "lazyds"]
            return map(self.of, (dict(own), dict(value.coords.variables), *about))
        if isinstance(value, xr.Variable):
            attrs = {name: each for name, each in value.attrs.items() if name != ORIGIN_ATTR}
            return map(self.of, (value.dims, value.data, attrs))
        if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            if value.dtype.kind in "OV" and value.dtype.hasobject:
                return map(self.of, (value.shape, value.tolist()))
            return ["array", digest_arrays([np.asarray(value)])]
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            # A tensor's pickle holds its address in memory.
            dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
            raw = dense.contiguous().reshape(-1).view(torch.uint8).numpy()
            return ["tensor", f"{value.dtype}{tuple(value.shape)}", digest_arrays([raw])]
        return None

    def _provenance(self, provenance: Provenance) -> str:
        if id(provenance) not in self._memo:
            roots, keyed = list(roots_of(provenance)), provenance
            if any(isinstance(root, GraphRoot) for root in roots):
                keyed = self._with_graphs(provenance)
                roots = [root for root in roots if not isinstance(root, GraphRoot)]
            self.roots.update({root.token: root for root in roots})
            self._memo[id(provenance)] = provenance, self._key(keyed)
        return self._memo[id(provenance)][1]

    def _with_graphs(self, node: Provenance) -> Provenance:
        """A tree in which each dask array that windows read is known by its graph."""
        if not isinstance(node, tuple):
            return node
        if node[0] == "windows" and isinstance(root := node[1], GraphRoot):
            return ("windows", KnownRoot(root.token, self.of(root.column)), *node[2:])
        same = type(node)(map(self._with_graphs, node))
        getattr(same, "__dict__", {}).update(getattr(node, "__dict__", {}))
        return same

    def _key(self, provenance: Provenance) -> str:
        return key_of(provenance)

    def _graph(self, graph: Mapping[Any, Any], known: dict[Any, str]) -> dict[Any, str]:
        needs = {key: getattr(node, "dependencies", ()) for key, node in graph.items()}
        for key in graphlib.TopologicalSorter(needs).static_order():
            if key not in known:
                if not isinstance(graph.get(key), GraphNode):
                    raise UnidentifiedError("a result held by the cluster", is_data=True)
                known[key] = self._node(graph[key], known)
        return known

    def _node(self, node: Any, known: Mapping[Any, str]) -> str:
        if isinstance(node, TaskRef | Alias):
            return known[node.target if isinstance(node, Alias) else node.key]
        if not isinstance(node, Task):
            return self.of(node.value if isinstance(node, DataNode) else node)
        match node.args:
            case [dict(inner), output, tuple(names), *inputs] if _is_subgraph(inner, output):
                # Fused tasks hold a graph of their own, under dask's names.
                given = {
                    name: self._node(each, known) for name, each in zip(names, inputs, strict=True)
                }
                return self._graph(inner, given)[output]
        arguments = [self._node(each, known) for each in node.args]
        named = dict(node.kwargs)
        if module_of(node.func) == "dask.array.einsumfuncs" and "subscripts" in named:
            # Dask draws the letters from a set, so they differ between processes.
            text = named["subscripts"]
            named["subscripts"] = [text.index(c) if c.isalpha() else c for c in text]
        keywords = sorted(f"{k}={self._node(v, known)}" for k, v in named.items())
        return _join([self.of(node.func), *arguments, *keywords])

    def _definition(self, value: types.FunctionType | type) -> Iterator[str]:
        trusted, library = is_trusted(value), is_library(value)
        module, name = released_name(module_of(value), value.__qualname__)
        if trusted:
            yield module
        else:
            self.user_code.add(value.__qualname__)
            if self.versioned:
                yield from (value.__name__, *self._held_data(value))
                return
        yield name
        if isinstance(value, type):
            if not library:
                yield self.of((value.__bases__, members_of(value)))
            return
        nested = "<" in value.__code__.co_qualname and not is_named(value)
        if nested or not trusted:
            yield from map(self.of, (value.__code__, value.__defaults__, value.__kwdefaults__))
        if nested or not library:
            yield self.of(cells_of(value))
        if not library:
            yield self.of(globals_of(value))
            yield from map(self.of, attributes_of(value).items())

    def _instance(self, value: Any) -> Iterable[str]:
        kind = type(value)
        if "lazyds_identity" in state_of(value):
            # One of our own wrappers, which names the one thing in it that matters.
            return [self.of(value.lazyds_identity)]
        if not kind.__module__.startswith(self.wrapper_modules) and _is_foreign_array(value):
            raise UnidentifiedError(f"data read through {kind.__name__}", is_data=True)
        if self.versioned and callable(value) and not is_trusted(kind):
            return [self.of(kind), *self._held_data(value)]
        if is_compiled(value):
            options = getattr(value, "targetoptions", None)
            return map(self.of, (kind.__name__, value.__wrapped__, options))
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(reduced, str) and not hasattr(value, "__wrapped__"):
                # This fails unless the name leads back to it, as that of `np.frompyfunc` does not.
                pickle.dumps(value)
        except Exception:
            if self.versioned:
                return [kind.__name__]
            raise UnidentifiedError(f"a {kind.__name__} object", is_data=False) from None
        if isinstance(reduced, str):
            # A decorator such as lru_cache pickles by name, and keeps the code that it wraps.
            if callable(value) and not is_trusted(value):
                self.user_code.add(reduced)
            return [module_of(value), reduced, self.of(getattr(value, "__wrapped__", None))]
        if state := released_fields(value):
            reduced = (*reduced[:2], state, *reduced[3:])
        return (self.of(list(each) if isinstance(each, Iterator) else each) for each in reduced)

    def _held_data(self, value: Any) -> list[str]:
        """The data that a function or object reaches. It counts even under a version."""
        pending, seen = held_by(value), {id(value)}
        found = [self.of(each) for each in pending if _is_file(each)]
        for each in pending:
            if id(each) not in seen:
                seen.add(id(each))
                if isinstance(each, DATA):
                    found.append(self.of(each))
                else:
                    pending += held_by(each)
        return found


def _join(parts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:32]


def _is_subgraph(inner: dict[Any, Any], output: Any) -> bool:
    nodes = bool(inner) and all(isinstance(node, GraphNode) for node in inner.values())
    return nodes and output in inner


def _is_foreign_array(value: Any) -> bool:
    """Whether it is another library's window on a file, whose content we cannot vouch for."""
    names = ("shape", "dtype", "__getitem__")
    library = type(value).__module__.partition(".")[0]
    in_memory = library in ("numpy", "pandas", "scipy")
    # A dot-dict claims every attribute, or raises KeyError.
    return not (in_memory or isinstance(value, dict)) and all(hasattr(value, n) for n in names)


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)
