"""The other files that an HDF5 file names: where they are, and their part in its identity."""

import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast

from lazyds.errors import MissingFileError, SourceError
from lazyds.fetch.locate import File
from lazyds.fetch.workspace import FileDigest, Workspace
from lazyds.sources.hdf5.handles import flush_writers
from lazyds.storage.local import LocalFile

LinkKind: TypeAlias = Literal["EXT", "VDS", "EXTFILE"]
# For each link: its name, its kind, the position of the file that holds it, and its checksum.
_Version: TypeAlias = list[list[Any]]


@dataclass(frozen=True)
class Link:
    """A file name inside another file.

    Attributes:
        kind: An external link, a virtual dataset's source or external storage, as each is
            spelt in HDF5's `HDF5_<kind>_PREFIX` environment variable.
        holder: The path of the file that names it.
    """

    name: str
    kind: LinkKind
    holder: str

    def locate(self) -> str | None:
        """The file's path, searched for in the order that HDF5 uses for links."""
        beside = os.path.dirname(self.holder)
        prefixes = os.environ.get(f"HDF5_{self.kind}_PREFIX", "").split(os.pathsep)
        folders = [
            *(prefix.replace("${ORIGIN}", beside) for prefix in prefixes if prefix),
            beside,
            os.curdir,
            os.path.dirname(os.path.realpath(self.holder)),
        ]
        absolute = os.path.isabs(self.name)
        relative = os.path.basename(self.name) if absolute else self.name
        paths = [self.name] * absolute + [os.path.join(folder, relative) for folder in folders]
        # Not abspath, which would fold `..` across a symbolic link.
        return next((_anchored(path) for path in paths if os.path.isfile(path)), None)


def _anchored(path: str) -> str:
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


@dataclass(frozen=True)
class Backing:
    """A file from which HDF5 fills the rows `start` to `stop` of a virtual dataset."""

    link: Link
    file: LocalFile
    start: int
    stop: int

    def check(self) -> None:
        """Raise unless HDF5 will find this very file. If it finds none, it gives fill values."""
        self.file.check()
        found = self.link.locate()
        if found is None or not os.path.samefile(found, self.file.path):
            raise SourceError(
                f"{self.link.name}, which {self.link.holder} reads from, no longer leads to "
                f"{self.file.label}. Go back to the working folder in which it was opened, or "
                "open it again."
            )


def linked_digests(
    workspace: Workspace,
    file: File,
    digest: FileDigest,
    selection: object,
    find: Callable[[LocalFile], dict[Link, LocalFile]],
) -> list[FileDigest]:
    """The identities of the files that `selection` reaches from `file`. Only `find` opens HDF5.

    Which files those are depends on the linked files too, since they may hold links. So each
    list that `find` gives is remembered with their checksums, and holds while these do.
    """
    name, key = file.name, [digest.checksum, selection]
    versions: list[_Version] = []
    for index in itertools.count():
        version = cast("_Version | None", workspace.recall("links", name, [*key, index]))
        if version is None:
            break
        versions.append(version)
    # A file with a declared checksum may have been deleted, and its links with it. That leaves
    # no doubt about them only if they were never seen to change.
    trusted = len(versions) == 1 and not os.path.exists(file.location)
    for version in versions:
        if (digests := _confirmed(workspace, file.location, version, trusted)) is not None:
            return digests
    local = workspace.fetch(file) if versions else workspace.at_hand(file)
    if local is None:
        # If it does have links, no cache has this identity, and it is asked again once read.
        return []
    links = find(local)
    digests = [workspace.digest(File(each.path)) for each in links.values()]
    holders = [local.path, *(each.path for each in links.values())]
    found = [
        [link.name, link.kind, holders.index(link.holder), each.checksum]
        for link, each in zip(links, digests, strict=True)
    ]
    workspace.remember("links", name, [*key, len(versions)], lambda: found)
    return digests


def _confirmed(
    workspace: Workspace, path: str, version: _Version, trusted: bool
) -> list[FileDigest] | None:
    paths, digests = [path], []
    for name, kind, holder, checksum in version:
        found = Link(name, kind, paths[holder]).locate()
        digest = FileDigest(os.path.basename(name), None, checksum) if trusted else None
        if found is not None:
            flush_writers(found)
            with contextlib.suppress(MissingFileError):
                digest = workspace.digest(File(found))
        if digest is None or digest.checksum != checksum:
            return None
        paths.append(found or os.path.join(os.path.dirname(paths[holder]), name))
        digests.append(digest)
    return digests
