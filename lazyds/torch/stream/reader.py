"""One pass over a rank's share of an epoch, read ahead on threads."""

import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from lazyds.convert.loading import load_table
from lazyds.model.batches import Batch, read_batch
from lazyds.model.column import SLAB_BYTES, Allowance, Array, Column
from lazyds.model.draws import Seeds
from lazyds.model.runs import Rows
from lazyds.model.table import Table
from lazyds.threads import cached_property, read_ahead
from lazyds.torch.recycling import Recycler
from lazyds.torch.stream.order import EpochOrder
from lazyds.torch.stream.planning import KEPT_SHARE, sample_bytes
from lazyds.torch.stream.ranks import RankShare
from lazyds.views.selection import select_rows

# Small batches are read several at a time: a hand-over between threads costs as much as one read.
_JOB_BYTES = 4 << 20
_JOB_ROWS = 16384
_JOBS_IN_BUDGET = 24
# They mostly wait for a disk or a network, so there are more of them than of cores.
_WINDOW_READERS = 8

Job: TypeAlias = Callable[[], list[Any]]


@dataclass(frozen=True)
class _Window:
    """This rank's rows of one window, in their order, and where they are once it is loaded."""

    indices: Rows
    rows: Rows
    seeds: Seeds
    places: Rows
    table: Future[Table]


