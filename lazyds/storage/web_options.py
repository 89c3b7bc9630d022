"""What `storage_options` say about HTTP. They are spelt as for fsspec's client, aiohttp."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlencode

# How long a server may send nothing. S3's client has such a limit of its own.
SILENCE_SECONDS = 60.0
# These hold aiohttp's own objects, or change how it works.
_AIOHTTP_ONLY = {"get_client", "connector", "middlewares", "trace_configs", "cookie_jar"}
_AIOHTTP_ONLY |= {"request_class", "proxy_headers", "server_hostname", "fingerprint"}


@dataclass(frozen=True, repr=False)
class WebOptions:
    """The options of a URL that bear on HTTP. The rest may be meant for an object store.

    Attributes:
        headers: For the URL's own server and no other. They include a login and cookies.
        query: To add to each URL.
        proxy: The proxy to use, whatever the environment says.
        proxy_login: Its `Proxy-Authorization` header.
        tls: A context of the user's own, or whether to check certificates.
        silence: How many seconds a server may send nothing.
        needs_aiohttp: Whether some option can be honoured only by fsspec's own client.
    """

    headers: Mapping[str, str]
    query: str
    proxy: str | None
    proxy_login: str | None
    tls: ssl.SSLContext | bool
    silence: float
    needs_aiohttp: bool

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        # fsspec takes options for a whole session, and others for each request.
        session = options.get("client_kwargs") or {}
        both = {**session, **options}

        def joined(name: str) -> dict[str, Any]:
            return dict(session.get(name) or {}) | dict(options.get(name) or {})

        headers = joined("headers")
        if cookies := joined("cookies"):
            headers["Cookie"] = "; ".join(
                f"{n}={getattr(v, 'value', v)}" for n, v in cookies.items()
            )
        if login := _login(both.get("auth")):
            headers["Authorization"] = login
        tls = both.get("ssl", both.get("ssl_context", both.get("verify_ssl")))
        params, timeout = both.get("params") or "", both.get("timeout")
        limits = (getattr(timeout, "sock_read", None), getattr(timeout, "total", timeout))
        return cls(
            headers,
            params if isinstance(params, str) else urlencode(params, doseq=True),
            str(both["proxy"]) if both.get("proxy") else None,
            _login(both.get("proxy_auth")),
            tls if isinstance(tls, ssl.SSLContext | bool) else True,
            next((n for n in limits if n and isinstance(n, int | float)), SILENCE_SECONDS),
            not (_AIOHTTP_ONLY.isdisjoint(both) and isinstance(tls, ssl.SSLContext | bool | None)),
        )


def _login(auth: Any) -> str | None:
    """The header for an `aiohttp.BasicAuth`. Any other `auth` is another file system's."""
    return auth.encode() if hasattr(auth, "login") else None
