"""Finding the caches that a new build may share shards with, or be explained by."""

from collections.abc import Iterable, Iterator

from lazyds.cache.entry import FOLDER_NAME, CacheEntry
from lazyds.cache.names import latest_naming
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.recipe import Recipe
from lazyds.errors import CacheError
from lazyds.model.table import Table
from lazyds.model.views import RootedView
from lazyds.storage.store import Store
from lazyds.storage.urls import slug

# The most caches to open. Sharing a shard or wording a log line is not worth opening hundreds.
MOST_READ = 32


def folders_of(root: Store, *, names: Iterable[str] = (), keys: Iterable[str] = ()) -> list[str]:
    """The folders of the caches with some keys, and then of those with some names."""
    slugs, wanted = set(map(slug, names)), set(keys)
    matches = list(filter(None, map(FOLDER_NAME.fullmatch, root.names())))
    by_key = [match[0] for match in matches if match["key"] in wanted]
    return list(dict.fromkeys(by_key + [match[0] for match in matches if match["name"] in slugs]))


def named_keys(root: Store, recipe: Recipe) -> list[str]:
    """The keys of the caches that last had a recipe's name, if the user chose it."""
    naming = latest_naming(root, recipe.name) if recipe.is_named else None
    return naming.keys if naming else []


def published(root: Store, folders: Iterable[str]) -> Iterator[FinishedBuild]:
    """The current build of each folder that has one which opens."""
    for folder in folders:
        try:
            build = CacheEntry(root.child(folder)).current()
        except (CacheError, PermissionError):
            continue
        if build:
            yield build


def relatives_of(
    root: Store, recipe: Recipe, table: Table, *, force: bool
) -> Iterator[FinishedBuild]:
    """Caches that may have some of a derived table's variables: parents, then earlier forms.

    A forced build takes nothing from a cache but one that the table reads.
    """
    if not recipe.lineage:
        return
    roots = {c.root.token: c.root for _, c in table.columns() if isinstance(c, RootedView)}
    parents = [each for origin in roots.values() if (each := origin.lineage())]
    read = [each for each in parents if each["kind"] == "cache" or not force]
    folders = folders_of(root, keys=[each["key"] for each in read]) if read else []
    yield from published(root, folders)
    if not force:
        names = [recipe.name, *(each["name"] for each in parents)]
        others = folders_of(root, names=names, keys=named_keys(root, recipe))
        yield from published(root, [each for each in others if each not in folders][:MOST_READ])
