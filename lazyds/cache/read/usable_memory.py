"""How much memory this process can fill, which a container or a cluster's scheduler may limit."""

import contextlib
import functools
from pathlib import Path, PurePosixPath

import psutil

# By a line's controllers in /proc/self/cgroup: where its groups are, and their files of limits.
_CGROUPS = {
    "": ("sys/fs/cgroup", ["memory.max", "memory.high"]),
    "memory": ("sys/fs/cgroup/memory", ["memory.limit_in_bytes"]),
}


def usable_memory() -> int:
    """The bytes that are available, and that the page cache may take on this process's behalf."""
    return min([int(psutil.virtual_memory().available), *cgroup_limits(Path("/"))])


@functools.cache
def cgroup_limits(root: Path) -> list[int]:
    """The limits of this process's groups and of all above them. Only Linux has any."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
    limits = []
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        mount, names = _CGROUPS.get(controllers, ("", []))
        group = PurePosixPath(path.lstrip("/"))
        # A container may see its own group at the top, whatever path the line gives.
        for file in (root / mount / each / n for each in (group, *group.parents) for n in names):
            # "max" is no limit.
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(file.read_text()))
    return limits
