"""How to stamp the files of a folder that may be a build of lazyds's own."""

import os
from collections.abc import Callable

from lazyds.storage.local import Stamp
from lazyds.storage.stages import MARKER


def stamper_for(folder: str) -> Callable[[os.stat_result], Stamp]:
    """`Stamp.of`, but without ctime in a build or in one of its arrays.

    A shard's ctime changes whenever another cache links to it, or is deleted.
    """
    marks = (os.path.join(folder, *[os.pardir] * levels, MARKER) for levels in (1, 2))
    return _without_ctime if any(map(os.path.exists, marks)) else Stamp.of


def _without_ctime(status: os.stat_result) -> Stamp:
    return Stamp.of(status)._replace(ctime_ns=status.st_mtime_ns)
