"""One thing in a cache folder, and how many bytes it alone accounts for."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from lazyds.storage.store import Store

State = Literal["current", "superseded", "unfinished", "building", "damaged", "newer format"]
Inode = tuple[int, int]


@dataclass(frozen=True)
class CacheItem:
    """One build, or one stage such as a download.

    Attributes:
        kind: `"cache"`, or the kind of stage.
        folder: The folder in the cache folder that holds it.
        build: The build's id, for a cache.
        size: The bytes that count for it. With `shared`, that makes all of its files.
        modified: When it was last written. A hit writes nothing, so this is not its last use.
        links: The size of each of its files that has several hard links.
        shared: The bytes of those that count for another item.
        is_published: Whether its folder pointed at it when it was listed.
        sources: The names of the files that it was made from, where those are recorded.
        ancestors: The keys of all that it is derived from.
        parts: For the manifest of a per-file cache, the keys of the caches that it joins.
        series: For a dataset that could not be identified, what its builds share, and when this
            one was asked for.
    """

    kind: str
    name: str
    state: State
    folder: str
    build: str | None
    size: int
    modified: float
    links: Mapping[Inode, int] = field(repr=False, compare=False)
    shared: int = 0
    is_published: bool = False
    sources: tuple[str, ...] = ()
    ancestors: frozenset[str] = frozenset()
    parts: frozenset[str] = frozenset()
    reason: str | None = None
    series: tuple[str, float] | None = None

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.build}" if self.build else self.folder

    @property
    def key(self) -> str:
        return self.folder.rpartition("-")[2]


def usage(store: Store) -> tuple[int, float, dict[Inode, int]]:
    """The `size`, `modified` and `links` of a folder."""
    files = store.files().values()
    links = {file.inode: file.size for file in files if file.inode}
    size = sum(file.size for file in files if not file.inode) + sum(links.values())
    return size, max((file.mtime for file in files), default=0.0), links


def counted_once(
    items: Iterable[CacheItem], after: Iterable[CacheItem] = ()
) -> Iterator[CacheItem]:
    """The items, with each file counting for the first that has it, unless one in `after` does."""
    seen = {inode for each in after for inode in each.links}
    for each in items:
        shared = sum(size for inode, size in each.links.items() if inode in seen)
        seen.update(each.links)
        yield replace(each, size=each.size + each.shared - shared, shared=shared)
