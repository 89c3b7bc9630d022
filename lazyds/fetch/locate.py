"""From what a user typed as `path` and `checksum` to a list of files."""

import io
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeAlias
from urllib.parse import unquote

from lazyds.errors import MissingFileError, SourceError
from lazyds.fetch.braces import brace_ranges, expand_braces, is_on_server
from lazyds.fetch.patterns import Pattern
from lazyds.storage import checksums
from lazyds.storage.urls import PathLike, StorageOptions, as_location, is_http, is_url, redact

Paths: TypeAlias = PathLike | Sequence[PathLike]
Checksums: TypeAlias = str | Mapping[str, str] | None


@dataclass(frozen=True, repr=False)
class File:
    """One file as the user named it: an absolute path or a URL, and any declared checksums."""

    location: str
    checksum: str | None = None
    unpacked_checksum: str | None = None

    def __post_init__(self) -> None:
        for name in ("checksum", "unpacked_checksum"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checksums.parse(getattr(self, name)))

    @property
    def declared(self) -> str | None:
        """The declared checksum that stands for the file, if there is one."""
        return self.checksum or self.unpacked_checksum

    @property
    def label(self) -> str:
        """The location without credentials, for messages."""
        return redact(self.location)

    @property
    def name(self) -> str:
        """The last part of the location."""
        return _plain(self.location).rpartition("/")[2]

    @property
    def unpacked_name(self) -> str:
        """The name without a suffix of compression."""
        name = re.sub(r"(?i)\.t(gz|bz2?|xz|zst)$", ".tar", self.name)
        return re.sub(r"(?i)\.(gz|bz2|xz|zst)$", "", name)

    @property
    def stem(self) -> str:
        """The name without suffixes such as `.tar.gz`."""
        return os.path.splitext(self.unpacked_name)[0]

    def __repr__(self) -> str:
        return f"File({self.label!r})"


def natural_key(text: str) -> list[str | int]:
    """Sort key that ignores case and compares runs of digits as numbers."""
    parts = re.split(r"(\d+)", text.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (natural_key(name), name))


def freeze_paths(path: Paths) -> str | tuple[str, ...]:
    """`path` as a source stores it: plain, hashable strings. It does no I/O."""
    if isinstance(path, str | os.PathLike):
        return os.fspath(path)
    # A set has no fixed order, and an open file would be taken for its lines or its members.
    if not isinstance(path, Iterable) or isinstance(path, Mapping | Set | io.IOBase | bytes):
        raise TypeError(
            f"Expected a path, a URL, a glob or a list of them, got {type(path).__name__}. For an "
            "open file, give its name."
        )
    return tuple(os.fspath(each) for each in path)


def expand(
    path: Paths,
    checksum: Checksums = None,
    unpacked_checksum: Checksums = None,
    storage_options: StorageOptions = None,
) -> list[File]:
    """Each file or folder that `path` names. Lists and ranges keep their order; globs sort."""
    frozen = freeze_paths(path)
    if not frozen or (not isinstance(frozen, str) and not all(frozen)):
        raise SourceError("The path is empty, so there is nothing to read. Name at least one file.")
    declared = unpacked_checksum if checksum is None else checksum
    names = _Names(declared) if isinstance(declared, Mapping) else None
    locations: list[str] = []
    # A whole list of checksums may be given for one file. For a set of files, it says which.
    written = map(as_location, [frozen] if isinstance(frozen, str) else frozen)
    named = [each for one in written for each in _without_ranges(one, names, storage_options)]
    complete = not isinstance(frozen, str) or len(named) > 1
    for each in named:
        pattern = Pattern.of(each)
        if pattern is None or (names and names.naming(each)):
            locations.append(each)
            continue
        complete = True
        # Declared names stand in for a listing, which takes the files or the network. A disk is
        # listed all the same, so that a file that was added is not passed over.
        found = set(names.fitting(pattern) if names else ())
        if not (names and is_url(each)):
            found.update(pattern.matches(storage_options))
        if found:
            ordered = natural_order(found)
            locations.extend(map(pattern.location, ordered))
        elif isinstance(declared, str):
            # One checksum means one file, and its cache needs no more than that.
            locations.append(each)
        elif names is None:
            raise MissingFileError(f"No file matches {redact(each)}. Check the pattern.")
        else:
            raise MissingFileError(
                f"No file, and no name in the checksums, matches {redact(each)}. Check the "
                f"pattern, and name each file by its path below {redact(pattern.base)}."
            )
    packed = _assign("checksum", checksum, locations, complete)
    unpacked = _assign("unpacked_checksum", unpacked_checksum, locations, complete)
    return [File(*each) for each in zip(locations, packed, unpacked, strict=True)]


