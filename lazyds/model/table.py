"""A dataset as lazyds reads it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from lazyds.digests import digest_json
from lazyds.errors import DatasetError
from lazyds.model.column import Column
from lazyds.model.provenance import Root
from lazyds.model.views import RootedView

SAMPLE = "sample"
# The variable that names each sample's record. `split` keeps its groups whole.
RECORD = "record"
# The root attributes that describe a cache, and not its data.
CACHE_ATTRS = ("data_keys", "sources", "checksum", "lazyds")

_LENGTH_MODULUS = 8_388_593


@dataclass(frozen=True)
class Field:
    """One variable. Its first dimension is `sample`, a ragged one, or else it rides along."""

    dims: tuple[str, ...]
    column: Column
    attrs: dict[str, Any] = field(default_factory=dict)
    is_coord: bool = False


@dataclass(frozen=True)
class Ragged:
    """Which rows of a ragged dimension each sample has.

    Attributes:
        start: Each sample's first row, as int64. Samples may share rows.
        count: How many rows it has, as int64.
        origin: Ties the starts to the values that they count in. `Table.rooted` sets a source's.
    """

    start: Column
    count: Column
    origin: int = 0


def make_origin(token: object, length: int) -> int:
    """An origin id. It holds the length of the values too, and is exact as a JSON number."""
    return int(digest_json(token)[:7], 16) * _LENGTH_MODULUS + length % _LENGTH_MODULUS


def origin_fits(origin: int, length: int) -> bool:
    """Whether an origin id was made for values of this length."""
    return origin % _LENGTH_MODULUS == length % _LENGTH_MODULUS


def ragged_names(dim: str) -> tuple[str, str, str]:
    """The names of a ragged dimension's start, count and origin coordinates."""
    return f"{dim}_start", f"{dim}_count", f"{dim}_origin"


@dataclass(frozen=True)
class Table:
    """Variables by name, the ragged dimensions among theirs, and the dataset's attrs."""

    fields: dict[str, Field]
    ragged: dict[str, Ragged] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for dim in self.ragged:
            for name in set(ragged_names(dim)) & set(self.fields):
                raise DatasetError(
                    f"The variable {name!r} has the name of a coordinate of the ragged dimension "
                    f"{dim!r}. Give it another name."
                )

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {}
        for ragged in self.ragged.values():
            sizes[SAMPLE] = len(ragged.start)
        for each in self.fields.values():
            sizes.update(zip(each.dims, each.column.shape, strict=True))
        return sizes

    def __len__(self) -> int:
        if SAMPLE not in self.sizes:
            raise DatasetError(
                f"The dataset has no 'sample' dimension, only {list(self.sizes)}. Rename the one "
                "that counts its samples: ds.rename({'<dimension>': 'sample'})."
            )
        if math.isnan(length := self.sizes[SAMPLE]):
            raise DatasetError(
                "The number of samples is unknown, as it is under a lazy mask. Materialize the "
                "dataset first, or filter it with lazyds.select."
            )
        return length

    def ragged_dim(self, name: str) -> str | None:
        """The ragged dimension that a variable lies along, if it does."""
        dims = self.fields[name].dims
        return dims[0] if dims and dims[0] in self.ragged else None

    def item_names(self) -> list[str]:
        """The variables that have a value for each sample."""
        along = {SAMPLE, *self.ragged}
        return [name for name, each in self.fields.items() if along.intersection(each.dims[:1])]

    def only(self, names: Iterable[str]) -> "Table":
        """Some of the variables that items have, in the order given."""
        names, known = list(names), self.item_names()
        for name in names:
            if name not in known:
                raise DatasetError(
                    f"The dataset has no variable {name!r} with a value for each sample. "
                    f"Choose from {known}."
                )
        dims = {self.ragged_dim(name) for name in names}
        ragged = {dim: each for dim, each in self.ragged.items() if dim in dims}
        return Table({name: self.fields[name] for name in names}, ragged, self.attrs)

    def columns(self) -> Iterator[tuple[str, Column]]:
        """Every column by name, the starts and counts of ragged dimensions among them."""
        for name, each in self.fields.items():
            yield name, each.column
        for dim, ragged in self.ragged.items():
            yield from zip(ragged_names(dim), (ragged.start, ragged.count), strict=False)

    def rooted(self, root: Root) -> "Table":
        """The same table with `root` as the provenance of each column."""
        named = {name: RootedView(column, root, name) for name, column in self.columns()}
        fields = {name: replace(each, column=named[name]) for name, each in self.fields.items()}
        ragged = {}
        for dim, each in self.ragged.items():
            start, count, _ = ragged_names(dim)
            origin = each.origin or make_origin([root.token, dim], self.sizes[dim])
            ragged[dim] = Ragged(named[start], named[count], origin)
        return Table(fields, ragged, self.attrs)

    def release(self) -> None:
        """Close the files that the columns hold open."""
        for _, column in self.columns():
            column.release()
