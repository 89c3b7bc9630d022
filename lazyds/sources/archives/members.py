"""Reading the files that an index lists."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, Self

import numpy as np

from lazyds.errors import MissingFileError, SourceError
from lazyds.fetch.in_place import SourceFile
from lazyds.model.column import Array
from lazyds.model.runs import Rows, group_by, offsets_of
from lazyds.progress import printable
from lazyds.sources.archives.listing import Archive, Listing, stamp_code
from lazyds.sources.archives.tar import member_text
from lazyds.sources.archives.zip_reading import peek_members, read_members, refuse_unreadable
from lazyds.sources.saved_index import SavedIndex
from lazyds.storage.local import LocalFile, Stamp
from lazyds.storage.ranges import fill_ranges
from lazyds.storage.remote_file import RemoteFile
from lazyds.threads import cached_property, read_ahead

_ARCHIVES_AT_ONCE = 16


class MemberIndex(SavedIndex):
    """The images and sidecars of an index, each known by its number. No handle outlives a read."""

    def __init__(self, folder: Path, remote: Mapping[int, RemoteFile] | None = None) -> None:
        """`remote` has the archives on servers, by number. Their credentials are never saved."""
        super().__init__(folder)
        self._remote = remote or {}

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self.folder, self._remote)

    def reading(self, files: Sequence[SourceFile]) -> Self:
        """The index, able to reach those of its archives that are on servers."""
        remote = {n: file for n, file in enumerate(files) if isinstance(file, RemoteFile)}
        return type(self)(self.folder, remote)

    def save_listing(
        self,
        listing: Listing,
        files: Sequence[SourceFile],
        label: str,
        facts: Mapping[str, Any],
        /,
        **arrays: Any,
    ) -> None:
        """Save what the methods below read, beside a source's own `facts` and `arrays`.

        Args:
            files: The archives that were listed. With none, `label` is the folder.
        """
        own = {
            "label": label,
            "root": None if files else label,
            "files": list(map(_saved, files)),
            "scopes": [[scope.file, scope.prefix] for scope in listing.scopes],
            "zipped": [scope.is_zip for scope in listing.scopes],
        }
        self.save(
            {**own, **facts},
            utf8=np.frombuffer(listing.utf8, np.uint8),
            edges=listing.edges,
            places=listing.places,
            sizes=listing.sizes,
            scopes=listing.scope_ids,
            packings=listing.packing_rows(),
            **arrays,
        )

    def inner_names(self, members: Rows) -> list[bytes]:
        """Each member's path inside its innermost tar, or inside the folder."""
        utf8, edges = self["utf8"].data, self["edges"]
        spans = zip(edges[members].tolist(), edges[members + 1].tolist(), strict=True)
        return [bytes(utf8[begin:end]) for begin, end in spans]

    def names(self, members: Rows) -> list[str]:
        """Each member's name, through the tars that hold it."""
        scopes = self.facts["scopes"]
        pairs = zip(self["scopes"][members].tolist(), self.inner_names(members), strict=True)
        return [scopes[scope][1] + member_text(name) for scope, name in pairs]

    def described(self, members: Rows) -> list[str]:
        """Each member's name and whereabouts, for messages."""
        return [f"{name} in {self.facts['label']}" for name in self.names(members)]

    def check(self, members: Rows) -> None:
        """Raise `BadMemberError` for a member that is known to be unreadable. It reads none."""
        if len(self["packings"]):
            zipped = members[self._zipped[self["scopes"][members]]]
            name_of = partial(self._described_row, zipped)
            refuse_unreadable(self["packings"][zipped], self["sizes"][zipped], name_of)

    @cached_property
    def _zipped(self) -> Array:
        return np.array(self.facts["zipped"], bool)

    def _described_row(self, members: Rows, row: int) -> str:
        return self.described(members[row : row + 1])[0]

    def fill(
        self,
        out: Array,
        at: Rows,
        members: Rows,
        within: Rows,
        lengths: Rows,
        *,
        peek: bool = False,
    ) -> None:
        """Read `lengths` bytes, from `within` each member on, to `at` in `out`.

        A member of a zip is always read whole, to check it. A bad one raises `BadMemberError`.
        `peek` spares that for first bytes alone, which must not be handed on as data.
        """
        view, places = out.data, self["places"][members]
        pieces = np.column_stack([at, at + lengths, within, places])
        if (root := self.facts["root"]) is not None:
            named = zip(self.inner_names(members), pieces.tolist(), strict=True)
            for name, (begin, end, skip, place) in named:
                with open_loose(root, name, place) as file:
                    fill_ranges(file, [(skip, view[begin:end])], root)
            return
        jobs = [
            partial(self._fill_from, scope, members[chosen], view, pieces[chosen], peek)
            for scope, chosen in group_by(self["scopes"][members].astype(np.int64))
        ]
        # A shuffled batch would otherwise wait for one remote shard after another.
        threads = _ARCHIVES_AT_ONCE if self._remote and len(jobs) > 1 else 0
        list(read_ahead(jobs, threads, len(jobs)))

    def _fill_from(
        self, scope: int, members: Rows, view: memoryview, pieces: Rows, peek: bool
    ) -> None:
        file = self._archive(scope)
        if not self._zipped[scope]:
            file.read_into((place + skip, view[a:b]) for a, b, skip, place in pieces.tolist())
            return
        packings, sizes = self["packings"][members], self["sizes"][members]
        name_of = partial(self._described_row, members)
        refuse_unreadable(packings, sizes, name_of)
        reads = np.column_stack([pieces, sizes, packings])
        (peek_members if peek else read_members)(file, file.stamp.size, view, reads, name_of)

    def _archive(self, scope: int) -> SourceFile:
        if (number := self.facts["scopes"][scope][0]) in self._remote:
            return self._remote[number]
        path, label, stamp = self.facts["files"][number]
        return LocalFile(path, label, Stamp(*stamp))

    def read_each(self, members: Rows) -> Iterator[memoryview]:
        """Each member's bytes. They are read a few megabytes at a time."""
        self.check(members)
        sizes = self["sizes"][members]
        for _, chosen in group_by(offsets_of(sizes)[:-1] >> 22):
            edges = offsets_of(sizes[chosen])
            out = np.empty(edges[-1], np.uint8)
            self.fill(out, edges[:-1], members[chosen], np.zeros_like(chosen), sizes[chosen])
            for begin, end in zip(edges.tolist(), edges[1:].tolist(), strict=False):
                yield out.data[begin:end]

    def read_named(self, members: Rows) -> Iterator[tuple[memoryview, str]]:
        """Each member's bytes, and what a message calls it."""
        return zip(self.read_each(members), self.described(members), strict=True)


def archives_key(archives: Sequence[Archive]) -> object:
    """These archives as part of an index's key. It changes when one changes or moves."""
    return [[*_saved(each.file), each.prefix] for each in archives]


def _saved(file: SourceFile) -> list[object]:
    return [file.path if isinstance(file, LocalFile) else None, file.label, file.stamp]


@contextmanager
def open_loose(root: str, name: bytes, expected: int) -> Iterator[FileIO]:
    """A file of a folder, which must be as it was listed from first to last."""
    path = os.path.join(root, os.fsdecode(name))
    try:
        file = FileIO(path)
    except FileNotFoundError:
        raise MissingFileError(
            f"{printable(path)} has gone since lazyds listed it. Open the folder again."
        ) from None
    except OSError as error:
        raise SourceError(
            f"{printable(path)} cannot be read: {error.strerror}. Make it readable, or move it "
            "out of the folder."
        ) from error
    with file:
        try:
            yield file
        finally:
            if stamp_code(Stamp.of(os.fstat(file.fileno()))) != expected:
                raise SourceError(
                    f"{printable(path)} has changed since lazyds listed it, so old and new data "
                    "could mix. Open the folder again."
                )
