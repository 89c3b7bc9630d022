"""Where a column's values come from.

Provenance is a tree of tuples, strings and numbers, with a `Root` wherever data enters. It has
two digests. `token_of` is cheap and good for this machine, and names dask arrays. `key_of` rests
on content, may have to hash a source, and goes into cache keys.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from lazyds.digests import digest_json


class Root:
    """A source, a cache or an array in memory."""

    token: str

    def key(self) -> str:
        """A digest that differs whenever the content does, and not when it is moved."""
        raise NotImplementedError

    def lineage(self) -> dict[str, Any] | None:
        """What a cache derived from this one records of it."""
        return None

    def paths(self) -> list[str]:
        """The local files that it reads, which nothing may overwrite."""
        return []


@dataclass(frozen=True)
class KnownRoot(Root):
    """A root whose key is at hand."""

    token: str
    content: str

    def key(self) -> str:
        return self.content


Provenance: TypeAlias = "Root | str | int | tuple[Provenance, ...]"


def token_of(provenance: Provenance) -> str:
    """A digest that reads no data."""
    return digest_json(_resolve(provenance, lambda root: root.token))


def key_of(provenance: Provenance) -> str:
    """A digest that is the same wherever the same data is."""
    return digest_json(_resolve(provenance, lambda root: root.key()))


def roots_of(provenance: Provenance) -> Iterator[Root]:
    """Every root in a tree."""
    if isinstance(provenance, Root):
        yield provenance
    elif isinstance(provenance, tuple):
        for branch in provenance:
            yield from roots_of(branch)


def _resolve(provenance: Provenance, leaf: Callable[[Root], str]) -> object:
    if isinstance(provenance, tuple):
        return [_resolve(branch, leaf) for branch in provenance]
    return leaf(provenance) if isinstance(provenance, Root) else provenance
