"""Telling URLs from paths, and naming either without giving a credential away."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

# People leave a slash in a password unescaped. What follows a colon is a port if it is all digits.
_USER = re.compile(r"://(?:[^/?]*|[^/?@:\[]*:(?!\d+/)[^@]*)@")
# In an object store's key, `?` is a character like any other.
_QUERY = re.compile(r"(?i)(https?://[^?#]*)[?#].*")
# The parts of a signed query, which change from day to day while the file stays the same.
_SIGNATURE = re.compile(
    r"(?i)(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|awsaccesskeyid|policy"
    r"|key-pair-id|sig|se|st)=[^&]*"
)


def is_url(location: str) -> bool:
    """Whether a location, as `as_location` gives it, needs fsspec."""
    return re.match(r"[A-Za-z][\w+:.-]+://", location) is not None


def is_http(url: str) -> bool:
    """Whether a location is a plain HTTP or HTTPS URL."""
    return url.lower().startswith(("http://", "https://"))


def as_location(location: PathLike) -> str:
    """A URL as it is, or an absolute path: the process may change folder later."""
    text = os.fspath(location).removeprefix("file://")
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def redact(location: str) -> str:
    """A location fit for messages and attrs: no user, password or signed query."""
    if not is_url(location):
        return location
    # fsspec chains URLs, as in `zip://member::https://host/archive.zip`.
    links = re.split(r"::(?=\w+://)", location)
    return "::".join(_QUERY.sub(r"\1", _USER.sub("://", link)) for link in links)


def unsigned(url: str) -> str:
    """What says which file a URL means, and stays the same when its credentials are renewed."""
    return re.sub(r"://[^/?]*@", "://", _SIGNATURE.sub("", url))


def options_for(url: str, options: StorageOptions) -> dict[str, Any]:
    """The storage options for one URL, out of flat ones or ones nested by protocol."""
    from fsspec import available_protocols

    if options and set(options) <= set(available_protocols()):
        return dict(options.get(url.split("://", 1)[0], {}))
    return dict(options or {})


def own_options(url: str, options: StorageOptions) -> dict[str, Any]:
    """The options for a URL. fsspec itself shares them out among the parts of a chained one."""
    return dict(options or {}) if "::" in url and not is_http(url) else options_for(url, options)


def slug(name: str) -> str:
    """A user's name cut down to what is safe in a file name on any system."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("._-")[:60] or "data"
