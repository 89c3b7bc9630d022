"""What tells the versions of an object in an object store apart."""

import posixpath
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lazyds.digests import digest_json
from lazyds.fingerprint.code import state_of
from lazyds.fingerprint.hashing import UnidentifiedError
from lazyds.storage.urls import redact

_REQUESTS = 32
# A listing gives a thousand objects for the price of a few requests.
_LISTED_FOR_EACH_ASKED = 200


def blocking(fs: Any) -> Any:
    """The same fsspec file system for this thread to call, with no memory of its listings."""
    if "sync_fs" in state_of(fs):
        return blocking(fs.sync_fs)
    options = {**fs.storage_options, "asynchronous": False, "use_listings_cache": False}
    return type(fs)(*fs.storage_args, **options)


def version_in(path: str, info: Mapping[str, Any]) -> tuple[int, str] | None:
    """An object's size and digest, if its info has an ETag. A weak one may outlast a change."""
    etag = next(
        (str(value) for name, value in info.items() if name.lower() == "etag" and value), ""
    )
    if not etag or etag.startswith("W/"):
        return None
    # A web server's ETag is a size and a time, which other files may have too.
    return info["size"] or 0, digest_json([path, info["size"], etag.strip('"')])


def object_versions(fs: Any, paths: Collection[str], among: int) -> dict[str, tuple[int, str]]:
    """The size and a digest of each of some objects that exists. Their folder has `among` or fewer.

    Raises:
        UnidentifiedError: The store cannot be asked, or does not say.
    """
    if not paths:
        return {}
    where = redact(fs.unstrip_protocol(min(paths)))
    # One that wraps another may answer from an old copy, or from files that it only refers to.
    if "fs" in state_of(fs) or "fss" in state_of(fs):
        raise UnidentifiedError(f"{where}, read through a {type(fs).__name__}", is_data=True)
    try:
        infos = _infos(fs, paths, among)
    except Exception as error:
        what = f"{where}, whose ETag could not be had ({type(error).__name__})"
        raise UnidentifiedError(what, is_data=True) from None
    versions = {}
    for path, info in infos.items():
        if fs.protocol == "memory":
            versions[path] = info["size"], digest_json(fs.cat_file(path).hex())
        elif version := version_in(path, info):
            versions[path] = version
        else:
            raise UnidentifiedError(f"{where}, whose server gives no ETag", is_data=True)
    return versions


def _infos(fs: Any, paths: Collection[str], among: int) -> dict[str, Any]:
    def info(path: str) -> Any:
        try:
            return fs.info(path)
        except FileNotFoundError:
            return None

    # Web servers' paths are URLs, and their listings are only pages with links.
    if len(paths) > 1 and len(paths) * _LISTED_FOR_EACH_ASKED > among and "://" not in min(paths):
        try:
            listed = fs.find(posixpath.commonpath(list(paths)), detail=True)
            if found := {path: listed[path] for path in paths if path in listed}:
                return found
        except PermissionError:
            pass
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return {path: each for path, each in zip(paths, pool.map(info, paths), strict=True) if each}
