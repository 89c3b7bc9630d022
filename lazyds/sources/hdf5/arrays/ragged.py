"""Variable-length datasets as ragged variables."""

from collections.abc import Sequence

import numpy as np

from lazyds.errors import SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.model.arrays import Saved
from lazyds.model.column import Array, Column, RunColumn, Stretch
from lazyds.model.runs import Rows, cut_runs, offsets_of
from lazyds.model.table import Ragged
from lazyds.model.views import Joined
from lazyds.progress import progress
from lazyds.sources.hdf5.arrays.columns import column_of
from lazyds.sources.hdf5.arrays.offsets import direct_column
from lazyds.sources.hdf5.arrays.variables import Stored
from lazyds.sources.hdf5.handles import opened

_COUNTING_ROWS = 1024


class Flattened(RunColumn):
    """The values of a column of arrays, end to end. Row `i` starts at `offsets[i]`."""

    def __init__(self, rows: Column, offsets: Saved, variable: Stored) -> None:
        self.inputs = self.rows, self.offsets = rows, offsets
        self.label = variable.storage.label
        self.shape, self.dtype = (int(offsets.array[-1]),), variable.dtype

    def runs(self, starts: Rows, counts: Rows) -> Array:
        cuts = cut_runs(self.offsets.array, starts, counts)
        distinct, inverse = np.unique(cuts[0], return_inverse=True)
        rows = self.rows.take(distinct)
        pieces = zip(rows[inverse], cuts[1].tolist(), cuts[2].tolist(), strict=True)
        values = np.concatenate([self.empty(0), *(row[at : at + n] for row, at, n in pieces)])
        if len(values) != counts.sum():
            raise SourceError(f"{self.label} has rows shorter than it says. Copy the file again.")
        return values.view(self.dtype)


def ragged_of(workspace: Workspace, parts: Sequence[Stored]) -> tuple[Column, Ragged]:
    """The values, starts and counts of one variable, across the files that are joined."""
    columns = [column_of(workspace, part) for part in parts]

    def measure() -> dict[str, Rows]:
        pairs = zip(parts, columns, strict=True)
        counts = np.concatenate([_counts(workspace, part, column) for part, column in pairs])
        return {"counts": counts, "offsets": offsets_of(counts)}

    key = ["lengths", [[part.storage.state, part.fields] for part in parts]]
    index = parts[0].storage.index(workspace, key, measure)
    offsets, counts = index.column("offsets"), index.column("counts")
    rows = Joined(columns) if len(columns) > 1 else columns[0]
    return Flattened(rows, offsets, parts[0]), Ragged(Stretch(offsets, 0, len(counts)), counts)


def _counts(workspace: Workspace, variable: Stored, column: Column) -> Rows:
    storage = variable.storage
    if not variable.fields:
        with opened(storage.file) as root:
            # The format stores a row as its length, a heap's address and an index in that heap.
            address, _ = root.id.get_create_plist().get_sizes()
            entry = np.dtype([("length", "<u4"), ("place", f"V{address + 4}")])
            entries = direct_column(workspace, storage, root[storage.path], entry)
        if entries is not None:
            return entries.load()["length"].astype(np.int64)
    counts = np.empty(len(column), np.int64)
    with progress(f"Measuring {storage.label}", len(column), unit=" rows") as advance:
        for start in range(0, len(column), _COUNTING_ROWS):
            rows = column.read(start, min(start + _COUNTING_ROWS, len(column)))
            counts[start : start + len(rows)] = [len(row) for row in rows]
            advance(len(rows))
    return counts
