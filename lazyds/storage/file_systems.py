"""fsspec's file systems, made so that neither a fork nor a silent server hangs a read."""

import os
import weakref
from collections.abc import Mapping
from typing import Any

# How long a web server may send nothing. S3's client has such a limit of its own.
SILENCE_SECONDS = 60.0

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

    if url.startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        client = {"timeout": timeout, **(options.get("client_kwargs") or {})}
        options = {**options, "client_kwargs": client}
    system, path = url_to_fs(url, **options)
    _in_use[id(system)] = system
    return system, path
