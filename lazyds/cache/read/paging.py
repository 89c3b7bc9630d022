"""Telling the kernel how to read mapped shards that are not in its page cache yet."""

import sys
from collections.abc import Callable, Iterable

from lazyds.cache.read.file_map import advise
from lazyds.cache.read.usable_memory import usable_memory
from lazyds.model.runs import Rows, merge_runs

_HUGE_PAGE_BYTES = 2 << 20
# Reading all of a variable may cost this much, and this many times what has been asked of it.
_FREE_BYTES = 2 << 30
_AMPLIFICATION = 32
# Linux cuts a request at a limit of the disk's, which may be 128 KiB with the pages at its ends.
_REQUEST_BYTES = 120 << 10


class Paging:
    """Chooses between two ways to read one variable from the disk.

    In bulk, each page fault reads megabytes around it, at the disk's sequential rate. That is best
    for an epoch over data that fits in memory, and ruinous otherwise. The other way asks for just
    the chunks of each batch, all at once so that their reads overlap.

    Attributes:
        cold: Whether the next read is likely to go to the disk, as it is if the last one did.
        in_bulk: Which way is in use.
    """

    def __init__(self, size: int) -> None:
        self.size, self.in_bulk = size, False
        self._may_bulk = sys.platform == "linux" and size < usable_memory() / 2
        self._faults = 0
        self.review(0, list)
        # A first batch that is not asked for would have the kernel read around each of its rows.
        self.cold = not self.in_bulk

    def review(self, used: int, maps: Callable[[], Iterable[tuple[int, int]]]) -> None:
        """Choose again, now that `used` of the variable's bytes have been read."""
        if self.in_bulk:
            # Memory that others have taken since shows as pages that are read again and again.
            self._may_bulk = (
                disk_activity()[0] - self._faults < 2 * self.size / _HUGE_PAGE_BYTES + 999
            )
        wanted = self._may_bulk and self.size < _FREE_BYTES + _AMPLIFICATION * used
        if wanted != self.in_bulk:
            self.in_bulk, self._faults = wanted, disk_activity()[0]
            for address, size in maps():
                self.advise(address, size)

    def advise(self, address: int, size: int) -> None:
        """Have a map read in the way that is in use."""
        # A kernel without huge pages refuses, and reads ahead by its own rule.
        advise(address, size, "MADV_HUGEPAGE" if self.in_bulk else "MADV_NOHUGEPAGE")


def will_need(addresses: Rows, sizes: Rows) -> None:
    """Start to read these stretches of maps. Those that touch are asked for together."""
    addresses, sizes = merge_runs(addresses, sizes)
    for first, end in zip(addresses.tolist(), (addresses + sizes).tolist(), strict=True):
        for address in range(first, end, _REQUEST_BYTES):
            advise(address, min(_REQUEST_BYTES, end - address), "MADV_WILLNEED")


if sys.platform == "win32":

    def disk_activity() -> tuple[int, int]:
        return 0, 0

else:
    import resource

    def disk_activity() -> tuple[int, int]:
        """This process's major page faults, and the blocks that it has read."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_majflt, usage.ru_inblock
