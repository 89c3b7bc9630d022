"""Work that is kept between a source and its cache: downloads, unpacked files, indexes.

Each piece is a folder `stages/<kind>/<name>-<id>/` in the cache folder, where the id is a digest
of all that the piece depends on. `prune` knows a stage by that name and by its marker file.

Files are written in a private draft, which is then renamed to a digest of its content. So no
reader's file is ever replaced by an equal one, and makers that race all end up with one copy.
"""

import contextlib
import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from lazyds.digests import digest_json
from lazyds.errors import CacheError, LazydsError
from lazyds.progress import log
from lazyds.storage.checksums import SHA256, hash_file
from lazyds.storage.lease import lease
from lazyds.storage.local import LocalFile
from lazyds.storage.store import (
    TEMPORARY_SUFFIX,
    LocalStore,
    Store,
    sync_file,
    temporary_name,
    write,
)
from lazyds.storage.urls import slug

STAGES = "stages"
MARKER = ".lazyds"
_VALUE = "value.json"
_RECORD = "made.json"
# A draft holds the builder's folder, and an empty file that shows it was never cleared.
_FILES, _INTACT = "files", "intact"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
T = TypeVar("T")


def stage_folder(root: Path, kind: str, name: str, key: object) -> LocalStore:
    """Where the stage for a JSON `key` belongs. The folder may not exist."""
    return LocalStore(str(root / STAGES / kind / f"{slug(name)}-{digest_json(key)}"))


def file_name(name: str) -> str:
    """A name from a URL or a path, made safe for a file in a stage. It keeps its suffix."""
    stem, suffix = os.path.splitext(name)
    return f"{slug(stem)}.{slug(suffix)[:10]}" if suffix else slug(stem)


@contextlib.contextmanager
def working_in(folder: Store, work: str) -> Iterator[None]:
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


@dataclass(frozen=True)
class StageNotes:
    """What a maker knows about the files that it wrote.

    Attributes:
        checksums: By file name. Files that are not named here are read back and hashed.
        facts: JSON values to keep with the files.
    """

    checksums: Mapping[str, str] = field(default_factory=dict)
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StageFiles:
    """A stage's files, each with the stamp at which it had its checksum."""

    folder: Path
    files: Mapping[str, LocalFile]
    checksums: Mapping[str, str]
    facts: Mapping[str, Any]


