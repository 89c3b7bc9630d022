"""Opening what a group holds, and nothing that lies in another file."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import h5py
from h5py import h5a, h5d, h5g, h5l, h5o

from lazyds.errors import SourceError
from lazyds.sources.hdf5.sizes import MOST_DEPTH
from lazyds.sources.variable_names import name_text

# Each way to a group counts, and a few dozen groups that link twice to the next have billions.
_MOST_GROUPS = 20_000


def link_names(group: h5g.GroupID) -> list[bytes]:
    """The names of a group's members, in lexical order however the file keeps them."""
    names: list[bytes] = []
    group.links.iterate(names.append)
    return sorted(names)


def attr_names(group: h5g.GroupID | h5d.DatasetID) -> list[bytes]:
    """The names of a group's attrs, or a dataset's."""
    names: list[bytes] = []
    if h5a.get_num_attrs(group):
        h5a.iterate(group, names.append)
    return names


@contextlib.contextmanager
def small_metadata_cache(handle: h5py.File, names: list[bytes]) -> Iterator[None]:
    """Keep HDF5 from growing its cache during a walk over the members with these names.

    A walk sees each header once. HDF5 takes the misses for a reason to grow, by over 300 MB.
    """
    before, small = handle.id.get_mdc_config(), handle.id.get_mdc_config()
    # Each lookup needs the heap of all the names, which is one entry and may be half empty.
    size = (2 << 20) + 4 * sum(len(name) + 8 for name in names)
    small.max_size = max(before.min_size, min(before.max_size, size))
    before.set_initial_size = small.set_initial_size = False
    before.initial_size = small.initial_size = before.min_size
    handle.id.set_mdc_config(small)
    try:
        yield
    finally:
        handle.id.set_mdc_config(before)


class GroupOpener:
    """Opens the objects of one file. `at` is a group's path with a last slash, for messages.

    Another file's byte offsets would be read in this one, and its content is in no cache key.
    So links to other files are refused.
    """

    def __init__(self, handle: h5py.File, label: str) -> None:
        self.fileno, self.label = handle.id.fileno, label

    def open(self, group: h5g.GroupID, name: bytes, at: bytes, likely: Callable[..., Any]) -> Any:
        """A member, or `None`. `likely` opens the type that it should be, which is cheaper."""
        try:
            link = group.links.get_info(name).type
        except (KeyError, RuntimeError):
            if group.links.exists(name):
                raise
            return None
        if link == h5l.TYPE_EXTERNAL:
            raise self.elsewhere(at + name)
        if link == h5l.TYPE_HARD:
            with contextlib.suppress(KeyError, ValueError):
                return likely(group, name)
        try:
            member = h5o.open(group, name)
        except KeyError as error:
            raise SourceError(
                f"{name_text(at + name)} in {self.label} cannot be opened: {error}. It is a link "
                "that leads nowhere, or the file is damaged. Mend it, or copy it again."
            ) from error
        self.expect_here(member, at + name)
        return member

    def named(
        self, group: h5g.GroupID, paths: Iterable[bytes], at: bytes
    ) -> Iterator[tuple[bytes, Any]]:
        """The datasets at some paths within a group, where it has them."""
        for path in paths:
            member = group
            for name in path.split(b"/"):
                inside = isinstance(member, h5g.GroupID)
                member = self.open(member, name, at, h5d.open) if inside else None
            if isinstance(member, h5d.DatasetID):
                yield path, member

    def all(self, group: h5g.GroupID, at: bytes) -> Iterator[tuple[bytes, Any]]:
        """Every dataset in a group, at any depth, with its path. A link back up is passed over."""
        return self._below(at, b"", (group,), itertools.count())

    def _below(
        self, at: bytes, path: bytes, groups: tuple[h5g.GroupID, ...], visits: Iterator[int]
    ) -> Iterator[tuple[bytes, Any]]:
        if len(groups) > MOST_DEPTH + 1 or next(visits) > _MOST_GROUPS:
            raise SourceError(
                f"The record {name_text(at)} in {self.label} has groups more than {MOST_DEPTH} "
                f"deep, or more than {_MOST_GROUPS:,} of them. Name the group that holds the "
                "records with group=, or read chosen datasets with lazyds.HDF5 and keys=."
            )
        for name in link_names(groups[-1]):
            member = self.open(groups[-1], name, at + path, h5d.open)
            if isinstance(member, h5d.DatasetID):
                yield path + name, member
            elif isinstance(member, h5g.GroupID) and member not in groups:
                yield from self._below(at, path + name + b"/", (*groups, member), visits)

    def expect_here(self, member: Any, path: bytes) -> None:
        """Raise if a soft link has led into another file."""
        if member.fileno != self.fileno:
            raise self.elsewhere(path)

    def elsewhere(self, path: bytes) -> SourceError:
        """The error for an external link, a virtual dataset or external storage."""
        return SourceError(
            f"{name_text(path)} in {self.label} takes its values from another file or dataset, "
            "which Records does not follow. List the files that hold the records as the path."
        )
