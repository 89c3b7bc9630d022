"""Where a column's values come from.

Provenance is a tree of tuples, strings and numbers, with a `Root` wherever data enters. It has
two digests. `token_of` is cheap and good for this machine, and names dask arrays. `key_of` rests
on content, may have to hash a source, and goes into cache keys.
"""

import hashlib
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from lazyds.model.column import Column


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


class ChunksRoot(Root):
    """The stored chunks that a column reads, where its source's key leaves those out.

    It comes last in its tuple. A view of some rows drops those below it, and adds its own.
    """

    token = "chunks"

    def __init__(self, column: "Column") -> None:
        self.column = column

    def key(self) -> str:
        # A part reads through columns that know which rows it needs, or else through whole ones.
        part = self.column.part(0, len(self.column)) if self.column.shape else self.column
        return _digest(json.dumps([each.chunk_key() for each in part.chunk_keyed()]))


Provenance: TypeAlias = "Root | str | int | tuple[Provenance, ...]"
# `(BESIDE, theirs, own)` is for values that were worked out for the rows of another column.
BESIDE = "beside"


class JoinedProvenance(tuple["Provenance", ...]):
    """`("joined", *parts)` for a join of joins: flat, however deeply the calls were nested.

    Attributes:
        nesting: The tree that keys hash, as JSON with `%s` for each part.
        token: Its `token_of`, so that joining one more part need not visit the others.
    """

    nesting: str
    token: str


def join_provenance(branches: Sequence[Provenance]) -> JoinedProvenance:
    """What has the key of `("joined", *branches)`, and no `JoinedProvenance` directly inside it."""
    parts: list[Provenance] = ["joined"]
    for branch in branches:
        parts += branch[1:] if isinstance(branch, JoinedProvenance) else [branch]
    flat = JoinedProvenance(parts)
    inner = ",".join(
        each.nesting if isinstance(each, JoinedProvenance) else "%s" for each in branches
    )
    flat.nesting, flat.token = f'["joined",{inner}]', token_of(("joined", *branches))
    return flat


def token_of(provenance: Provenance) -> str:
    """A digest that reads no data."""
    return _digest(_json(provenance, None))


def key_of(provenance: Provenance) -> str:
    """A digest that is the same wherever the same data is."""
    return _digest(_json(provenance, lambda root: root.key()))


def roots_of(provenance: Provenance) -> Iterator[Root]:
    """Every root in a tree."""
    if isinstance(provenance, Root):
        yield provenance
    elif isinstance(provenance, tuple):
        for branch in provenance:
            yield from roots_of(branch)


def without_chunks(provenance: Provenance) -> Provenance:
    """A tree less each `ChunksRoot`. It is the very same tree if it has none."""
    if not isinstance(provenance, tuple):
        return provenance
    kept = [without_chunks(each) for each in provenance if not isinstance(each, ChunksRoot)]
    if len(kept) == len(provenance) and all(map(operator.is_, kept, provenance)):
        return provenance
    if not isinstance(provenance, JoinedProvenance):
        return tuple(kept)
    flat = JoinedProvenance(kept)
    flat.nesting, flat.token = provenance.nesting, provenance.token
    return flat


def same_rows(one: Provenance, other: Provenance) -> bool:
    """Whether two columns are the same rows of the same roots, whichever variables they are."""
    one, other = (p[1] if isinstance(p, tuple) and p[0] == BESIDE else p for p in (one, other))
    if not (isinstance(one, tuple) and isinstance(other, tuple)):
        return isinstance(one, str | int) and one == other
    if isinstance(one[0], Root) and isinstance(other[0], Root):
        return one[0].token == other[0].token
    one, other = (each[:-1] if isinstance(each[-1], ChunksRoot) else each for each in (one, other))
    return len(one) == len(other) and all(map(same_rows, one, other))


def _json(provenance: Provenance, key: Callable[[Root], str] | None) -> str:
    """The text that `digest_json` would hash, with each root's key, or else its token."""
    if isinstance(provenance, JoinedProvenance) and key:
        return provenance.nesting % tuple(_json(part, key) for part in provenance[1:])
    if isinstance(provenance, JoinedProvenance):
        return json.dumps(provenance.token)
    if isinstance(provenance, tuple):
        return f"[{','.join(_json(branch, key) for branch in provenance)}]"
    if isinstance(provenance, Root):
        return json.dumps(key(provenance) if key else provenance.token)
    return json.dumps(provenance)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