class Stage:
    """Files that are made once for a JSON `key`, and trusted only on their checksums."""

    def __init__(self, root: Path, kind: str, name: str, key: object) -> None:
        self.folder = stage_folder(root, kind, name, key)
        self._work = f"making the {kind} stage of {name}"

    def facts(self) -> dict[str, Any]:
        """The facts last kept, whatever has become of the files."""
        record = _read(self.folder, _RECORD)
        return dict(record["facts"]) if record else {}

    def load(self, *, rehash: bool = True) -> StageFiles | None:
        """The files, if they are sound. Only one whose stamp has changed needs hashing again."""
        record = _read(self.folder, _RECORD)
        if record is None:
            return None
        files = self._files(record["checksums"])
        if files is None:
            return None
        if touched := [n for n in files if list(files[n].stamp) != record["stamps"][n]]:
            if not rehash or not self._sound({n: files[n] for n in touched}, record["checksums"]):
                return None
            with contextlib.suppress(OSError):
                _write(self.folder, _RECORD, record | {"stamps": _stamps(files)})
        folder = self._home(record["checksums"]) / _FILES
        return StageFiles(folder, files, record["checksums"], record["facts"])

    def make(
        self, build: Callable[[Path], StageNotes], *, again: bool = False, resume: bool = False
    ) -> StageFiles:
        """Have `build` fill a folder, unless another process gets there first.

        Args:
            build: Writes the files.
            again: Distrust what was made before this call.
            resume: Keep the folder if `build` fails, and hand it to the next `build`.
        """

        def serial() -> object:
            return (_read(self.folder, _RECORD) or {}).get("serial")

        distrusted = serial() if again else None
        with working_in(self.folder, self._work):
            try:
                # Drafts are cleared only before the first try. Otherwise two makers whose leases
                # fail could clear each other's for ever.
                made, first = None, True
                while not made and not (serial() != distrusted and (made := self.load())):
                    draft = Path(self.folder.path(temporary_name()))
                    if first:
                        self._clear_drafts(draft if resume and not again else None)
                    made, first = self._attempt(draft, build, keep=resume), False
                self._clear_drafts(None)
                return made
            except OSError as error:
                if self._is_to_blame(error):
                    raise unwritable(self.folder.location, error) from error
                raise

    def discard(self) -> None:
        """Delete files that turned out to be the wrong ones."""
        if record := _read(self.folder, _RECORD):
            with contextlib.suppress(OSError):
                self.folder.remove(_RECORD)
                self.folder.remove(self._home(record["checksums"]).name)

    def _clear_drafts(self, resumed: Path | None) -> None:
        """Delete all drafts. If `resumed` is given, one is renamed to that and kept."""
        for name in self.folder.names():
            if name.endswith(TEMPORARY_SUFFIX) and os.path.isdir(self.folder.path(name)):
                # Renamed first: an owner that still runs must not publish half of its draft.
                target = resumed.name if resumed and not resumed.exists() else temporary_name()
                with contextlib.suppress(OSError):
                    self.folder.move(name, target)
                    if not resumed or target != resumed.name:
                        shutil.rmtree(self.folder.path(target), ignore_errors=True)

    def _attempt(
        self, draft: Path, build: Callable[[Path], StageNotes], keep: bool
    ) -> StageFiles | None:
        """Build and publish. Gives `None` if another process took the draft for a dead one's."""
        files = draft / _FILES
        try:
            files.mkdir(parents=True, exist_ok=True)
            (draft / _INTACT).touch()
        except (FileNotFoundError, FileExistsError):
            return None
        try:
            made = self._publish(draft, build(files))
            keep = False
            return made
        except Exception:
            if (draft / _INTACT).exists():
                raise
            return None
        finally:
            if not (keep and LocalStore(str(files)).names()):
                shutil.rmtree(draft, ignore_errors=True)

    def _publish(self, draft: Path, built: StageNotes) -> StageFiles:
        written, checksums = {}, {}
        for path in filter(Path.is_file, (draft / _FILES).rglob("*")):
            name = path.relative_to(draft / _FILES).as_posix()
            sync_file(path)
            written[name] = LocalFile.at(str(path))
            checksums[name] = built.checksums.get(name) or hash_file(written[name], SHA256)
        # A draft that was cleared and then made anew by its builder lacks files.
        os.stat(draft / _INTACT)
        home = self._home(checksums)
        try:
            # The whole draft, as `_clear_drafts` renames it, so that only one of the two succeeds.
            draft.rename(home)
        except OSError:
            if not home.exists():
                raise
            files = self._files(checksums)
            if files is None or not self._sound(files, checksums):
                self.folder.remove(home.name)
                draft.rename(home)
            else:
                written = files
        # Renaming a folder leaves the stamps of the files inside as they were.
        paths = {name: str(home / _FILES / name) for name in written}
        files = {n: LocalFile(path, path, written[n].stamp) for n, path in paths.items()}
        record = {"checksums": checksums, "stamps": _stamps(files), "facts": built.facts}
        _write(self.folder, _RECORD, record | {"serial": uuid.uuid4().hex})
        return StageFiles(home / _FILES, files, checksums, built.facts)

    def _home(self, checksums: Mapping[str, str]) -> Path:
        return Path(self.folder.path(digest_json(checksums)[:16]))

    def _files(self, checksums: Mapping[str, str]) -> dict[str, LocalFile] | None:
        home = self._home(checksums)
        try:
            return {name: LocalFile.at(str(home / _FILES / name)) for name in checksums}
        except LazydsError:
            return None

    def _sound(self, files: Mapping[str, LocalFile], checksums: Mapping[str, str]) -> bool:
        for name, file in files.items():
            if hash_file(file, checksums[name]) != checksums[name]:
                log(f"{file.path} is damaged, and will be made again")
                return False
        return True

    def _is_to_blame(self, error: OSError) -> bool:
        """Whether an error is the cache folder's fault, and not the fault of what was read."""
        # NumPy reports a full disk without an errno.
        return not isinstance(error, LazydsError) and (
            error.errno in NO_ROOM
            or str(error.filename).startswith(self.folder.location)
            or self.folder.free_bytes() < 1 << 20
        )


def staged(root: Path, kind: str, name: str, key: object, build: Callable[[Path], object]) -> Path:
    """A folder of files made once for `key`. `build` fills a private one, which is then renamed."""

    def fill(draft: Path) -> StageNotes:
        log(f"Making the {kind} of {name}")
        build(draft)
        return StageNotes()

    stage = Stage(root, kind, name, key)
    return (stage.load() or stage.make(fill)).folder


def recall(root: Path, kind: str, name: str, key: object) -> Any:
    """What `remembered` holds for `key`, or `None`."""
    return _read(stage_folder(root, kind, name, key), _VALUE)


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
                # Through JSON now, so that the first caller gets what later ones will.
                value = json.loads(json.dumps(compute()))
                with contextlib.suppress(OSError):
                    _write(folder, _VALUE, value)
    return cast(T, value)


def _stamps(files: Mapping[str, LocalFile]) -> dict[str, list[int]]:
    return {name: list(file.stamp) for name, file in files.items()}


def _write(folder: LocalStore, name: str, value: object) -> None:
    write(folder, name, json.dumps({"digest": digest_json(value), "value": value}).encode())


def _read(folder: LocalStore, name: str) -> Any:
    """A value that `_write` left, or `None` if it is missing or damaged."""
    try:
        stored = json.loads(folder.read(name))
        return stored["value"] if stored["digest"] == digest_json(stored["value"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
