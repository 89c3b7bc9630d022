"""Which rank this process is, and which positions of an epoch are its share."""

import os
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import torch
import torch.distributed

from lazyds.errors import DatasetError, warn
from lazyds.model.runs import Rows

Remainder: TypeAlias = Literal["pad", "drop", "exact"]


@dataclass(frozen=True)
class RankShare:
    """One rank's part of what is left of an epoch. Ranks take positions in turn from `start`.

    So after any number of steps, all ranks together have had one stretch of the order. One number
    says where that ends, and ranks of another number can go on from there.

    Attributes:
        pads_last: Deal the last step so that, with the ranks' batches end to end, all padding comes
            last. Accelerate drops it by cutting there.
    """

    size: int
    start: int
    batch_size: int
    rank: int
    world_size: int
    remainder: Remainder
    pads_last: bool = False

    @property
    def rows(self) -> int:
        left = self.size - self.start
        if self.remainder == "drop":
            return left // (self.world_size * self.batch_size) * self.batch_size
        return -(-(left - self.rank * (self.remainder == "exact")) // self.world_size)

    @property
    def steps(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def unpadded_last_rows(self) -> int:
        """How many rows of all ranks' last step are not padding, or 0 if none is."""
        left = self.size - self.start
        padded = self.remainder == "pad" and left % self.world_size
        return left % (self.batch_size * self.world_size) if padded else 0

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
        dealt = self.start + self.rank + indices * self.world_size
        # With only one repeated sample, dealing in turn already puts it last.
        if not self.pads_last or self.start + self.rows * self.world_size - self.size < 2:
            return dealt
        first = (self.steps - 1) * self.batch_size
        stretch = self.start + first * self.world_size + self.rank * (self.rows - first)
        return np.where(indices < first, dealt, stretch + indices - first)

    def position_after(self, steps: int) -> int:
        return min(self.size, self.start + steps * self.batch_size * self.world_size)


def in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Those given, or else those of the process group, or else of a lone process."""
    if rank is None and world_size is None:
        if in_group():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(
            f"Give both rank and world_size, with 0 <= rank < world_size, not {rank} and "
            f"{world_size}."
        )
    return int(rank), int(world_size)


def check_alone() -> None:
    """Object if a stream that takes every sample is about to run on one of several ranks."""
    if in_group() and torch.distributed.get_world_size() > 1:
        raise DatasetError(
            "The stream was made before init_process_group, so every rank would get all the "
            "samples. Make it afterwards, pass rank and world_size, or put it in a StreamLoader."
        )
    if not in_group() and os.environ.get("WORLD_SIZE", "1") != "1":
        warn(
            "WORLD_SIZE is set but torch.distributed is not initialized, so every rank would "
            "get all the samples. Call init_process_group first, or pass rank and world_size."
        )
