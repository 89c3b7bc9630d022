"""Getting a file's content in the fewest steps: reuse it, unpack it, or first download it."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from lazyds.errors import ChecksumError, LazydsError, SourceError
from lazyds.fetch.cached_download import CachedDownload
from lazyds.fetch.locate import File
from lazyds.fetch.session import FetchSession, NotAtHand
from lazyds.fetch.unpack import DamagedArchiveError, compression_of, unpack
from lazyds.progress import log
from lazyds.storage.checksums import SHA256, expect, kind_of
from lazyds.storage.local import LocalFile
from lazyds.storage.stages import Stage, StageFiles, StageNotes, file_name
from lazyds.storage.urls import is_url


@dataclass(frozen=True)
class FileDigest:
    """A file's identity. Only `checksum` counts toward a key, since the rest may be unknown."""

    name: str
    size: int | None
    checksum: str
    unpacked: "FileDigest | None" = None


class _ChainFile(NamedTuple):
    """A file in the chain, with its checksum if that is known without reading it."""

    file: LocalFile
    checksum: str | None = None


class FetchChain:
    """The stages of one file."""

    def __init__(self, file: File, session: FetchSession) -> None:
        self.file, self.session = file, session

    def digest(self) -> FileDigest:
        """The identity, and as much else as is on record."""
        file = self.file
        if file.declared:
            checksum, size = file.declared, self._known_size(file.location, file.declared)
        elif is_url(file.location):
            cached = CachedDownload(file, self.session)
            facts = cached.facts() or dict(cached.get().facts)
            checksum, size = facts["checksum"], facts["size"]
        else:
            local = self._local()
            checksum, size = self.session.checksum(local, SHA256), local.stamp.size
        unpacked = None
        if facts := self._unpack_stage(checksum).facts():
            unpacked = FileDigest(file.unpacked_name, facts["size"], facts["checksum"])
            size = facts["archive_size"]
        elif file.unpacked_checksum:
            beside = self._beside()
            known = self._known_size(beside, file.unpacked_checksum) if beside else None
            unpacked = FileDigest(file.unpacked_name, known, file.unpacked_checksum)
        if unpacked and self._by_content:
            # The archive has no checksum to go by, so the content alone is the identity.
            return unpacked if unpacked.size is not None else replace(unpacked, size=size)
        return FileDigest(file.name, size, checksum, unpacked)

    def fetch(self) -> LocalFile:
        """The content, checked against all that was declared."""
        file, remote = self.file, is_url(self.file.location)
        # A download may have been pruned while its unpacked content was not.
        checksum = file.declared or (self.digest().checksum if remote else None)
        content = (self._unpacked_earlier(checksum) if checksum else None) or self._gunzipped()
        if content is None and remote and self._by_content:
            content = CachedDownload(file, self.session).retry_if_damaged(self._content_or_discard)
        return self._checked_content(content or self._content()).file

    @property
    def _by_content(self) -> bool:
        return bool(self.file.unpacked_checksum and not self.file.checksum)

    def _known_size(self, location: str, checksum: str) -> int | None:
        """The size of a file that was found earlier to have a checksum."""
        if is_url(location):
            facts = CachedDownload(self.file, self.session).facts()
            return facts["size"] if facts.get("checksum") == checksum else None
        with contextlib.suppress(LazydsError, NotAtHand):
            local = LocalFile.at(location)
            if replace(self.session, at_hand_only=True).checksum(local, checksum) == checksum:
                return local.stamp.size
        return None

    def _local(self) -> LocalFile:
        if os.path.isdir(self.file.location):
            raise SourceError(
                f"{self.file.label} is a folder. Name a file, or several with a pattern."
            )
        return LocalFile.at(self.file.location)

    def _archive(self) -> _ChainFile:
        """The file as named, on this machine."""
        if is_url(self.file.location):
            return self._only_file(CachedDownload(self.file, self.session).get())
        local = self._local()
        if declared := self.file.checksum:
            expect(self.file.label, declared, self.session.checksum(local, declared))
        return _ChainFile(local, declared)

    def _content(self) -> _ChainFile:
        file, archive = self.file, self._archive()
        compression = compression_of(archive.file)
        if compression is None:
            return archive
        checksum = file.declared or self._checksum(archive, SHA256)
        if not file.declared and (earlier := self._unpacked_earlier(checksum)):
            return earlier

        def build(draft: Path) -> StageNotes:
            log(f"Unpacking {file.label} ({compression})")
            target = draft / file_name(file.unpacked_name)
            actual = unpack(archive.file, compression, target, file.unpacked_checksum or SHA256)
            self._expect_content(actual)
            sizes = {"size": target.stat().st_size, "archive_size": archive.file.stamp.size}
            return StageNotes({target.name: actual}, sizes | {"checksum": actual})

        return self._only_file(self.session.make(self._unpack_stage(checksum), build))

    def _content_or_discard(self) -> _ChainFile:
        """The content of a download that nothing but the unpacked checksum can vouch for."""
        try:
            return self._checked_content(self._content())
        except (ChecksumError, DamagedArchiveError):
            if not self.session.at_hand_only:
                CachedDownload(self.file, self.session).stage.discard()
            raise

    def _unpack_stage(self, checksum: str) -> Stage:
        key = [checksum, self._by_content]
        return Stage(self.session.root, "unpacked", self.file.unpacked_name, key)

    def _unpacked_earlier(self, checksum: str) -> _ChainFile | None:
        made = self.session.load(self._unpack_stage(checksum))
        if made is None:
            return None
        log(f"Reusing the unpacked content of {self.file.label}")
        return self._only_file(made)

    def _beside(self) -> str | None:
        """Where `gunzip` would have left the content of a local archive, if a file is there."""
        file = self.file
        path = os.path.join(os.path.dirname(file.location), file.unpacked_name)
        there = not is_url(file.location) and path != file.location and os.path.isfile(path)
        return path if there else None

    def _gunzipped(self) -> _ChainFile | None:
        declared, path = self.file.unpacked_checksum, self._beside()
        if not declared or not path or self.session.force:
            return None
        local = LocalFile.at(path)
        if self.session.checksum(local, declared) != declared:
            log(f"Passing over {path}, which lacks the unpacked checksum")
            return None
        log(f"Using {path}, which has the unpacked checksum")
        return _ChainFile(local, declared)

    def _checked_content(self, content: _ChainFile) -> _ChainFile:
        if declared := self.file.unpacked_checksum:
            self._expect_content(self._checksum(content, declared))
        return content

    def _expect_content(self, actual: str) -> None:
        if declared := self.file.unpacked_checksum:
            expect(f"The unpacked content of {self.file.label}", declared, actual)

    def _checksum(self, content: _ChainFile, like: str) -> str:
        if content.checksum and kind_of(content.checksum) == kind_of(like):
            return content.checksum
        return self.session.checksum(content.file, like)

    def _only_file(self, made: StageFiles) -> _ChainFile:
        ((name, file),) = made.files.items()
        return _ChainFile(replace(file, label=self.file.label), made.checksums[name])
