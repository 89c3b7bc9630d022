"""Running tasks on the active dask scheduler, and making sure that its workers are fit to."""

import contextlib
import functools
import os
import sys
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from lazyds.convert.graphs import AnnotatedGraph, needed
from lazyds.errors import DatasetError, warn
from lazyds.fingerprint.imports import Imports, differences, imports_of
from lazyds.threads import usable_cores

_THREADS = (None, "threads", "threading")
_IN_PROCESS = (*_THREADS, "sync", "synchronous", "single-threaded")
# For each fork that this process comes from, the cluster's client at the time, if there was one.
_inherited: list[Any] = []


class StaleWorkerError(DatasetError):
    """A worker has other code than the key describes, so nothing that it wrote may be kept."""


def _client() -> Any:
    if distributed := sys.modules.get("distributed"):
        with contextlib.suppress(ValueError):
            return distributed.default_client()
    return None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.append(_client()))


def _scheduler() -> Any:
    """dask's setting, or else the default client. One that a fork inherited would never answer."""
    chosen = dask.config.get("scheduler", None)
    if chosen in (None, "dask.distributed", "distributed"):
        chosen = _client()
    return None if any(chosen is each for each in _inherited) else chosen


def run(
    label: str, calls: Iterable[tuple[Any, ...]], graph: AnnotatedGraph | None = None
) -> list[Any]:
    """The results of some `(function, *arguments)`, which may refer to the keys of `graph`."""
    name, graph = f"{label}-{uuid.uuid4().hex}", graph or AnnotatedGraph({}, {})
    tasks = {(name, n): Task((name, n), *call) for n, call in enumerate(calls)}
    if not tasks:
        return []
    last = Task(f"gather-{name}", list, List(*map(TaskRef, tasks)))
    nodes = needed({**graph, **tasks, last.key: last}, [last.key])
    layers = AnnotatedGraph(nodes, graph.annotations).layers(f"gather-{name}")
    whole = Delayed(last.key, HighLevelGraph(layers, {each: set() for each in layers}))
    with contextlib.ExitStack() as stack:
        options = {}
        if _inherited and _scheduler() in _THREADS:
            # A forked process has dask's pool without its threads.
            pool = ThreadPoolExecutor(dask.config.get("num_workers", None) or usable_cores())
            options = {"scheduler": "threads", "pool": stack.enter_context(pool)}
        return list(whole.compute(optimize_graph=False, **options))


def on_workers(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """What a function gives on each worker of the active cluster, if there is one."""
    client = _client()
    is_active = client is not None and _scheduler() is client
    return list(client.run(function, *arguments).values()) if is_active else []


def shipped_imports(shipped: object) -> Imports:
    """The users' code that workers would import to run something. Threads have this process's."""
    return {} if _scheduler() in _IN_PROCESS else imports_of(shipped)


def confirm_workers(imports: Imports) -> None:
    """Raise unless each worker has the code that this process has, which is what keys describe."""
    if not imports:
        return
    # The task is for schedulers without a client, and has an empty cluster start a worker.
    (found,) = run("confirm-code", [(functools.partial(differences, imports),)])
    for each in on_workers(differences, imports):
        found.update({name: is_stale or found.get(name, False) for name, is_stale in each.items()})
    if stale := sorted(name for name, is_stale in found.items() if is_stale):
        raise StaleWorkerError(
            f"A dask worker has another version of {', '.join(stale[:5])} than this process has, "
            "so its results would be stored under the wrong key. Restart the workers, as "
            "client.restart() does, and reload the module here. Pass a value that you set at run "
            "time as an argument."
        )
    if found:
        warn(
            f"A dask worker has its own value of {', '.join(sorted(found)[:5])}, and the cache's "
            "key covers only this process's. If that changes the results, restart the workers, or "
            "pass the value as an argument."
        )
