"""The local copy of a URL, and when it can be trusted."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lazyds.errors import ChecksumError, warn
from lazyds.files.checksums import SHA256, expect
from lazyds.files.download import current_version, download
from lazyds.files.ledger import Ledger
from lazyds.files.locate import File
from lazyds.files.stages import Built, Made, Stage, file_name
from lazyds.files.unpack import DamagedArchiveError
from lazyds.progress import printable

logger = logging.getLogger("lazyds")

# The parts of a signed query, which change from day to day while the file stays the same.
_SIGNATURE = re.compile(
    r"(?i)(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|awsaccesskeyid|policy"
    r"|key-pair-id|sig|se|st)=[^&]*"
)
T = TypeVar("T")


class Mirror:
    """A download, known by its declared checksum, or else by its URL and the server's version.

    In the second case, making a `Mirror` asks the server.
    """

    def __init__(self, file: File, ledger: Ledger) -> None:
        self.file, self.ledger, self.version = file, ledger, None
        key: list[str | None] = [file.checksum, None if file.checksum else file.unpacked_checksum]
        if not file.declared:
            if file.location not in ledger.versions:
                ledger.versions[file.location] = current_version(file.location, ledger.options)
            self.version = ledger.versions[file.location]
            key = [re.sub(r"://[^/?]*@", "://", _SIGNATURE.sub("", file.location)), self.version]
        self.stage = Stage(ledger.root, "download", file.name, key)

    def facts(self) -> dict[str, Any]:
        """The `size` and `checksum` of an earlier download, if they still hold."""
        in_use, where = self.ledger.downloads, self.stage.folder.location
        if self.file.declared:
            return self.stage.facts()
        if where not in in_use and self.version and not self.ledger.force:
            facts = self.stage.facts()
            if facts.get("version") == self.version:
                in_use[where] = facts
        return in_use.get(where, {})

    def get(self) -> Made:
        """The downloaded file."""
        made = self._load_or_make()
        self.ledger.downloads[self.stage.folder.location] = dict(made.facts)
        return made

    def _load_or_make(self) -> Made:
        file = self.file
        outdated = bool(self.stage.facts()) and not self.facts()
        if not outdated and (made := self.ledger.load(self.stage)):
            logger.info("Reusing the download of %s", printable(file.label))
            return made
        made = self.twice(
            lambda: self.ledger.make(self.stage, self._build, again=outdated, resume=True)
        )
        if not file.declared and self.version is None:
            warn(
                f"The server of {file.label} gives no ETag or time by which to tell whether the "
                "file has changed, so lazyds downloads it each time. To keep it, declare "
                f"checksum={made.facts['checksum']!r}."
            )
        return made

    def twice(self, action: Callable[[], T]) -> T:
        """Give a download one more chance, since the fault may have been in transit."""
        try:
            return action()
        except (ChecksumError, DamagedArchiveError):
            logger.info("%s came out wrong; downloading it anew", printable(self.file.label))
        return action()

    def _build(self, draft: Path) -> Built:
        file = self.file
        logger.info("Downloading %s", printable(file.label))
        target, like = draft / file_name(file.name), file.declared or SHA256
        got = download(
            file.location, self.ledger.options, target, like, checked=bool(file.declared)
        )
        if file.checksum and got.checksum != file.checksum:
            target.unlink()
            expect(file.label, file.checksum, got.checksum)
        return Built({target.name: got.checksum}, got._asdict() | {"size": target.stat().st_size})
