"""The folders and patterns that a computation names, which count if it reads files."""

import functools
import glob
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator

from lazyds.digests import digest_json
from lazyds.storage.local import Stamp
from lazyds.storage.stages import MARKER
from lazyds.storage.stamping import stamper_for

MOST_FILES = 100_000
_READER = re.compile(
    r"(?!(loads|loaded|load_state_dict|ready|readonly)$)"
    r"(read|load|open_|imread|from_?(file|pretrained)|genfromtxt|memmap|listdir|scandir)\w*"
    r"|[ir]?glob|iterdir|walk"
)
_WRITE_MODES = {"w", "wb", "a", "ab", "x", "xb"}


def reads_files(names: Collection[str], texts: Collection[str]) -> bool:
    """Whether code that has these names and strings reads. A folder may be for its output."""
    return any(map(_READER.fullmatch, names)) or (
        "open" in names and _WRITE_MODES.isdisjoint(texts)
    )


def log_files() -> set[str]:
    """The real paths that this process logs to. They change all the time, and are no input."""
    loggers = [logging.getLogger(), *logging.getLogger().manager.loggerDict.values()]
    handlers = (each for logger in loggers for each in getattr(logger, "handlers", ()))
    return {
        os.path.realpath(h.baseFilename) for h in handlers if isinstance(h, logging.FileHandler)
    }


def listing_digest(text: str) -> str | None:
    """A digest of the names, sizes and times of the files that a text leads to, if there are any.

    Raises:
        OverflowError: There are more than `MOST_FILES`.
    """
    # A string such as "/" or "." is nearly always a separator.
    if not re.search(r"\w", text) or len(text) > 4096 or "\0" in text:
        return None
    # `f"{root}/{name}"` and "images/{}.png" both lead to the folder.
    text = os.path.expanduser(text.partition("{")[0])
    is_pattern = "*" in text and not os.path.exists(text)
    stamps: dict[str, Stamp] = {}
    logs, stamper = log_files(), functools.cache(stamper_for)
    log_names = set(map(os.path.basename, logs))
    for path in _files(glob.iglob(text, recursive=True) if is_pattern else [text]):
        if len(stamps) == MOST_FILES:
            raise OverflowError
        is_log = os.path.basename(path) in log_names and os.path.realpath(path) in logs
        if os.path.exists(path) and not is_log:
            stamps[path] = stamper(os.path.dirname(path))(os.stat(path))
    if not stamps:
        return None
    max(stamps.values(), key=lambda stamp: stamp.ctime_ns).settle()
    return digest_json(stamps)


def _files(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        if os.path.isfile(path):
            yield path
        for folder, inside, names in os.walk(path) if re.search(r"\w", path) else ():
            # lazyds's own caches may lie among the data, and each build would change the key.
            if MARKER in names:
                inside[:], names = [], []
            inside[:] = [name for name in inside if not name.startswith((".", "__pycache__"))]
            yield from (os.path.join(folder, name) for name in names)
