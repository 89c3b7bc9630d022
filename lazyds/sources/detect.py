"""Which source a bare path is."""

import contextlib
import itertools
import os
import re
import tarfile
from functools import partial
from typing import Any

import h5py

from lazyds.errors import LazydsError, SourceError
from lazyds.fetch.in_place import SourceFile, buffered, refuse_compressed, source_files
from lazyds.fetch.locate import Checksums, File, Paths
from lazyds.fetch.workspace import Workspace
from lazyds.sources.archives.listing import SUFFIXES
from lazyds.sources.archives.zip_directory import ZIP_MAGIC, zip_members
from lazyds.sources.cifar import CIFAR
from lazyds.sources.hdf5.arrays.source import HDF5
from lazyds.sources.hdf5.foreign import HEAD_BYTES, refuse_other_format
from lazyds.sources.hdf5.handles import is_hdf5, opened
from lazyds.sources.hdf5.records.source import Records
from lazyds.sources.images.source import Images
from lazyds.sources.npy import NPY_MAGIC
from lazyds.sources.numpy import NumPy
from lazyds.sources.samples.source import Samples
from lazyds.sources.zarr.files import NODE_FILES, ZipFiles
from lazyds.sources.zarr.hierarchy import is_store
from lazyds.sources.zarr.source import Zarr, store_files
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import is_url

KINDS: dict[str, type[Any]] = {
    "hdf5": HDF5,
    "records": Records,
    "images": Images,
    "samples": Samples,
    "cifar": CIFAR,
    "numpy": NumPy,
    "zarr": Zarr,
}
SOURCE_SUFFIX = re.compile(
    r"(?i)\.(h5|hdf5?|he5|nc4?|mat|h5ad|np[yz]|tar|tgz|zip|gz|bz2|xz|t?zst)($|\?)|\*"
)
_TAR = re.compile(r"(?i).*\.(tgz|tar(\.\w+)?)")
_CIFAR = re.compile(r"cifar-(10-batches-py|100?-python)(\.tar(\.gz)?)?")


def detect(
    path: Paths,
    workspace: Workspace,
    checksum: Checksums = None,
    unpacked: Checksums = None,
    group: str | None = None,
) -> type[Any]:
    """The kind of source that reads a path. Its first file decides: by name, or else by bytes."""
    first = workspace.find(path, checksum, unpacked)[0]
    if _CIFAR.fullmatch(first.name):
        return CIFAR
    if first.unpacked_name.lower().endswith((".npy", ".npz")):
        return NumPy
    if _is_zarr(first, workspace):
        return Zarr
    is_image = first.name.lower().endswith(SUFFIXES)
    if is_image or _TAR.fullmatch(first.name) or os.path.isdir(first.location):
        return Images
    look = partial(_kind_by_bytes, workspace, first, group or "/")
    if not first.declared:
        return KINDS[look()]
    # With a declared checksum, finding the cache must take neither the file nor the network.
    return KINDS[workspace.remember("kind", first.name, [first.declared, group], look)]


def _is_zarr(place: File, workspace: Workspace) -> bool:
    """Whether a folder or a URL is a store. A zip is known later, by its bytes."""
    if not is_url(place.location):
        return os.path.isdir(place.location) and is_store(store_files(place, workspace))
    if place.name.lower().endswith(".zarr"):
        return True
    if place.declared or os.path.splitext(place.name)[1][1:].isalpha():
        return False
    # A server may answer anything for what lies below a file.
    with contextlib.suppress(LazydsError):
        return is_store(store_files(place, workspace))
    return False


def _kind_by_bytes(workspace: Workspace, first: File, group: str) -> str:
    (content,) = source_files(workspace, [first])
    if is_hdf5(content):
        return "records" if _holds_records(content, group) else "hdf5"
    with buffered(content) as reader:
        head = reader.read(HEAD_BYTES)
    refuse_compressed(content, head)
    if head.startswith(NPY_MAGIC):
        return "numpy"
    if head.startswith(ZIP_MAGIC):
        state = [content.label, content.stamp]
        return workspace.remember("kind", first.name, state, partial(_kind_of_zip, content))
    with buffered(content) as reader:
        if tarfile.is_tarfile(reader):
            return "images"
    refuse_other_format(first.label, head)
    found = f"it starts with {head!r}" if head else "it is empty"
    raise SourceError(
        f"{first.label} is neither an HDF5 file nor a tar or zip archive: {found}. Check that it "
        "was copied whole."
    )


def _kind_of_zip(file: SourceFile) -> str:
    nodes, has_node, endings = {each.encode() for each in NODE_FILES}, False, set()
    with buffered(file) as reader:
        for name, *_ in zip_members(reader, file.stamp.size, file.label, []):
            has_node = has_node or name.rpartition(b"/")[2] in nodes
            endings.add(name.endswith(b".npy"))
    if has_node and (not isinstance(file, LocalFile) or is_store(ZipFiles(file))):
        return "zarr"
    return "numpy" if endings == {True} else "images"


def _holds_records(content: SourceFile, path: str) -> bool:
    """Whether a group has modelforge's tags, molecules, or more alike groups than splits make."""
    with opened(content) as file:
        root = file.get(path)
        if not isinstance(root, h5py.Group):
            return False
        groups = [root.get(name) for name in itertools.islice(root, 4)]
        if not groups or not all(isinstance(group, h5py.Group) for group in groups):
            return False
        if "n_configs" in groups[0] or "grouped_n_configs" in groups[0]:
            return True
        if all(map(_is_molecule, groups)):
            return True
        # As records, the test set would be joined to the training set.
        if "train" in root:
            return False
        shared = set.intersection(*map(set, groups))
        return len(groups) == 4 and any(isinstance(groups[0].get(n), h5py.Dataset) for n in shared)


def _is_molecule(group: h5py.Group) -> bool:
    """Whether a group has A atomic numbers and an array of shape (C, A, 3), as in SPICE and ANI."""
    atoms = group.get("atomic_numbers", group.get("species"))
    if not isinstance(atoms, h5py.Dataset) or atoms.ndim != 1:
        return False
    shapes = (getattr(each, "shape", None) or () for each in group.values())
    return any(shape[1:] == (len(atoms), 3) for shape in shapes)
