"""The `HDF5` source."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import partial

from lazyds.fetch.in_place import SourceFile, source_files
from lazyds.fetch.locate import Checksums, File, Paths, freeze_paths
from lazyds.fetch.workspace import Workspace
from lazyds.model.table import Table
from lazyds.source_protocol import Division, Identity, Review
from lazyds.sources.arrays.division import LINKED, divide
from lazyds.sources.arrays.options import ArrayOptions, Dims, SampleDim
from lazyds.sources.arrays.review import review_arrays
from lazyds.sources.arrays.table import JoinedFiles, join_files
from lazyds.sources.hdf5.arrays.described import describe_file
from lazyds.sources.hdf5.arrays.links import Link, linked_digests
from lazyds.sources.hdf5.arrays.walk import ArrayWalk
from lazyds.sources.hdf5.foreign import refuse_pandas_store
from lazyds.sources.hdf5.handles import find_files
from lazyds.sources.options import freeze_options, frozen_names, group_path, source_class
from lazyds.sources.variable_names import Keys, paths_by_name, variable_name
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import is_url


@source_class
class HDF5:
    """Arrays that share their first axis, which becomes `sample`, in HDF5 or netCDF-4 files.

    Values are h5py's, in native byte order, with text decoded. A `/` in a name becomes `.`, each
    field of a compound type becomes a variable, and a variable-length dataset becomes a ragged
    variable. What cannot be kept is listed in `attrs["left_out"]`.

    Attributes:
        path: A path, a URL, a glob or a list of them. Several files are joined along `sample`.
            A URL is downloaded whole, unless it is opened with `download=False`.
        keys: The datasets to read, with their coordinates: a list of names, or a mapping from new
            name to path. By default all are read: the largest gives the number of samples, and
            small ones of other lengths, such as class names, are kept as constants.
        group: The group to read in, instead of the root.
        checksum: `"algorithm:hexdigest"` of the file, or a mapping from file name to that.
        unpacked_checksum: The same for the content of a compressed file.
        sample_dim: The axis that counts the samples, as a dimension's name or an axis number.
            `"file"` makes each file one sample.
        dims: Names for the axes: a mapping from a pattern of array names to a name for each axis,
            such as `{"fields/*": ("sample", "y", "x")}`.
        decode_cf: Whether to decode each file's packed numbers and times, as xarray does.
        images: The names of the arrays that hold an image file, such as a JPEG, for each sample.

    Examples:
        >>> import h5py, lazyds, numpy as np
        >>> with h5py.File("digits.h5", "w") as file:
        ...     file["train/x"], file["train/y"] = np.zeros((100, 28, 28)), np.arange(100) % 10
        >>> source = lazyds.HDF5("digits.h5", group="train", keys={"image": "x", "label": "y"})
        >>> ds = lazyds.open(source)
        >>> ds.image.shape, ds.label.dims
        ((100, 28, 28), ('sample',))
    """

    path: Paths
    _: KW_ONLY
    keys: Keys = None
    group: str | None = None
    checksum: Checksums = None
    unpacked_checksum: Checksums = None
    sample_dim: SampleDim = None
    dims: Dims = None
    decode_cf: bool = False
    images: Sequence[str] | None = None

    def __post_init__(self) -> None:
        group_path(self.group)
        ArrayOptions.of(self)
        keys, images = frozen_names("keys", self.keys), frozen_names("images", self.images)
        freeze_options(self, path=freeze_paths(self.path), keys=keys, images=images)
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
                    [group_path(self.group), paths_by_name(self.keys), *["cf"] * self.decode_cf],
                    find,
                )
            digests += others
            linked.append(len(others))
        options = {"group": group_path(self.group), **({LINKED: linked} if any(linked) else {})}
        return Identity(files[0].stem, digests, self.keys, options | ArrayOptions.of(self).in_key())

    def read(self, workspace: Workspace) -> Table:
        return self._join_files(workspace).table

    def _divide(self, workspace: Workspace) -> Division:
        joined = self._join_files(workspace)
        files = find_files(workspace, self.path, self.checksum, self.unpacked_checksum)
        return divide(joined, files, self.identify(workspace))

    def _join_files(self, workspace: Workspace) -> JoinedFiles:
        files = find_files(workspace, self.path, self.checksum, self.unpacked_checksum)
        pairs = zip(files, source_files(workspace, files), strict=True)
        walks = [self._walk(workspace, *pair) for pair in pairs]
        group, chosen = variable_name(group_path(self.group)), self.keys is not None
        for walk in () if chosen else walks:
            refuse_pandas_store(walk.file.label, walk.variables, walk.attrs)
        described = [describe_file(workspace, walk, group, self.sample_dim) for walk in walks]
        return join_files(described, ArrayOptions.of(self), chosen=chosen, group=group)

    def _review(self, table: Table, workspace: Workspace) -> Review:
        files = workspace.find(self.path, self.checksum, self.unpacked_checksum)
        label, chosen = files[0].label, self.keys is not None
        if not chosen:
            refuse_pandas_store(label, table.fields, table.attrs)
        return review_arrays(table, ArrayOptions.of(self), label, len(files), chosen=chosen)

    def _walk(self, workspace: Workspace, file: File, content: SourceFile) -> ArrayWalk:
        # A download has no folder to look in, and must not pull this machine's files into a cache.
        follow = isinstance(content, LocalFile) and content.path == file.location
        group, keys = group_path(self.group), paths_by_name(self.keys)
        return ArrayWalk(
            workspace, content, group, keys, follow=follow, listed_coordinates=self.decode_cf
        )

    def _links(self, workspace: Workspace, file: File, local: LocalFile) -> dict[Link, LocalFile]:
        return self._walk(workspace, file, local).links