@dataclass(frozen=True)
class EpochReader:
    """The batches for some steps.

    Attributes:
        finish: Makes what the user gets of a batch, its rows, their seeds and their positions.
        costly: Whether that, or reading, takes long enough that each batch is a job.
        windowed: Whether to read each window of a block shuffle whole, rather than each batch.
    """

    table: Table
    epoch: EpochOrder
    share: RankShare
    steps: range
    finish: Callable[[Batch, Rows, Seeds, Rows], Any]
    costly: bool
    windowed: bool

    def batches(self, threads: int) -> Generator[Any, None, None]:
        """Closing the generator, as leaving a loop does, ends every thread."""
        # A pool starts no thread until it is given work.
        loader, readers = (ThreadPoolExecutor(n, "lazyds-window") for n in (1, _WINDOW_READERS))
        jobs = self._jobs()
        if self.windowed and self.epoch.sampling.budget:
            jobs = self._window_jobs(self._windows(loader, readers), threads + 2)
        results = read_ahead(jobs, threads, threads + 1)
        try:
            for batches in results:
                yield from batches
        finally:
            # In this order, each is freed from waiting for the one before it.
            readers.shutdown(cancel_futures=True)
            loader.shutdown(cancel_futures=True)
            results.close()

    def _steps_per_job(self, job_bytes: int = _JOB_BYTES) -> int:
        if self.costly:
            return 1
        rows = min(_JOB_ROWS, job_bytes // max(1, self._sample_bytes))
        return max(1, rows // self.share.batch_size)

    def _jobs(self) -> Iterator[Job]:
        per_job = self._steps_per_job()
        # The order is worked out for many jobs at once, since NumPy's cost is mostly per call.
        per_plan = per_job * max(1, _JOB_ROWS // (per_job * self.share.batch_size))
        for first in range(0, len(self.steps), per_plan):
            positions = self.share.positions(self.share.indices(self.steps[first:][:per_plan]))
            rows, seeds = self.epoch(positions)
            size = per_job * self.share.batch_size
            for at in (slice(start, start + size) for start in range(0, len(rows), size)):
                read = functools.partial(read_batch, self.table, rows[at])
                yield functools.partial(self._job, read, rows[at], seeds[at], positions[at])

    def _job(
        self, read: Callable[[], Batch], rows: Rows, seeds: Seeds, positions: Rows
    ) -> list[Any]:
        edges = [*range(0, len(rows), self.share.batch_size), len(rows)]
        return [
            self.finish(batch, rows[begin:end], seeds[begin:end], positions[begin:end])
            for batch, begin, end in zip(read().cut(edges), edges, edges[1:], strict=False)
        ]

    def _window_jobs(self, windows: Iterator[_Window], in_flight: int) -> Iterator[Job]:
        # The jobs under way, and the copies that they make, count against the budget too.
        job_bytes = min(_JOB_BYTES, self.epoch.sampling.budget // (_JOBS_IN_BUDGET * in_flight))
        size = self._steps_per_job(job_bytes) * self.share.batch_size
        # A job takes what is left of one window and goes on in the next.
        parts: list[tuple[_Window, slice]] = []
        wanted, upcoming = size, next(windows, None)
        while window := upcoming:
            taken = jobs = 0
            while taken < len(window.rows):
                count = min(wanted, len(window.rows) - taken)
                parts.append((window, slice(taken, taken + count)))
                taken, wanted = taken + count, wanted - count
                if not wanted:
                    yield self._window_job(parts)
                    parts, wanted, jobs = [], size, jobs + 1
                    # No job holds the window before any more, so there is room for the next.
                    if jobs == in_flight:
                        upcoming = next(windows, None)
            if jobs < in_flight:
                upcoming = next(windows, None)
        if parts:
            yield self._window_job(parts)

    def _window_job(self, parts: list[tuple[_Window, slice]]) -> Job:
        def read() -> Batch:
            return Batch.join(
                [read_batch(each.table.result(), each.places[at]) for each, at in parts]
            )

        rows = np.concatenate([each.rows[at] for each, at in parts])
        seeds = np.concatenate([each.seeds[at] for each, at in parts])
        indices = np.concatenate([each.indices[at] for each, at in parts])
        return functools.partial(self._job, read, rows, seeds, self.share.positions(indices))

    def _windows(self, loader: Executor, readers: Executor) -> Iterator[_Window]:
        """Each window from the start on. Taking one starts to read it."""
        blocks, share = self.epoch.sampling.blocks, self.share
        assert blocks
        length = blocks.rows * blocks.per_window
        slab = min(SLAB_BYTES, length * self._sample_bytes // (4 * _WINDOW_READERS))
        table = _keeping(self.table, Allowance(int(self.epoch.sampling.budget * KEPT_SHARE)))
        recyclers: defaultdict[str, Recycler] = defaultdict(Recycler)

        def empty(name: str, column: Column) -> Array:
            return recyclers[name].empty(column.shape, column.dtype)

        def load(rows: Rows) -> Table:
            return load_table(
                select_rows(table, rows),
                readers,
                slab_bytes=slab,
                empty=empty,
                run=blocks.rows,
                room=slab * _WINDOW_READERS,
            )

        for begin, end in self.epoch.windows(share.start):
            first = share.rows_before(begin)
            stop = share.rows_before(end) if end < share.size else share.rows
            indices = share.indices(self._steps_between(first, stop), first, stop)
            if len(indices):
                rows, seeds = self.epoch(share.positions(indices))
                wanted, places = self._in_stored_order(rows)
                yield _Window(indices, rows, seeds, places, loader.submit(load, wanted))

    def _steps_between(self, first: int, stop: int) -> range:
        """Those of this pass's steps that hold any of these rows of the rank's."""
        steps, size = self.steps, self.share.batch_size
        begin, end = (
            len(range(steps.start, n, steps.step)) for n in (first // size, -(-stop // size))
        )
        return steps[begin:end]

    def _in_stored_order(self, rows: Rows) -> tuple[Rows, Rows]:
        """The distinct rows as they lie in storage, and where each of `rows` is among them."""
        order = self.epoch.sampling.stored_order
        if order is None:
            return np.unique(rows, return_inverse=True)
        ranks, places = np.unique(self._stored_ranks[rows], return_inverse=True)
        return order[ranks], places

    @cached_property
    def _stored_ranks(self) -> Rows:
        assert self.epoch.sampling.stored_order is not None
        return np.argsort(self.epoch.sampling.stored_order)

    @cached_property
    def _sample_bytes(self) -> int:
        return sample_bytes(self.table)


def _keeping(table: Table, allowance: Allowance) -> Table:
    """The same table, whose columns keep no more decoded chunks than they are allowed together."""
    fields = {n: replace(f, column=f.column.keeping(allowance)) for n, f in table.fields.items()}
    ragged = {
        dim: replace(each, start=each.start.keeping(allowance), count=each.count.keeping(allowance))
        for dim, each in table.ragged.items()
    }
    return replace(table, fields=fields, ragged=ragged)
