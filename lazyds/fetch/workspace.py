"""What a source is handed to get at its files."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from lazyds.digests import digest_json
from lazyds.errors import LazydsError, SourceError
from lazyds.fetch.chain import FetchChain
from lazyds.fetch.chain import FileDigest as FileDigest
from lazyds.fetch.locate import Checksums, File, Paths, expand, freeze_paths
from lazyds.fetch.session import FetchSession, NotAtHand
from lazyds.storage import stages
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import PathLike, StorageOptions, as_location, is_url

T = TypeVar("T")


def cache_location(cache_dir: PathLike | None) -> str:
    """`cache_dir`, else `LAZYDS_CACHE`, else the platform's user cache folder."""
    return as_location(cache_dir or os.environ.get("LAZYDS_CACHE") or _user_cache())


def _user_cache() -> str:
    return platformdirs.user_cache_dir("lazyds", appauthor=False)


class Workspace:
    """Finds, checks, downloads and unpacks files for one opening of one source. It pickles.

    Attributes:
        root: The local folder that holds the stages.
        seen: Each file handed out or identified so far, by path.
        witnessed: The states given to `witness`.
        findings: What each source noted for its own review, by its `repr`.
        per_file: Whether sources save what they learn of each file apart, for a per-file cache.

    Examples:
        >>> import lazyds, numpy as np
        >>> np.save("points.npy", np.arange(3))
        >>> workspace = lazyds.Workspace()
        >>> (file,) = workspace.find("*.npy")
        >>> np.load(workspace.fetch(file).path).tolist()
        [0, 1, 2]
    """

    def __init__(
        self,
        cache_dir: PathLike | None = None,
        *,
        storage_options: StorageOptions = None,
        force_download: bool = False,
    ) -> None:
        # Stages must be on a disk even when caches are not.
        choices = (cache_location(cache_dir), cache_location(None), _user_cache())
        self.root = Path(next(each for each in choices if not is_url(each)))
        self.seen: dict[str, LocalFile] = {}
        self._session = FetchSession(self.root, storage_options, force_download)
        self.witnessed: dict[str, str] = {}
        self.findings: dict[str, Any] = {}
        self.per_file = False
        self._found: dict[str, list[File]] = {}

    @property
    def storage_options(self) -> StorageOptions:
        """What the caller gave for fsspec, for a source that reads a URL in place."""
        return self._session.options

    def find(
        self, path: Paths, checksum: Checksums = None, unpacked_checksum: Checksums = None
    ) -> list[File]:
        """The files, or folders, that a source's arguments name.

        The answer never changes, so that a key made later describes the files that were read.
        """
        asked = repr((freeze_paths(path), checksum, unpacked_checksum))
        if asked not in self._found:
            self._found[asked] = expand(path, checksum, unpacked_checksum, self._session.options)
        return list(self._found[asked])

    def digest(self, file: File) -> FileDigest:
        """A file's identity. A declared checksum is taken as it is; else it is hashed once."""
        self._watch_undeclared(file)
        return FetchChain(file, self._session).digest()

    def fetch(self, file: File) -> LocalFile:
        """The file on this machine, unpacked, and checked against any declared checksum."""
        self._watch_undeclared(file)
        return self._hand_out(FetchChain(file, self._session).fetch())

    def at_hand(self, file: File) -> LocalFile | None:
        """What `fetch` gives, if that takes no download, unpacking or hashing."""
        try:
            self._watch_undeclared(file)
            return self._hand_out(
                FetchChain(file, replace(self._session, at_hand_only=True)).fetch()
            )
        except (NotAtHand, LazydsError):
            return None

    def watch(self, path: str, label: str | None = None) -> LocalFile:
        """A local file as it is, such as a class map or one that another file links to."""
        return self._hand_out(LocalFile.at(path, label))

    def witness(self, state: str, of: str = "") -> None:
        """Count a digest of some other state, such as a folder's listing, toward `token`.

        It is an error to give another state later. `of` tells apart several such things.
        """
        if self.witnessed.setdefault(of, state) != state:
            raise SourceError(
                f"The files of {of or 'the source'} have changed since lazyds listed them, so "
                "old and new data could mix. Open it again."
            )

    def paths(self) -> list[str]:
        """Each local path that was named or handed out."""
        named = (file.location for files in self._found.values() for file in files)
        return list(dict.fromkeys([*self.seen, *(each for each in named if not is_url(each))]))

    def token(self) -> str:
        """A cheap digest of the state of all that was handed out."""
        stamps = {path: file.stamp for path, file in self.seen.items()}
        return digest_json([stamps, self.witnessed])

    def stage(self, kind: str, name: str, key: object, build: Callable[[Path], object]) -> Path:
        """A folder of files, such as an index, that `build` makes once for each JSON `key`."""
        return stages.staged(self.root, kind, name, key, build)

    def remember(self, kind: str, name: str, key: object, compute: Callable[[], T]) -> T:
        """A JSON value that `compute` gives once for each JSON `key`."""
        return stages.remembered(self.root, kind, name, key, compute)

    def recall(self, kind: str, name: str, key: object) -> object:
        """What `remember` holds for `key`, or `None`."""
        return stages.recall(self.root, kind, name, key)

    def _watch_undeclared(self, file: File) -> None:
        # Its identity rests on the file as named, even where reads go to its unpacked content.
        if not file.declared and os.path.isfile(file.location):
            self.watch(file.location)

    def _hand_out(self, file: LocalFile) -> LocalFile:
        self.seen[file.path] = file
        return file
