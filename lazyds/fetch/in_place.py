"""Files that stay on their servers, under `open(download=False)`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from typing import BinaryIO, TypeAlias

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.fetch.locate import File
from lazyds.fetch.unpack import compression_in
from lazyds.fetch.workspace import FileDigest, Workspace
from lazyds.progress import log
from lazyds.storage.local import LocalFile
from lazyds.storage.remote_file import LET_IT_DOWNLOAD, RemoteFile
from lazyds.storage.remote_handle import RemoteHandle
from lazyds.storage.urls import PathLike, StorageOptions, is_url
from lazyds.threads import read_ahead

SourceFile: TypeAlias = LocalFile | RemoteFile
_ASKED_AT_ONCE = 16


class InPlaceWorkspace(Workspace):
    """Downloads no source, and knows each remote file by its size and ETag.

    A range cannot be checked against a declared checksum, so that is not used as the identity.
    """

    def __init__(self, cache_dir: PathLike | None, *, storage_options: StorageOptions) -> None:
        super().__init__(cache_dir, storage_options=storage_options)
        self._pinned: dict[str, RemoteFile] = {}

    def pin(self, file: File) -> RemoteFile:
        """A remote file, as it was when it was first asked for."""
        if file.location not in self._pinned:
            if file.declared:
                log(f"Not checking the checksum of {file.label}, which is read by ranges")
            pinned = RemoteFile.at(file.location, self.storage_options)
            self._pinned[file.location] = pinned
            self.witness(digest_json(pinned.stamp), of=pinned.stamp.place)
        return self._pinned[file.location]

    def digest(self, file: File) -> FileDigest:
        if not is_url(file.location):
            return super().digest(file)
        pinned = self.pin(file)
        return FileDigest(file.name, pinned.size, f"etag:{digest_json(pinned.stamp)}")

    def fetch(self, file: File) -> LocalFile:
        if is_url(file.location):
            raise SourceError(
                f"{file.label} cannot be read by ranges, as only HDF5 files, and tars and zips "
                f"of images or samples can. {LET_IT_DOWNLOAD}"
            )
        return super().fetch(file)


def source_files(workspace: Workspace, files: Sequence[File]) -> list[SourceFile]:
    """What `Workspace.fetch` gives, for a source that can also read a file on its server."""
    if not isinstance(workspace, InPlaceWorkspace):
        return list(map(workspace.fetch, files))
    remote = {file.location: file for file in files if is_url(file.location)}
    jobs = (partial(workspace.pin, file) for file in remote.values())
    pinned = dict(zip(remote, read_ahead(jobs, _ASKED_AT_ONCE, _ASKED_AT_ONCE), strict=True))
    return [pinned.get(file.location) or workspace.fetch(file) for file in files]


def fetch_whole(workspace: Workspace, file: File) -> LocalFile:
    """A small file that goes with a source, such as its labels. It is always downloaded."""
    return Workspace.fetch(workspace, file)


def refuse_compressed(file: SourceFile, head: bytes) -> None:
    """Raise if a file's first bytes show that it is packed. A local one never is by now."""
    if isinstance(file, RemoteFile) and (compression := compression_in(head)):
        raise SourceError(
            f"{file.label} is compressed with {compression}, so it cannot be read by ranges. "
            f"{LET_IT_DOWNLOAD}"
        )


@contextmanager
def buffered(file: SourceFile) -> Iterator[BinaryIO]:
    """A handle for going through a file's headers."""
    if isinstance(file, RemoteFile):
        yield BufferedReader(RemoteHandle(file), 512)
        return
    with file.open() as handle:
        # A few small members of a tar fit in the buffer, and a large one wastes little.
        reader = BufferedReader(handle, 16384)
        try:
            yield reader
        finally:
            reader.detach()
