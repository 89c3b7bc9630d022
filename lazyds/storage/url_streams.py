"""Reading a URL as a stream from some offset, and what its server says of its version."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lazyds.errors import SourceError
from lazyds.storage.failures import StatusError, request_errors
from lazyds.storage.file_systems import fresh_file_system
from lazyds.storage.retry import Interrupted, retrying
from lazyds.storage.urls import StorageOptions, is_http, own_options, redact
from lazyds.storage.web import Answer, WebClient

# What fsspec's file systems call the properties that change with a file's content.
_VALIDATORS = (
    *("etag", "md5hash", "crc", "generation", "sha", "blob_id"),
    *("mtime", "lastmodified", "last_modified", "updated", "modify", "created"),
)


@dataclass(frozen=True)
class Response:
    """An open response.

    Attributes:
        start: The offset of its first byte, which is 0 if the server ignored the one asked for.
        size: The size of the whole file, if the server says.
        validators: What the server says about this version of the file, the best first.
        delimited: Whether a dropped connection can be told from the end of the file.
        ranged: False if a range was asked for, and the whole file is sent.
        read: Gives up to so many bytes, and none at the end.
    """

    start: int
    size: int | None
    validators: tuple[str, ...]
    delimited: bool
    ranged: bool
    read: Callable[[int], bytes]

    @property
    def version(self) -> str:
        return " ".join(self.validators)


@contextlib.contextmanager
def open_url(
    url: str, options: StorageOptions, start: int = 0, *, peek: bool = False
) -> Iterator[Response]:
    """Open a URL at `start`, or with `peek` only to learn its size and version."""
    # Errors of the caller's own, such as a full disk, are not the server's to answer for.
    with contextlib.ExitStack() as stack:
        with request_errors(url, options):
            opener = _open_http if is_http(url) else _open_fsspec
            body = opener(url, own_options(url, options), start, peek, stack)

        def read(size: int) -> bytes:
            with request_errors(url, options):
                return body.read(size)

        yield replace(body, read=read)


def peek_url(url: str, options: StorageOptions, remedy: str) -> Response:
    """What a server says of a file now, asked by the rules for retries. It is already closed."""

    def peek() -> Response:
        with open_url(url, options, peek=True) as response:
            return response

    return retrying(peek, f"reach {redact(url)}", remedy)


def web_validators(headers: Mapping[str, str]) -> tuple[str, ...]:
    """The headers that change with a file's content, the best first."""
    return tuple(headers[name] for name in ("ETag", "Last-Modified") if headers.get(name))


def _open_fsspec(
    url: str, options: dict[str, Any], start: int, peek: bool, stack: contextlib.ExitStack
) -> Response:
    system, path = fresh_file_system(url, options)

    def look_up() -> tuple[int | None, tuple[str, ...]]:
        system.invalidate_cache()
        info = {name.lower(): value for name, value in system.info(path).items()}
        if info["type"] == "directory":
            raise SourceError(
                f"{redact(url)} is a folder, which lazyds cannot download. Name its files with "
                "a pattern, such as .../*.tar."
            )
        return info.get("size"), tuple(str(info[name]) for name in _VALIDATORS if info.get(name))

    size, validators = look_up()
    handle = None if peek else stack.enter_context(system.open(path, "rb"))
    if handle and start and size and start < size and handle.seekable():
        handle.seek(start)
    else:
        start = 0

    def read(count: int) -> bytes:
        block: bytes = handle.read(count) if handle else b""
        # fsspec makes many requests for one file, and the file may be replaced between them.
        if not block and look_up() != (size, validators):
            raise Interrupted("the file changed during the download")
        return block

    return Response(start, size, validators, True, True, read)


def _open_http(
    url: str, options: dict[str, Any], start: int, peek: bool, stack: contextlib.ExitStack
) -> Response:
    client = WebClient(options)
    # Not HEAD, which a URL that was signed for GET refuses.
    span = "0-0" if peek else f"{start}-" if start else None

    def get() -> Answer:
        try:
            return stack.enter_context(client.get(url, span))
        except StatusError as error:
            if error.status != 416:
                raise
            return stack.enter_context(client.get(url))

    answer = get()
    headers = answer.body.headers
    if peek and "ETag" not in headers and headers.get("Last-Modified", "") == headers.get("Date"):
        # A second edit within this second would leave the same time.
        stack.close()
        time.sleep(1)
        answer = get()
        headers = answer.body.headers
    if answer.start > start:
        raise Interrupted("the server sent another range than was asked for")
    delimited = answer.body.chunked or answer.size is not None
    ranged = answer.is_partial or not span
    # Not `read`, which holds back what has arrived until a whole block is there.
    read = answer.body.read1
    return Response(answer.start, answer.size, web_validators(headers), delimited, ranged, read)
