"""The `HDF5` source."""

from dataclasses import KW_ONLY
from functools import partial

from lazyds.fetch.locate import Checksums, File, Paths, freeze_paths
from lazyds.fetch.workspace import Workspace
from lazyds.model.table import Table
from lazyds.source_protocol import Identity
from lazyds.sources.hdf5.arrays.links import Link, linked_digests
from lazyds.sources.hdf5.arrays.tables import join_files
from lazyds.sources.hdf5.arrays.walk import ArrayWalk
from lazyds.sources.hdf5.handles import find_files
from lazyds.sources.hdf5.names import Keys, paths_by_name, variable_name
from lazyds.sources.options import freeze_options, frozen_names, group_path, source_class
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import is_url


@source_class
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
        group_path(self.group)
        freeze_options(self, path=freeze_paths(self.path), keys=frozen_names("keys", self.keys))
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
                    workspace,
                    file,
                    digest,
                    [group_path(self.group), paths_by_name(self.keys)],
                    find,
                )
            digests += others
            linked.append(len(others))
        options = {"group": group_path(self.group), **({"linked": linked} if any(linked) else {})}
        return Identity(files[0].stem, digests, self.keys, options)

    def read(self, workspace: Workspace) -> Table:
        files = find_files(workspace, self.path, self.checksum, self.unpacked_checksum)
        walks = [self._walk(workspace, file, workspace.fetch(file)) for file in files]
        return join_files(
            workspace, walks, variable_name(group_path(self.group)), chosen=self.keys is not None
        )

    def _walk(self, workspace: Workspace, file: File, local: LocalFile) -> ArrayWalk:
        # A download has no folder to look in, and must not pull this machine's files into a cache.
        follow = local.path == file.location
        return ArrayWalk(
            workspace, local, group_path(self.group), paths_by_name(self.keys), follow=follow
        )

    def _links(self, workspace: Workspace, file: File, local: LocalFile) -> dict[Link, LocalFile]:
        return self._walk(workspace, file, local).links
