"""Counts and lists of names, as messages give them."""

from collections.abc import Collection
from itertools import islice

from lazyds.progress import printable


def counted(count: int, noun: str = "image") -> str:
    """A number with its noun, for a message."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Collection[str]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(f"'{printable(name[:200])}'" for name in islice(names, 3)) + more
