"""Caches that the first release made of TIFFs whose bands Pillow dropped or garbled."""

import io
from collections.abc import Callable

import numpy as np

from lazyds.fetch.workspace import Workspace
from lazyds.imaging.tiff import check_tiff
from lazyds.model.table import Table
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.images.doubts import PROBED_NAMES, probed_rows

_PROBED_FILES = 64
_BATCH = 65536


def holds_misread_tiffs(
    workspace: Workspace, cache: Table, index_at_hand: Callable[[], MemberIndex | None]
) -> bool:
    """Whether some of a cache's images came from TIFFs that are refused today.

    A cache does not say which release built it, so its TIFFs are looked at, once.
    """
    record = cache.attrs["lazyds"]
    where = "tiffs", record["name"], [record["key"], len(cache)]
    if (known := workspace.recall(*where)) is not None:
        return bool(known)
    names = cache.fields["name"].column.take(probed_rows(len(cache))).tolist()
    tiffs = [name for name in names if name.lower().endswith((".tif", ".tiff"))]
    if not tiffs:
        return len(cache) > PROBED_NAMES and workspace.remember(*where, lambda: False)
    if (index := index_at_hand()) is None:
        return False
    probed = set(tiffs[:: len(tiffs) // _PROBED_FILES + 1])
    return workspace.remember(*where, lambda: _any_refused(index, probed))


def _any_refused(index: MemberIndex, names: set[str]) -> bool:
    order = index["order"]
    for start in range(0, len(order), _BATCH):
        members = order[start : start + _BATCH]
        is_probed = np.array([name in names for name in index.names(members)])
        for data in index.read_each(members[is_probed]):
            try:
                check_tiff(io.BytesIO(data))
            except ValueError:
                return True
    return False
