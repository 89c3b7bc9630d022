"""What can be said of a computation that cannot be identified.

It never makes a hit. It only tells which builds are of one dataset, so that the newest supersedes
the others. So files count by their paths, and anything opaque by what it says about itself.
"""

import contextlib
import gc
import os
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any

import xarray as xr
from dask.task_spec import DataNode, GraphNode

from lazyds.fingerprint.code import is_library, state_of
from lazyds.fingerprint.foreign.state import OpeningPrinter
from lazyds.fingerprint.hashing import Fingerprinter, UnidentifiedError
from lazyds.fingerprint.indirect import attribute_digests
from lazyds.fingerprint.reach import Reach
from lazyds.model.provenance import Provenance
from lazyds.model.table import Table

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LABELS = ("name", "filename", "path", "url", "file")


def outline_of(table: Table, exact: Fingerprinter) -> list[str]:
    """Digests of a table's columns, given the printer that failed to identify them."""
    printer = _OutlinePrinter(exact)
    digests = [printer.of(column) for _, column in table.columns()]
    with contextlib.suppress(UnidentifiedError):
        digests += attribute_digests(printer, Reach(printer.met()))
    return digests


class _OutlinePrinter(OpeningPrinter):
    """Gives a digest for anything."""

    def __init__(self, exact: Fingerprinter) -> None:
        super().__init__(os.path.abspath, versioned=exact.versioned)
        self._exact = exact

    def of(self, value: Any) -> str:
        try:
            return super().of(value)
        except UnidentifiedError:
            return super().of((type(value).__qualname__, *_description(value)))

    def _provenance(self, provenance: Provenance) -> str:
        return self._exact._provenance(provenance)

    def _graph(self, graph: Mapping[Any, Any], known: dict[Any, str]) -> dict[Any, str]:
        needed = {key for node in graph.values() for key in getattr(node, "dependencies", ())}
        # A cluster's results are known only by their names.
        held = (
            k for k in {*graph, *needed} - known.keys() if not isinstance(graph.get(k), GraphNode)
        )
        return super()._graph({**graph, **{key: DataNode(key, repr(key)) for key in held}}, known)

    def _data(self, value: Any) -> Iterable[str] | None:
        if isinstance(value, xr.Variable):
            return Fingerprinter._data(self, value)
        return super()._data(value)

    def _instance(self, value: Any) -> Iterable[str]:
        # Under a version, what cannot be pickled would count only by its type.
        return [*super()._instance(value), *(_labels(value) if self.versioned else ())]


def _description(value: Any) -> list[Any]:
    # A ufunc shows the function that it was made from to nothing but the garbage collector.
    functions = [each for each in gc.get_referents(value) if isinstance(each, types.FunctionType)]
    # A library's object keeps caches among its attributes.
    return [_labels(value), functions, {} if is_library(type(value)) else state_of(value)]


def _labels(value: Any, depth: int = 0) -> list[str]:
    found = []
    # Looking into an object runs its own code, which may raise anything.
    with contextlib.suppress(Exception):
        found.append(_ADDRESS.sub("", repr(value)))
        for label in (getattr(value, name, None) for name in _LABELS if depth < 2):
            found += [] if label is None else _labels(label, depth + 1)
    return found
