"""The `HDF5` source."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial

from lazyds.fetch.locate import Checksums, File, Paths, freeze_paths
from lazyds.fetch.workspace import Workspace
from lazyds.model.table import Table
from lazyds.source_protocol import Identity
from lazyds.sources.hdf5.arrays.links import Link, linked_digests
from lazyds.sources.hdf5.arrays.tables import table_of
from lazyds.sources.hdf5.arrays.walk import Walk
from lazyds.sources.hdf5.handles import find_files
from lazyds.sources.hdf5.names import Keys, paths_by_name, variable_name
from lazyds.sources.options import describe, frozen_names, group_path
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import is_url


@dataclass(frozen=True, repr=False)
class HDF5:
    """Arrays that share their first axis, which becomes `sample`, in HDF5 or netCDF-4 files.

    Values are h5py's, in native byte order, with text decoded and no CF decoding. A `/` in a
    name becomes `.`, each field of a compound type becomes a variable, and a variable-length
    dataset becomes a ragged one. What cannot be kept is listed in `attrs["left_out"]`.

    Attributes:
        path: A path, a URL, a glob or a list of them. Several files are joined along `sample`.
        keys: The datasets to read, all of one length: a list of names, or a mapping from new
            name to path. By default all are read: the largest gives the number of samples, and
            small ones of other lengths, such as class names, ride along.
        group: The group to read in, instead of the root.
        checksum: `"algorithm:hexdigest"` of the file, or a mapping from file name to that.
        unpacked_checksum: The same for the content of a gzipped file.
    """

    path: Paths
    _: KW_ONLY
    keys: Keys = None
    group: str | None = None
    checksum: Checksums = None
    unpacked_checksum: Checksums = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", freeze_paths(self.path))
        object.__setattr__(self, "keys", frozen_names("keys", self.keys))
        for name in ("checksum", "unpacked_checksum"):
            if isinstance(value := getattr(self, name), Mapping):
                object.__setattr__(self, name, dict(value))
        group_path(self.group)
        paths_by_name(self.keys)

    def identify(self, workspace: Workspace) -> Identity:
        files = find_files(workspace, self.path, self.checksum, self.unpacked_checksum)
        digests, linked = [], []
        for file in files:
            digests.append(digest := workspace.digest(file))
            others = []
            if not is_url(file.location):
                find = partial(self._links, workspace, file)
                others = linked_digests(
                    workspace, file, digest, [self._group, paths_by_name(self.keys)], find
                )
            digests += others
            linked.append(len(others))
        options = {"group": self._group, **({"linked": linked} if any(linked) else {})}
        return Identity(files[0].stem, digests, self.keys, options)

    def read(self, workspace: Workspace) -> Table:
        files = find_files(workspace, self.path, self.checksum, self.unpacked_checksum)
        walks = [self._walk(workspace, file, workspace.fetch(file)) for file in files]
        return table_of(workspace, walks, variable_name(self._group), chosen=self.keys is not None)

    def _walk(self, workspace: Workspace, file: File, local: LocalFile) -> Walk:
        # A download has no folder to look in, and must not pull this machine's files into a cache.
        follow = local.path == file.location
        return Walk(workspace, local, self._group, paths_by_name(self.keys), follow=follow)

    def _links(self, workspace: Workspace, file: File, local: LocalFile) -> dict[Link, LocalFile]:
        return self._walk(workspace, file, local).links

    @property
    def _group(self) -> str:
        return group_path(self.group)

    def __repr__(self) -> str:
        return describe(self)

    def __hash__(self) -> int:
        # Mappings have no hash, and equal sources need only agree on what is hashed.
        return hash((self.path, self.group))
