"""fsspec's file systems, made so that neither a fork nor a silent server hangs a read."""

import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from lazyds.storage.urls import is_http
from lazyds.storage.web import CONNECTIONS, is_same_server
from lazyds.storage.web_options import WebOptions

_in_use: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_inherited: list[list[Any]] = []

if hasattr(os, "register_at_fork"):
    # A child must never collect its parent's file systems. Closing their sockets would take them
    # out of the epoll set that both share, and the parent would not hear its next answer.
    os.register_at_fork(
        before=lambda: _inherited.append([each() for each in _in_use.valuerefs()]),
        after_in_parent=_inherited.pop,
    )


def open_file_system(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The file system for a URL, and the path in it."""
    from fsspec import url_to_fs

    if is_http(url):
        options = _for_aiohttp(url, options)
    elif url.startswith(("s3://", "s3a://")):
        # botocore would keep to 10 connections.
        config = {"max_pool_connections": CONNECTIONS, **(options.get("config_kwargs") or {})}
        options = {**options, "config_kwargs": config}
    system, path = url_to_fs(url, **options)
    _in_use[id(system)] = system
    return system, path


def fresh_file_system(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """`open_file_system`, with any earlier listing forgotten."""
    system, path = open_file_system(url, options)
    system.invalidate_cache()
    return system, path


def _for_aiohttp(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Hold fsspec's HTTP client, which lists folders, to the rules of `WebClient`."""
    from aiohttp import ClientTimeout

    web, own = WebOptions.of(options), options.get("client_kwargs") or {}
    timeout = ClientTimeout(sock_connect=web.silence, sock_read=web.silence)
    session = {"timeout": timeout, "trust_env": True, **own}
    if web.headers and "get_client" not in options:
        parts = urlsplit(url)
        guard = _HeaderGuard(f"{parts.scheme}://{parts.netloc}", tuple(web.headers))
        session["middlewares"] = (guard, *own.get("middlewares", ()))
    return {**options, "client_kwargs": session}


@dataclass(frozen=True)
class _HeaderGuard:
    """Middleware that keeps the user's headers from a server that a redirect leads to."""

    origin: str
    names: tuple[str, ...]

    async def __call__(self, request: Any, send: Any) -> Any:
        if not is_same_server(urlsplit(self.origin), urlsplit(str(request.url))):
            for name in self.names:
                request.headers.popall(name, None)
        return await send(request)
