"""Reading a URL from some offset: HTTP with the standard library, and the rest with fsspec."""

import base64
import contextlib
import http.client
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from lazyds.errors import LazydsError, MissingFileError, SourceError
from lazyds.storage.file_systems import open_file_system
from lazyds.storage.retry import Interrupted, is_transient
from lazyds.storage.urls import StorageOptions, options_for, redact

TIMEOUT_SECONDS = 60.0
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
        version: What the server says about this version of the file. Empty if that is nothing.
        delimited: Whether a dropped connection can be told from the end of the file.
        read: Gives up to so many bytes, and none at the end.
    """

    start: int
    size: int | None
    version: str
    delimited: bool
    read: Callable[[int], bytes]


def is_http(url: str) -> bool:
    """Whether a location is a plain HTTP or HTTPS URL."""
    return url.lower().startswith(("http://", "https://"))


@contextlib.contextmanager
def open_url(
    url: str, options: StorageOptions, start: int = 0, *, peek: bool = False
) -> Iterator[Response]:
    """Open a URL at `start`, or with `peek` only to learn its size and version."""
    # Errors of the caller's own, such as a full disk, are not the server's to answer for.
    with contextlib.ExitStack() as stack:
        with explained(url, options):
            opener = _open_http if is_http(url) else _open_fsspec
            body = opener(url, own_options(url, options), start, peek, stack)

        def read(size: int) -> bytes:
            with explained(url, options):
                return body.read(size)

        yield Response(body.start, body.size, body.version, body.delimited, read)


def own_options(url: str, options: StorageOptions) -> dict[str, Any]:
    """The options for a URL. fsspec itself shares them out among the parts of a chained one."""
    return dict(options or {}) if "::" in url and not is_http(url) else options_for(url, options)


def file_system(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The fsspec file system and path for a URL. It has forgotten any earlier listing."""
    system, path = open_file_system(url, options)
    system.invalidate_cache()
    return system, path


def _open_fsspec(
    url: str, options: dict[str, Any], start: int, peek: bool, stack: contextlib.ExitStack
) -> Response:
    system, path = file_system(url, options)

    def describe() -> tuple[int | None, str]:
        system.invalidate_cache()
        info = {name.lower(): value for name, value in system.info(path).items()}
        if info["type"] == "directory":
            raise SourceError(
                f"{redact(url)} is a folder, which lazyds cannot download. Name its files with "
                "a pattern, such as .../*.tar."
            )
        found = [str(info[name]) for name in _VALIDATORS if info.get(name)]
        return info.get("size"), " ".join(found)

    size, version = describe()
    handle = None if peek else stack.enter_context(system.open(path, "rb"))
    if handle and start and size and start < size and handle.seekable():
        handle.seek(start)
    else:
        start = 0

    def read(count: int) -> bytes:
        block: bytes = handle.read(count) if handle else b""
        # fsspec makes many requests for one file, and the file may be replaced between them.
        if not block and describe() != (size, version):
            raise Interrupted("the file changed during the download")
        return block

    return Response(start, size, version, True, read)


def _open_http(
    url: str, options: dict[str, Any], start: int, peek: bool, stack: contextlib.ExitStack
) -> Response:
    def get() -> Any:
        try:
            # Not HEAD, which a URL that was signed for GET refuses.
            return _get(url, options, "0-0" if peek else f"{start}-" if start else None)
        except urllib.error.HTTPError as error:
            if error.code != 416:
                raise
            error.close()
            return _get(url, options, None)

    response = get()
    headers = response.headers
    if peek and "ETag" not in headers and headers.get("Last-Modified", "") == headers["Date"]:
        # A second edit within this second would leave the same time.
        response.close()
        time.sleep(1)
        response = get()
        headers = response.headers
    stack.enter_context(response)
    chunked = "chunked" in headers.get("Transfer-Encoding", "").lower()
    first, size = 0, None if chunked else headers["Content-Length"]
    if response.status == 206:
        span = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", headers.get("Content-Range", ""))
        if not span or int(span[1]) > start:
            raise Interrupted("the server sent another range than was asked for")
        first, size = int(span[1]), span[2]
    elif response.status != 200:
        raise Interrupted(f"the server answered {response.status} and sent no file")
    version = " ".join(headers[name] for name in ("ETag", "Last-Modified") if headers[name])
    # Not `read`, which holds back what has arrived until a whole block is there.
    return Response(first, size and int(size), version, chunked or size is not None, response.read1)


