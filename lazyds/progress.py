"""Progress reports that suit a terminal, a notebook or a log file."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

logger = logging.getLogger("lazyds")
_LOG_SECONDS = 30
_wanted: ContextVar[bool | None] = ContextVar("lazyds_progress", default=None)


@contextmanager
def showing(wanted: bool | None) -> Iterator[None]:
    """Turn reports on or off within a block. `None` changes nothing."""
    token = _wanted.set(_wanted.get() if wanted is None else wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


@contextmanager
def progress(
    description: str, total: int | None, *, unit: str = "B", delay: float = 1.0
) -> Iterator[Callable[[int], object]]:
    """Report on some work. Call what this yields with each amount done.

    Work that ends within `delay` seconds is not reported.
    """
    wanted = _wanted.get()
    if not (os.environ.get("LAZYDS_PROGRESS") != "0" if wanted is None else wanted):
        yield lambda amount: None
    elif sys.stderr.isatty() or "ipykernel" in sys.modules:
        # Notebooks get the text bar too: it needs no widget extension, and shows names as text.
        with tqdm(
            desc=printable(description), total=total, unit=unit, unit_scale=True, delay=delay
        ) as bar:
            yield bar.update
    else:
        lines = _Lines(printable(description), total, unit)
        yield lines.update
        if time.monotonic() - lines.began >= delay:
            lines.write()


def log(message: str) -> None:
    """Say at level INFO what is being done, and why."""
    logger.info("%s", printable(message))


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot steer the terminal it is shown in."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(value: object, width: int) -> str:
    text = str(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def format_bytes(size: float) -> str:
    """A size for people to read, such as `1.50GB`."""
    return str(tqdm.format_sizeof(size, "B"))


class _Lines:
    """Whole lines, seldom: a bar's carriage returns would flood a log file."""

    def __init__(self, description: str, total: int | None, unit: str) -> None:
        self.description, self.total, self.unit = description, total, unit
        self.began = self.written = time.monotonic()
        self.done = 0

    def update(self, amount: int) -> None:
        self.done += amount
        if time.monotonic() - self.written >= _LOG_SECONDS:
            self.write()

    def write(self) -> None:
        self.written = time.monotonic()
        line = tqdm.format_meter(
            self.done,
            self.total or 0,
            self.written - self.began,
            ncols=0,
            prefix=self.description,
            unit=self.unit,
            unit_scale=True,
        )
        print(line, file=sys.stderr, flush=True)
