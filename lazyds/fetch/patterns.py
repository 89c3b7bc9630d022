"""Glob patterns, on a disk, on a server, and among names that are only declared."""

import fnmatch
import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote

from lazyds.storage.failures import request_errors
from lazyds.storage.file_systems import fresh_file_system
from lazyds.storage.retry import retrying
from lazyds.storage.urls import StorageOptions, is_http, is_url, own_options, redact


@dataclass(frozen=True, repr=False)
class Pattern:
    """A glob, cut at its first wildcard. Its matches go by their names below `base`, with `/`.

    Attributes:
        base: The folder that all matches share, with its last separator.
        parts: The rest of the pattern.
        query: What follows each match in its URL.
    """

    base: str
    parts: tuple[str, ...]
    query: str = ""

    @classmethod
    def of(cls, location: str) -> Self | None:
        """The pattern in a normalized location, or `None` if it names one file."""
        remote, query = is_url(location), ""
        # A `?` in an HTTP URL starts its query, and `::` in any other starts the URL around it.
        if remote and (cut := re.search(r"[?#]" if is_http(location) else "://.*?(::)", location)):
            end = cut.start(cut.lastindex or 0)
            location, query = location[:end], location[end:]
        separator = "/" if remote else os.sep
        parts = location.split(separator)
        # Brackets and stars are plain in a password, a host, and a name that exists on disk.
        host = remote and (is_http(location) or "@" in parts[2])
        for index in range(3 if host else 0, len(parts)):
            if re.search(r"[*?]|\[.+\]", parts[index]) and (
                remote or not os.path.lexists(separator.join(parts[: index + 1]))
            ):
                return cls(separator.join([*parts[:index], ""]), tuple(parts[index:]), query)
        return None

    def location(self, name: str) -> str:
        """Where a match is."""
        if not is_url(self.base):
            return os.path.join(self.base, *name.split("/"))
        return self.base + (quote(name) if is_http(self.base) else name) + self.query

    def fits(self, name: str) -> bool:
        """Whether a file of this name would match. As in a shell, wildcards skip hidden names."""
        parts = [unquote(part) for part in self.parts] if is_http(self.base) else self.parts
        return _fits(parts, name.split("/"))

    def matches(self, options: StorageOptions) -> list[str]:
        """The names that match now."""
        pattern = "/".join(self.parts)
        if not is_url(self.base):
            found = glob.glob(pattern, root_dir=self.base, recursive=True)
            return [name.replace(os.sep, "/").rstrip("/") for name in found]
        url = self.base + pattern + ("" if is_http(self.base) else self.query)

        def listing() -> list[str]:
            with request_errors(url, options):
                system, path = fresh_file_system(url, own_options(url, options))
                inside = len(path) - len(pattern)
                found = system.glob(path, detail=True).items()
                return [name[inside:] for name, info in found if info["type"] != "directory"]

        remedy = "Check the network, or declare checksum= as a mapping to work offline."
        names = retrying(listing, f"list {redact(url)}", remedy)
        return [name for name in map(unquote if is_http(url) else str, names) if self.fits(name)]


def _fits(pattern: Sequence[str], name: Sequence[str]) -> bool:
    if not pattern or not name:
        return not pattern and not name
    visible = not name[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        deeper = visible and (_fits(pattern, name[1:]) or len(pattern) == len(name) == 1)
        return deeper or _fits(pattern[1:], name)
    return visible and fnmatch.fnmatchcase(name[0], pattern[0]) and _fits(pattern[1:], name[1:])
