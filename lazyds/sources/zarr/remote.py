"""The files of a store on an object store or a web server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import xxhash

from lazyds.errors import MissingFileError
from lazyds.fetch.origins import explained, file_system, is_http, own_options
from lazyds.sources.zarr.files import Span, joined
from lazyds.storage.retry import retrying
from lazyds.storage.urls import StorageOptions, redact
from lazyds.threads import read_ahead

CONCURRENT_REQUESTS = 16
# What fsspec's file systems call that which changes with a file, the best first.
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
        if span is None:
            return self._call(name, lambda fs, path: bytes(fs.cat_file(path)))
        start, length = span
        stop = start + length or None
        content = self._call(name, lambda fs, path: bytes(fs.cat_file(path, start=start, end=stop)))
        # A server that ignores ranges sends the whole file.
        return content[start:stop] if content and len(content) > length else content

    def names(self, folder: str) -> list[str]:
        def listing(fs: Any, path: str) -> list[str]:
            inside = (each.rstrip("/") for each in fs.ls(path, detail=False))
            return sorted({each.rpartition("/")[2] for each in inside if each != path.rstrip("/")})

        return self._call(folder, listing) or []

    def states(self, names: Sequence[str], all_of: str | None = None) -> list[str]:
        def listing(fs: Any, path: str) -> dict[str, Any]:
            found = fs.find(path, detail=True).items()
            return {joined(all_of or "", at.removeprefix(path).strip("/")): i for at, i in found}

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
        return self._state(name, self._call(name, lambda fs, path: fs.info(path)))

    def _state(self, name: str, info: Mapping[str, Any] | None) -> str:
        if info is None or info["type"] == "directory":
            return ""
        facts = {key.lower(): value for key, value in info.items()}
        # A time on the web counts whole seconds, and so misses a write.
        for key in _VALIDATORS if is_http(self.url) else _VALIDATORS + _TIMES:
            if facts.get(key):
                return str(facts[key]).strip('"')
        return self.digest(name)

    def _call(self, name: str, action: Callable[[Any, str], T]) -> T | None:
        def attempt() -> T:
            with explained(self.url, self.options):
                options = {**own_options(self.url, self.options), "use_listings_cache": False}
                fs, base = file_system(self.url, options)
                # A query, such as a token for a whole container, ends every file's URL.
                base, mark, query = base.partition("?") if is_http(self.url) else (base, "", "")
                return action(fs, joined(base.rstrip("/"), name) + mark + query)

        remedy = "Check the URL, the network, and the credentials in storage_options."
        try:
            return retrying(attempt, f"read {self.label}/{name}", remedy)
        except MissingFileError:
            return None
