"""`caches`: what a cache folder holds."""

import datetime
from dataclasses import dataclass

from lazyds.cache.inventory import list_items
from lazyds.cache.item import CacheItem
from lazyds.fetch.workspace import cache_location
from lazyds.storage.remote import open_store
from lazyds.storage.store import Store
from lazyds.storage.urls import PathLike, StorageOptions


@dataclass(frozen=True)
class CacheInfo:
    """One build of a cache.

    Attributes:
        name: The name that was given to `materialize`, or else one made from the source's name.
        state: `"current"`, `"superseded"`, `"unfinished"`, `"building"`, `"damaged"` or
            `"newer format"`.
        size: Its bytes without those in `shared`, so that all sizes add up to the space in use.
        shared: The bytes that it shares with another cache, and that count in that one's `size`.
        modified: When it was built. A hit does not change that.
        sources: The names of the files that it was made from.
        reason: Why it was built, if it is finished.
        location: The path or URL, for `lazyds.open`.
    """

    name: str
    state: str
    size: int
    shared: int
    modified: datetime.datetime
    sources: tuple[str, ...]
    reason: str | None
    location: str


def caches(
    cache_dir: PathLike | None = None, *, storage_options: StorageOptions = None
) -> list[CacheInfo]:
    """List the caches in a cache folder, oldest first, as `lazyds ls` does.

    Each has a `name`, `state`, `size`, `shared`, `modified`, `sources`, `reason` and `location`.
    `pandas.DataFrame` makes a table of the list.

    Args:
        cache_dir: A folder or an fsspec URL. The default is that of `materialize`.
        storage_options: Options for fsspec, such as credentials. They apply to URLs.

    Examples:
        >>> import lazyds, xarray as xr
        >>> _ = lazyds.materialize(xr.Dataset({"x": ("sample", [1, 2])}), name="pair")
        >>> [each.state for each in lazyds.caches() if each.name == "pair"]
        ['current']
    """
    root = open_store(cache_location(cache_dir), storage_options)
    return [cache_info(root, each) for each in list_items(root, stages=False)]


def cache_info(root: Store, item: CacheItem) -> CacheInfo:
    return CacheInfo(
        item.name,
        item.state,
        item.size,
        item.shared,
        datetime.datetime.fromtimestamp(item.modified).astimezone(),
        item.sources,
        item.reason,
        root.child(item.path).location,
    )
