"""Samples by the archive that they are in, for `materialize(per_file=True)`.

Samples are given as `members`: for each variable, the member that each sample reads, or -1. A
sample goes with the archive of its first member, and may read others too.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lazyds.digests import digest_arrays
from lazyds.errors import SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.model.runs import Rows, group_by
from lazyds.source_protocol import FilePart
from lazyds.sources.archives.inputs import Archives, Folder
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.saved_index import SavedIndex


def require_archives(inputs: Archives | Folder) -> Archives:
    """The inputs, or an error if they are loose files."""
    if isinstance(inputs, Folder):
        raise SourceError(
            f"per_file=True makes a cache for each tar or zip, but {inputs.label} holds loose "
            "files. Pack each batch of them into an archive, or leave per_file out."
        )
    return inputs


def parts_of(
    workspace: Workspace, inputs: Archives, index: MemberIndex, members: Sequence[Rows], key: object
) -> tuple[list[FilePart], Rows]:
    """The `parts` and `owners` of a `Division`. `key` is what else decides the values."""
    parts, owners = list[FilePart](), np.empty(len(members[0]), np.int64)
    for owner, rows, archives, places in _by_archive(index, members):
        owners[rows] = len(parts)
        files = [workspace.digest(inputs.files[number]) for number in archives]
        parts.append(FilePart(inputs.files[owner].stem, files, [places, key]))
    return parts, owners


def saved_apart(
    workspace: Workspace,
    index: MemberIndex,
    members: Sequence[Rows],
    key: object,
    save: Callable[[Rows, SavedIndex], object],
) -> Iterator[tuple[Rows, SavedIndex]]:
    """Each archive's samples, and what `save` learnt of them. It runs once for each."""
    files = index.facts["files"]
    for owner, rows, archives, places in _by_archive(index, members):
        name, own = files[owner][1].rpartition("/")[2], [[files[n] for n in archives], places, key]
        yield rows, SavedIndex.made(workspace, "samples", name, own, partial(save, rows))


def read_apart(
    workspace: Workspace,
    index: MemberIndex,
    members: Sequence[Rows],
    key: object,
    read: Callable[[Rows], list[Any]],
) -> list[Any]:
    """The JSON value that `read` gives for each sample, by `saved_apart`."""
    found = [None] * len(members[0])
    each = saved_apart(workspace, index, members, key, lambda rows, saved: saved.save(read(rows)))
    for rows, saved in each:
        for row, value in zip(rows.tolist(), saved.facts, strict=True):
            found[row] = value
    return found


def _by_archive(
    index: MemberIndex, members: Sequence[Rows]
) -> Iterator[tuple[int, Rows, list[int], str]]:
    """The samples, by the archive that they go with.

    Yields:
        That archive, the samples' rows, all the archives that they read, and a digest of the
        places that they read there.
    """
    archive_of = np.array([scope[0] for scope in index.facts["scopes"]])[index["scopes"]]
    stacked = np.stack(members)
    for owner, rows in group_by(archive_of[stacked[0]]):
        is_there = stacked[:, rows] >= 0
        own = stacked[:, rows][is_there]
        archives, which = np.unique(archive_of[own], return_inverse=True)
        places = is_there, which, index["places"][own], index["sizes"][own]
        yield owner, rows, archives.tolist(), digest_arrays(each.astype("<i8") for each in places)
