"""Local copies of a remote cache's shards, within a size limit."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from lazyds.storage.lease import lease
from lazyds.storage.stages import MARKER, STAGES, stage_folder
from lazyds.storage.store import TEMPORARY_SUFFIX, LocalStore, Store

_KIND = "shards"
_PIECE_BYTES = 8 << 20


class ShardCopies:
    """Copies each shard of one build as it is first read, while there is room.

    To make room it evicts other builds' shards, oldest first, and never this build's: an epoch
    reads every shard, so one that was evicted would only be fetched again. Shards that do not fit
    are read by ranges.
    """

    def __init__(self, root: Path, name: str, build: Store, limit: int) -> None:
        self.all = LocalStore(str(root / STAGES / _KIND))
        self.own = stage_folder(root, _KIND, name, build.location)
        self.build, self.limit = build, limit
        self._too_big: set[str] = set()

    def read_ranges(
        self, array: Store, ranges: Sequence[tuple[str, int, int]], sizes: Mapping[str, int]
    ) -> list[bytes]:
        """`array.read_ranges`, from the copies where that can be done."""
        local, pieces = self._local(array), {}
        for name, size in sizes.items():
            if not os.path.exists(local.path(name)) and local.path(name) not in self._too_big:
                self._copy(array, local, name, size)
        for index, each in enumerate(ranges):
            with contextlib.suppress(FileNotFoundError):
                (pieces[index],) = local.read_ranges([each])
        rest = [index for index in range(len(ranges)) if index not in pieces]
        pieces.update(zip(rest, array.read_ranges([ranges[index] for index in rest]), strict=True))
        return [pieces[index] for index in range(len(ranges))]

    def discard(self, array: Store) -> bool:
        """Delete a variable's copies. Return whether it had any."""
        local = self._local(array)
        names = local.names()
        for name in names:
            local.remove(name)
        return bool(names)

    def _local(self, array: Store) -> LocalStore:
        folder, build, name = array.location.split("/")[-3:]
        # The parts of a per-file cache have equal names, and must not evict each other.
        is_own = array.location == self.build.child(name).location
        return self.own.child(name if is_own else f"{folder}-{build}/{name}")

    def _copy(self, array: Store, local: LocalStore, name: str, size: int) -> None:
        with lease(self.all, "copying a shard"):
            if os.path.exists(local.path(name)):
                return
            if not self._make_room(size):
                self._too_big.add(local.path(name))
                return
            self.own.touch(MARKER)
            cuts = [(name, at, min(at + _PIECE_BYTES, size)) for at in range(0, size, _PIECE_BYTES)]
            with local.writing(name) as put:
                for piece in array.read_ranges(cuts):
                    put(piece)

    def _make_room(self, size: int) -> bool:
        files = {name: file for name, file in self.all.files().items() if file.size}
        own = os.path.basename(self.own.location) + "/"
        spare = [n for n in files if not n.startswith(own) or n.endswith(TEMPORARY_SUFFIX)]
        excess = sum(file.size for file in files.values()) + size - self.limit
        if excess > sum(files[name].size for name in spare) or size > self.all.free_bytes():
            return False
        for name in sorted(spare, key=lambda name: files[name].mtime):
            if excess <= 0:
                break
            self.all.remove(name)
            excess -= files[name].size
        return True
