"""The arguments that several commands share, and what they stand for."""

import argparse
import ast
import contextlib
import dataclasses
import json
from collections.abc import Callable
from typing import Any, TypeAlias

import xarray as xr
from dask.utils import parse_bytes

from lazyds.api.open import find_build, open_build
from lazyds.api.open import open as open_lazily
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.fetch.workspace import Workspace
from lazyds.source_protocol import Source
from lazyds.sources.detect import KINDS, detect

Commands: TypeAlias = Any
_SOURCE_FLAGS = (
    "keys",
    "group",
    "size",
    "class_map",
    "labels",
    "on_error",
    "checksum",
    "unpacked_checksum",
)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


class UsageError(Exception):
    """Arguments that parse, but do not fit the source that they are for."""


def add_command(
    commands: Commands, run: Callable[[argparse.Namespace], int | None], *, reports: bool = False
) -> argparse.ArgumentParser:
    """A command that is named and described by the function that runs it."""
    parser: argparse.ArgumentParser = commands.add_parser(
        run.__name__, help=run.__doc__, description=run.__doc__
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "--cache-dir",
        help="the cache folder or URL (default: $LAZYDS_CACHE, else the user cache folder)",
    )
    parser.add_argument(
        "--storage-options",
        type=_json_object,
        metavar="JSON",
        help='fsspec options for URLs, such as {"anon": true}',
    )
    parser.add_argument(
        "-q", "--quiet", action="store_true", help="print no progress and no log lines"
    )
    if reports:
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="+", help="a cache, or a source's files, folder, glob or URL")
    group = parser.add_argument_group("source options")
    group.add_argument(
        "--kind",
        choices=KINDS,
        help="the source that reads the path (default: found from the file)",
    )
    group.add_argument("--keys", type=names, help="the arrays to read, separated by commas")
    group.add_argument("--group", help="the HDF5 or Zarr group to read")
    group.add_argument("--size", type=count, help="crop and resize images to this square")
    group.add_argument(
        "--class-map", metavar="FILE", help="a file that gives each class its number"
    )
    group.add_argument("--labels", metavar="FILE", help="a file that gives each image its class")
    group.add_argument(
        "--on-error",
        choices=("raise", "skip"),
        help="what to do with an image that does not decode (default: raise)",
    )
    group.add_argument(
        "--checksum", metavar="ALGORITHM:HEX", help="the checksum that the file must have"
    )
    group.add_argument(
        "--unpacked-checksum",
        metavar="ALGORITHM:HEX",
        help="the checksum that the file must have once it is unpacked",
    )
    group.add_argument(
        "--option",
        action="append",
        default=[],
        type=_option,
        metavar="NAME=VALUE",
        help="any other argument of the source, such as sample_dim=time or decode_cf=True; the "
        "value is JSON, a Python literal or plain text",
    )


def add_cache_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compression",
        choices=("zstd",),
        help="compress the cache (default: none, which is the fastest to read)",
    )
    parser.add_argument(
        "--shard-bytes",
        type=_shard_bytes,
        metavar="SIZE",
        help="the size to aim for in each file of the cache, such as 256MiB",
    )
    parser.add_argument(
        "--per-file",
        action="store_true",
        help="keep a cache for each source file, so that a new file is built alone",
    )


def workspace_of(args: argparse.Namespace) -> Workspace:
    return Workspace(args.cache_dir, storage_options=args.storage_options)


def source_of(args: argparse.Namespace) -> Source | FinishedBuild:
    """The source or the cache that the arguments describe."""
    path = args.path[0] if len(args.path) == 1 else args.path
    flags = {name: getattr(args, name) for name in _SOURCE_FLAGS}
    options = {name: value for name, value in flags.items() if value is not None}
    options.update(args.option)
    if isinstance(path, str) and (stored := find_build(path, args.storage_options)):
        if options:
            raise UsageError(
                f"{path} is a cache, so the source options {list(options)} do not apply. Leave "
                "them out, or give the path of its source."
            )
        return stored
    hints = options.get("checksum"), options.get("unpacked_checksum"), args.group
    named = args.kind or ("samples" if "fields" in options else None)
    kind = KINDS[named] if named else detect(path, workspace_of(args), *hints)
    known = [field.name for field in dataclasses.fields(kind) if field.name != "path"]
    if unknown := [name for name in options if name not in known]:
        raise UsageError(
            f"{kind.__name__} has no option {unknown[0]!r}. It has {known}; --kind chooses "
            "another kind of source."
        )
    try:
        source: Source = kind(path, **options)
    except ValueError as error:
        raise UsageError(error) from None
    except TypeError as error:
        raise UsageError(f"{kind.__name__} cannot take these arguments: {error}.") from None
    return source


def dataset_of(args: argparse.Namespace, found: Source | FinishedBuild) -> xr.Dataset:
    if isinstance(found, FinishedBuild):
        return open_build(found, workspace_of(args))
    return open_lazily(found, cache_dir=args.cache_dir, storage_options=args.storage_options)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _shard_bytes(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (size := int(parse_bytes(text))) > 0:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 256MiB")


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    # The text is not shown, since it may hold a password.
    raise argparse.ArgumentTypeError('give a JSON object, such as {"anon": true}')


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        # Messages give their advice as Python, such as dims={'x': ('sample', 'y')}.
        if value.startswith(("{", "[", "(", "'")):
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                return name, ast.literal_eval(value)
        return name, _PYTHON_WORDS.get(value, value)
