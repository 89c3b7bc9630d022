"""Timing one contender on one workload, in a process of its own."""

import gc
import json
import multiprocessing
import os
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from benchmarks.contenders import Contender, Format
from benchmarks.harness import seconds
from benchmarks.workloads import Check, Workload, WrongDataError

T = TypeVar("T")

# Forking from a server that has done the imports makes a fresh process cost milliseconds.
CONTEXT: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
TIMEOUT_SECONDS = 600


def preload(modules: Iterable[str]) -> None:
    """Import these once for all later processes, so that no timing includes an import."""
    CONTEXT.set_forkserver_preload([__name__, "benchmarks.peers", *modules])


@dataclass(frozen=True)
class Pass:
    """Samples per second, the seconds until the first batch, and whether it was cut short."""

    rate: float
    wait: float
    partial: bool


class Reader:
    """An opened contender."""

    def __init__(self, contender: Contender, workload: Workload, workers: int) -> None:
        self.contender, self.workload, self.workers = contender, workload, workers
        start = time.perf_counter()
        self.epochs = contender.open(workload, contender.path(workload), workers)
        self.opening = time.perf_counter() - start
        self.numbers = count()

    def epoch(self, box: float) -> Pass:
        """Time an epoch. One that outlasts `box` seconds is extrapolated from its steady rate."""
        # Workers deliver in volleys, so only the ends of volleys give a true rate.
        volley, length = max(self.workers, 1), self.workload.length
        start, rows, marks, wait = time.perf_counter(), 0, [], 0.0
        for number, batch in enumerate(self.epochs(next(self.numbers)), 1):
            rows, elapsed = rows + len(batch["label"]), time.perf_counter() - start
            wait = wait or elapsed
            if number % volley == 0:
                marks.append((rows, elapsed))
                if len(marks) > 1 and elapsed > box and rows < length:
                    steady = (rows - marks[0][0]) / (elapsed - marks[0][1])
                    return Pass(length / (elapsed + (length - rows) / steady), wait, True)
        if rows != length:
            raise WrongDataError(f"it returned an epoch of {rows} samples, not {length}")
        return Pass(length / (time.perf_counter() - start), wait, False)

    def first(self, box: float) -> Pass:
        """The first epoch. Its wait includes the time to open."""
        taken = self.epoch(float("inf") if self.contender.fast else box)
        return Pass(taken.rate, self.opening + taken.wait, taken.partial)

    def later(self, box: float, may_cut: bool = False) -> Pass:
        """As many epochs as it takes to fill half of `box` seconds."""
        limit = box if may_cut or not self.contender.fast else float("inf")
        start, taken = time.perf_counter(), [self.epoch(limit)]
        while time.perf_counter() - start < box / 2:
            taken.append(self.epoch(limit))
        rate = len(taken) / sum(1 / each.rate for each in taken)
        return Pass(rate, taken[0].wait, taken[0].partial)

    def check(self, box: float) -> None:
        """Compare batches with the source, to the end of the epoch or for `box` seconds."""
        check, start = Check(self.workload), time.perf_counter()
        for batch in self.epochs(next(self.numbers)):
            check.batch(batch)
            if time.perf_counter() - start > box:
                return
        check.finish()


# In a trial's process, its reader.
_readers: list[Reader] = []


class Trial:
    """A fresh process that holds one reader."""

    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, CONTEXT)
        self.process = psutil.Process(self.pool.submit(_prepare).result())

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function in the process."""
        try:
            return self.pool.submit(function, *args).result(TIMEOUT_SECONDS)
        except TimeoutError:
            for each in self._family():
                each.kill()
            raise

    def open(self, contender: Contender, workload: Workload, workers: int) -> None:
        self.run(_open, contender, workload, workers)

    def read(self, method: Callable[..., T], *args: Any) -> T:
        """Call a method of the reader."""
        result: T = self.run(_call, method, *args)
        return result

    def settle(self) -> None:
        """Wait until it has stopped prefetching, and no longer takes cores from the next pass."""
        before, deadline = -1.0, time.monotonic() + 5
        with suppress(psutil.Error):
            while time.monotonic() < deadline:
                used = sum(sum(each.cpu_times()[:2]) for each in self._family())
                if used - before < 0.015:
                    return
                before = used
                time.sleep(0.04)

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(Exception):  # A process that died has been reported already.
            self.run(_close)
        self.pool.shutdown()


def _prepare() -> int:
    warnings.simplefilter("ignore")
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
    # Or the collector would walk, and so copy, the pages of every peer's imports.
    gc.freeze()
    return os.getpid()


def _open(contender: Contender, workload: Workload, workers: int) -> None:
    _readers.append(Reader(contender, workload, workers))


def _call(method: Callable[..., Any], *args: Any) -> Any:
    return method(_readers[0], *args)


def _close() -> None:
    _readers.clear()
    gc.collect()


def convert(files: Format, workload: Workload, again: bool) -> float:
    """Write a format unless an earlier run did, and return the seconds that it took then."""
    folder, record = workload.folder / files.name, workload.folder / f"{files.name}.json"
    if again or not record.exists():
        record.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with Trial() as trial:
            record.write_text(json.dumps(trial.run(_write, files, workload, folder)))
        if hasattr(os, "sync"):
            os.sync()  # Or writing back would slow whatever is timed next.
    return float(json.loads(record.read_text()))


def _write(files: Format, workload: Workload, folder: Path) -> float:
    with open(os.devnull, "w") as quiet, redirect_stdout(quiet), redirect_stderr(quiet):
        return seconds(lambda: files.write(workload, folder))
