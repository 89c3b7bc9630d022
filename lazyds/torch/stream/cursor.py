"""Where a stream's next pass starts, which its workers must agree on."""

from typing import Any

import torch
import torch.distributed

# The cells of a cursor. After them, each worker has two: the passes that it began, and ended.
_EPOCH, _START, _LAST_START, _WORKERS, _OWNER_ENDED, _SPENT, _FIELDS = range(7)
_MOST_WORKERS = 1024


class Cursor:
    """The epoch and the position that the next pass starts at.

    They are in shared memory, since persistent workers keep the copy of the dataset that they were
    first given. torch's shared memory has no name, so a killed process leaves nothing behind.

    The *owner* is the process that made the stream, when it iterates without workers.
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

    @property
    def spent(self) -> bool:
        """Whether the owner or the first worker has given its last batch, since the last choice."""
        return bool(self._cells[_SPENT])

    def renew(self) -> None:
        """Note that the next pass is meant to be of this epoch."""
        self._cells[_SPENT] = 0

    def last_batch_given(self, epoch: int, worker: int | None) -> None:
        """Note it now, since a loop that knows the length never asks for more."""
        cells = self._cells.numpy()
        # A pass that was left before a move no longer counts.
        if not worker and cells[_EPOCH] == epoch and cells[_FIELDS]:
            cells[_SPENT], cells[_OWNER_ENDED] = 1, worker is None

    def end_owner_pass(self) -> None:
        """If the owner has taken the last batch of a pass, the next pass starts at 0."""
        cells = self._cells.numpy()
        if cells[_OWNER_ENDED]:
            cells[_START] = cells[_OWNER_ENDED] = 0

    def move(self, epoch: int, start: int) -> None:
        cells = self._cells.numpy()
        cells[:] = 0
        cells[[_EPOCH, _START, _LAST_START]] = epoch, start, start

    def begin(self, worker: int | None) -> tuple[int, int]:
        """The epoch and the start of a pass that a worker, or the owner itself, now begins."""
        cells = self._cells.numpy()
        self.end_owner_pass()
        if not worker:
            cells[_SPENT] = 0
        cells[_LAST_START], cells[_WORKERS] = cells[_START], worker is not None
        cells[_FIELDS + 2 * (worker or 0)] += 1
        return int(cells[_EPOCH]), int(cells[_START])

    def end(self, epoch: int, worker: int, workers: int) -> None:
        """Note that a worker has ended a pass. Once all have, the next pass starts at 0."""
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
