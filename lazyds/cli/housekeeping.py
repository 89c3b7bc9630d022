"""The commands that look after a cache folder: `ls`, `verify` and `prune`."""

import argparse
import datetime
import json
import re
from typing import Any

from dask.utils import parse_bytes, parse_timedelta

from lazyds.api.verify import build_of, damage_error, find_damage
from lazyds.cache import inventory
from lazyds.cli import arguments
from lazyds.fetch.workspace import cache_location
from lazyds.progress import format_bytes, printable
from lazyds.storage.remote import open_store
from lazyds.storage.store import Store


def register(commands: arguments.Commands) -> None:
    arguments.add_command(commands, ls, reports=True)

    parser = arguments.add_command(commands, verify, reports=True)
    parser.add_argument("cache", help="a path or URL that `lazyds ls` or `lazyds build` printed")

    parser = arguments.add_command(commands, prune, reports=True)
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would go")
    parser.add_argument("--older-than", type=age, metavar="AGE", help="such as 30d or 12h")
    parser.add_argument("--max-size", type=size, metavar="SIZE", help="such as 200GB")


def ls(args: argparse.Namespace) -> None:
    """List the caches, downloads and indexes in the cache folder."""
    root = _root(args)
    _print(args, root, inventory.list_items(root), "in")


def verify(args: argparse.Namespace) -> int:
    """Reread a cache against its checksums, and name each bad shard."""
    stored = build_of(args.cache, args.storage_options)
    problems = find_damage(stored)
    if args.json:
        report = {"location": stored.store.location, "ok": not problems, "problems": problems}
        print(json.dumps(report, indent=2))
    elif problems:
        raise damage_error(stored, problems)
    else:
        print(f"{printable(stored.store.location)} is sound ({format_bytes(stored.nbytes)})")
    return 1 if problems else 0


def prune(args: argparse.Namespace) -> None:
    """Delete dead and superseded builds, and on request whatever is too old or too much."""
    root = _root(args)
    gone = inventory.prune(
        root, older_than=args.older_than, max_size=args.max_size, dry_run=args.dry_run
    )
    _print(args, root, gone, "would be deleted from" if args.dry_run else "deleted from")


# Both insist on a unit: `--older-than 30`, taken for seconds, would delete everything.
def age(text: str) -> float:
    if not re.fullmatch(r"[\d.]+ ?(s|min|h|d|w)", text):
        raise argparse.ArgumentTypeError(f"{text!r} needs a unit: s, min, h, d or w, as in 30d")
    return float(parse_timedelta(text.replace("min", "m")))


def size(text: str) -> int:
    if not re.fullmatch(r"0|[\d.]+ ?[A-Za-z]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} needs a unit, as in 200GB")
    return int(parse_bytes(text))


def _root(args: argparse.Namespace) -> Store:
    return open_store(cache_location(args.cache_dir), args.storage_options)


def _print(
    args: argparse.Namespace, root: Store, found: list[inventory.CacheItem], verb: str
) -> None:
    rows: list[dict[str, Any]] = [
        {
            "kind": each.kind,
            "name": each.name,
            "state": each.state,
            "size": each.size,
            "modified": datetime.datetime.fromtimestamp(each.modified)
            .astimezone()
            .isoformat(timespec="seconds"),
            "sources": each.sources,
            "location": root.child(each.path).location,
        }
        for each in found
    ]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    for row in rows:
        origin = ", ".join(row["sources"][:2]) + ", ..." * (len(row["sources"]) > 2)
        line = (
            f"{row['kind']:9} {row['state']:11} {format_bytes(row['size']):>7}  "
            f"{row['modified'][:16].replace('T', ' ')}  {row['location']}  {origin}"
        )
        print(printable(line.rstrip()))
    total = format_bytes(sum(each.size for each in found))
    print(f"{len(found)} item{'s' * (len(found) != 1)}, {total}, {verb} {printable(root.location)}")
