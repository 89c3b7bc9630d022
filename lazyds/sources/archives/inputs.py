"""What the `path` of `Images` or `Samples` names: some archives, or a folder of files."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.fetch.braces import brace_ranges
from lazyds.fetch.in_place import source_files
from lazyds.fetch.locate import Checksums, File, Paths, natural_order
from lazyds.fetch.patterns import Pattern
from lazyds.fetch.workspace import FileDigest, Workspace
from lazyds.sources.archives.listing import TAR_NAME, ZIP_NAME, Archive, Listing, MemberFilter
from lazyds.sources.archives.members import open_loose
from lazyds.sources.archives.report import Report
from lazyds.sources.archives.tar import member_text
from lazyds.sources.wording import some
from lazyds.storage.urls import as_location, is_url
from lazyds.threads import map_files


@dataclass(frozen=True)
class Archives:
    """One tar or zip, or several.

    Attributes:
        names: Each tar's path from their common folder. A tar that was named alone has none,
            so renaming it changes nothing.
        listing: Empty until the tars are scanned, which they are only for a new index.
    """

    name: str
    label: str
    files: Sequence[File]
    names: Sequence[str]
    listing: Listing
    report: Report = field(default_factory=Report)

    def state(self) -> str:
        """A digest of which tars there are. The workspace watches each of them."""
        return digest_json([file.label for file in self.files])

    def digests(self, workspace: Workspace) -> list[FileDigest]:
        return [workspace.digest(file) for file in self.files]

    def fetch(self, workspace: Workspace) -> list[Archive]:
        """Each archive, downloaded and unpacked where it has to be."""
        scopes = [(f"{name}/", _stem(name)) for name in self.names] or [("", "")]
        fetched = source_files(workspace, self.files)
        return [Archive(file, *scope) for file, scope in zip(fetched, scopes, strict=True)]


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

    def state(self) -> str:
        """A digest of which files and folders there are, and of the files' stamps."""
        return digest_json([self.label, self.listing.state(), self.listing.folders])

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

        for each in map_files(entry, len(listing.sizes), f"Hashing {self.name}"):
            digest.update(each)
        return f"sha256:{digest.hexdigest()}"


def locate(
    workspace: Workspace, path: Paths, checksums: tuple[Checksums, Checksums], wanted: MemberFilter
) -> Archives | Folder:
    """Look at what `path` names. A folder is listed, and an archive is not touched."""
    if isinstance(path, str) and (tars := _declared_tars(as_location(path), checksums)):
        return _several(workspace.find(tars, *checksums), wanted, Report())
    files = workspace.find(path, *checksums)
    endings = tuple(filter(None, wanted.suffixes))
    loose = [
        file
        for file in files
        if file.name.lower().endswith(endings) or os.path.isdir(file.location)
    ]
    if not loose and len(files) == 1:
        return Archives(_stem(files[0].name), files[0].label, files, [], Listing(wanted))
    if not loose:
        return _several(files, wanted, Report())
    folder = _list_folder(files, loose, wanted)
    listing = folder.listing
    # Images in folders were most likely extracted from the tars that lie beside them.
    if listing.tars and not any(b"/" in name for name in listing.images()):
        for name in listing.images():
            listing.report.leave_out("loose", member_text(name))
        return _several(
            workspace.find(natural_order(listing.tars), *checksums), wanted, listing.report
        )
    if listing.zips and not any(listing.images()):
        return _several(workspace.find(natural_order(listing.zips), *checksums), wanted, Report())
    if any(checksums):
        raise SourceError(
            f"{folder.label} holds loose images, and a checksum can be declared only for an "
            "archive. Leave it out: lazyds hashes the images once."
        )
    for each in listing.tars:
        folder.report.leave_out("archive", member_text(os.fsencode(os.path.basename(each))))
    return folder


def _declared_tars(folder: str, checksums: tuple[Checksums, Checksums]) -> list[str]:
    """The archives of a folder that has a mapping of checksums. Some, or it all, may be gone."""
    declared = checksums[0] or checksums[1]
    if not isinstance(declared, Mapping) or os.path.isfile(folder):
        return []
    if Pattern.of(folder) or brace_ranges(folder):
        return []
    names = {File(name).name for name in declared}
    # Zips count only where no tar does, as in a folder without checksums.
    is_archive = _is_zip if any(map(_is_zip, names)) and not any(map(_is_tar, names)) else _is_tar
    if os.path.isdir(folder):
        names.update(name for name in os.listdir(folder) if not name.startswith("."))
    elif is_archive(File(folder).name) or File(folder).name in names:
        return []
    return [f"{folder.rstrip('/')}/{name}" for name in natural_order(filter(is_archive, names))]


def _list_folder(files: Sequence[File], loose: Sequence[File], wanted: MemberFilter) -> Folder:
    """All of `files`, since a glob such as `train/*` also matches sidecars and notes."""
    packed = [file.label for file in files if _is_tar(file.name) and file not in loose]
    if packed:
        raise SourceError(
            f"The path names both archives ({some(packed)}) and images or folders "
            f"({some([file.label for file in loose])}). Name one kind, and join the datasets "
            "with lazyds.concat."
        )
    if remote := [file.label for file in files if is_url(file.location)]:
        raise SourceError(
            f"Loose images are read from this machine only, but the path names {some(remote)}. "
            "Download them, or pack them into a tar or a zip."
        )
    root, inside = _from_common_folder([file.location for file in files])
    # `**` matches a folder and also what is in it.
    named = set(inside)
    inside = sorted(each for each in named if named.isdisjoint(_folders_above(each)))
    if len(inside) == 1 and os.path.isdir(only := os.path.join(root, inside[0])):
        root, inside = os.path.normpath(only), [""]
    listing = Listing(wanted)
    listing.add_folder(root, inside)
    return Folder(os.path.basename(root), root, listing)


def _folders_above(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition("/")[0]
        yield name


def _several(files: Sequence[File], wanted: MemberFilter, report: Report) -> Archives:
    root, names = _from_common_folder([file.label for file in files])
    names = [member_text(os.fsencode(name)) for name in names]
    return Archives(os.path.basename(root), root, files, names, Listing(wanted), report)


def _is_tar(name: str) -> bool:
    return TAR_NAME.search(os.fsencode(name)) is not None


def _is_zip(name: str) -> bool:
    return ZIP_NAME.search(os.fsencode(name)) is not None


def _from_common_folder(locations: Sequence[str]) -> tuple[str, list[str]]:
    """The deepest folder above some paths or URLs, and the way from it to each."""
    parts = [location.replace(os.sep, "/").split("/") for location in locations]
    shared = 0
    while all(len(each) > shared + 1 and each[shared] == parts[0][shared] for each in parts):
        shared += 1
    return "/".join(parts[0][:shared]) or "/", ["/".join(each[shared:]) for each in parts]


def _stem(name: str) -> str:
    ending = ZIP_NAME if _is_zip(name) else TAR_NAME
    return re.sub(ending.pattern.decode(), "", name.rpartition("/")[2])
