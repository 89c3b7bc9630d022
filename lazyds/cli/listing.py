"""How `ls`, `rm` and `prune` print items of a cache folder."""

import dataclasses
import json
from collections import Counter
from typing import Any

from lazyds.api.caches import cache_info
from lazyds.cache.item import CacheItem
from lazyds.progress import format_bytes, printable, shortened
from lazyds.storage.store import Store


def print_items(
    root: Store, items: list[CacheItem], verb: str, *, as_json: bool, fold: bool
) -> None:
    """Print a line for each item and a total. `fold` gives the stages one, and the parts one."""
    if as_json:
        print(json.dumps([_row(root, each) for each in items], indent=2))
        return
    joined = {key for each in items for key in each.parts}
    stages = [each for each in items if fold and each.kind != "cache"]
    parts = [each for each in items if fold and each.kind == "cache" and each.key in joined]
    folded = {each.path for each in stages + parts}
    rows = [_row(root, each) for each in items if each.path not in folded]
    width = max((len(row["name"]) for row in rows), default=0)
    for row in rows:
        origin = ", ".join(row["sources"][:2]) + ", ..." * (len(row["sources"]) > 2)
        shared = f"  (and {format_bytes(row['shared'])} shared)" if row["shared"] else ""
        line = (
            f"{row['kind']:9} {row['state']:11} {format_bytes(row['size']):>7}  "
            f"{row['modified'][:16].replace('T', ' ')}  {row['name']:{min(width, 30)}}  "
            f"{row['location']}  {origin}"
        )
        print(printable(line.rstrip() + shared))
    _print_folded("parts", parts, Counter(each.state for each in parts))
    _print_folded("stages", stages, Counter(each.kind for each in stages))
    total = format_bytes(sum(each.size for each in items))
    print(f"{len(items)} item{'s' * (len(items) != 1)}, {total}, {verb} {printable(root.location)}")


def _print_folded(title: str, items: list[CacheItem], counts: Counter[str]) -> None:
    if items:
        size = format_bytes(sum(each.size for each in items))
        summary = shortened(", ".join(f"{n} {what}" for what, n in counts.items()), 200)
        print(printable(f"{title:21} {size:>7}  {summary} (--all lists them)"))


def _row(root: Store, item: CacheItem) -> dict[str, Any]:
    info = cache_info(root, item)
    modified = info.modified.isoformat(timespec="seconds")
    return {"kind": item.kind, **dataclasses.asdict(info), "modified": modified}
