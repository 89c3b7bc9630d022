"""How listing and deleting treat the parts of per-file caches, which their manifests need."""

from dataclasses import replace

from lazyds.cache.item import CacheItem
from lazyds.errors import CacheError


def with_broken_manifests(builds: list[CacheItem]) -> list[CacheItem]:
    """The builds, with each current manifest that has lost a part as damaged."""
    sound = {each.key for each in builds if each.state == "current"}
    return [
        replace(each, state="damaged") if each.state == "current" and each.parts - sound else each
        for each in builds
    ]


def with_needed_parts_current(builds: list[CacheItem]) -> list[CacheItem]:
    """The builds, where a part is current as long as a current manifest joins it."""
    needed = {key for each in builds if each.state == "current" for key in each.parts}
    return [
        replace(each, state="current")
        if each.state == "superseded" and each.is_published and each.key in needed
        else each
        for each in builds
    ]


def as_new_as_their_manifests(items: list[CacheItem]) -> list[CacheItem]:
    """The items, oldest first. Last year's part is not old if this week's manifest joins it."""
    joined = {key: each.modified for each in items for key in each.parts}
    renewed = (replace(e, modified=max(e.modified, joined.get(e.key, 0))) for e in items)
    return sorted(renewed, key=lambda each: each.modified)


def with_own_parts(doomed: list[CacheItem], everything: list[CacheItem]) -> list[CacheItem]:
    """Some items and their parts, less each part that a manifest which stays would miss."""
    paths = {each.path for each in doomed}
    staying = (each for each in everything if each.is_published and each.path not in paths)
    needed = {key: each for each in staying for key in each.parts}
    released = {key for each in doomed for key in each.parts}
    for each in doomed:
        if each.is_published and each.key in needed and each.key not in released:
            raise CacheError(
                f"{each.path} is a part of the per-file cache {needed[each.key].path}, so nothing "
                "was deleted. Delete that cache, and the parts that only it uses go with it."
            )
    rest = [each for each in everything if each.key in released and each.path not in paths]
    chosen = [e for e in doomed + rest if not (e.is_published and e.key in needed)]
    # A manifest goes before its parts, so that a kill leaves none that is broken.
    return sorted(chosen, key=lambda each: not each.parts)