def _without_ranges(location: str, names: "_Names | None", options: StorageOptions) -> list[str]:
    if not brace_ranges(location):
        return [location]
    # Declared names spare the question to a server, as they spare a listing.
    is_plain = (
        names.naming(location) if names else is_url(location) and is_on_server(location, options)
    )
    return [location] if is_plain else expand_braces(location)


def _assign(
    argument: str, declared: Checksums, locations: list[str], complete: bool
) -> list[str | None]:
    """The checksum that `declared` gives to each location."""
    if not isinstance(declared, Mapping):
        if declared is not None and len(set(locations)) > 1:
            raise SourceError(
                f"{argument}= is one checksum, but the path names {len(locations)} files. "
                "Give a mapping from each file's name to its checksum."
            )
        return [declared] * len(locations)
    names = _Names(declared)
    owners: dict[str, str] = {}
    assigned: list[str | None] = []
    for location in locations:
        found = names.naming(location)
        if not found:
            if not os.path.isdir(location):
                raise SourceError(
                    f"{argument}= has no entry for {redact(location)}. Add one under the name "
                    f"{File(location).name!r}, or leave the file out."
                )
            # Whoever lists the folder asks again, for the files inside.
            complete = False
            assigned.append(None)
        elif (other := owners.setdefault(found[0], location)) != location:
            raise SourceError(
                f"The name {redact(found[0])!r} in {argument}= fits both {redact(other)} and "
                f"{redact(location)}. Put enough of each file's folders in front of its name."
            )
        else:
            assigned.append(names.checksums[found[0]])
    if complete and (unused := [name for name in names.checksums if name not in owners]):
        raise SourceError(
            f"{argument}= declares {len(unused)} file(s) that the path does not name, such as "
            f"{redact(unused[0])!r}, so the dataset would be short. Restore the files, or drop "
            "their entries. With a pattern, name each by its path below the last fixed folder."
        )
    return assigned


class _Names:
    """A mapping of checksums. Each of its names is the end of a location, or the whole."""

    def __init__(self, declared: Mapping[str, str]) -> None:
        self.checksums: dict[str, str] = {}
        for written, checksum in declared.items():
            name, parsed = _plain(os.fspath(written)), checksums.parse(checksum)
            if self.checksums.setdefault(name, parsed) != parsed:
                raise SourceError(f"Two checksums are declared for {redact(name)!r}. Drop one.")

    def naming(self, location: str) -> list[str]:
        """The names that could mean a location, the most exact first."""
        parts = _plain(location).split("/")
        endings = ["/".join(parts[index:]) for index in range(len(parts))]
        return [each for each in endings if each in self.checksums]

    def fitting(self, pattern: Pattern) -> list[str]:
        """The matches that a pattern would have if all the declared files were there."""
        base = _plain(pattern.base).split("/")
        prefixes = ["/".join([*base[index:], ""]) for index in range(len(base) + 1)]
        matches: list[str] = []
        for name in self.checksums:
            below = (name[len(prefix) :] for prefix in prefixes[::-1] if name.startswith(prefix))
            matches.extend(itertools.islice(filter(pattern.fits, below), 1))
        return matches


def _plain(location: str) -> str:
    """A location as people write it in a list of checksums."""
    if not is_url(location):
        return location.replace(os.sep, "/").removeprefix("./").rstrip("/")
    if is_http(location):
        return unquote(redact(location)).rstrip("/")
    # In `zip://a.h5::s3://bucket/set.zip`, the file is a.h5.
    return redact(re.sub(r"(://[^\[]*?)::.*", r"\1", location)).rstrip("/")
