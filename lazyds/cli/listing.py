"""How `ls`, `rm` and `prune` print items of a cache folder."""

import dataclasses
import json
from collections import Counter
from typing import Any

from lazyds.api.caches import describe
from lazyds.cache.item import CacheItem
from lazyds.progress import format_bytes, printable, shortened
from lazyds.storage.store import Store


def print_items(
    root: Store, items: list[CacheItem], verb: str, *, as_json: bool, fold: bool
) -> None:
    """Print a line for each item and a total. `fold` gives all the stages one line between them."""
    if as_json:
        print(json.dumps([_row(root, each) for each in items], indent=2))
        return
    folded = [each for each in items if fold and each.kind != "cache"]
    rows = [_row(root, each) for each in items if not fold or each.kind == "cache"]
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
    if folded:
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(e.kind for e in folded).items())
        size = format_bytes(sum(each.size for each in folded))
        print(printable(f"{'stages':21} {size:>7}  {shortened(kinds, 200)} (--stages lists them)"))
    total = format_bytes(sum(each.size for each in items))
    print(f"{len(items)} item{'s' * (len(items) != 1)}, {total}, {verb} {printable(root.location)}")


def _row(root: Store, item: CacheItem) -> dict[str, Any]:
    info = describe(root, item)
    modified = info.modified.isoformat(timespec="seconds")
    return {"kind": item.kind, **dataclasses.asdict(info), "modified": modified}
