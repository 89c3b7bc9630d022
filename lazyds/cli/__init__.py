"""The `lazyds` command."""

import argparse
import importlib.metadata
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from lazyds.cli import arguments, building, demo, housekeeping, info
from lazyds.errors import LazydsError
from lazyds.progress import printable, showing


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # It may quote an argument, such as a file's name that the shell put in for a pattern.
        super().error(printable(message))


def make_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(
        prog="lazyds", description="Build, inspect and delete Zarr caches of datasets."
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("lazyds"))
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (demo, info, building, housekeeping):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, 1 for bad data or a failed check, or 2 for bad usage."""
    args = make_parser().parse_args(argv)

    logger, handler = logging.getLogger("lazyds"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if args.quiet else logging.INFO)
    try:
        with showing(False if args.quiet else None), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            return int(args.run(args) or 0)
    except arguments.UsageError as error:
        _report("error", error)
        return 2
    except (LazydsError, ValueError, OSError, ImportError) as error:
        _report("error", error)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _report(kind: str, message: object) -> None:
    lines = map(printable, str(message).split("\n"))
    print(f"lazyds: {kind}: " + "\n".join(lines), file=sys.stderr)
