"""The names that users give to caches. A name is in no key, so it is kept beside the caches.

Each time that a name moves to other caches, `names/<name>-<digest>/` gains one small file. So a
name can come back to an earlier cache, and no published build changes.
"""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Iterable
from typing import NamedTuple

from lazyds.digests import digest_json
from lazyds.errors import CacheError
from lazyds.progress import log
from lazyds.storage.store import Store, write
from lazyds.storage.urls import is_http, slug

NAMES = "names"
_FOLDER = re.compile(r".+-[0-9a-f]{16}")
_FILE = re.compile(r"\d{20}-[0-9a-f]{8}\.json")


class Naming(NamedTuple):
    """One time that a name was given.

    Attributes:
        keys: Those of the caches that got it. A dataset may be several.
        path: Its file in the cache folder.
    """

    name: str
    keys: list[str]
    path: str


def check_name(name: object) -> None:
    if not (name is None or (isinstance(name, str) and name.strip())):
        raise ValueError(f"name must be some text, such as 'features', not {name!r}.")


def give_name(root: Store, name: str, keys: Iterable[str]) -> None:
    """Move a name to some caches. Nothing is written if they have it."""
    wanted = sorted(set(keys))
    # A web server takes no writes, and need not list its folders.
    if is_http(root.location):
        return
    try:
        latest = latest_naming(root, name)
        if latest and latest.keys == wanted:
            return
        # Another host's clock may be ahead of this one's.
        after = int(latest.path.rpartition("/")[2][:20]) if latest else 0
        file = f"{max(time.time_ns(), after + 1):020}-{uuid.uuid4().hex[:8]}.json"
        write(root.child(_folder(name)), file, json.dumps({"name": name, "keys": wanted}).encode())
    except (OSError, CacheError) as error:
        # A hit must work in a folder that is read-only.
        log(f"The name {name!r} could not be recorded in {root.location}: {error}")


def latest_naming(root: Store, name: str) -> Naming | None:
    folder = _folder(name)
    newest_first = reversed(_files(root, folder))
    return next(filter(None, (_read(root, path) for path in newest_first)), None)


def all_namings(root: Store) -> list[Naming]:
    """Every naming in a cache folder, oldest first."""
    folders = filter(_FOLDER.fullmatch, root.child(NAMES).names())
    paths = [path for folder in folders for path in _files(root, f"{NAMES}/{folder}")]
    paths.sort(key=lambda path: path.rpartition("/")[2])
    return [naming for path in paths if (naming := _read(root, path))]


def _folder(name: str) -> str:
    return f"{NAMES}/{slug(name)}-{digest_json(name)[:16]}"


def _files(root: Store, folder: str) -> list[str]:
    return [f"{folder}/{file}" for file in root.child(folder).names() if _FILE.fullmatch(file)]


def _read(root: Store, path: str) -> Naming | None:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        content = json.loads(root.read(path))
        return Naming(str(content["name"]), list(map(str, content["keys"])), path)
    return None
