"""The files and stores that a computation reads through other libraries."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.fingerprint.foreign.chunks import (
    LocalChunks,
    RemoteChunks,
    StoreChunks,
    chunk_count,
    chunk_names,
    place_of,
)
from lazyds.fingerprint.foreign.etags import blocking, object_versions, version_in
from lazyds.fingerprint.foreign.handles import OnWorkers, confirm_handles, holds_replaced
from lazyds.fingerprint.foreign.reads import LazyArray, LazyRead
from lazyds.fingerprint.foreign.state import StatePrinter
from lazyds.fingerprint.hashing import UnidentifiedError
from lazyds.storage.urls import redact


class ForeignInputs:
    """Gives digests of reads, and can tell later whether those still hold.

    Args:
        doubt: What `confirm` raised on an earlier try. With it, no read is identified.
    """

    def __init__(
        self, workspace: Workspace, on_workers: OnWorkers, doubt: UnidentifiedError | None = None
    ) -> None:
        self._workspace, self._on_workers, self._doubt = workspace, on_workers, doubt
        self._states: dict[LazyArray, tuple[str, StatePrinter]] = {}
        self._digests: dict[LazyRead, str] = {}
        self._unconfirmed: dict[str, list[LazyRead]] = defaultdict(list)
        self._files: dict[str, tuple[int | None, str]] = {}
        self._objects: dict[tuple[Any, str], tuple[int, str]] = {}
        self._stores: dict[tuple[Any, str], StoreChunks] = {}
        self._store_of: dict[int, StoreChunks] = {}

    def digests(self, reads: Iterable[LazyRead]) -> list[str]:
        """The digest of each read. Asking for many at once saves requests."""
        if (reads := list(reads)) and self._doubt:
            raise self._doubt
        needs = {read: self._chunks_of(read) for read in reads if read not in self._digests}
        wanted: dict[int, tuple[Any, set[str]]] = {}
        for array, names in (pair for pairs in needs.values() for pair in pairs):
            wanted.setdefault(id(array), (array, set()))[1].update(names)
        for array, all_names in wanted.values():
            self._store(array).add(all_names, chunk_count(array))
        for read, pairs in needs.items():
            state, printer = self._states[read.lazy]
            chunks = [list(map(self._store(array).found.get, names)) for array, names in pairs]
            self._digests[read] = digest_json([state, repr(read.index), chunks])
            for path in printer.files:
                self._unconfirmed[path].append(read)
        return [self._digests[read] for read in reads]

    def sources(self) -> list[dict[str, Any]]:
        """Each file, object and store, as a cache's `sources` has them."""
        found = [(os.path.basename(path), *each) for path, each in self._files.items()]
        for (_, path), (size, digest) in self._objects.items():
            found.append((_last_part(path), size, f"etag:{digest}"))
        for store in self._stores.values():
            size = sum(size for size, _ in store.found.values())
            found.append((_last_part(store.location), size, f"chunks:{digest_json(store.found)}"))
        found.sort(key=lambda each: (each[0], each[2]))
        return [dict(zip(("name", "size", "checksum"), each, strict=True)) for each in found]

    def save(self) -> None:
        for store in self._stores.values():
            store.save()

    def glance(self) -> None:
        """`confirm`, if there is a quick sign that it will raise."""
        if holds_replaced(self._unconfirmed):
            self.confirm()

    def confirm(self) -> None:
        """Raise `UnidentifiedError` unless reads give what their digests describe. It is slow."""
        confirm_handles(dict(self._unconfirmed), self._on_workers)
        self._unconfirmed.clear()

    def check(self) -> None:
        """Raise if anything has changed since its digest was made."""
        for path in self._files.keys() & self._workspace.seen.keys():
            self._workspace.seen[path].check()
        try:
            changed = [store.changed() for store in self._stores.values()]
            for (fs, path), version in self._objects.items():
                if object_versions(fs, [path], 1).get(path) != version:
                    changed.append(redact(fs.unstrip_protocol(path)))
        except UnidentifiedError as error:
            raise SourceError(
                f"What was read may have changed meanwhile: it involves {error}. Check the network "
                "and the credentials, and try again."
            ) from None
        for name in filter(None, changed):
            raise SourceError(
                f"{name} has changed while lazyds read it, so old and new data could mix. Try "
                "again once nothing writes to it."
            )

    def _chunks_of(self, read: LazyRead) -> list[tuple[Any, list[str]]]:
        lazy = read.lazy
        if lazy not in self._states:
            self._states[lazy] = self._state(lazy)
        arrays = self._states[lazy][1].chunked
        index = lazy.stored_index(read.index) if arrays else None
        return [(array, chunk_names(array, index)) for array in arrays]

    def _state(self, lazy: LazyArray) -> tuple[str, StatePrinter]:
        printer = StatePrinter(self._file_digest, self._object_digest)
        through = f"data read through {type(lazy.readers[0]).__name__}"
        try:
            digest = printer.of(lazy.array)
        except UnidentifiedError as error:
            if error.is_data:
                raise
            raise UnidentifiedError(f"{through} and {error}", is_data=True) from None
        if not printer.has_content:
            raise UnidentifiedError(through, is_data=True)
        return digest, printer

    def _file_digest(self, path: str) -> str:
        if (path := os.path.abspath(path)) not in self._files:
            (file,) = self._workspace.find(path)
            found = self._workspace.digest(file)
            self._files[path] = found.size, found.checksum
        return self._files[path][1]

    def _object_digest(self, file: Any) -> str:
        fs, path = place = blocking(file.fs), file.path
        if place not in self._objects and (found := object_versions(fs, [path], 1)):
            self._objects[place] = found[path]
        # The handle keeps blocks of the version that it opened.
        if place not in self._objects or version_in(path, file.details) != self._objects[place]:
            raise UnidentifiedError(
                f"a handle that may not show what {redact(fs.unstrip_protocol(path))} holds now",
                is_data=True,
                remedy="If it has changed, open it again. If not, read it through a lazyds source.",
            )
        return self._objects[place][1]

    def _store(self, array: Any) -> StoreChunks:
        if id(array) not in self._store_of:
            place = place_of(array.store)
            assert place
            fs, path = place
            if place not in self._stores:
                root = self._workspace.root
                self._stores[place] = RemoteChunks(fs, path) if fs else LocalChunks(path, root)
            self._store_of[id(array)] = self._stores[place]
        return self._store_of[id(array)]


def _last_part(location: str) -> str:
    return redact(location).rstrip("/").replace(os.sep, "/").rpartition("/")[2]
