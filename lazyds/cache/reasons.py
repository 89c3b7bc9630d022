"""Saying in words why a cache has to be built: how it differs from the nearest one."""

import json
from collections.abc import Mapping
from typing import Any

from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.recipe import SERIES, Recipe
from lazyds.cache.relatives import MOST_READ, folders_of, named_keys, published
from lazyds.progress import shortened
from lazyds.storage.store import Store

_FIRST = "no cache of it exists yet"
_MOST_LISTED = 3
# Options that are digests of the files' names and samples, and so change when the files do.
_FOLLOW_FILES = {"names", "part"}


def why_missing(root: Store, recipe: Recipe) -> str:
    """How a recipe differs from the cache that has its name, or else from the nearest like it."""
    if SERIES in recipe.key_parts:
        return "it cannot be identified"
    keys = named_keys(root, recipe)
    earlier = list(published(root, folders_of(root, keys=keys))) if keys else []
    if not earlier:
        folders = folders_of(root, names=[recipe.name])
        if len(folders) > MOST_READ:
            return f"none of the {len(folders)} caches of its name has its key"
        builds = published(root, folders)
        earlier = [each for each in builds if _comparable(each.record["parts"], recipe.key_parts)]
    # Of those that are equally near, the newest is the likeliest to be what was edited.
    earlier.sort(key=lambda build: build.record["created"], reverse=True)
    nearest = sorted((_changes(build, recipe) for build in earlier), key=_distance)
    return next(("; ".join(each) for each in nearest if each), _FIRST)


def _distance(changes: list[str]) -> int:
    # Other keys make another dataset, where the rest may be edits of this one.
    return len(changes) + 10 * any(each.startswith("keys differ") for each in changes)


def _comparable(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether one could be an earlier form of the other. A source's derivations share a name."""
    # One file's part of a per-file cache is no earlier form of the whole.
    if ("part" in old["options"]) != ("part" in new["options"]):
        return False
    if "computation" in new:
        return bool(old["content"] == new["content"] or old["keys"] == new["keys"])
    return bool(old["options"].get("source") == new["options"].get("source"))


def _changes(build: FinishedBuild, recipe: Recipe) -> list[str]:
    old, new = build.record["parts"], json.loads(json.dumps(recipe.key_parts))
    changes = []
    if old["content"] != new["content"]:
        changes.append(_input_change(build, recipe))
    if old.get("revision") != new.get("revision"):
        changes.append("its reader was revised")
    if old["keys"] != new["keys"]:
        changes.append(f"keys differ ({_brief(old['keys'] or 'all', new['keys'] or 'all')})")
    implied = _FOLLOW_FILES if old["content"] != new["content"] else set()
    for name in sorted((old["options"].keys() | new["options"].keys()) - implied):
        if (was := old["options"].get(name)) != (now := new["options"].get(name)):
            changes.append(f"option {name} differs ({_brief(was, now)})")
    if old.get("computation") == new.get("computation"):
        names = _differing(old.get("folders", {}), new.get("folders", {}))
        return changes + [f"files changed in {name!r}, which its code names" for name in names]
    before, after = build.record.get("fingerprints"), recipe.fingerprints
    if before and after:
        changes += _edits(before["code"], after["code"])
        # Any of those causes changes the variables' digests too.
        changes = changes or _variable_change(before, after)
    return changes or ["rows, attrs or computation differ"]


def _input_change(build: FinishedBuild, recipe: Recipe) -> str:
    was, now = (_checksums(each) for each in (build.attrs["sources"], recipe.sources))
    is_derived = "computation" in recipe.key_parts
    files = _file_changes(was, now) if is_derived or len(was | now) > 1 else ""
    detail = f" ({files})" if files else ""
    if not is_derived:
        return f"source changed{detail}"
    old = {each["key"]: each for each in (build.record["lineage"] or {}).get("parents", ())}
    new = [
        each
        for each in (recipe.lineage or {}).get("parents", ())
        if each["key"] not in old or each.get("checksum") != old[each["key"]].get("checksum")
    ]
    names = list(dict.fromkeys(each["name"] for each in new))
    if not names:
        return f"it has fewer inputs{detail}"
    return f"its input{'s' * (len(names) > 1)} {_listed(names)} changed{detail}"


def _checksums(sources: list[dict[str, Any]]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for each in sources:
        found.setdefault(each["name"], set()).add(each["checksum"])
    return found


def _file_changes(was: Mapping[str, set[str]], now: Mapping[str, set[str]]) -> str:
    kinds = {
        "changed": [name for name in now if name in was and was[name] != now[name]],
        "new": [name for name in now if name not in was],
        "gone": [name for name in was if name not in now],
    }
    return "; ".join(f"{kind}: {_listed(names)}" for kind, names in kinds.items() if names)


def _edits(was: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """What changed of users' code. What came or went is told only if no edit accounts for it."""
    labels = _differing(was, now)
    edited = [f"{each} changed" for each in labels if each in was and each in now]
    new = [f"it now uses {each}" for each in labels if each not in was]
    gone = [f"it no longer uses {each}" for each in labels if each not in now]
    return (edited or new or gone)[:_MOST_LISTED]


def _variable_change(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    if names := _differing(was["variables"], now["variables"]):
        return [f"the rows or the computation of {_listed(names)} changed"]
    return ["attrs, dimensions or dtypes changed"] if was["schema"] != now["schema"] else []


def _differing(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in {*was, *now} if was.get(name) != now.get(name))


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    listed = ", ".join(shortened(name, 60) for name in names[:_MOST_LISTED])
    return f"{listed} and {rest} more" if rest > 0 else listed


def _brief(was: object, now: object) -> str:
    return f"was {shortened(was, 60)}, now {shortened(now, 60)}"
