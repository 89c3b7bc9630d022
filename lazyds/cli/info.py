"""`lazyds info`: what a source or a cache holds, and whether it is as expected."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import xarray as xr

from lazyds.api.materialize import CacheRequest
from lazyds.cache.format.attrs import plain
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cli import arguments
from lazyds.convert.dataset import from_dataset
from lazyds.fetch.workspace import cache_location
from lazyds.imaging.expectations import check_images
from lazyds.model.table import CACHE_ATTRS, SAMPLE
from lazyds.progress import format_bytes, printable, shortened
from lazyds.source_protocol import Source
from lazyds.storage.remote import open_store


def register(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, info, reports=True)
    arguments.add_source(parser)
    arguments.add_cache_options(parser)
    parser.add_argument(
        "--resolution", type=arguments.count, help="fail unless images are this size"
    )
    parser.add_argument(
        "--classes", type=arguments.count, help="fail unless labels are in range(CLASSES)"
    )
    parser.add_argument(
        "--no-status",
        action="store_true",
        help="do not look for the cache, which saves hashing a new source",
    )


def info(args: argparse.Namespace) -> int:
    """Describe a source or a cache, and say whether it would be reused or built, and why."""
    found = arguments.source_of(args)
    checking = args.resolution is not None or args.classes is not None
    status, stored = None, found if isinstance(found, FinishedBuild) else None
    # A check answers from metadata, and so must not hash the source.
    if not (isinstance(found, FinishedBuild) or checking or args.no_status):
        stored, status = _status(args, found)
    with arguments.dataset_of(args, stored or found) as ds:
        report = _contents(ds) | {"status": status, "cache": stored and _cache(stored)}
        report["problems"] = check_images(ds, resolution=args.resolution, classes=args.classes)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print("\n".join(map(printable, _lines(report))))
    return 1 if report["problems"] else 0


def _status(
    args: argparse.Namespace, source: Source
) -> tuple[FinishedBuild | None, dict[str, Any]]:
    root = open_store(cache_location(args.cache_dir), args.storage_options)
    request = CacheRequest(
        root,
        arguments.workspace_of(args),
        args.compression,
        args.shard_bytes,
        per_file=args.per_file,
    )
    stored, reason = request.lookup(source, request.recipe_of(source)).find()
    return stored, {"cached": stored is not None, "reason": reason}


def _contents(ds: xr.Dataset) -> dict[str, Any]:
    table = from_dataset(ds)
    variables = {
        name: {
            "dims": each.dims,
            "shape": each.column.shape,
            "dtype": "text" if each.column.dtype.kind == "T" else str(each.column.dtype),
            "ragged": table.ragged_dim(name) is not None,
            "attrs": plain(each.attrs),
        }
        for name, each in table.fields.items()
    }
    attrs = {name: value for name, value in table.attrs.items() if name not in CACHE_ATTRS}
    return {"samples": table.sizes.get(SAMPLE), "variables": variables, "attrs": plain(attrs)}


def _cache(stored: FinishedBuild) -> dict[str, Any]:
    record = {
        name: stored.record[name] for name in ("format", "key", "created", "reason", "lineage")
    }
    attrs = stored.table().attrs
    return record | {
        "location": stored.store.location,
        "size": stored.nbytes,
        "options": stored.record["parts"]["options"],
        **{name: attrs[name] for name in ("checksum", "data_keys", "sources")},
    }


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"samples    {'none' if report['samples'] is None else report['samples']}"
    width = max(map(len, report["variables"]), default=0)
    for number, (name, each) in enumerate(report["variables"].items()):
        sizes = ", ".join(f"{d}: {n}" for d, n in zip(each["dims"], each["shape"], strict=True))
        line = f"{name:{width}}  {each['dtype']:8} ({sizes})" + ", ragged" * each["ragged"]
        yield f"{'' if number else 'variables':10} {line}"
    for number, (name, value) in enumerate(report["attrs"].items()):
        yield f"{'' if number else 'attrs':10} {name}: {shortened(value, 80)}"
    if status := report["status"]:
        yield f"status     would be {'reused' if status['cached'] else 'built'}: {status['reason']}"
    if cache := report["cache"]:
        yield f"cache      {cache['location']} ({format_bytes(cache['size'])})"
        yield f"built      {cache['created']}, because {cache['reason']}"
        yield f"checksum   {cache['checksum']}"
        options = {name: value for name, value in cache["options"].items() if value is not None}
        yield f"options    {shortened(options, 200)}"
        for source in cache["sources"][:10]:
            yield f"source     {source['name']} {source['checksum']}"
        if len(cache["sources"]) > 10:
            yield f"source     and {len(cache['sources']) - 10} more"
        yield from (f"lineage    {line}" for line in _lineage(cache["lineage"]))
    yield from (f"FAILED     {problem}" for problem in report["problems"])


def _lineage(lineage: dict[str, Any] | None) -> Iterator[str]:
    if lineage:
        yield from (
            f"{name} = {' > '.join(steps)}" for name, steps in lineage["operations"].items()
        )
        if lineage["functions"]:
            yield f"with {', '.join(lineage['functions'])}"
        for parent in (*lineage["parents"], *lineage.get("ancestors", ())):
            yield f"from {parent['kind']} {parent['name']} (key {parent['key']})"
            yield from (f"  {line}" for line in _lineage(parent.get("lineage")))