def _get(url: str, options: Mapping[str, Any], span: str | None) -> Any:
    parts = urlsplit(url)
    # These are the two places in which fsspec takes headers.
    private = {**options.get("client_kwargs", {}).get("headers", {}), **options.get("headers", {})}
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        private["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
    tail = parts._replace(scheme="", netloc="", fragment="").geturl()
    request = urllib.request.Request(
        f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        + quote(tail, safe="%/:?=&~+!$,;'@()*[]"),
        headers={"User-Agent": "lazyds"} | ({"Range": f"bytes={span}"} if span else {}),
    )
    for name, value in private.items():
        request.add_unredirected_header(name, value)
    opener = urllib.request.build_opener(_Redirects(parts, private))
    return opener.open(request, timeout=TIMEOUT_SECONDS)


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Passes the user's headers on to the server that they were meant for, and to no other."""

    def __init__(self, origin: SplitResult, private: Mapping[str, str]) -> None:
        self.origin, self.private = origin, private

    def redirect_request(
        self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request | None:
        request = super().redirect_request(req, fp, code, msg, headers, newurl)
        if request is None or not is_http(newurl):
            return None
        old, new = self.origin, urlsplit(newurl)
        if (new.hostname, new.port) == (old.hostname, old.port) and new.scheme >= old.scheme:
            for name, value in self.private.items():
                request.add_unredirected_header(name, value)
        return request


@contextlib.contextmanager
def explained(url: str, options: StorageOptions) -> Iterator[None]:
    """Turn a client's errors into `Interrupted` or a `LazydsError`, free of credentials."""
    try:
        yield
    except (LazydsError, Interrupted):
        raise
    except Exception as error:
        # Not chained: a traceback would show the original, and the URL in it.
        raise _translate(error, url, options) from None


def _translate(error: BaseException, url: str, options: StorageOptions) -> Exception:
    label, status = redact(url), None
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        status = error.code
        cause = f"the server answered {status} {http.client.responses.get(status, '')}".strip()
    else:
        if isinstance(error, urllib.error.URLError) and isinstance(error.reason, OSError):
            error = error.reason
        # The HTTP client's own errors quote the request, which a redirect may have signed.
        quotable = isinstance(error, OSError | ImportError) or not is_http(url)
        cause = _scrub(str(error) if quotable else "", url, options) or type(error).__name__
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return MissingFileError(f"{label} does not exist on the server. Check the URL.")
    if status in (401, 403) or isinstance(error, PermissionError):
        remedy = "Check the credentials in storage_options, and that the link has not expired."
    elif isinstance(error, ImportError):
        remedy = "Install what fsspec needs for it. The 'remote' extra covers S3 and HTTP patterns."
    elif isinstance(error, ssl.SSLCertVerificationError):
        remedy = "If the server is right, name the certificate of its authority in SSL_CERT_FILE."
    elif _may_pass(error, status):
        return Interrupted(cause)
    else:
        remedy = "Check the URL and storage_options."
    return SourceError(f"Cannot read {label}: {cause.rstrip('.')}. {remedy}")


def _may_pass(error: BaseException, status: int | None) -> bool:
    if status:
        return status in (408, 425, 429) or status >= 500
    return is_transient(error) and not isinstance(error, http.client.InvalidURL)


def _scrub(text: str, url: str, options: StorageOptions) -> str:
    def strings(value: object) -> list[str]:
        if isinstance(value, Mapping):
            return [each for inner in value.values() for each in strings(inner)]
        return [value] if isinstance(value, str) else []

    login = re.findall(r"://([^/:]*):?([^/]*)@", url)
    secrets = [*strings(options), *(each for pair in login for each in pair), url.partition("?")[2]]
    for secret in sorted(filter(None, {*secrets, *map(unquote, secrets)}), key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)
