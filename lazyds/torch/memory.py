"""The adapters' use of RAM: data that all workers share, and freed memory that is kept."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch

from lazyds.convert.loading import load_table
from lazyds.errors import DatasetError
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Array
from lazyds.model.holding import held_bytes
from lazyds.model.table import Table
from lazyds.progress import format_bytes, progress
from lazyds.threads import usable_cores
from lazyds.views.selection import narrow_ragged


def keep_freed_memory() -> None:
    """Have the memory of batches that the user has let go of serve the next ones.

    glibc returns such memory to the system, and faulting it in again costs a fifth of a read. But
    it keeps up to twice the largest block that it has seen freed, if that is under 32 MiB. So this
    allocates and frees one block of nearly that size.
    """
    np.empty((32 << 20) - (64 << 10), np.uint8)


def held_in_memory(table: Table) -> Table:
    """A table read whole, as it is stored: decoding and transforms still run on each read."""
    table = narrow_ragged(table)
    size = sum(held_bytes(column, len(column)) for _, column in table.columns())
    room = psutil.virtual_memory().total
    if size > room:
        raise DatasetError(
            f"The dataset takes {format_bytes(size)}, but this machine has {format_bytes(room)} "
            "of memory. Leave in_memory off, or choose fewer keys."
        )
    with ThreadPoolExecutor(usable_cores()) as pool, progress("Loading", size) as advance:
        return load_table(table, pool, SharedColumn, advance=advance)


class SharedColumn(MemoryColumn):
    """An array that is held once.

    Forked workers share it as it is. Other workers get it through a pickle, so the first pickle
    moves it into shared memory, which torch hands over by a descriptor and never by a name.
    """

    _tensor: torch.Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._tensor is None:
            shared = torch.from_numpy(self.array.reshape(-1).view(np.uint8)).share_memory_()
            self._tensor, self.array = shared, _view(shared, self.dtype, self.shape)
        return _attach, (self._tensor, self.dtype, self.shape)


def _attach(tensor: torch.Tensor, dtype: np.dtype[Any], shape: tuple[int, ...]) -> SharedColumn:
    column = SharedColumn(_view(tensor, dtype, shape))
    column._tensor = tensor if tensor.is_shared() else None
    return column


def _view(tensor: torch.Tensor, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, tensor.numpy())
