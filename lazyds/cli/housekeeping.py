"""The commands that look after a cache folder: `ls`, `verify`, `rm` and `prune`."""

import argparse
import json
import os
import re

from dask.utils import parse_bytes, parse_timedelta

from lazyds.api.verify import build_of, damage_error, find_damage
from lazyds.cache import inventory
from lazyds.cache.item import CacheItem
from lazyds.cache.part_items import with_own_parts
from lazyds.cli import arguments
from lazyds.cli.listing import print_items
from lazyds.errors import CacheError
from lazyds.fetch.workspace import cache_location
from lazyds.progress import format_bytes, printable
from lazyds.storage.lease import live_leases
from lazyds.storage.remote import open_store
from lazyds.storage.store import Store
from lazyds.storage.urls import as_location, is_url, redact


def register(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, ls, reports=True)
    parser.add_argument(
        "--all",
        action="store_true",
        help="list each stage, and each part of a per-file cache, on its own line",
    )

    parser = arguments.add_command(commands, verify, reports=True)
    parser.add_argument("cache", help="a path or URL that `lazyds ls` or `lazyds build` printed")

    parser = arguments.add_command(commands, rm, reports=True)
    parser.add_argument("cache", nargs="+", help="a name or a path that `lazyds ls` shows")
    _add_dry_run(parser)

    parser = arguments.add_command(commands, prune, reports=True)
    _add_dry_run(parser)
    parser.add_argument(
        "--older-than",
        type=age,
        metavar="AGE",
        help="also delete what is older than this, such as 30d or 12h",
    )
    parser.add_argument(
        "--max-size",
        type=size,
        metavar="SIZE",
        help="also delete the oldest until the rest fits in this size, such as 200GB",
    )


def _add_dry_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--dry-run",
        action="store_true",
        help="list what would be deleted, and delete nothing",
    )


def ls(args: argparse.Namespace) -> None:
    """List the caches, downloads and indexes in the cache folder."""
    root = _root(args)
    print_items(root, inventory.list_items(root), "in", as_json=args.json, fold=not args.all)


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


def rm(args: argparse.Namespace) -> None:
    """Delete caches, given by name or by path."""
    root = _root(args)
    everything = inventory.list_items(root)
    chosen = [each for text in args.cache for each in _chosen(root, everything, text)]
    # The next lookup would publish an earlier build that was left behind in such a folder.
    paths = {each.path for each in chosen} | {each.folder for each in chosen if each.is_published}
    doomed = [each for each in everything if each.path in paths or each.folder in paths]
    doomed = with_own_parts(doomed, everything)
    gone = inventory.delete(root, doomed, everything, dry_run=args.dry_run)
    _print_deleted(args, root, gone)
    if left := {each.path for each in doomed} - {each.path for each in gone}:
        raise CacheError(f"{root.child(min(left)).location} came into use, and was not deleted.")


def prune(args: argparse.Namespace) -> None:
    """Delete unfinished and superseded caches, and old ones if you ask."""
    root = _root(args)
    gone = inventory.prune(
        root, older_than=args.older_than, max_size=args.max_size, dry_run=args.dry_run
    )
    _print_deleted(args, root, gone)


# `age` and `size` insist on a unit: `--older-than 30`, taken for seconds, would delete everything.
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


def _print_deleted(args: argparse.Namespace, root: Store, gone: list[CacheItem]) -> None:
    verb = "would be deleted from" if args.dry_run else "deleted from"
    print_items(root, gone, verb, as_json=args.json, fold=False)


def _chosen(root: Store, everything: list[CacheItem], text: str) -> list[CacheItem]:
    """What one argument of `rm` stands for."""
    path = _resolved(as_location(text))
    found = [
        each
        for each in everything
        if (each.kind == "cache" and text == each.name)
        or text.rstrip("/") in (each.folder, each.path)
        or path in (_resolved(root.child(p).location) for p in (each.folder, each.path))
    ]
    if not found:
        raise CacheError(
            f"{root.location} has no cache with the name or the path {redact(text)!r}, so nothing "
            "was deleted. `lazyds ls` shows both, and --cache-dir chooses another cache folder."
        )
    if busy := _busy(root, found):
        raise CacheError(
            f"{busy[0]} is being built, so nothing was deleted. Stop that build, or wait for it."
        )
    return found


def _resolved(location: str) -> str:
    return redact(location).rstrip("/") if is_url(location) else os.path.realpath(location)


def _busy(root: Store, items: list[CacheItem]) -> list[str]:
    folders = (root.child(folder) for folder in {each.folder for each in items})
    return sorted(each.location for each in folders if live_leases(each))
