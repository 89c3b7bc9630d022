"""From what a user typed as `path` and `checksum` to a list of files."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lazyds.errors import MissingFileError
from lazyds.files.urls import PathLike, is_url, normalize, redact

Paths: TypeAlias = PathLike | Sequence[PathLike]
Checksums: TypeAlias = str | Mapping[str, str] | None


@dataclass(frozen=True, repr=False)
class File:
    """One file as the user named it: an absolute path or a URL, and any declared checksums."""

    location: str
    checksum: str | None = None
    unpacked_checksum: str | None = None

    @property
    def label(self) -> str:
        """The location without credentials, for messages."""
        return redact(self.location)

    @property
    def name(self) -> str:
        """The last part of the location."""
        return os.path.basename(self.label.rstrip("/"))

    @property
    def stem(self) -> str:
        """The name without suffixes such as `.tar.gz`."""
        return os.path.splitext(re.sub(r"(?i)\.(gz|bz2|xz|zst)$", "", self.name))[0]

    def __repr__(self) -> str:
        return f"File({self.label!r})"


def natural_key(text: str) -> list[str | int]:
    """Sort key that ignores case and compares runs of digits as numbers."""
    parts = re.split(r"(\d+)", text.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def freeze_paths(path: Paths) -> str | tuple[str, ...]:
    """`path` as a source stores it: plain, hashable strings. It does no I/O."""
    if isinstance(path, str | os.PathLike):
        return os.fspath(path)
    return tuple(os.fspath(each) for each in path)


def expand(path: Paths, checksum: Checksums, unpacked_checksum: Checksums) -> list[File]:
    """Each file or folder that `path` names. A list keeps its order; a glob's is natural."""
    frozen = freeze_paths(path)
    locations: list[str] = []
    for each in map(normalize, [frozen] if isinstance(frozen, str) else frozen):
        if is_url(each) or os.path.exists(each) or glob.escape(each) == each:
            locations.append(each)
        elif matches := sorted(glob.glob(each, recursive=True), key=lambda m: (natural_key(m), m)):
            locations.extend(matches)
        else:
            raise MissingFileError(f"No file matches {each}. Check the pattern.")

    def pick(declared: Checksums, location: str) -> str | None:
        return declared[File(location).name] if isinstance(declared, Mapping) else declared

    return [File(at, pick(checksum, at), pick(unpacked_checksum, at)) for at in locations]
