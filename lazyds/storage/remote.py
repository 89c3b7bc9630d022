"""A `Store` on an object store or a web server, through fsspec."""

import contextlib
import datetime
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import fsspec

from lazyds.errors import CacheError, SourceError
from lazyds.storage.file_systems import open_file_system
from lazyds.storage.retry import Interrupted, is_transient, retrying
from lazyds.storage.store import FileInfo, LocalStore, Store, Write
from lazyds.storage.urls import StorageOptions, is_url, options_for, redact

_CONCURRENT_REQUESTS = 32
T = TypeVar("T")


def open_store(location: str, options: StorageOptions = None) -> Store:
    """The store at a path or a URL, as `normalize` gives it."""
    return RemoteStore(location, options) if is_url(location) else LocalStore(location)


class RemoteStore:
    """Each request is retried. It keeps no connection, so that it survives a fork."""

    def __init__(self, url: str, options: StorageOptions = None) -> None:
        base, mark, query = url.partition("?") if url.startswith("http") else (url, "", "")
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
        return self._call(lambda fs: bytes(fs.cat_file(self._url(name))), name)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        pieces: dict[int, bytes] = {}

        def fetch_missing(fs: Any) -> None:
            missing = [index for index in range(len(ranges)) if index not in pieces]
            names, starts, stops = zip(*(ranges[index] for index in missing), strict=True)
            limit = {"batch_size": _CONCURRENT_REQUESTS} if fs.async_impl else {}
            urls = [self._url(name) for name in names]
            results = fs.cat_ranges(urls, list(starts), list(stops), on_error="return", **limit)
            failures = []
            for index, result in zip(missing, results, strict=True):
                name, start, stop = ranges[index]
                if isinstance(result, Exception):
                    gone = isinstance(result, FileNotFoundError)
                    failures.append(FileNotFoundError(2, "No such file", name) if gone else result)
                else:
                    # A server that ignores ranges sends the whole file.
                    pieces[index] = result[start:stop] if len(result) > stop - start else result
            if failures:
                raise failures[0]

        if ranges:
            self._call(fetch_missing, ranges[0][0])
        return [pieces[index] for index in range(len(ranges))]

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Write]:
        # An object appears only when its upload is complete, and one call is simple to retry.
        buffer = io.BytesIO()
        yield buffer.write
        self._call(lambda fs: fs.pipe_file(self._url(name), buffer.getvalue()), name)

    def create(self, name: str, content: bytes) -> bool:
        try:
            self._call(lambda fs: fs.pipe_file(self._url(name), content, mode="create"), name)
        except FileExistsError:
            # A retry finds the file there if only the first answer was lost.
            return self.read(name) == content
        return True

    def touch(self, name: str) -> None:
        self._call(lambda fs: fs.pipe_file(self._url(name), b""), name)

    def names(self) -> list[str]:
        return sorted(info["name"].rstrip("/").rpartition("/")[2] for info in self._list())

    def files(self, *, recursive: bool = True) -> dict[str, FileInfo]:
        found = {}
        for info in self._list():
            name = info["name"].rstrip("/").rpartition("/")[2]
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
        for each in [f"{name}/{inner}" for inner in self.child(name).files()] + [name]:
            with contextlib.suppress(FileNotFoundError):
                self._call(lambda fs, each=each: fs.rm_file(self._url(each)), each)  # type: ignore[misc]

    def sync(self) -> None:
        """An object is durable once its upload has been answered."""

    def free_bytes(self) -> None:
        return None

    def _url(self, name: str) -> str:
        return f"{self._base}/{name}{self._query}"

    def _list(self) -> list[dict[str, Any]]:
        def listing(fs: Any) -> list[dict[str, Any]]:
            own = fsspec.core.strip_protocol(self._base).rstrip("/")
            infos = fs.ls(self._base + self._query, detail=True)
            return [info for info in infos if info["name"].rstrip("/") != own]

        try:
            return self._call(listing, "")
        except FileNotFoundError:
            return []

    def _call(self, action: Callable[[Any], T], name: str) -> T:
        where = f"{self.location}/{name}"
        remedy = "Check the URL, the network, and the credentials in storage_options."

        def attempt() -> T:
            try:
                # fsspec keeps one client for each process. Listings must show others' work.
                options = {**self._options, "use_listings_cache": False}
                return action(open_file_system(self._base, options)[0])
            except FileExistsError:
                raise FileExistsError(where) from None
            except FileNotFoundError as error:
                raise FileNotFoundError(2, "No such file", error.filename or name) from None
            except ImportError as error:
                raise CacheError(
                    f"{self.location} needs a package that is not installed ({error}). lazyds's "
                    "`remote` extra has those for HTTP and S3."
                ) from None
            except Exception as error:
                # Neither the text nor the traceback is passed on: both may quote a signed URL.
                status = getattr(error, "status", None)
                cause = type(error).__name__ + (f", status {status}" if status else "")
                if is_transient(error):
                    raise Interrupted(cause) from None
                raise CacheError(f"A request for {where} failed ({cause}). {remedy}") from None

        try:
            return retrying(attempt, f"reach {where}", remedy)
        except SourceError as error:
            raise CacheError(str(error)) from None


def _modified(info: dict[str, Any]) -> float:
    """Each of fsspec's back ends has its own name for a file's time."""
    for field in ("LastModified", "last_modified", "mtime", "created"):
        if (value := info.get(field)) is not None:
            return value.timestamp() if isinstance(value, datetime.datetime) else float(value)
    return 0.0
