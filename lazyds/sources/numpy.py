"""The `NumPy` source."""

from dataclasses import KW_ONLY

from lazyds.fetch.locate import Checksums, Paths, freeze_paths
from lazyds.fetch.workspace import Workspace
from lazyds.model.table import Table
from lazyds.source_protocol import Division, Identity, Review
from lazyds.sources.arrays.choosing import choose_arrays
from lazyds.sources.arrays.division import divide
from lazyds.sources.arrays.options import ArrayOptions, Dims, SampleDim
from lazyds.sources.arrays.review import review_arrays
from lazyds.sources.arrays.table import JoinedFiles, join_files
from lazyds.sources.npy import describe_file
from lazyds.sources.options import freeze_options, frozen_names, source_class
from lazyds.sources.variable_names import Keys, paths_by_name


@source_class
class NumPy:
    """Arrays in `.npy` and `.npz` files, read in place. Nothing is ever unpickled.

    A `.npy` file gives the variable `data`, and a `.npz` file a variable for each array. Each
    field of a structured type becomes a variable of its own.

    Attributes:
        path: A path, a URL, a glob or a list of them. Several files are joined along `sample`.
            A URL is downloaded whole.
        keys: The arrays to read: a list of names, or a mapping from new name to name.
        sample_dim: The axis that counts the samples, as an axis number or a name from `dims`.
            `"file"` makes each file one sample.
        dims: Names for the axes: a mapping from a pattern of array names to a name for each axis,
            such as `{"data": ("sample", "y", "x")}`.
        checksum: `"algorithm:hexdigest"` of the file, or a mapping from file name to that.

    Examples:
        >>> import lazyds, numpy as np
        >>> for number in range(3):
        ...     np.save(f"patch{number}.npy", np.zeros((16, 16)))
        >>> lazyds.open(lazyds.NumPy("patch*.npy", sample_dim="file")).data.shape
        (3, 16, 16)
    """

    path: Paths
    _: KW_ONLY
    keys: Keys = None
    sample_dim: SampleDim = None
    dims: Dims = None
    checksum: Checksums = None

    def __post_init__(self) -> None:
        ArrayOptions.of(self)
        freeze_options(self, path=freeze_paths(self.path), keys=frozen_names("keys", self.keys))
        paths_by_name(self.keys)

    def identify(self, workspace: Workspace) -> Identity:
        files = workspace.find(self.path, self.checksum)
        digests = [workspace.digest(file) for file in files]
        return Identity(files[0].stem, digests, self.keys, ArrayOptions.of(self).in_key())

    def read(self, workspace: Workspace) -> Table:
        return self._join_files(workspace).table

    def _divide(self, workspace: Workspace) -> Division:
        joined, files = self._join_files(workspace), workspace.find(self.path, self.checksum)
        return divide(joined, files, self.identify(workspace))

    def _join_files(self, workspace: Workspace) -> JoinedFiles:
        fetched = map(workspace.fetch, workspace.find(self.path, self.checksum))
        chosen = self.keys is not None
        files = [
            choose_arrays(describe_file(workspace, each, chosen), self.keys) for each in fetched
        ]
        return join_files(files, ArrayOptions.of(self), chosen=chosen)

    def _review(self, table: Table, workspace: Workspace) -> Review:
        files, options = workspace.find(self.path, self.checksum), ArrayOptions.of(self)
        return review_arrays(table, options, files[0].label, len(files), chosen=bool(self.keys))
