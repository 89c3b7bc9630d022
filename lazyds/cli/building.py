"""The commands that make something from a source: `build`, `export` and `moments`."""

import argparse
import contextlib
import json

from lazyds.api.frechet_distance import frechet_distance
from lazyds.api.materialize import materialize
from lazyds.api.moments import moments as moments_of
from lazyds.api.to_hdf5 import to_hdf5
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cli import arguments
from lazyds.errors import DatasetError
from lazyds.progress import printable
from lazyds.statistics.results import Moments, npz_path


def register(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, build, reports=True)
    arguments.add_source(parser)
    arguments.add_cache_options(parser)
    parser.add_argument(
        "--name", help="a name for the cache; it supersedes any other cache of that name"
    )
    parser.add_argument("--force", action="store_true", help="build even if the cache is there")
    parser.add_argument(
        "--force-download", action="store_true", help="download, unpack and build again"
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="build on this dask cluster")

    parser = arguments.add_command(commands, export)
    arguments.add_source(parser)
    parser.add_argument("-o", "--output", required=True, help="the HDF5 file to write")
    parser.add_argument(
        "--variables",
        type=arguments.names,
        metavar="A,B",
        help="write only these variables, under their own names",
    )
    parser.add_argument(
        "--compression", choices=("lzf", "gzip"), help="compress the HDF5 file (default: none)"
    )
    parser.add_argument("--chunk-rows", type=arguments.count, help="rows in each HDF5 chunk")
    parser.add_argument(
        "--legacy-darkening",
        action="store_true",
        help="lower the pixel values 1 to 63 by one, as BigGAN's conversion does",
    )

    parser = arguments.add_command(commands, moments, reports=True)
    arguments.add_source(parser)
    parser.add_argument("-o", "--output", required=True, help="the .npz file to write")
    parser.add_argument(
        "--weights",
        metavar="FILE",
        help="a state dict for Inception, to use in place of the download",
    )
    parser.add_argument(
        "--against",
        metavar="NPZ",
        help="also report the Frechet distance to the moments in this file",
    )
    parser.add_argument(
        "--batch-size",
        type=arguments.count,
        default=64,
        help="images in each call of the network (default: 64)",
    )
    parser.add_argument("--device", help="where the network runs, such as cuda (default: cpu)")
    parser.add_argument("--force", action="store_true", help="compute even if the result is cached")


def moments(args: argparse.Namespace) -> None:
    """Compute Inception's mu and sigma over images, and write the .npz that BigGAN reads."""
    # A wrong name must fail now, and not after the pass over the data.
    output = npz_path(args.output)
    other = args.against and Moments.load(args.against)
    with arguments.dataset_of(args, arguments.source_of(args)) as ds:
        result = moments_of(
            ds,
            weights=args.weights,
            batch_size=args.batch_size,
            device=args.device,
            cache_dir=args.cache_dir,
            force=args.force,
            storage_options=args.storage_options,
        )
    result.save(output)
    report: dict[str, object] = {"output": str(output), "images": result.count}
    with contextlib.suppress(DatasetError):
        # Too few images have no score.
        report["inception_score"] = tuple(result.inception_score())
    if other:
        report["frechet_distance"] = frechet_distance(result, other)
    lines = (f"{name.replace('_', ' ')}: {value}" for name, value in report.items())
    print(json.dumps(report, indent=2) if args.json else "\n".join(map(printable, lines)))


def build(args: argparse.Namespace) -> None:
    """Find or build a source's cache, and print where it is."""
    found = arguments.source_of(args)
    with contextlib.ExitStack() as stack:
        if args.scheduler:
            from dask.distributed import Client

            stack.enter_context(Client(args.scheduler))
        cached = materialize(
            arguments.dataset_of(args, found) if isinstance(found, FinishedBuild) else found,
            name=args.name,
            per_file=args.per_file,
            cache_dir=args.cache_dir,
            compression=args.compression,
            force=args.force,
            force_download=args.force_download,
            shard_bytes=args.shard_bytes,
            storage_options=args.storage_options,
        )
    report = {"location": cached.encoding["source"], "checksum": cached.attrs["checksum"]}
    print(json.dumps(report, indent=2) if args.json else printable(report["location"]))


def export(args: argparse.Namespace) -> None:
    """Write a dataset as HDF5. Images become the `imgs` and `labels` that BigGAN reads."""
    with arguments.dataset_of(args, arguments.source_of(args)) as ds:
        path = to_hdf5(
            ds,
            args.output,
            keys=args.variables,
            compression=args.compression,
            chunk_rows=args.chunk_rows,
            legacy_darkening=args.legacy_darkening,
        )
    print(printable(str(path)))
