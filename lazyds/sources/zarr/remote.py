"""The files of a store on an object store or a web server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import xxhash

from lazyds.errors import MissingFileError, SourceError
from lazyds.sources.zarr.files import Span, join_path
from lazyds.storage.failures import StatusError, request_errors
from lazyds.storage.file_systems import fresh_file_system
from lazyds.storage.range_requests import RangeRequests, RangesIgnoredError, Request, web_client
from lazyds.storage.retry import retrying
from lazyds.storage.urls import StorageOptions, is_http, own_options, redact
from lazyds.storage.web import WebClient
from lazyds.threads import read_ahead

CONCURRENT_REQUESTS = 16
# The entries of fsspec's `info` that change whenever a file does, the best first.
_VALIDATORS = ("etag", "md5hash", "content-md5", "sha", "blob_id", "crc", "generation")
_TIMES = ("mtime", "lastmodified", "last_modified", "last-modified", "updated", "modify", "created")
T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class RemoteFiles:
    """Each request is retried. It keeps no connection, so that it survives a fork."""

    url: str
    options: StorageOptions
    is_remote = True

    @property
    def label(self) -> str:
        return redact(self.url).rstrip("/")

    def read(self, name: str, span: Span | None = None) -> bytes | None:
        start, length = span or (0, 0)
        stop = start + length or None

        def from_web(client: WebClient, url: str) -> bytes:
            if not span:
                return client.read(url)
            if start < 0:
                return _tail(client, url, -start)[:length]
            request = Request(url, start, start + length)
            try:
                return RangeRequests(url, own_options(url, self.options), [request]).attempt()[0]
            except RangesIgnoredError as error:
                raise SourceError(str(error)) from None

        def from_fsspec(fs: Any, path: str) -> bytes:
            if not span:
                return bytes(fs.cat_file(path))
            unbuffered = {} if fs.async_impl else {"cache_type": "none"}
            content = bytes(fs.cat_file(path, start=start, end=stop, **unbuffered))
            # A server that ignores ranges sends the whole file.
            return content[start:stop] if len(content) > length else content

        return self._call(name, from_fsspec, from_web)

    def names(self, folder: str) -> list[str]:
        def listing(fs: Any, path: str) -> list[str]:
            inside = (each.rstrip("/") for each in fs.ls(path, detail=False))
            names = {each.rpartition("/")[2] for each in inside if each != path.rstrip("/")}
            return sorted(map(unquote, names) if is_http(self.url) else names)

        return self._call(folder, listing) or []

    def states(self, names: Sequence[str], all_of: str | None = None) -> list[str]:
        def listing(fs: Any, path: str) -> dict[str, Any]:
            found = fs.find(path, detail=True).items()
            return {join_path(all_of or "", at.removeprefix(path).strip("/")): i for at, i in found}

        # One request lists a thousand files. A web server's listing says nothing of their states.
        if all_of is not None and len(names) > CONCURRENT_REQUESTS and not is_http(self.url):
            infos = self._call(all_of, listing) or {}
            return [self._state(name, infos.get(name)) for name in names]
        jobs = (partial(self._ask_state, name) for name in names)
        threads = CONCURRENT_REQUESTS if len(names) > 1 else 0
        return list(read_ahead(jobs, threads, 2 * threads))

    def digest(self, name: str) -> str:
        return xxhash.xxh3_128_hexdigest(self.read(name) or b"")

    def _ask_state(self, name: str) -> str:
        return self._state(name, self._call(name, lambda fs, path: fs.info(path), _web_info))

    def _state(self, name: str, info: Mapping[str, Any] | None) -> str:
        if info is None or info["type"] == "directory":
            return ""
        facts = {key.lower(): value for key, value in info.items()}
        # A time on the web counts whole seconds, and so misses a write.
        for key in _VALIDATORS if is_http(self.url) else _VALIDATORS + _TIMES:
            if facts.get(key):
                return str(facts[key]).strip('"')
        return self.digest(name)

    def _call(
        self,
        name: str,
        action: Callable[[Any, str], T],
        on_web: Callable[[WebClient, str], T] | None = None,
    ) -> T | None:
        """`action` on fsspec's file system, or `on_web` where lazyds's own client serves."""

        def attempt() -> T:
            with request_errors(self.url, self.options):
                options = {**own_options(self.url, self.options), "use_listings_cache": False}
                if on_web and (client := web_client(self.url, options)):
                    return on_web(client, _inside(self.url, name))
                fs, base = fresh_file_system(self.url, options)
                return action(fs, _inside(base, name))

        remedy = "Check the URL, the network, and the credentials in storage_options."
        try:
            return retrying(attempt, f"read {self.label}/{name}", remedy)
        except MissingFileError:
            return None


def _inside(base: str, name: str) -> str:
    if not is_http(base):
        return join_path(base.rstrip("/"), name)
    # A query, such as a token for a whole container, ends every file's URL.
    base, mark, query = base.partition("?")
    return join_path(base.rstrip("/"), quote(name)) + mark + query


def _tail(client: WebClient, url: str, size: int) -> bytes:
    """The last bytes of a file."""
    with client.get(url, f"-{size}") as answer:
        return answer.body.read()[-size:]


def _web_info(client: WebClient, url: str) -> dict[str, Any]:
    """What fsspec's `info` would say. Not by HEAD, which a URL that was signed for GET refuses."""
    try:
        with client.get(url, "0-0") as answer:
            return {"type": "file", "etag": answer.body.headers.get("ETag")}
    except StatusError as error:
        if error.status != 416:
            raise
        return {"type": "file"}
