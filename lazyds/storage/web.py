"""GET over HTTP, with one set of rules for downloads and for reads by range.

urllib3 carries it. obstore is no faster, and hangs in a process that was forked after its first
use, as a `DataLoader`'s workers are. docs/benchmarks.md has the figures.
"""

import contextlib
import functools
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

# The requests that one read has under way.
CONNECTIONS = 32
_MOST_REDIRECTS = 10
# Reading this much of an unwanted body is cheaper than a new connection.
_DRAINED_BYTES = 16 << 10

# A forked child makes its own, and never touches its parent's sockets or locks.
_routes: "dict[tuple[object, ...], Route]" = {}


class Route:
    """One process's connections through one proxy, or none, with one set of trusted authorities."""

    def __init__(
        self, proxy: str | None, login: str | None, tls: ssl.SSLContext | bool | None
    ) -> None:
        self.proxy = proxy
        self.tls_settings: dict[str, Any] = {}
        if tls is False:
            self.tls_settings["cert_reqs"] = ssl.CERT_NONE
        elif tls:
            # One context for all connections, since loading the authorities takes long.
            self.tls_settings["ssl_context"] = ssl.create_default_context() if tls is True else tls
        settings: dict[str, Any] = {**self.tls_settings, "maxsize": 2 * CONNECTIONS}
        self.manager = urllib3.PoolManager(**settings)
        if proxy:
            parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
            if login := _basic(parts) if parts.username else login:
                settings["proxy_headers"] = {"Proxy-Authorization": login}
            self.manager = urllib3.ProxyManager(f"{parts.scheme}://{_host(parts)}", **settings)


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

    @contextlib.contextmanager
    def get(self, url: str, span: str | None = None) -> Iterator[Answer]:
        """Ask once for a file, or for a range of it such as `0-99`. The caller retries."""
        parts = origin = self.with_query(urlsplit(url))
        # urllib3 could follow redirects itself, but would keep to the first URL's proxy, and
        # would drop the user's headers where a server sends its own clients on to HTTPS.
        for _ in range(1 + _MOST_REDIRECTS):
            headers = self.headers(origin, parts, span)
            with self._sending(parts, headers) as body:
                if body.status in (200, 206):
                    yield answer_of(body)
                    return
                if body.status < 300:
                    raise Interrupted(f"the server answered {body.status} and sent no file")
            location = body.get_redirect_location()
            # Python reads headers as Latin-1, so this gives back the bytes that the server sent.
            url = urljoin(parts.geturl(), _quoted(location or "", "latin-1"))
            if not (location and is_http(url)):
                break
            parts = urlsplit(url)
        raise StatusError(body.status, body.headers)

    def read(self, url: str) -> bytes:
        """A whole file of a store. Some servers keep those compressed, and send them so unasked."""
        with self.get(url) as answer:
            return answer.body.read(decode_content=True)

    def with_query(self, url: SplitResult) -> SplitResult:
        """A URL of the user's, with the query that the options add."""
        return url._replace(query="&".join(filter(None, (url.query, self.options.query))))

    def headers(self, origin: SplitResult, url: SplitResult, span: str | None) -> Mapping[str, str]:
        """The headers for `url`, to which a request for `origin` has led."""
        headers = urllib3.HTTPHeaderDict({"User-Agent": "lazyds"})
        if is_same_server(origin, url):
            headers.update(self.options.headers)
            if origin.username:
                headers["Authorization"] = _basic(origin)
        if span:
            # Offsets in a compressed answer would not be the file's.
            headers.update({"Range": f"bytes={span}", "Accept-Encoding": "identity"})
        return headers

    def route(self, url: SplitResult) -> Route:
        """The way to a URL's server, as the options and the environment have it now."""
        scheme, options = url.scheme, self.options
        names = f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "no_proxy", "NO_PROXY"
        proxy = options.proxy or _proxy(scheme, _host(url), tuple(map(os.environ.get, names)))
        tls = options.tls if "https" in (scheme, (proxy or "")[:5]) else None
        trusted = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        key = os.getpid(), proxy, options.proxy_login, tls, trusted
        return _routes.get(key) or _routes.setdefault(key, Route(proxy, options.proxy_login, tls))

    @contextlib.contextmanager
    def _sending(
        self, url: SplitResult, headers: Mapping[str, str]
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        body = self.route(url).manager.urlopen(
            "GET",
            f"{url.scheme}://{_host(url)}{target_of(url)}",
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


def answer_of(body: urllib3.BaseHTTPResponse) -> Answer:
    if body.status == 200:
        return Answer(body, 0, body.length_remaining)
    span = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", body.headers.get("Content-Range", ""))
    if not span:
        raise Interrupted("the server sent another range than was asked for")
    return Answer(body, int(span[1]), int(span[2]) if span[2] else None)


def target_of(url: SplitResult) -> str:
    """What a request names: the path and the query."""
    return _quoted((url.path or "/") + (url.query and f"?{url.query}"))


def _host(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def _quoted(text: str, encoding: str = "utf-8") -> str:
    """Part of a URL with what is not allowed in one escaped, and its escapes as they were."""
    return quote(text, safe="%/:?#=&~+!$,;'@()*[]", encoding=encoding)


def _basic(url: SplitResult) -> str:
    login = unquote(f"{url.username}:{url.password or ''}", "latin-1")
    return urllib3.make_headers(basic_auth=login)["authorization"]


@functools.lru_cache
def _proxy(scheme: str, host: str, variables: object) -> str | None:
    """The system's proxy for a host. Finding it costs more than a request, so it is remembered."""
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
