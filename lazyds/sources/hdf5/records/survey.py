"""What a walk over the files finds: the records, and the shape and place of each array."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lazyds.fetch.in_place import SourceFile
from lazyds.sources.hdf5.handles import opened
from lazyds.sources.hdf5.records.groups import (
    GroupOpener,
    attr_names,
)
from lazyds.sources.hdf5.records.keys import (
    BOOKKEEPING,
    LONE_KEY,
    Key,
)
from lazyds.sources.variable_names import name_text


@dataclass
class RecordSurvey:
    """The records of all the files, in order, and their keys by path.

    Attributes:
        groups: The path of each record's group. Records in modelforge's grouped layout share one.
        counts: The number of conformers that each record declares, or `UNKNOWN`.
        strays: The arrays that lie beside the records, and are in none.
        holders: The paths of the groups above the records, whose scalars and attrs they inherit.
        lone: The records that are one dataset.
    """

    files: Sequence[SourceFile]
    names: list[str] = field(default_factory=list)
    groups: list[bytes] = field(default_factory=list)
    file_of: "array[int]" = field(default_factory=lambda: array("q"))
    counts: "array[int]" = field(default_factory=lambda: array("q"))
    keys: dict[str, Key] = field(default_factory=dict)
    strays: list[str] = field(default_factory=list)
    holders: list[bytes] = field(default_factory=list)
    lone: "array[int]" = field(default_factory=lambda: array("q"))

    def __len__(self) -> int:
        return len(self.names)

    def where(self, record: int | np.integer[Any]) -> str:
        """A record, for messages."""
        return f"record {self.names[record]!r} of {self.files[self.file_of[record]].label}"

    def key_names(self, record: int) -> list[str]:
        """All the keys of one record, asked for or not."""
        file, at = self.files[self.file_of[record]], self.groups[record]
        with opened(file) as handle:
            own = handle[at or b"/"].id
            found = GroupOpener(handle, file.label).all(own, at + b"/")
            paths = [LONE_KEY] if record in self.lone else [path for path, _ in found]
            paths += attr_names(own)
        paths += [key.path for key in self.keys.values() if record in key.inherited[::2]]
        return [name_text(path) for path in paths if path not in BOOKKEEPING]
