"""A `Store` on an object store or a web server."""

import contextlib
import datetime
import errno
import functools
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import quote, unquote

import fsspec

from lazyds.errors import CacheError, SourceError
from lazyds.storage.failures import Failure
from lazyds.storage.file_systems import open_file_system
from lazyds.storage.range_requests import RangeRequests, RangesIgnoredError, Request, web_client
from lazyds.storage.retry import Interrupted, retrying
from lazyds.storage.store import AccessDeniedError, FileInfo, LocalStore, Store, Write
from lazyds.storage.urls import StorageOptions, is_http, is_url, options_for, redact
from lazyds.storage.web import CONNECTIONS

T = TypeVar("T")


class _UnsupportedError(CacheError):
    """A store does not know a kind of request."""


def open_store(location: str, options: StorageOptions = None) -> Store:
    """The store at a path or a URL, as `as_location` gives it."""
    return RemoteStore(location, options) if is_url(location) else LocalStore(location)


class RemoteStore:
    """Each request is retried. It keeps no connection, so that it survives a fork."""

    def __init__(self, url: str, options: StorageOptions = None) -> None:
        base, mark, query = url.partition("#")[0].partition("?") if is_http(url) else (url, "", "")
        # A query, such as a token for a whole container, belongs at the end of every file's URL.
        self._base, self._query = base.rstrip("/"), mark + query
        self._options = options_for(url, options)
        if (protocol := url.partition(":")[0]) not in {
            *fsspec.available_protocols(),
            *fsspec.registry,
        }:
            raise CacheError(f"fsspec knows no protocol {protocol!r}. Check the URL {redact(url)}.")
        self.location = redact(self._base)

    def __repr__(self) -> str:
        return f"RemoteStore({self.location!r})"

    def child(self, name: str) -> Self:
        return type(self)(self._url(name), self._options)

    def parent(self) -> Self:
        return type(self)(self._base.rpartition("/")[0] + self._query, self._options)

    def read(self, name: str) -> bytes:
        def fetch() -> bytes:
            if client := web_client(self._base, self._options):
                return client.read(self._url(name))
            return bytes(self._system().cat_file(self._url(name)))

        return self._retried(fetch, lambda: name)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Raises `RangesIgnoredError` rather than fetch a large file for a part of it."""
        pieces = dict(self.arriving_ranges(ranges, sys.maxsize))
        return [pieces[number] for number in range(len(ranges))]

    def arriving_ranges(
        self, ranges: Sequence[tuple[str, int, int]], room: int
    ) -> Iterator[tuple[int, bytes]]:
        urls = {name: self._url(name) for name in {name for name, _, _ in ranges}}
        requests = [Request(urls[name], start, stop) for name, start, stop in ranges]
        batch = RangeRequests(self._base, self._system_options, requests)

        def failed() -> str:
            return ranges[requests.index(batch.failed) if batch.failed else 0][0]

        rest = {number: max(0, stop - start) for number, (_, start, stop) in enumerate(ranges)}
        # These wait in the network and are read one by one, so a few more are asked for than fit.
        fitting = max(1, room * len(rest) // max(1, sum(rest.values())))
        at_once = max(fitting, min(2 * fitting, CONNECTIONS // 2))
        for number, piece in batch.arriving(at_once):
            del rest[number]
            yield number, piece
        for group in _groups_within(rest, room):
            self._retried(functools.partial(batch.attempt, group), failed, batch.pieces.__len__)
            yield from ((number, batch.pieces.pop(number)) for number in group)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Write]:
        # An object appears only when its upload is complete, and one call is simple to retry.
        buffer = io.BytesIO()
        yield buffer.write
        self._put(name, buffer.getvalue())

    def create(self, name: str, content: bytes) -> bool:
        try:
            self._put(name, content, mode="create")
        except FileExistsError:
            # A retry finds the file there if only the first answer was lost.
            return self.read(name) == content
        except _UnsupportedError:
            # Without a conditional PUT, the last of two racing writers wins.
            with contextlib.suppress(FileNotFoundError, AccessDeniedError):
                return self.read(name) == content
            self._put(name, content)
        return True

    def touch(self, name: str) -> None:
        self._put(name, b"")

    def names(self) -> list[str]:
        return sorted(name for name, _ in self._list())

    def files(self, *, recursive: bool = True) -> dict[str, FileInfo]:
        found = {}
        for name, info in self._list():
            if info["type"] == "file":
                found[name] = FileInfo(info["size"] or 0, _modified(info))
            elif recursive:
                found.update({f"{name}/{k}": v for k, v in self.child(name).files().items()})
        return found

    def move(self, old: str, new: str) -> None:
        self._call(lambda fs: fs.cp_file(self._url(old), self._url(new)), old)
        self._call(lambda fs: fs.rm_file(self._url(old)), old)

    def link(self, old: str, new: str) -> None:
        # The store copies the object itself, so its bytes do not travel.
        self._call(lambda fs: fs.cp_file(self._url(old), self._url(new)), old)

    def remove(self, name: str) -> None:
        # Not `rm`, which would take a variable's name for a glob.
        folder = self.child(name)
        for inner, info in folder._list():
            (folder._remove_one if info["type"] == "file" else folder.remove)(inner)
        self._remove_one(name)

    def remove_empty_folders(self) -> None:
        # On some stores, such as SeaweedFS, a folder stays listed after its last file has gone.
        for name, info in self._list():
            if info["type"] != "file":
                self.child(name).remove_empty_folders()
        if not self._list():
            self.parent()._remove_one(self._base.rpartition("/")[2])

    def sync(self) -> None:
        """An object is durable once its upload has been answered."""

    def free_bytes(self) -> None:
        return None

    def _url(self, name: str) -> str:
        return f"{self._base}/{quote(name) if is_http(self._base) else name}{self._query}"

    @property
    def _system_options(self) -> dict[str, Any]:
        # fsspec keeps one client for each process. Listings must show others' work.
        return {**self._options, "use_listings_cache": False}

    def _system(self) -> Any:
        return open_file_system(self._base, self._system_options)[0]

    def _remove_one(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(lambda fs: fs.rm_file(self._url(name)), name)

    def _put(self, name: str, content: bytes, **mode: str) -> None:
        try:
            self._call(lambda fs: fs.pipe_file(self._url(name), content, **mode), name)
        except FileNotFoundError as error:
            raise CacheError(
                f"Cannot write to {self.location}: {error.strerror}. Check the URL, and that its "
                "bucket or folder exists."
            ) from None

    def _list(self) -> list[tuple[str, dict[str, Any]]]:
        """The name of each file and folder, and what the store says of it."""

        def listing(fs: Any) -> list[dict[str, Any]]:
            own = fsspec.core.strip_protocol(self._base).rstrip("/")
            infos = fs.ls(self._base + self._query, detail=True)
            return [info for info in infos if info["name"].rstrip("/") != own]

        try:
            infos = self._call(listing, "")
        except FileNotFoundError:
            return []
        names = (info["name"].rstrip("/").rpartition("/")[2] for info in infos)
        return list(zip(map(unquote, names) if is_http(self._base) else names, infos, strict=True))

    def _call(self, action: Callable[[Any], T], name: str) -> T:
        return self._retried(lambda: action(self._system()), lambda: name)

    def _retried(
        self,
        action: Callable[[], T],
        name: Callable[[], str],
        reached: Callable[[], int] = lambda: 0,
    ) -> T:
        """Do something by the rules for retries. `name` gives the file that it last failed at."""

        def attempt() -> T:
            try:
                return action()
            except (Interrupted, RangesIgnoredError):
                raise
            except Exception as error:
                # Not chained: the traceback may quote a signed URL.
                raise self._translated(error, name()) from None

        remedy = "Check the URL, the network, and the credentials in storage_options."
        try:
            return retrying(attempt, f"reach {self.location}/{name()}", remedy, reached)
        except SourceError as error:
            raise CacheError(str(error)) from None

    def _translated(self, error: Exception, name: str) -> Exception:
        failure = Failure.of(error, self._base + self._query, self._options)
        where = f"{self.location}/{name}"
        if isinstance(error, FileExistsError) or failure.status == 412:
            return FileExistsError(where)
        if failure.is_missing:
            return FileNotFoundError(errno.ENOENT, failure.cause, name)
        if isinstance(error, ImportError):
            return CacheError(
                f"{self.location} needs a package that is not installed ({error}). lazyds's "
                "`remote` extra has those for S3, and for listing a web server's folders."
            )
        if failure.is_transient:
            return failure.interruption()
        kind = CacheError
        if failure.is_unsupported:
            kind = _UnsupportedError
        elif failure.may_hide_absence:
            kind = AccessDeniedError
        return kind(f"A request for {where} failed: {failure.cause}. {failure.remedy}")


def _groups_within(sizes: dict[int, int], room: int) -> Iterator[list[int]]:
    """The keys in order, in groups whose sizes fit the room. One that is too large is alone."""
    group: list[int] = []
    total = 0
    for number, size in sizes.items():
        if group and total + size > room:
            yield group
            group, total = [], 0
        group.append(number)
        total += size
    if group:
        yield group


def _modified(info: dict[str, Any]) -> float:
    """Each of fsspec's back ends has its own name for a file's time."""
    for field in ("LastModified", "last_modified", "mtime", "created"):
        if (value := info.get(field)) is not None:
            return value.timestamp() if isinstance(value, datetime.datetime) else float(value)
    return 0.0
