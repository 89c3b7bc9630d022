"""Where a stream is: its share of an epoch, and the start that its workers must agree on."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from lazyds.model.runs import Rows

Remainder: TypeAlias = Literal["pad", "drop", "exact"]
_EPOCH, _START, _LAST_START, _WORKERS, _FIELDS = range(5)
_MOST_WORKERS = 1024


@dataclass(frozen=True)
class RankShard:
    """One rank's part of what is left of an epoch. Ranks take positions in turn from `start`.

    So after any number of steps, all ranks together have had one stretch of the order. One number
    says where that ends, and ranks of another number can go on from there.
    """

    size: int
    start: int
    batch_size: int
    rank: int
    world_size: int
    remainder: Remainder

    @property
    def rows(self) -> int:
        left = self.size - self.start
        if self.remainder == "drop":
            return left // (self.world_size * self.batch_size) * self.batch_size
        return -(-(left - self.rank * (self.remainder == "exact")) // self.world_size)

    @property
    def steps(self) -> int:
        return -(-self.rows // self.batch_size)

    def rows_before(self, position: int) -> int:
        """How many of this rank's rows come before a position of the epoch."""
        return min(self.rows, max(0, -(-(position - self.start - self.rank) // self.world_size)))

    def indices(self, steps: range, first: int = 0, stop: int | None = None) -> Rows:
        """The numbers, among this rank's rows, of those in some steps and between two limits."""
        firsts = np.arange(steps.start, steps.stop, steps.step) * self.batch_size
        indices = (firsts[:, None] + np.arange(min(self.batch_size, self.rows))).reshape(-1)
        return indices[(indices >= first) & (indices < (self.rows if stop is None else stop))]

    def positions(self, indices: Rows) -> Rows:
        """Where this rank's rows are in the epoch. Those past its size are padding."""
        return self.start + self.rank + indices * self.world_size

    def position_after(self, steps: int) -> int:
        return min(self.size, self.start + steps * self.batch_size * self.world_size)


class Cursor:
    """The epoch and the position that the next pass starts at.

    They are in shared memory, since persistent workers keep the copy of the dataset that they were
    first given. torch's has no name, so nothing is left behind by a kill.
    """

    def __init__(self) -> None:
        self.__setstate__(
            {"_cells": torch.zeros(_FIELDS + 2 * _MOST_WORKERS, dtype=torch.int64, device="cpu")}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._cells: torch.Tensor = state["_cells"].share_memory_()

    @property
    def epoch(self) -> int:
        return int(self._cells[_EPOCH])

    @property
    def start(self) -> int:
        return int(self._cells[_START])

    @property
    def last_start(self) -> int:
        """Where the pass that is running, or ran last, started."""
        return int(self._cells[_LAST_START])

    @property
    def in_workers(self) -> bool:
        """Whether worker processes ran that pass."""
        return bool(self._cells[_WORKERS])

    def move(self, epoch: int, start: int) -> None:
        cells = self._cells.numpy()
        cells[:] = 0
        cells[[_EPOCH, _START, _LAST_START]] = epoch, start, start

    def begin(self, worker: int | None) -> tuple[int, int]:
        """The epoch and the start of a pass that a worker, or the owner itself, now begins."""
        cells = self._cells.numpy()
        cells[_LAST_START], cells[_WORKERS] = cells[_START], worker is not None
        cells[_FIELDS + 2 * (worker or 0)] += 1
        return int(cells[_EPOCH]), int(cells[_START])

    def end(self, epoch: int, worker: int, workers: int) -> None:
        """Once every worker has ended a pass, a resumed start has served: the next is whole."""
        cells = self._cells.numpy()
        if cells[_EPOCH] == epoch:
            passes = cells[_FIELDS:].reshape(-1, 2)
            passes[worker, 1] = passes[worker, 0]
            if (
                passes[worker, 0]
                and (passes[:workers, 1] == passes[:workers, 0]).all()
                and passes[:workers, 0].all()
            ):
                cells[_START] = 0
