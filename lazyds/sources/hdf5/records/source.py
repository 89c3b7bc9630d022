"""The `Records` source."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, Literal

from lazyds.digests import digest_json
from lazyds.errors import warn
from lazyds.fetch.in_place import SourceFile, source_files
from lazyds.fetch.locate import Checksums, Paths, freeze_paths
from lazyds.fetch.workspace import Workspace
from lazyds.fingerprint.released_names import released_fields
from lazyds.model.attrs import join_attrs
from lazyds.model.table import Table
from lazyds.source_protocol import Division, Identity, Review
from lazyds.sources.hdf5.attrs import read_attrs
from lazyds.sources.hdf5.handles import find_files, opened
from lazyds.sources.hdf5.records import index
from lazyds.sources.hdf5.records.division import divide
from lazyds.sources.hdf5.records.doubts import doubts_about
from lazyds.sources.hdf5.records.file_names import file_names
from lazyds.sources.hdf5.records.layout import table_from_index
from lazyds.sources.hdf5.records.options import (
    Elements,
    Kinds,
    RecordOptions,
    element_rules,
    record_pattern,
)
from lazyds.sources.hdf5.records.pattern_walk import walk_for
from lazyds.sources.hdf5.records.saved_survey import survey_apart
from lazyds.sources.hdf5.records.walk import survey_files
from lazyds.sources.options import freeze_options, frozen_names, group_path, source_class
from lazyds.sources.saved_index import SavedIndex
from lazyds.sources.variable_names import Keys, paths_by_name, variable_name


@source_class
class Records:
    """HDF5 files with one group, dataset or file per record, such as a molecule or an episode.

    A sample is one conformer or step, or a whole record where there are none. The variable
    `record` names its record. Values whose length varies are ragged.

    Attributes:
        path: A path, an fsspec URL, a glob or a list of them. Several files are joined.
            A URL is downloaded whole, unless it is opened with `download=False`.
        keys: The arrays to read from each record: a list of paths within it, or a mapping from
            new name to path. By default all are read.
        group: The group whose members are the records, if that is not the root.
        checksum: `"algorithm:hexdigest"` of the file as named, or a mapping from name to that.
        unpacked_checksum: The same for the content of a compressed file.
        kinds: What the axes of a key mean, where tags and shapes do not say: `"per_system"`,
            `"per_atom"`, `"per_pair"`, `"per_record"` or `"per_record_atom"`. Give a mapping
            from key to kind, or one kind for all arrays.
        on_missing: What to do if a record lacks a key. `"skip"` leaves the record out, and
            `"drop_key"` leaves the key out of all records.
        on_nan: What to do with a sample that holds a NaN: `"keep"` it, `"skip"` it, or `"raise"`.
        elements: Keep the records that fit any of these tuples of atomic numbers. A record fits
            if it has every positive number's element, and no negative number's. So
            `[(6, -9), (7,)]` means carbon without fluorine, or nitrogen.
        record: A pattern for the path of a record below `group`, such as `"*/*"` for those two
            levels down. `"."` makes each file one record. A record may be a single dataset, which
            becomes the variable `data`. With a pattern, each record's name starts with its file's
            name, and a record also gets the scalars and attrs of the groups above it.
        images: The keys that hold image files, such as JPEGs. They may be stored as
            variable-length uint8, as padded rows of uint8, or as fixed byte strings.

    Examples:
        >>> import h5py, lazyds, numpy as np
        >>> with h5py.File("demos.h5", "w") as file:
        ...     for name, steps in [("lift", 2), ("push", 3)]:
        ...         file[f"{name}/action"] = np.ones((steps, 7))
        ...         file[f"{name}/reward"] = np.ones(steps)
        >>> ds = lazyds.open(lazyds.Records("demos.h5"))
        >>> ds.action.shape, ds.record.values.tolist()
        ((5, 7), ['lift', 'lift', 'push', 'push', 'push'])
    """

    path: Paths
    _: KW_ONLY
    keys: Keys = None
    group: str | None = None
    checksum: Checksums = None
    unpacked_checksum: Checksums = None
    kinds: Kinds = None
    on_missing: Literal["raise", "skip", "drop_key"] = "raise"
    on_nan: Literal["keep", "skip", "raise"] = "keep"
    elements: Elements = None
    record: str | None = None
    images: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        keys, rules = frozen_names("keys", self.keys), element_rules(self.elements)
        path, images = freeze_paths(self.path), frozen_names("images", self.images)
        freeze_options(self, path=path, keys=keys, elements=rules or None, images=images)
        self._options()

    def identify(self, workspace: Workspace) -> Identity:
        """Say what would be read, without reading any data."""
        files = find_files(workspace, self.path, self.checksum, self.unpacked_checksum)
        options = released_fields(self._options())
        keys = options.pop("keys")
        if keys and all(name == path for name, path in keys.items()):
            keys = list(keys)
        if self.record is not None:
            options["file_names"] = digest_json(file_names(files, self.path))
        return Identity(files[0].stem, [workspace.digest(file) for file in files], keys, options)

    def read(self, workspace: Workspace) -> Table:
        """Give the samples lazily. The first call for some files and options indexes them."""
        return self._read(workspace)[0]

    def _divide(self, workspace: Workspace) -> Division:
        table, saved = self._read(workspace)
        files = find_files(workspace, self.path, self.checksum, self.unpacked_checksum)
        return divide(workspace, files, saved, table, prefixed=self.record is not None)

    def _read(self, workspace: Workspace) -> tuple[Table, SavedIndex]:
        found = find_files(workspace, self.path, self.checksum, self.unpacked_checksum)
        files, options = source_files(workspace, found), self._options()
        names = file_names(found, self.path) if options.record else []
        how = [index.FORMAT, released_fields(options)]

        def save(empty: SavedIndex) -> None:
            if workspace.per_file:
                survey = survey_apart(workspace, files, names, options, how)
            else:
                survey = survey_files(files, options, walk_for(options, names))
            index.save_index(survey, options, empty)

        key = [*how, [file.stamp for file in files], *names]
        saved = SavedIndex.made(workspace, "index", found[0].stem, key, save)
        table = table_from_index(saved.facts, saved.column, files)
        if report := index.describe_dropped(table.attrs):
            warn(f"{index.label_of(files)}: {report}")
        return replace(table, attrs={**_file_attrs(files, options.group), **table.attrs}), saved

    def _review(self, table: Table, workspace: Workspace) -> Review:
        files = workspace.find(self.path, self.checksum, self.unpacked_checksum)
        return Review(list(doubts_about(table, self._options(), index.label_of(files), len(files))))

    def _options(self) -> RecordOptions:
        kinds = dict(self.kinds) or None if isinstance(self.kinds, Mapping) else self.kinds
        group = group_path(self.group)
        rules = element_rules(self.elements)
        paths = paths_by_name(self.keys)
        keys = paths and {name: path.strip("/") for name, path in paths.items()}
        record = record_pattern(self.record)
        images = sorted(set(map(variable_name, self.images or ()))) or None
        return RecordOptions(
            keys, group, kinds, self.on_missing, self.on_nan, rules, record, images
        )


def _file_attrs(files: list[SourceFile], group: str) -> dict[str, Any]:
    """The attrs of the root and of the records' group, where all the files agree on them."""
    found = []
    for file in files:
        with opened(file) as handle:
            found.append({**read_attrs(handle["/"]), **read_attrs(handle[group or "/"])})
    return join_attrs(found)[0]
