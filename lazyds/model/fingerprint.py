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
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import Alias, DataNode, GraphNode, Task, TaskRef

from lazyds.digests import digest_arrays
from lazyds.model.blocks import Block
from lazyds.model.column import Column
from lazyds.model.computed import Computed
from lazyds.model.graphs import block_keys, graph_of
from lazyds.model.provenance import Provenance, Root, key_of, roots_of

# Code that users do not edit, and that gives the same values in every version that matters.
_TRUSTED = {"numpy", "dask", "distributed", "xarray", "pandas", "toolz", "cytoolz", "tlz", "lazyds"}
_TRUSTED |= sys.stdlib_module_names
_ATOMS = (type(None), bool, int, float, complex, bytes, range, type(Ellipsis))


class UnidentifiedError(Exception):
    """Something in a computation cannot be told from another thing of its kind."""

    def __init__(self, what: str, *, is_data: bool) -> None:
        super().__init__(what)
        # No version may stand in for data.
        self.remedy = (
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
    """

    def __init__(self, file_digest: Callable[[str], str], *, versioned: bool) -> None:
        self.roots: dict[str, Root] = {}
        self.user_code: set[str] = set()
        self._file_digest, self._versioned = file_digest, versioned
        # Each object is kept beside its digest, so that its id cannot be reused.
        self._memo: dict[int, tuple[object, str]] = {}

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
                raise
        return self._memo[id(value)][1]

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
        if isinstance(value, types.CodeType):
            code = value.co_code, value.co_consts, value.co_names, value.co_varnames
            return map(self.of, (*code, value.co_freevars, value.co_argcount))
        if isinstance(value, types.ModuleType):
            return ["module", value.__name__]
        if isinstance(value, types.FunctionType | type):
            return self._definition(value)
        if isinstance(value, types.MethodType):
            return map(self.of, ("method", value.__func__, value.__self__))
        return self._instance(value)

    def _text(self, text: str) -> list[str]:
        if ("." in text or os.sep in text) and len(text) < 4096 and os.path.isfile(text):
            return ["file", os.path.basename(text), self._file_digest(text)]
        return ["text", text]

    def _data(self, value: Any) -> Iterable[str] | None:
        """The parts of a value that is data, or `None` for any other."""
        if isinstance(value, Block):
            return ["block", self._provenance(value.provenance), f"{value.start, value.part.shape}"]
        if isinstance(value, Computed):
            return [self.of(value.array)]
        if isinstance(value, Column):
            return ["column", self._provenance(value.provenance)]
        if isinstance(value, da.Array):
            digests = self._graph(graph_of(value), {})
            return [f"{value.dtype}{value.chunks}", *(digests[key] for key in block_keys(value))]
        if isinstance(value, xr.Dataset | xr.DataArray):
            own = value.variables if isinstance(value, xr.Dataset) else {0: value.variable}
            return map(self.of, (dict(own), dict(value.coords.variables)))
        if isinstance(value, xr.Variable):
            return map(self.of, (value.dims, value.data))
        if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            if value.dtype.kind == "O":
                return map(self.of, (value.shape, value.tolist()))
            return ["array", digest_arrays([np.asarray(value)])]
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            # A tensor's pickle holds its address in memory.
            raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return ["tensor", f"{value.dtype}{tuple(value.shape)}", digest_arrays([raw])]
        return None

    def _provenance(self, provenance: Provenance) -> str:
        if id(provenance) not in self._memo:
            self.roots.update({root.token: root for root in roots_of(provenance)})
            self._memo[id(provenance)] = provenance, key_of(provenance)
        return self._memo[id(provenance)][1]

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
        keywords = sorted(f"{k}={self._node(v, known)}" for k, v in node.kwargs.items())
        return _join([self.of(node.func), *arguments, *keywords])

    def _definition(self, value: types.FunctionType | type) -> Iterator[str]:
        trusted = _is_trusted(value)
        if not trusted:
            self.user_code.add(value.__qualname__)
            if self._versioned:
                yield from (value.__name__, *self._held_data(value))
                return
        else:
            yield value.__module__
        yield value.__qualname__
        if isinstance(value, type):
            if not (trusted or _is_installed(value)):
                yield self.of(value.__bases__)
                yield self.of({k: v for k, v in _members(value) if not k.startswith("_abc")})
        elif not trusted or "<" in value.__qualname__:
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_set(cell)]
            yield from map(self.of, (value.__code__, value.__defaults__, value.__kwdefaults__))
            if not (trusted or _is_installed(value)):
                yield self.of(_globals_of(value))
            if "<" in value.__qualname__ or not _is_installed(value):
                yield self.of(cells)
        else:
            yield ""

    def _instance(self, value: Any) -> Iterable[str]:
        kind = type(value)
        if "lazyds_identity" in getattr(value, "__dict__", ()):
            # One of our own wrappers, which names the one thing in it that matters.
            return [self.of(value.lazyds_identity)]
        if not kind.__module__.startswith("xarray.core") and _is_foreign_array(value):
            raise UnidentifiedError(f"data read through {kind.__name__}", is_data=True)
        if self._versioned and callable(value) and not _is_trusted(kind):
            return [self.of(kind), *self._held_data(value)]
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            if self._versioned:
                return [kind.__name__]
            raise UnidentifiedError(f"a {kind.__name__} object", is_data=False) from None
        if isinstance(reduced, str):
            # A decorator such as lru_cache pickles by name, and keeps the code that it wraps.
            module = getattr(value, "__module__", None)
            return [str(module), reduced, self.of(getattr(value, "__wrapped__", None))]
        return (self.of(list(each) if isinstance(each, Iterator) else each) for each in reduced)

    def _held_data(self, value: Any) -> list[str]:
        """The datasets that a function or object holds. They count even under a version."""
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_set(cell)]
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            held = [*cells, *defaults, *_globals_of(value).values()]
        else:
            held = [] if isinstance(value, type) else list(getattr(value, "__dict__", {}).values())
        data = xr.Dataset | xr.DataArray | da.Array | Column
        return [self.of(each) for each in held if isinstance(each, data) or _is_file(each)]


def _join(parts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:32]


def _is_subgraph(inner: dict[Any, Any], output: Any) -> bool:
    nodes = bool(inner) and all(isinstance(node, GraphNode) for node in inner.values())
    return nodes and output in inner


def _is_trusted(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in _TRUSTED


def _is_installed(value: Any) -> bool:
    """Whether code is a library's. Following all that a library refers to would never end."""
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    return "-packages" in str(getattr(module, "__file__", ""))


def _is_foreign_array(value: Any) -> bool:
    """Whether it is another library's window on a file, whose content we cannot vouch for."""
    names = ("shape", "dtype", "__getitem__")
    library = type(value).__module__.partition(".")[0]
    in_memory = library in ("numpy", "pandas", "scipy")
    return not in_memory and all(hasattr(value, name) for name in names)


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    for name, member in vars(kind).items():
        member = getattr(member, "fget", None) or getattr(member, "func", None) or member
        member = getattr(member, "__func__", member)
        special = name.startswith("__") or isinstance(member, types.MemberDescriptorType)
        if isinstance(member, types.FunctionType) or not special:
            yield name, member


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function names, and what it names in the user's own modules."""
    names: dict[str, None] = {}
    pending = [function.__code__]
    while pending:
        code = pending.pop()
        names.update(dict.fromkeys(code.co_names))
        pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for prefix, module in list(found.items()):
        is_module = isinstance(module, types.ModuleType)
        if is_module and not (_is_installed(module) or module.__name__.split(".")[0] in _TRUSTED):
            found.update({f"{prefix}.{n}": vars(module)[n] for n in names if n in vars(module)})
    return found
