"""What the `path` of `Images` names: some archives, or a folder of images."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lazyds.errors import SourceError
from lazyds.files.local import LocalFile
from lazyds.files.locate import Checksums, File, Paths, natural_key
from lazyds.files.urls import is_url, normalize
from lazyds.files.workspace import FileDigest, Workspace
from lazyds.sources.images.listing import TAR_NAME, Listing
from lazyds.sources.images.members import open_loose
from lazyds.sources.images.report import Report, some
from lazyds.sources.images.tar import shown
from lazyds.sources.images.threads import in_threads


@dataclass(frozen=True)
class Archives:
    """One tar, or several.

    Attributes:
        names: Each tar's path from their common folder. A tar that was named alone has none,
            so renaming it changes nothing.
    """

    name: str
    label: str
    files: Sequence[File]
    names: Sequence[str]
    report: Report = field(default_factory=Report)

    def digests(self, workspace: Workspace) -> list[FileDigest]:
        return [workspace.digest(file) for file in self.files]

    def fetch(self, workspace: Workspace) -> list[tuple[LocalFile, str, str]]:
        """Each tar on this machine, with its members' prefix and its stem."""
        scopes = [(f"{name}/", _stem(name)) for name in self.names] or [("", "")]
        fetched = map(workspace.fetch, self.files)
        return [(file, *scope) for file, scope in zip(fetched, scopes, strict=True)]


@dataclass(frozen=True)
class Folder:
    """Image files on this machine, as they were listed a moment ago."""

    name: str
    label: str
    listing: Listing
    report: Report = field(default_factory=Report)

    @property
    def names(self) -> Sequence[str]:
        return self.listing.folders

    def digests(self, workspace: Workspace) -> list[FileDigest]:
        """One digest, of each file's relative name and content."""
        checksum = workspace.remember("digest", self.name, self.listing.state(), self._hash)
        return [FileDigest(self.name, sum(self.listing.sizes), checksum)]

    def _hash(self) -> str:
        listing, digest = self.listing, hashlib.sha256()

        def entry(member: int) -> bytes:
            name = listing.name(member)
            with open_loose(self.label, name, listing.places[member]) as file:
                return name + b"\0" + hashlib.sha256(file.readall()).digest()

        for each in in_threads(entry, range(len(listing.sizes)), f"Hashing {self.name}"):
            digest.update(each)
        return f"sha256:{digest.hexdigest()}"


def locate(
    workspace: Workspace, path: Paths, checksums: tuple[Checksums, Checksums], listing: Listing
) -> Archives | Folder:
    """Look at what `path` names. A folder's files go into `listing`, which comes empty."""
    # A folder's checksums are those of the tars in it, which `find` cannot know of.
    alone = isinstance(path, str) and os.path.isdir(normalize(path))
    files = workspace.find(path) if alone else workspace.find(path, *checksums)
    loose = [file for file in files if _is_loose(file, listing)]
    if not loose:
        return _archives(files, named_alone=len(files) == 1)
    if len(loose) < len(files):
        # A glob such as `train/*` also matches sidecars, and notes that lie beside the images.
        packed = [file.label for file in files if TAR_NAME.search(os.fsencode(file.name))]
        if packed:
            raise SourceError(
                f"The path names both archives ({some(packed)}) and images or folders "
                f"({some([file.label for file in loose])}). Name one kind, and join the datasets "
                "with lazyds.concat."
            )
    if remote := [file.label for file in files if is_url(file.location)]:
        raise SourceError(
            f"Loose images are read from this machine only, but the path names {some(remote)}. "
            "Download them, or pack them into a tar."
        )
    root, inside = _from_common_folder([file.location for file in files])
    if len(files) == 1 and os.path.isdir(files[0].location):
        root, inside = files[0].location, [""]
    listing.add_folder(root, inside)
    report = Report()
    # Images in folders were most likely extracted from the tars that lie beside them.
    if listing.tars and not any(b"/" in name for name in listing.images()):
        for name in listing.images():
            report.leave_out("loose", shown(name))
        tars = sorted(listing.tars, key=lambda each: (natural_key(each), each))
        return _archives(workspace.find(tars, *checksums), named_alone=False, report=report)
    if any(checksums):
        raise SourceError(
            f"{root} holds loose images, and a checksum can be declared only for an archive. "
            "Leave it out: lazyds hashes the images once."
        )
    for each in listing.tars:
        report.leave_out("archive", os.path.basename(each))
    workspace.witness(listing.state() + repr(listing.folders))
    return Folder(os.path.basename(root), root, listing, report)


def _is_loose(file: File, listing: Listing) -> bool:
    return os.fsencode(file.name).lower().endswith(listing.suffixes) or os.path.isdir(file.location)


def _archives(files: Sequence[File], *, named_alone: bool, **more: Any) -> Archives:
    if named_alone:
        return Archives(_stem(files[0].name), files[0].label, files, [], **more)
    root, names = _from_common_folder([file.label for file in files])
    names = [shown(os.fsencode(name)) for name in names]
    return Archives(os.path.basename(root), root, files, names, **more)


def _from_common_folder(locations: Sequence[str]) -> tuple[str, list[str]]:
    """The deepest folder above some paths or URLs, and the way from it to each."""
    parts = [location.replace(os.sep, "/").split("/") for location in locations]
    shared = 0
    while all(len(each) > shared + 1 and each[shared] == parts[0][shared] for each in parts):
        shared += 1
    return "/".join(parts[0][:shared]) or "/", ["/".join(each[shared:]) for each in parts]


def _stem(name: str) -> str:
    return re.sub(TAR_NAME.pattern.decode(), "", name.rpartition("/")[2])
