"""What one workspace has done so far, so that it does nothing twice."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lazyds.progress import log
from lazyds.storage.checksums import hash_file, kind_of
from lazyds.storage.local import LocalFile, Stamp
from lazyds.storage.stages import Stage, StageFiles, StageNotes, recall, remembered
from lazyds.storage.urls import StorageOptions


class NotAtHand(Exception):
    """Going on would take a download, unpacking or hashing."""


@dataclass(frozen=True, repr=False)
class FetchSession:
    """The settings and the memory that all of a workspace's files share.

    Attributes:
        root: The folder that holds the stages.
        options: Storage options for URLs.
        force: Make each download and unpacked file again, once.
        at_hand_only: Raise `NotAtHand` where there is work to do.
        made: The folders of the stages made so far.
        versions: What servers said about each URL. Each is asked once, so that a digest and the
            content that follows it are of the same version.
        downloads: The facts of each download in use, by stage. Another process may replace it.
        checksums: Kept here too, since the cache folder may be read-only.
    """

    root: Path
    options: StorageOptions
    force: bool
    at_hand_only: bool = False
    made: set[str] = field(default_factory=set)
    versions: dict[str, str | None] = field(default_factory=dict)
    downloads: dict[str, dict[str, Any]] = field(default_factory=dict)
    checksums: dict[tuple[str, Stamp, tuple[str, int]], str] = field(default_factory=dict)

    def checksum(self, file: LocalFile, like: str) -> str:
        """A file's checksum of the kind of `like`, hashed once for each state of the file."""
        key = (os.path.realpath(file.path), file.stamp, kind_of(like))

        def compute() -> str:
            log(f"Hashing {file.label}")
            return hash_file(file, like)

        if key not in self.checksums:
            where = (self.root, "checksum", os.path.basename(key[0]), key)
            known = recall(*where)
            if known is None and self.at_hand_only:
                raise NotAtHand
            self.checksums[key] = known or remembered(*where, compute)
        return self.checksums[key]

    def must_redo(self, stage: Stage) -> bool:
        return self.force and stage.folder.location not in self.made

    def load(self, stage: Stage) -> StageFiles | None:
        """A stage's files, if they are sound and need not be made again."""
        return None if self.must_redo(stage) else stage.load(rehash=not self.at_hand_only)

    def make(
        self,
        stage: Stage,
        build: Callable[[Path], StageNotes],
        *,
        again: bool = False,
        resume: bool = False,
    ) -> StageFiles:
        """`Stage.make`, noted as done in this session."""
        if self.at_hand_only:
            raise NotAtHand
        made = stage.make(build, again=again or self.must_redo(stage), resume=resume)
        self.made.add(stage.folder.location)
        return made
