"""Work that is kept between a source and its cache: downloads, unpacked files, indexes.

Each piece is a folder `stages/<kind>/<name>-<id>/` in the cache folder, where the id is a digest
of all that the piece depends on. `prune` knows a stage by that name and by its marker file.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from lazyds.digests import digest_json
from lazyds.errors import CacheError
from lazyds.files.lease import lease
from lazyds.files.store import TEMPORARY_SUFFIX, LocalStore, write
from lazyds.files.urls import slug

STAGES = "stages"
MARKER = ".lazyds"
_VALUE = "value.json"
T = TypeVar("T")


def stage_folder(root: Path, kind: str, name: str, key: object) -> LocalStore:
    """Where the stage for a JSON `key` belongs. The folder may not exist."""
    return LocalStore(str(root / STAGES / kind / f"{slug(name)}-{digest_json(key)}"))


@contextlib.contextmanager
def working_in(folder: LocalStore, work: str) -> Iterator[None]:
    """Make a stage's folder and hold its lease. A folder that cannot be written is explained."""
    with contextlib.ExitStack() as stack:
        try:
            folder.touch(MARKER)
            stack.enter_context(lease(folder, work))
        except OSError as error:
            raise unwritable(folder.location, error) from error
        yield


def unwritable(location: str, error: OSError) -> CacheError:
    """The error for a cache folder that is read-only or full."""
    return CacheError(
        f"Cannot write to {location}: {error.strerror or error}. Free some space (see `lazyds "
        "prune`), or name another folder with cache_dir= or LAZYDS_CACHE."
    )


def staged(root: Path, kind: str, name: str, key: object, build: Callable[[Path], object]) -> Path:
    """A folder of files made once for `key`. `build` fills a private one, which is then renamed."""
    folder = stage_folder(root, kind, name, key)
    done = Path(folder.path("data"))
    if done.is_dir():
        return done
    with working_in(folder, f"making the {kind} of {name}"):
        if done.is_dir():
            return done
        for debris in folder.names():
            if debris.endswith(TEMPORARY_SUFFIX):
                folder.remove(debris)
        draft = Path(folder.path(uuid.uuid4().hex[:12] + TEMPORARY_SUFFIX))
        try:
            draft.mkdir()
            build(draft)
            for path in draft.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            draft.rename(done)
        except OSError as error:
            if type(error).__module__ != "builtins":
                raise
            if not done.is_dir():
                raise unwritable(folder.location, error) from error
        finally:
            folder.remove(draft.name)
    return done


def recall(root: Path, kind: str, name: str, key: object) -> Any:
    """What `remembered` holds for `key`, or `None`."""
    try:
        return json.loads(stage_folder(root, kind, name, key).read(_VALUE))
    except (OSError, ValueError):
        return None


def remembered(root: Path, kind: str, name: str, key: object, compute: Callable[[], T]) -> T:
    """A JSON value computed once for `key`. In a read-only folder it is computed each time."""
    value = recall(root, kind, name, key)
    if value is None:
        folder = stage_folder(root, kind, name, key)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(CacheError):
                stack.enter_context(working_in(folder, f"finding the {kind} of {name}"))
            value = recall(root, kind, name, key)
            if value is None:
                value = compute()
                with contextlib.suppress(OSError):
                    write(folder, _VALUE, json.dumps(value).encode())
    return cast(T, value)
