"""The `setup` of `map_batches`, which runs once in each process."""

import os
import threading
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import dask.array as da
from dask.task_spec import DataNode

# This process's results, the latest last. Old ones go, since a model may fill a GPU.
_results: dict[str, Any] = {}
_dropped: set[str] = set()
_lock = threading.RLock()


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


class Setup:
    """Calls a function once in each process, however many tasks carry a copy of it.

    Attributes:
        companions: The tokens of the setups whose results are needed beside its own.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        # Fingerprints see only `lazyds_identity`, and so not the token, which is new each time.
        self.lazyds_identity, self.token = function, uuid.uuid4().hex
        self.companions: frozenset[str] = frozenset()

    def result(self) -> Any:
        with _lock:
            if self.token not in _results:
                # One that is wanted again is in a graph that `keep_together` has not seen.
                if self.token not in _dropped:
                    for old in [
                        each for each in list(_results)[:-1] if each not in self.companions
                    ]:
                        del _results[old]
                        _dropped.add(old)
                _results[self.token] = self.lazyds_identity()
            return _results[self.token]

    def marks(self, layer: str) -> dict[str, DataNode]:
        """An entry by which `keep_together` finds it in a layer. No task depends on that."""
        return {f"{layer}-setup": DataNode(f"{layer}-setup", self)}


def keep_together(arrays: Iterable[da.Array], *others: Setup) -> None:
    """Have no setup of a computation make room by dropping another's result."""
    layers = {n: each for a in arrays for n, each in getattr(a.dask, "layers", {}).items()}
    marks = (each.get(f"{n}-setup") for n, each in layers.items() if n.startswith("map_batches"))
    setups = [*others, *(mark.value for mark in marks if mark)]
    for setup in setups:
        setup.companions = frozenset(each.token for each in setups)
