"""Reading the files that an index lists."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO

import numpy as np

from lazyds.errors import MissingFileError, SourceError
from lazyds.model.column import Array
from lazyds.model.runs import Rows, group_by, offsets_of
from lazyds.progress import printable
from lazyds.sources.archives.listing import fingerprint
from lazyds.sources.archives.tar import member_text
from lazyds.sources.saved_index import SavedIndex
from lazyds.storage.local import LocalFile, Stamp
from lazyds.storage.ranges import RangeReader, fill_ranges


class MemberIndex(SavedIndex):
    """The images and sidecars of an index, each known by its number. No handle outlives a read."""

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

    def fill(self, out: Array, at: Rows, members: Rows, within: Rows, lengths: Rows) -> None:
        """Read `lengths` bytes, from `within` each member on, to `at` in `out`."""
        view, places = out.data, self["places"][members]
        pieces = np.column_stack([at, at + lengths, within, places])
        if (root := self.facts["root"]) is not None:
            named = zip(self.inner_names(members), pieces.tolist(), strict=True)
            for name, (begin, end, skip, place) in named:
                with open_loose(root, name, place) as file:
                    fill_ranges(file, [(skip, view[begin:end])], root)
            return
        for scope, chosen in group_by(self["scopes"][members].astype(np.int64)):
            spans = pieces[chosen].tolist()
            self._archive(scope).read_into((place + skip, view[a:b]) for a, b, skip, place in spans)

    def _archive(self, scope: int) -> RangeReader:
        path, label, stamp = self.facts["files"][self.facts["scopes"][scope][0]]
        return LocalFile(path, label, Stamp(*stamp))

    def each(self, members: Rows) -> Iterator[memoryview]:
        """Each member's bytes. They are read a few megabytes at a time."""
        sizes = self["sizes"][members]
        for _, chosen in group_by(offsets_of(sizes)[:-1] >> 22):
            edges = offsets_of(sizes[chosen])
            out = np.empty(edges[-1], np.uint8)
            self.fill(out, edges[:-1], members[chosen], np.zeros_like(chosen), sizes[chosen])
            for begin, end in zip(edges.tolist(), edges[1:].tolist(), strict=False):
                yield out.data[begin:end]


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
            if fingerprint(Stamp.of(os.fstat(file.fileno()))) != expected:
                raise SourceError(
                    f"{printable(path)} has changed since lazyds listed it, so old and new data "
                    "could mix. Open the folder again."
                )
