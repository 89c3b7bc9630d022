"""The chunks of a Zarr array that a read needs, and a digest of each."""

import contextlib
import hashlib
import itertools
import json
import math
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from zarr.storage import FsspecStore, LocalStore

from lazyds.errors import CacheError
from lazyds.fingerprint.foreign.etags import blocking, object_versions
from lazyds.progress import progress
from lazyds.storage.local import LocalFile, Stamp
from lazyds.storage.stages import stage_folder, working_in
from lazyds.storage.stamping import stamper_for
from lazyds.storage.store import write
from lazyds.storage.urls import redact
from lazyds.threads import usable_cores

_SAVED = "chunks.json"


def chunk_names(array: Any, index: tuple[Any, ...] | None) -> list[str]:
    """The names in its store of the chunks, or shards, that an index touches. `None` is all."""
    index = (*(index or ()), *[slice(None)] * array.ndim)
    along = []
    for length, size, chosen in zip(array.shape, array.shards or array.chunks, index, strict=False):
        if isinstance(chosen, slice) and abs((rows := range(length)[chosen]).step) <= size:
            ends = sorted((rows[0] // size, rows[-1] // size)) if rows else (0, -1)
            along.append([*range(ends[0], ends[1] + 1)])
        else:
            picked = np.asarray(rows if isinstance(chosen, slice) else chosen, np.int64)
            along.append(np.unique(picked % max(1, length) // size).tolist())
    prefix = f"{array.path}/" if array.path else ""
    return [prefix + array.metadata.encode_chunk_key(each) for each in itertools.product(*along)]


def chunk_count(array: Any) -> int:
    sizes = array.shards or array.chunks
    return math.prod(-(-length // size) for length, size in zip(array.shape, sizes, strict=True))


class StoreChunks:
    """The chunks of one store that were asked about.

    Attributes:
        location: Where the store is, fit for a message.
        found: The size and digest of each that exists.
    """

    location: str

    def __init__(self) -> None:
        self.found: dict[str, tuple[int, str]] = {}
        self._states: dict[str, Any] = {}
        self._asked: list[tuple[set[str], int]] = []

    def add(self, names: Collection[str], among: int) -> None:
        """Find the digests of some chunks of an array that has `among` in all."""
        if new := {name for name in names if name not in self._states}:
            states = self._states_of(new, among)
            self.found.update(self._digests(states))
            self._states.update(dict.fromkeys(new) | states)
            self._asked.append((new, among))

    def changed(self) -> str | None:
        """A chunk that was written or deleted since it was asked about."""
        for names, among in self._asked:
            now = self._states_of(names, among)
            for name in names:
                if now.get(name) != self._states[name]:
                    return f"{self.location}/{name}"
        return None

    def save(self) -> None:
        """Keep what spares the next process some work."""

    def _states_of(self, names: set[str], among: int) -> dict[str, Any]:
        raise NotImplementedError

    def _digests(self, states: dict[str, Any]) -> dict[str, tuple[int, str]]:
        return states


class RemoteChunks(StoreChunks):
    """Chunks by their ETags."""

    def __init__(self, fs: Any, path: str) -> None:
        super().__init__()
        self._fs, self._prefix = fs, path.rstrip("/") + "/"
        self.location = redact(fs.unstrip_protocol(path.rstrip("/")))

    def _states_of(self, names: set[str], among: int) -> dict[str, Any]:
        found = object_versions(self._fs, [self._prefix + name for name in names], among)
        return {path.removeprefix(self._prefix): each for path, each in found.items()}


class LocalChunks(StoreChunks):
    """Chunks by their content. One stage holds each one's digest, and the stamp that it is for."""

    def __init__(self, folder: str, stages: Path) -> None:
        super().__init__()
        self.location, real = folder, os.path.realpath(folder)
        self._stage = stage_folder(stages, "chunks", os.path.basename(real), real)
        self._saved: dict[str, Any] = {}
        self._is_saved = True
        # Damage can only cost a hashing or a miss.
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._saved = dict(json.loads(self._stage.read(_SAVED)))

    def save(self) -> None:
        if not self._is_saved:
            with (
                contextlib.suppress(OSError, CacheError),
                working_in(self._stage, "saving digests"),
            ):
                write(self._stage, _SAVED, json.dumps(self._saved).encode())
            self._is_saved = True

    def _states_of(self, names: set[str], among: int) -> dict[str, Any]:
        stamps, stamp_of = {}, stamper_for(self.location)
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                stamps[name] = stamp_of(os.stat(f"{self.location}/{name}"))
        return stamps

    def _digests(self, states: dict[str, Stamp]) -> dict[str, tuple[int, str]]:
        def saved(name: str) -> str | None:
            match self._saved.get(name):
                case [*stamp, str(digest)] if tuple(stamp) == states[name]:
                    return digest
            return None

        def hashed(name: str) -> str:
            # If it changed since `states`, `changed` says so, and its old stamp never comes back.
            with LocalFile.at(f"{self.location}/{name}").open() as handle:
                return hashlib.file_digest(handle, xxhash.xxh3_128).hexdigest()

        if new := [name for name in states if not saved(name)]:
            max(map(states.__getitem__, new), key=lambda stamp: stamp.ctime_ns).settle()
            total, self._is_saved = sum(states[name].size for name in new), False
            with (
                progress(f"Hashing {self.location}", total) as advance,
                ThreadPoolExecutor(usable_cores()) as pool,
            ):
                for name, digest in zip(new, pool.map(hashed, new), strict=True):
                    self._saved[name] = [*states[name], digest]
                    advance(states[name].size)
        return {name: (stamp.size, self._saved[name][-1]) for name, stamp in states.items()}


def place_of(store: Any) -> tuple[Any, str] | None:
    """The file system and folder of a store that has a file for each chunk. A disk's is `None`."""
    if type(store) is LocalStore:
        return None, os.path.abspath(store.root)
    if type(store) is FsspecStore:
        fs = blocking(store.fs)
        return (None, os.path.abspath(store.path)) if "local" in fs.protocol else (fs, store.path)
    return None
