"""One pass over the files, which notes the shape, type, units and place of every array.

A file can have millions of datasets, so this uses h5py's low-level calls, and as few as it can.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5s, h5t

from lazyds.errors import SourceError
from lazyds.fetch.in_place import SourceFile
from lazyds.progress import progress
from lazyds.sources.hdf5.attrs import packing_of, read_attrs
from lazyds.sources.hdf5.handles import opened, unreadable
from lazyds.sources.hdf5.records.groups import (
    GroupOpener,
    attr_names,
    link_names,
    small_metadata_cache,
)
from lazyds.sources.hdf5.records.images import image_form
from lazyds.sources.hdf5.records.keys import (
    ATOMIC_NUMBERS,
    BOOKKEEPING,
    COUNT,
    GROUPED_COUNTS,
    IN_ATTR,
    IN_DATASET,
    TAGS,
    UNKNOWN,
    Form,
    Key,
    plain_leaves,
)
from lazyds.sources.hdf5.records.options import RecordOptions
from lazyds.sources.hdf5.records.survey import RecordSurvey
from lazyds.sources.hdf5.sizes import declared_bytes, hollow_error, is_hollow
from lazyds.sources.hdf5.types import is_verbatim
from lazyds.sources.variable_names import name_text, variable_name

_NUMBERS = tuple(name.encode() for name in ATOMIC_NUMBERS)
UNITS = (b"u", b"units", b"unit")
# What all the records of a file may declare and never have written.
_HOLLOW_BYTES = 1 << 32


def survey_files(
    files: Sequence[SourceFile], options: RecordOptions, walk: "Callable[..., RecordWalk]"
) -> RecordSurvey:
    """Walk the records of each file in the order of their names."""
    survey = RecordSurvey(files)
    for number, file in enumerate(files):
        with opened(file) as handle:
            try:
                walk(survey, number, handle, options).run()
            except KeyError as error:
                # What h5py raises for a damaged header.
                raise unreadable(file, error) from error
    return survey


class RecordWalk:
    """The pass over one file, whose records are the groups in one group."""

    def __init__(
        self, survey: RecordSurvey, number: int, handle: h5py.File, options: RecordOptions
    ) -> None:
        self.survey, self.number, self.handle = survey, number, handle
        self.label = survey.files[number].label
        self.declared, self.stored = 0, survey.files[number].stamp.size
        self.members = GroupOpener(handle, self.label)
        self.parent = options.group
        self.wanted = options.keys and {path.encode() for path in options.keys.values()}
        renamed = options.keys or {}
        self.images = {variable_name(renamed.get(name, name)) for name in options.images or ()}
        self.userblock = handle.userblock_size
        self.keys: dict[bytes, Key] = {}
        self.forms: dict[object, int] = {}
        self.types: dict[bytes, tuple[np.dtype[Any], bool]] = {}
        self.text = np.empty((), h5py.string_dtype())
        self.text_type = h5t.py_create(self.text.dtype)
        self.count, self.scalar = np.empty((), np.int64), h5s.create(h5s.SCALAR)

    def parent_group(self) -> h5py.Group:
        parent = self.handle.get(self.parent or "/")
        if not isinstance(parent, h5py.Group):
            raise SourceError(
                f"{self.label} has no group {self.parent!r}. Its root holds "
                f"{list(itertools.islice(self.handle, 10))}."
                + " A pattern goes in record=, such as record='*/*'."
                * ("*" in self.parent)
            )
        self.members.expect_here(parent.id, self.parent.encode())
        return parent

    def run(self) -> None:
        parent = self.parent_group()
        names, before = link_names(parent.id), len(self.survey)
        prefix = f"/{self.parent}/".encode() if self.parent else b"/"
        with (
            progress(f"Indexing {self.label}", len(names), unit=" records") as advance,
            small_metadata_cache(self.handle, names),
        ):
            for name in names:
                group = self.members.open(parent.id, name, prefix, h5g.open)
                if isinstance(group, h5g.GroupID):
                    self.add_group(group, prefix + name, name_text(name))
                else:
                    self.survey.strays.append(name_text(prefix + name))
                advance(1)
        if len(self.survey) == before:
            raise SourceError(
                f"{self.label} has no groups in {prefix.decode()!r}, so no records. Pass "
                "record='*' if each dataset there is a record, or record='.' if each file is one. "
                "Else name the group that holds them with group=, or read arrays that share an "
                "axis with lazyds.HDF5."
            )

    def add_group(self, group: h5g.GroupID, path: bytes, name: str) -> None:
        count = self.declared_count(group)
        # Without a declared count every key has a say in what the axes mean, asked for or not.
        only = self.wanted and count != UNKNOWN and {*self.wanted, b"atomic_numbers"}
        members, at = self.members, path + b"/"
        self.count_declared_bytes(8 * max(0, count), path, COUNT)
        found = dict(members.named(group, only, at) if only else members.all(group, at))
        for attr in attr_names(group):
            if attr in found:
                self.survey.strays.append(f"{name_text(path)}@{name_text(attr)}")
            elif not only or attr in only:
                found[attr] = h5a.open(group, attr)
        if count != UNKNOWN and group.links.exists(GROUPED_COUNTS):
            self.add_packed_systems(group, path, found)
            return
        record = self.add_record(name, path, count)
        for key_path, member in found.items():
            if count == UNKNOWN or key_path not in BOOKKEEPING:
                self.add_entry(record, *self.describe(key_path, member, path))

    def declared_count(self, group: h5g.GroupID) -> int:
        try:
            h5d.open(group, COUNT).read(self.scalar, h5s.ALL, self.count, h5t.NATIVE_INT64)
        except (KeyError, OSError, TypeError, ValueError):
            # There is none, or it is not one number and so a key like any other.
            return UNKNOWN
        return max(int(self.count), UNKNOWN)

    def count_declared_bytes(self, size: int, at: bytes, path: bytes) -> None:
        self.declared += size
        if is_hollow(self.declared, self.stored, _HOLLOW_BYTES):
            what = f"{name_text(at + b'/' + path)} in {self.label}, with the records before it,"
            raise hollow_error(what, self.declared, self.stored)

    def add_record(self, name: str, path: bytes, count: int) -> int:
        survey = self.survey
        survey.names.append(name)
        survey.groups.append(path)
        survey.file_of.append(self.number)
        survey.counts.append(count)
        return len(survey) - 1

    def add_entry(
        self, record: int, key: Key, form: Form | None, offset: int, skip: int = 0
    ) -> None:
        if form is None:
            return
        token = (key.path, form.shape, id(form.dtype), form.units, id(form.lengths), form.packing)
        if (number := self.forms.get(token)) is None:
            number = self.forms[token] = len(key.forms)
            key.forms.append(form)
        key.entries.extend((record, number, offset, skip))

    def describe(self, path: bytes, member: Any, at: bytes) -> tuple[Key, Form | None, int]:
        """A dataset's or an attr's key, form and offset. One that holds nothing has no form."""
        key = self.keys.get(path) or self.new_key(path, member)
        if key.is_image:
            return key, *self.describe_images(path, member, at)
        try:
            dtype, is_plain = self.dtype_of(member.get_type())
        except (TypeError, ValueError) as error:
            key.problem = str(error)
            return key, None, IN_DATASET
        if (shape := member.shape) is None:
            return key, None, IN_DATASET
        if isinstance(member, h5a.AttrID):
            return key, Form(shape, dtype, None), IN_ATTR
        if self.wanted and path not in self.wanted and path not in _NUMBERS:
            return key, Form(shape, dtype, None), IN_DATASET
        self.count_declared_bytes(declared_bytes(shape, dtype.itemsize), at, path)
        offset = self.offset_of(member, at + b"/" + path)
        packing = packing_of(member) if dtype.kind in "iu" else ""
        form = Form(shape, dtype, self.units_of(member), None, packing)
        return key, form, offset if is_plain else IN_DATASET

    def describe_images(self, path: bytes, member: Any, at: bytes) -> tuple[Form | None, int]:
        if member.shape is None:
            return None, IN_DATASET
        offset = IN_ATTR
        try:
            if isinstance(member, h5d.DatasetID):
                self.count_declared_bytes(
                    declared_bytes(member.shape, member.dtype.itemsize), at, path
                )
                offset = self.offset_of(member, at + b"/" + path)
            form = image_form(member)
        except TypeError as error:
            raise SourceError(
                f"{name_text(path)!r} of {name_text(at) or '/'} in {self.label} holds no image "
                f"files: {error}. Leave it out of images=, which pixels do not need."
            ) from None
        return form, offset if form.lengths is None else IN_DATASET

    def offset_of(self, dataset: h5d.DatasetID, path: bytes) -> int:
        offset: int | None = dataset.get_offset()
        # Behind a user block, HDF5 gives the block's last byte for data that was never written.
        if offset is None or offset < self.userblock:
            offset, storage = IN_DATASET, dataset.get_create_plist()
            if storage.get_layout() == h5d.VIRTUAL or storage.get_external_count():
                raise self.members.elsewhere(path)
        return offset

    def new_key(self, path: bytes, member: Any) -> Key:
        """A key when it first turns up in this file, which is when its tags are read."""
        attrs = {} if isinstance(member, h5a.AttrID) else read_attrs(h5py.Dataset(member))
        tag, about = TAGS.get(str(attrs.get("format"))), attrs.get("property_type")
        key = self.keys[path] = self.survey.keys.setdefault(name_text(path), Key(path))
        key.note(tag, about if isinstance(about, str) else None, self.label)
        key.is_image = variable_name(path) in self.images
        return key

    def dtype_of(self, stored: h5t.TypeID) -> tuple[np.dtype[Any], bool]:
        """A type's dtype, and whether numpy can take its bytes as they are in the file."""
        encoded = stored.encode()
        if encoded not in self.types:
            dtype = stored.dtype
            plain_leaves(dtype)
            is_plain = dtype.kind in "biufc" and is_verbatim(stored)
            self.types[encoded] = dtype, is_plain
        return self.types[encoded]

    def units_of(self, dataset: h5d.DatasetID) -> str | None:
        for name in UNITS:
            if h5a.exists(dataset, name):
                try:
                    h5a.open(dataset, name).read(self.text, self.text_type)
                    return name_text(self.text.item())
                except (OSError, TypeError):
                    # It is not the scalar of variable length that h5py writes.
                    units = read_attrs(h5py.Dataset(dataset))[name.decode()]
                    return None if units is None else " ".join(map(str, np.ravel(units)))
        return None

    def add_packed_systems(self, group: h5g.GroupID, path: bytes, found: dict[bytes, Any]) -> None:
        """Add a record for each of the systems that modelforge has packed into one group."""
        packed = h5py.Group(group)
        for name in BOOKKEEPING[1:]:
            self.count_declared_bytes(8 * packed[name].size, path, name)
        counts = np.ravel(packed[GROUPED_COUNTS][()]).tolist()
        names = np.ravel(packed[b"grouped_names"][()]).tolist()
        if min(counts, default=0) < 0 or sum(counts) != packed[b"grouped_indices"].size:
            raise self.mispacked(path, b"grouped_indices")
        owners = np.repeat(np.arange(len(counts)), counts)
        if len(names) != len(counts) or not np.array_equal(packed[b"grouped_indices"][()], owners):
            raise self.mispacked(path, b"grouped_names or grouped_indices")
        records = [
            self.add_record(name_text(name), path, count)
            for name, count in zip(names, counts, strict=True)
        ]
        for key_path in found.keys() - BOOKKEEPING:
            key, form, offset = self.describe(key_path, found[key_path], path)
            if form is None:
                continue
            by_conformer = key.tag is not None and key.tag.has_conformers
            if form.shape[:1] != (len(owners) if by_conformer else len(counts),):
                raise self.mispacked(path, key_path)
            skip, inner = 0, form.shape[1:]
            for record, count in zip(records, counts, strict=True):
                shape = (count, *inner) if by_conformer else inner
                lengths = None if form.lengths is None else form.lengths[skip // inner[0] :]
                self.add_entry(
                    record, key, form._replace(shape=shape, lengths=lengths), offset, skip
                )
                skip += math.prod(shape)

    def mispacked(self, path: bytes, what: bytes) -> SourceError:
        return SourceError(
            f"In {name_text(path)} of {self.label}, {name_text(what)} does not fit "
            "grouped_n_configs, so the systems cannot be told apart. Write the file again."
        )
