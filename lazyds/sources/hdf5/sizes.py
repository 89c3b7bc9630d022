"""Limits on what a file may declare. One flipped bit can make a few rows a quadrillion."""

import math

from lazyds.errors import SourceError
from lazyds.progress import format_bytes

MOST_DEPTH = 64
# Ten times what gzip can reach, so a file that declares more is nearly all unwritten fill values.
_MOST_RATIO = 10_000


def declared_bytes(shape: tuple[int, ...], itemsize: int) -> int:
    """An array's size. An empty axis counts as one long, since each row still costs work."""
    return math.prod(filter(None, shape)) * max(1, itemsize)


def is_hollow(declared: int, stored: int, allowed: int) -> bool:
    """Whether more than `allowed` bytes are declared by files that cannot hold them."""
    return declared > allowed and declared > _MOST_RATIO * stored


def hollow_error(what: str, declared: int, stored: int) -> SourceError:
    """The error for a dataset that `is_hollow`."""
    return SourceError(
        f"{what} declares {format_bytes(declared)} in a file of only {format_bytes(stored)}. The "
        "file is damaged, or the data was never written. Copy it again, or resize the dataset to "
        "what was written."
    )
