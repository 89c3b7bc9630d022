"""What is known of one key across all the records."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lazyds.errors import SourceError
from lazyds.model.runs import Rows
from lazyds.sources.dtypes import Leaf, leaves
from lazyds.sources.hdf5.records.options import AxisKind
from lazyds.sources.hdf5.types import value_dtype
from lazyds.sources.variable_names import name_text

# In place of a byte offset: the values are a dataset that h5py must read, an attr, or such a
# dataset that is itself the record.
IN_DATASET, IN_ATTR, IN_RECORD = -1, -2, -3
# The key of a record that is one dataset.
LONE_KEY = b"data"
# In place of a size that is not known, as in a record that lacks the key.
UNKNOWN = -1
# The names by which untagged files tell which key holds the elements.
ATOMIC_NUMBERS = ("atomic_numbers", "species")
# The datasets in which modelforge counts and names conformers. They are no keys of a record.
COUNT, GROUPED_COUNTS = b"n_configs", b"grouped_n_configs"
BOOKKEEPING = (COUNT, GROUPED_COUNTS, b"grouped_names", b"grouped_indices")

# modelforge's `format` attr: schema 2, its grouped variant, and the schema before them.
TAGS = {
    "atomic_numbers": AxisKind.RECORD_ATOM,
    "per_atom": AxisKind.ATOM,
    "per_system": AxisKind.SYSTEM,
    "meta_data": AxisKind.RECORD,
    "atomic_numbers_grouped": AxisKind.RECORD_ATOM,
    "single_atom": AxisKind.RECORD_ATOM,
    "series_atom": AxisKind.ATOM,
    "series_mol": AxisKind.SYSTEM,
    "single_rec": AxisKind.RECORD,
}


class Form(NamedTuple):
    """What one record's array looks like. Most records share theirs with many others.

    Attributes:
        lengths: The size of each image file, where they are of variable length.
        packing: The attrs that would decode its integers, as text.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    units: str | None
    lengths: Rows | None = None
    packing: str = ""


@dataclass
class Key:
    """One path within the records.

    Attributes:
        tag: The kind that the file declares, if it does.
        problem: Why the values cannot be read, if they cannot.
        entries: Four numbers for each record that has the key: see `KeyPlaces`.
        inherited: Two for each that has it from a group above: the record, and that group's place
            in `RecordSurvey.holders`.
        is_image: Whether it holds image files. Its forms then describe their bytes.
    """

    path: bytes
    tag: AxisKind | None = None
    property_type: str | None = None
    problem: str | None = None
    forms: list[Form] = field(default_factory=list)
    entries: "array[int]" = field(default_factory=lambda: array("q"))
    inherited: "array[int]" = field(default_factory=lambda: array("q"))
    is_image: bool = False

    @property
    def records(self) -> int:
        """How many records have the key."""
        return len(self.entries) // 4

    @property
    def is_attr(self) -> bool:
        """Whether the key is an attr in every record that has it."""
        return set(self.entries[2::4]) == {IN_ATTR}

    def note(self, tag: AxisKind | None, property_type: str | None, label: str) -> None:
        """Take in what one more file declares of it."""
        if tag and self.tag and tag != self.tag:
            raise SourceError(
                f"{name_text(self.path)!r} is tagged {tag} in {label}, but {self.tag} in an "
                "earlier file. Open the files apart."
            )
        self.tag, self.property_type = self.tag or tag, self.property_type or property_type

    def by_record(self, records: int) -> "KeyPlaces":
        """The entries, with `UNKNOWN` for the records that have none."""
        found = np.frombuffer(self.entries, np.int64).reshape(-1, 4)
        table = np.full((3, records), UNKNOWN)
        table[:, found[:, 0]] = found[:, 1:].T
        return KeyPlaces(*table)

    def sizes(self, records: int) -> Rows | None:
        """The size of each axis in each record, or `None` if the number of axes varies."""
        shapes = [form.shape for form in self.forms]
        # `[]` is how people write "none of these", whatever shape one of them has.
        full = [shape for shape in shapes if shape[:1] != (0,)] or shapes
        ndim = len(full[0]) if full else 0
        if any(len(shape) != ndim for shape in full) or (full != shapes and not ndim):
            return None
        if full != shapes:
            none = (0, *[UNKNOWN] * (ndim - 1))
            shapes = [none if shape[:1] == (0,) else shape for shape in shapes]
        # A record without the key has form -1, which picks the last row.
        table = np.array([*shapes, (UNKNOWN,) * ndim], np.int64)
        return table[self.by_record(records).form]


class KeyPlaces(NamedTuple):
    """Where each record's values are.

    Attributes:
        form: Its place in `Key.forms`.
        offset: The first byte of the dataset in the file, or one of the `IN_` values.
        skip: How many of the dataset's elements are other records', and come first.
    """

    form: Rows
    offset: Rows
    skip: Rows


def plain_leaves(dtype: np.dtype[Any]) -> list[Leaf]:
    """The variables that a dtype gives. Raises `TypeError` if one is neither numbers nor text."""
    return [leaf._replace(dtype=value_dtype(leaf.dtype)) for leaf in leaves(dtype)]
