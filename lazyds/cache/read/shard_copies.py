"""Local copies of a remote cache's shards, within a size limit."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from lazyds.digests import digest_json
from lazyds.progress import logger, printable
from lazyds.storage.lease import lease, live_leases
from lazyds.storage.range_requests import RangesIgnoredError
from lazyds.storage.stages import MARKER, STAGES, stage_folder, unwritable
from lazyds.storage.store import TEMPORARY_SUFFIX, LocalStore, Store, sync_file, temporary_name
from lazyds.threads import read_ahead

_KIND = "shards"
# Each shard on its way has a folder in this one, for its lease and its draft.
_ARRIVING = ".arriving"
_SHARDS_AT_ONCE = 4
_PIECE_BYTES = 4 << 20
_PIECES_AT_ONCE = 8


class ShardCopies:
    """Copies each shard of one build as it is first read, while there is room.

    To make room it evicts other builds' shards, oldest first, and never this build's: an epoch
    reads every shard, so one that was evicted would only be fetched again. Shards that do not fit
    are read by ranges.

    Without a limit it copies nothing, unless the server turns out to ignore ranges. Each read
    would then fetch a whole shard, so it copies them all, and evicts nothing.
    """

    def __init__(self, root: Path, name: str, build: Store, limit: int | None) -> None:
        self.all = LocalStore(str(root / STAGES / _KIND))
        self.own = stage_folder(root, _KIND, name, build.location)
        self.build, self.limit = build, limit
        self._too_big: set[str] = set()
        self._ranges_ignored = False

    def arriving_ranges(
        self,
        array: Store,
        ranges: Sequence[tuple[str, int, int]],
        sizes: Mapping[str, int],
        room: int,
    ) -> Iterator[tuple[int, bytes]]:
        """`array.arriving_ranges`, from the copies where that can be done. One may come twice."""
        with contextlib.suppress(RangesIgnoredError):
            yield from self._read(array, ranges, sizes, room)
            return
        if not self._ranges_ignored:
            self._ranges_ignored = True
            logger.warning(
                "lazyds: the server of %s ignores ranges, so whole shards are kept in %s",
                printable(self.build.location),
                printable(self.own.location),
            )
        try:
            yield from self._read(array, ranges, sizes, room)
        except RangesIgnoredError:
            raise RangesIgnoredError(
                f"The server of {self.build.location} ignores ranges, and there is no room to keep "
                f"its whole shards in {self.own.location}. Give shard_cache the size of the cache "
                "and cache_dir that much free space, or use a server that honours ranges."
            ) from None

    def discard(self, array: Store) -> bool:
        """Delete a variable's copies. Return whether it had any."""
        local = self._local(array)
        names = local.names()
        for name in names:
            local.remove(name)
        return bool(names)

    def _read(
        self,
        array: Store,
        ranges: Sequence[tuple[str, int, int]],
        sizes: Mapping[str, int],
        room: int,
    ) -> Iterator[tuple[int, bytes]]:
        copying = self.limit is not None or self._ranges_ignored
        if not (copying or os.path.isdir(self.own.location)):
            yield from array.arriving_ranges(ranges, room)
            return
        local, rest = self._local(array), []
        jobs = [
            partial(self._copy, array, name, size)
            for name, size in sizes.items()
            if copying and not (os.path.exists(path := local.path(name)) or path in self._too_big)
        ]
        list(read_ahead(jobs, _SHARDS_AT_ONCE if len(jobs) > 1 else 0, len(jobs)))
        for index, each in enumerate(ranges):
            try:
                yield index, local.read_ranges([each])[0]
            except FileNotFoundError:
                rest.append(index)
        for number, piece in array.arriving_ranges([ranges[index] for index in rest], room):
            yield rest[number], piece

    def _local(self, array: Store) -> LocalStore:
        return self.own.child(array.location.rpartition("/")[2])

    def _copy(self, array: Store, name: str, size: int) -> None:
        local = self._local(array)
        folder = self.own.child(f"{_ARRIVING}/{digest_json([array.location, name])[:16]}")
        draft = temporary_name()
        try:
            self.own.touch(MARKER)
            with lease(folder, "copying a shard"), contextlib.ExitStack() as stack:
                if os.path.exists(local.path(name)):
                    return
                stack.callback(folder.remove, draft)
                if not self._reserve(folder, draft, size):
                    self._too_big.add(local.path(name))
                    return
                with open(folder.path(draft), "r+b") as file:
                    file.writelines(self._pieces(array, name, size))
                    file.truncate()
                sync_file(folder.path(draft))
                os.makedirs(local.location, exist_ok=True)
                # A listing that is under way could miss the file by both of its names.
                with lease(self.all, "naming a shard"):
                    os.replace(folder.path(draft), local.path(name))
        except FileNotFoundError:
            # The copies were pruned meanwhile, or the shard is missing, as its read will say.
            return
        except OSError as error:
            raise unwritable(self.own.location, error) from error

    def _pieces(self, array: Store, name: str, size: int) -> Iterator[bytes]:
        if self._ranges_ignored:
            yield array.read(name)
            return
        cuts = [(name, at, min(at + _PIECE_BYTES, size)) for at in range(0, size, _PIECE_BYTES)]
        for first in range(0, len(cuts), _PIECES_AT_ONCE):
            yield from array.read_ranges(cuts[first : first + _PIECES_AT_ONCE])

    def _reserve(self, folder: LocalStore, draft: str, size: int) -> bool:
        """Make a draft of its full size if there is room, so that other copiers count it."""
        with lease(self.all, "making room for a shard"):
            for name in folder.names():
                if name.endswith(TEMPORARY_SUFFIX):
                    folder.remove(name)
            if size > self.all.free_bytes() or not self._make_room(size):
                return False
            with open(folder.path(draft), "xb") as file:
                file.truncate(size)
            return True

    def _make_room(self, size: int) -> bool:
        if self.limit is None:
            return True
        files = {name: file for name, file in self.all.files().items() if file.size}
        spare = list(filter(self._is_spare, files))
        excess = sum(file.size for file in files.values()) + size - self.limit
        if excess > sum(files[name].size for name in spare):
            return False
        for name in sorted(spare, key=lambda name: files[name].mtime):
            if excess <= 0:
                break
            self.all.remove(name)
            excess -= files[name].size
        return True

    def _is_spare(self, name: str) -> bool:
        """Whether a file is another build's shard, or the draft of a process that has died."""
        if name.endswith(TEMPORARY_SUFFIX):
            return not live_leases(self.all.child(name.rpartition("/")[0]))
        return not name.startswith(os.path.basename(self.own.location) + "/")
