"""A download that is kept as a stage, and the rules for when it may be used again."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lazyds.errors import ChecksumError, warn
from lazyds.fetch.download import current_version, download
from lazyds.fetch.locate import File
from lazyds.fetch.session import FetchSession
from lazyds.fetch.unpack import DamagedArchiveError
from lazyds.progress import log
from lazyds.storage.checksums import SHA256, expect
from lazyds.storage.stages import Stage, StageFiles, StageNotes, file_name
from lazyds.storage.urls import unsigned

T = TypeVar("T")


class CachedDownload:
    """A download, known by its declared checksum, or else by its URL and the server's version.

    In the second case, making a `CachedDownload` asks the server.
    """

    def __init__(self, file: File, session: FetchSession) -> None:
        self.file, self.session, self.version = file, session, None
        key: list[str | None] = [file.checksum, None if file.checksum else file.unpacked_checksum]
        if not file.declared:
            if file.location not in session.versions:
                session.versions[file.location] = current_version(file.location, session.options)
            self.version = session.versions[file.location]
            key = [unsigned(file.location), self.version]
        self.stage = Stage(session.root, "download", file.name, key)

    def facts(self) -> dict[str, Any]:
        """The `size` and `checksum` of an earlier download, if they still hold."""
        in_use, where = self.session.downloads, self.stage.folder.location
        if self.file.declared:
            return self.stage.facts()
        if where not in in_use and self.version and not self.session.force:
            facts = self.stage.facts()
            if facts.get("version") == self.version:
                in_use[where] = facts
        return in_use.get(where, {})

    def get(self) -> StageFiles:
        """The downloaded file."""
        made = self._load_or_make()
        self.session.downloads[self.stage.folder.location] = dict(made.facts)
        return made

    def _load_or_make(self) -> StageFiles:
        file = self.file
        outdated = bool(self.stage.facts()) and not self.facts()
        if not outdated and (made := self.session.load(self.stage)):
            log(f"Reusing the download of {file.label}")
            return made
        made = self.retry_if_damaged(
            lambda: self.session.make(self.stage, self._build, again=outdated, resume=True)
        )
        if not file.declared and self.version is None:
            warn(
                f"The server of {file.label} gives no ETag or time by which to tell whether the "
                "file has changed, so lazyds downloads it each time. To keep it, declare "
                f"checksum={made.facts['checksum']!r}."
            )
        return made

    def retry_if_damaged(self, action: Callable[[], T]) -> T:
        """Give a download one more chance, since the fault may have been in transit."""
        try:
            return action()
        except (ChecksumError, DamagedArchiveError):
            log(f"{self.file.label} came out wrong; downloading it anew")
        return action()

    def _build(self, draft: Path) -> StageNotes:
        file = self.file
        log(f"Downloading {file.label}")
        target, like = draft / file_name(file.name), file.declared or SHA256
        got = download(
            file.location, self.session.options, target, like, has_checksum=bool(file.declared)
        )
        if file.checksum and got.checksum != file.checksum:
            target.unlink()
            expect(file.label, file.checksum, got.checksum)
        return StageNotes(
            {target.name: got.checksum}, got._asdict() | {"size": target.stat().st_size}
        )
