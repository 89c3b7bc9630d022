"""Which source a bare path is."""

import itertools
import os
import re
import tarfile
from typing import Any

import h5py

from lazyds.errors import SourceError
from lazyds.files.local import LocalFile
from lazyds.files.locate import Checksums, Paths
from lazyds.files.workspace import Workspace
from lazyds.sources.cifar import CIFAR
from lazyds.sources.hdf5 import HDF5
from lazyds.sources.hdf5.handles import opened
from lazyds.sources.images import Images
from lazyds.sources.records import Records

KINDS: dict[str, type[Any]] = {"hdf5": HDF5, "records": Records, "images": Images, "cifar": CIFAR}
SOURCE_SUFFIX = re.compile(r"(?i)\.(h5|hdf5?|he5|nc4?|tar|tgz|gz|bz2|xz)($|\?)|\*")
_TAR = re.compile(r"(?i).*\.(tgz|tar(\.\w+)?)")
_CIFAR = re.compile(r"cifar-(10-batches-py|100?-python)(\.tar(\.gz)?)?")


def detect(
    path: Paths, workspace: Workspace, checksum: Checksums = None, unpacked: Checksums = None
) -> type[Any]:
    """The kind of source that reads a path. Its first file decides: by name, or else by bytes."""
    first = workspace.find(path, checksum, unpacked)[0]
    if _CIFAR.fullmatch(first.name):
        return CIFAR
    if os.path.isdir(first.location) or _TAR.fullmatch(first.name):
        return Images
    local = workspace.fetch(first)
    if h5py.is_hdf5(local.path):
        return Records if _holds_records(local) else HDF5
    with local.open() as file:
        head = file.read(16)
    if tarfile.is_tarfile(local.path):
        return Images
    found = f"it starts with {head!r}" if head else "it is empty"
    raise SourceError(
        f"{first.label} is neither an HDF5 file nor a tar archive: {found}. Check that it was "
        "copied whole, and unpack a zip archive into a folder first."
    )


def _holds_records(local: LocalFile) -> bool:
    """Whether a file has modelforge's tags, or more alike groups than splits would make."""
    with opened(local) as file:
        groups = [file.get(name) for name in itertools.islice(file, 4)]
        if not groups or not all(isinstance(group, h5py.Group) for group in groups):
            return False
        if "n_configs" in groups[0] or "grouped_n_configs" in groups[0]:
            return True
        shared = set.intersection(*map(set, groups))
        return len(groups) == 4 and any(isinstance(groups[0].get(n), h5py.Dataset) for n in shared)
