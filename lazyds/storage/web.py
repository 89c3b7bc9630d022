"""GET over HTTP, with one set of rules for downloads and for reads by range.

urllib3 carries it. obstore is no faster on ranges of a megabyte, and hangs in a process that was
forked after its first use, as a `DataLoader`'s workers are. docs/benchmarks.md has the figures.
"""

import contextlib
import os
import re
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import urllib3

from lazyds.storage.failures import StatusError
from lazyds.storage.retry import Interrupted
from lazyds.storage.urls import is_http
from lazyds.storage.web_options import WebOptions

# The requests that one process has under way, and so the connections that it keeps to a server.
CONNECTIONS = 32
_MOST_REDIRECTS = 10
# Reading this much of an unwanted body is cheaper than a new connection.
_DRAINED_BYTES = 16 << 10

# A forked child makes its own, and never touches its parent's sockets or locks.
_managers: dict[tuple[object, ...], urllib3.PoolManager] = {}


class Answer(NamedTuple):
    """A server's answer that holds a file, or a part of one.

    Attributes:
        start: The offset of its first byte in the file.
        size: The size of the whole file, if the server says.
    """

    body: urllib3.BaseHTTPResponse
    start: int
    size: int | None

    @property
    def is_partial(self) -> bool:
        return self.body.status == 206


class WebClient:
    """Makes requests with some options, from any thread. Connections outlive it."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = WebOptions.of(options)
        # Reading the environment takes as long as a request does.
        self._routes: dict[tuple[str, str], urllib3.PoolManager] = {}

    @contextlib.contextmanager
    def get(self, url: str, span: str | None = None) -> Iterator[Answer]:
        """Ask once for a file, or for a range of it such as `0-99`. The caller retries."""
        origin = urlsplit(url)
        private = urllib3.HTTPHeaderDict(self.options.headers)
        if origin.username:
            private["Authorization"] = _basic(origin)
        if self.options.query:
            query = "&".join(filter(None, (origin.query, self.options.query)))
            url = origin._replace(query=query).geturl()
        # urllib3 could follow redirects itself, but would keep to the first URL's proxy, and
        # would drop the user's headers where a server sends its own clients on to HTTPS.
        for _ in range(1 + _MOST_REDIRECTS):
            parts = urlsplit(url)
            headers = urllib3.HTTPHeaderDict({"User-Agent": "lazyds"})
            if is_same_server(origin, parts):
                headers.update(private)
            if span:
                # Offsets in a compressed answer would not be the file's.
                headers.update({"Range": f"bytes={span}", "Accept-Encoding": "identity"})
            with self._sending(parts, headers) as body:
                if body.status in (200, 206):
                    yield _answer(body)
                    return
                if body.status < 300:
                    raise Interrupted(f"the server answered {body.status} and sent no file")
            location = body.get_redirect_location()
            # Python reads headers as Latin-1, so this gives back the bytes that the server sent.
            if not location or not is_http(url := urljoin(url, _quoted(location, "latin-1"))):
                break
        raise StatusError(body.status, body.headers)

    def read(self, url: str) -> bytes:
        """A whole file of a store. Some servers keep those compressed, and send them so unasked."""
        with self.get(url) as answer:
            return answer.body.read(decode_content=True)

    @contextlib.contextmanager
    def _sending(
        self, url: SplitResult, headers: Mapping[str, str]
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        host = url.netloc.rpartition("@")[2]
        if (url.scheme, host) not in self._routes:
            self._routes[url.scheme, host] = _manager(url.scheme, host, self.options)
        body = self._routes[url.scheme, host].urlopen(
            "GET",
            f"{url.scheme}://{host}" + _quoted(url.path + (url.query and f"?{url.query}")),
            headers=headers,
            timeout=self.options.silence,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
        try:
            yield body
            if body.length_remaining is not None and body.length_remaining <= _DRAINED_BYTES:
                body.drain_conn()
        finally:
            # A body that was read to its end has already given its connection back.
            body.close()
            body.release_conn()


def is_same_server(origin: SplitResult, other: SplitResult) -> bool:
    """Whether what was meant for one URL may go to another. It never leaves HTTPS for HTTP."""
    same = (other.hostname, other.port) == (origin.hostname, origin.port)
    return same and other.scheme >= origin.scheme


def _answer(body: urllib3.BaseHTTPResponse) -> Answer:
    if body.status == 200:
        return Answer(body, 0, body.length_remaining)
    span = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", body.headers.get("Content-Range", ""))
    if not span:
        raise Interrupted("the server sent another range than was asked for")
    return Answer(body, int(span[1]), int(span[2]) if span[2] else None)


def _quoted(text: str, encoding: str = "utf-8") -> str:
    """Part of a URL with what is not allowed in one escaped, and its escapes as they were."""
    return quote(text, safe="%/:?#=&~+!$,;'@()*[]", encoding=encoding)


def _basic(url: SplitResult) -> str:
    login = unquote(f"{url.username}:{url.password or ''}", "latin-1")
    return urllib3.make_headers(basic_auth=login)["authorization"]


def _manager(scheme: str, host: str, options: WebOptions) -> urllib3.PoolManager:
    """This process's connections by the way that leads to a host."""
    proxy = options.proxy
    if not proxy and not urllib.request.proxy_bypass(host):
        proxy = urllib.request.getproxies().get(scheme)
    tls = options.tls if "https" in (scheme, (proxy or "")[:5]) else None
    trusted = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    key = os.getpid(), proxy, options.proxy_login, tls, trusted
    if key in _managers:
        return _managers[key]
    settings: dict[str, Any] = {"maxsize": 2 * CONNECTIONS}
    if tls is False:
        settings["cert_reqs"] = ssl.CERT_NONE
    elif tls:
        # One context for all connections, since loading the authorities takes long.
        settings["ssl_context"] = ssl.create_default_context() if tls is True else tls
    if not proxy:
        return _managers.setdefault(key, urllib3.PoolManager(**settings))
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    login = _basic(parts) if parts.username else options.proxy_login
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    headers = {"Proxy-Authorization": login} if login else None
    return _managers.setdefault(
        key, urllib3.ProxyManager(address, proxy_headers=headers, **settings)
    )
