"""The commands that make something from a source: `build`, `export` and `moments`."""

import argparse
import contextlib
import json

from lazyds.cache.stored import Stored
from lazyds.cli import arguments
from lazyds.export import to_hdf5
from lazyds.materializing import materialize


def register(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, build, reports=True)
    arguments.add_source(parser)
    arguments.add_cache_options(parser)
    parser.add_argument("--force", action="store_true", help="build even if the cache is there")
    parser.add_argument("--force-download", action="store_true", help="start again from the URL")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="build on this dask cluster")

    parser = arguments.add_command(commands, export)
    arguments.add_source(parser)
    parser.add_argument("-o", "--output", required=True, help="the HDF5 file to write")
    parser.add_argument("--compression", choices=("lzf", "gzip"))
    parser.add_argument("--chunk-rows", type=int, help="rows in each HDF5 chunk")
    parser.add_argument(
        "--legacy-darkening", action="store_true", help="lower values 1 to 63 by one, as BigGAN did"
    )


def build(args: argparse.Namespace) -> None:
    """Find or build a source's cache, and print where it is."""
    found = arguments.source_of(args)
    with contextlib.ExitStack() as stack:
        if args.scheduler:
            from dask.distributed import Client

            stack.enter_context(Client(args.scheduler))
        cached = materialize(
            arguments.dataset_of(args, found) if isinstance(found, Stored) else found,
            cache_dir=args.cache_dir,
            compression=args.compression,
            force=args.force,
            force_download=args.force_download,
            shard_bytes=args.shard_bytes,
            storage_options=args.storage_options,
        )
    report = {"location": cached.encoding["source"], "checksum": cached.attrs["checksum"]}
    print(json.dumps(report, indent=2) if args.json else report["location"])


def export(args: argparse.Namespace) -> None:
    """Write a dataset as HDF5. Images become the `imgs` and `labels` that BigGAN reads."""
    with arguments.dataset_of(args, arguments.source_of(args)) as ds:
        path = to_hdf5(
            ds,
            args.output,
            compression=args.compression,
            chunk_rows=args.chunk_rows,
            legacy_darkening=args.legacy_darkening,
        )
    print(path)
