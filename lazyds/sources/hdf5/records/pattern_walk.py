"""The pass over a file whose records a pattern names: groups at any depth, datasets, or itself."""

import contextlib
import fnmatch
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l

from lazyds.errors import SourceError
from lazyds.progress import progress
from lazyds.sources.hdf5.records.groups import attr_names, link_names, small_metadata_cache
from lazyds.sources.hdf5.records.keys import IN_DATASET, IN_RECORD, LONE_KEY, UNKNOWN
from lazyds.sources.hdf5.records.options import EACH_FILE, RecordOptions
from lazyds.sources.hdf5.records.survey import RecordSurvey
from lazyds.sources.hdf5.records.walk import UNITS, RecordWalk
from lazyds.sources.variable_names import name_text


def walk_for(options: RecordOptions, names: Sequence[str]) -> Callable[..., RecordWalk]:
    """The pass that some options need. Under `record=`, records are named after files' `names`."""
    return functools.partial(PatternWalk, names=names) if options.record else RecordWalk


class PatternWalk(RecordWalk):
    """Each record is named after its file, and inherits the scalars and attrs above it."""

    def __init__(
        self,
        survey: RecordSurvey,
        number: int,
        handle: h5py.File,
        options: RecordOptions,
        names: Sequence[str],
    ) -> None:
        super().__init__(survey, number, handle, options)
        self.pattern, self.file_name = options.record or EACH_FILE, names[number]
        # Members at the pattern's depth, or as near to it as any lie, for a message.
        self.examples: dict[int, list[str]] = {}

    def run(self) -> None:
        parent, first = self.parent_group().id, len(self.survey)
        above = [b""] + [b"/" + part.encode() for part in self.parent.split("/") if part]
        *ancestors, at = itertools.accumulate(above)
        if self.pattern == EACH_FILE:
            self.add_group(parent, at, "")
        else:
            with progress(f"Indexing {self.label}", len(parent), unit=" records") as advance:
                self.search(parent, at, "", self.pattern.split("/"), advance)
        if len(self.survey) == first:
            raise self.no_match(at)
        for path in reversed(ancestors):
            group = self.handle[path or b"/"].id
            self.members.expect_here(group, path)
            scalars = [name for name in link_names(group) if _is_scalar(group, name)]
            self.inherit(group, path, scalars, first)

    def add_record(self, name: str, path: bytes, count: int) -> int:
        return super().add_record(f"{self.file_name}/{name}".rstrip("/"), path, count)

    def search(
        self,
        group: h5g.GroupID,
        at: bytes,
        prefix: str,
        parts: Sequence[str],
        advance: Callable[[int], object] = lambda count: None,
    ) -> None:
        """Add the records below a group. `prefix` starts their names."""
        names, first, is_last = link_names(group), len(self.survey), len(parts) == 1
        self.examples.setdefault(len(parts), []).extend(prefix + name_text(n) for n in names[:10])
        scalars: dict[bytes, bool] = {}
        with small_metadata_cache(self.handle, names) if is_last else contextlib.nullcontext():
            for name in names:
                advance(1)
                path, text = at + b"/" + name, name_text(name)
                if not fnmatch.fnmatchcase(text, parts[0]):
                    if _is_scalar(group, name):
                        scalars[name] = False
                    continue
                member = self.members.open(group, name, at + b"/", h5py.h5o.open)
                if isinstance(member, h5g.GroupID) and is_last:
                    self.add_group(member, path, prefix + text)
                elif isinstance(member, h5g.GroupID):
                    self.search(member, path, f"{prefix}{text}/", parts[1:])
                elif isinstance(member, h5d.DatasetID) and member.shape == ():
                    scalars[name] = is_last
                elif isinstance(member, h5d.DatasetID) and is_last:
                    self.add_dataset(member, path, prefix + text)
                else:
                    self.survey.strays.append(name_text(path))
            if len(self.survey) == first:
                # With no others to describe, the scalars that fit are the records.
                for name in [name for name, fits in scalars.items() if fits]:
                    del scalars[name]
                    self.add_dataset(
                        h5d.open(group, name), at + b"/" + name, prefix + name_text(name)
                    )
        self.inherit(group, at, list(scalars), first)

    def add_dataset(self, dataset: h5d.DatasetID, path: bytes, name: str) -> None:
        """Add a record that is one dataset, with its attrs."""
        record = self.add_record(name, path, UNKNOWN)
        self.survey.lone.append(record)
        key, form, offset = self.describe(LONE_KEY, dataset, path)
        self.add_entry(record, key, form, IN_RECORD if offset == IN_DATASET else offset)
        for attr in attr_names(dataset):
            if attr == LONE_KEY:
                self.survey.strays.append(f"{name_text(path)}@{name_text(attr)}")
            elif attr in self.wanted if self.wanted else attr not in UNITS:
                self.add_entry(record, *self.describe(attr, h5a.open(dataset, attr), path))

    def inherit(self, group: h5g.GroupID, at: bytes, scalars: list[bytes], first: int) -> None:
        """Give a group's scalars and attrs to the records from `first` on that have none such."""
        survey, holder = self.survey, len(self.survey.holders)
        survey.holders.append(at)
        below = np.arange(first, len(survey))
        found: list[tuple[bytes, Callable[..., Any]]] = [(name, h5d.open) for name in scalars]
        found += [(name, h5a.open) for name in attr_names(group)]
        for name, open_member in found if len(below) else ():
            # The latest entries are those of the latest records.
            own = self.keys[name].entries[-4 * len(below) :: 4] if name in self.keys else []
            if heirs := np.setdiff1d(below, own).tolist():
                key, form, offset = self.describe(name, open_member(group, name), at)
                for record in heirs:
                    self.add_entry(record, key, form, offset)
                    key.inherited.extend((record, holder))

    def no_match(self, at: bytes) -> SourceError:
        found = next((names for _, names in sorted(self.examples.items()) if names), [])
        return SourceError(
            f"record={self.pattern!r} fits nothing in {name_text(at) or '/'!r} of {self.label}, "
            f"which holds {found[:10]}. Give a pattern for the path of a record below group=, "
            "such as '*', or '.' if each file is one record."
        )


def _is_scalar(group: h5g.GroupID, name: bytes) -> bool:
    """Whether a member is a scalar dataset. It was not asked for, so no link is followed."""
    if group.links.get_info(name).type != h5l.TYPE_HARD:
        return False
    member = h5py.h5o.open(group, name)
    return isinstance(member, h5d.DatasetID) and member.shape == ()
