"""Reading samples in batches, as NumPy arrays."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from lazyds.errors import DatasetError
from lazyds.model.column import Array
from lazyds.model.runs import Rows, offsets_of
from lazyds.model.table import Table


class Values(NamedTuple):
    """A variable's row for each sample; or a ragged one's rows end to end, and their counts."""

    array: Array
    counts: Rows | None = None


@dataclass(slots=True)
class Batch:
    """Some samples' values by variable. A ragged one's are end to end, and it has counts."""

    values: dict[str, Array]
    counts: dict[str, Rows]

    def cut(self, edges: Sequence[int]) -> list[Self]:
        """The batches between these positions, as views."""
        inner = {name: offsets_of(counts)[edges].tolist() for name, counts in self.counts.items()}
        cuts = [(name, values, inner.get(name, edges)) for name, values in self.values.items()]
        return [
            type(self)(
                {name: values[at[n] : at[n + 1]] for name, values, at in cuts},
                {name: counts[edges[n] : edges[n + 1]] for name, counts in self.counts.items()},
            )
            for n in range(len(edges) - 1)
        ]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Several batches as one."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            {name: np.concatenate([p.values[name] for p in parts]) for name in parts[0].values},
            {name: np.concatenate([p.counts[name] for p in parts]) for name in parts[0].counts},
        )

    def pieces(self, name: str) -> list[Array]:
        """A ragged variable's values for each sample, as views."""
        values, edges = self.values[name], offsets_of(self.counts[name]).tolist()
        return [values[begin:end] for begin, end in itertools.pairwise(edges)]


def read_batch(table: Table, rows: Rows) -> Batch:
    """Read some samples of a table that holds only what items have."""
    runs = {
        dim: (each.start.take(rows), each.count.take(rows)) for dim, each in table.ragged.items()
    }
    batch = Batch({}, {})
    for name, field in table.fields.items():
        if field.dims[0] in runs:
            starts, batch.counts[name] = runs[field.dims[0]]
            batch.values[name] = field.column.runs(starts, batch.counts[name])
        else:
            batch.values[name] = field.column.take(rows)
    return batch


def companion_names(name: str) -> tuple[str, str]:
    """What a batch calls a ragged variable's counts, and the sample that each of its rows is in."""
    return f"{name}_count", f"{name}_index"


def check_companions(table: Table) -> None:
    """Refuse a variable that a ragged one's counts or index would overwrite in a batch."""
    for name in filter(table.ragged_dim, table.fields):
        for clash in set(companion_names(name)) & set(table.fields):
            raise DatasetError(
                f"Batches need the name {clash!r} to describe the ragged variable {name!r}. "
                f"Rename the variable {clash!r}, or leave it out of keys."
            )
