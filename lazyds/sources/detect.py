"""Which source a bare path is."""

import os
import re
import tarfile

import h5py

from lazyds.errors import SourceError
from lazyds.files.local import LocalFile
from lazyds.files.locate import Paths
from lazyds.files.workspace import Workspace
from lazyds.model.source import Source

SOURCE_SUFFIX = re.compile(r"(?i)\.(h5|hdf5?|he5|nc4?|tar|tgz|gz|bz2|xz)($|\?)|\*")
_CIFAR = re.compile(r"cifar-(10-batches-py|100?-python)(\.tar(\.gz)?)?")


def detect(path: Paths, workspace: Workspace) -> Source:
    """The source, with default options, that reads a path. Its first file's bytes decide."""
    from lazyds import CIFAR, HDF5, Images, Records

    first = workspace.find(path)[0]
    if _CIFAR.fullmatch(first.name):
        return CIFAR(first.location)
    if os.path.isdir(first.location):
        return Images(path)
    local = workspace.fetch(first)
    if h5py.is_hdf5(local.path):
        return Records(path) if _has_record_tags(local) else HDF5(path)
    with local.open() as file:
        is_tar = tarfile.is_tarfile(file)
        file.seek(0)
        head = file.read(16)
    # A tar whose first header is damaged gets a better message from `Images`.
    if is_tar or re.search(r"(?i)\.(tar|tgz)\b", first.name):
        return Images(path)
    found = f"it starts with {head!r}" if head else "it is empty"
    raise SourceError(
        f"{first.label} is neither an HDF5 file nor a tar archive: {found}. Check that it was "
        "copied whole, and unpack a zip archive into a folder first."
    )


def _has_record_tags(local: LocalFile) -> bool:
    from lazyds.sources.hdf5.handles import opened, release

    try:
        with opened(local) as file:
            first = file.get(next(iter(file), "."))
            tags = ("n_configs", "grouped_n_configs")
            return isinstance(first, h5py.Group) and any(tag in first for tag in tags)
    finally:
        release(local)
