"""Which chunk and shard a row is in, for stored variables that are laid end to end."""

from collections.abc import Sequence

import numpy as np

from lazyds.cache.format.layout import ShardLayout
from lazyds.model.runs import Rows, cut_runs, expand_runs, offsets_of


class ChunkGrid:
    """The chunks of some variables with rows of one size, numbered through them all.

    Attributes:
        first_chunks: The number of each variable's first chunk, and then how many there are.
    """

    def __init__(self, layouts: Sequence[ShardLayout]) -> None:
        self.layouts, self.row_bytes = layouts, layouts[0].row_bytes
        rows = np.array([each.rows for each in layouts])
        self._bounds = offsets_of(rows)
        self._chunk_rows = np.array([each.chunk_rows for each in layouts])
        self._chunks_per_shard = np.array([each.chunks_per_shard for each in layouts])
        self.first_chunks = offsets_of(-(-rows // self._chunk_rows))
        self.nbytes = int(self._bounds[-1]) * self.row_bytes
        self.shards = sum(each.shards for each in layouts)
        self.most_chunk_rows = int(self._chunk_rows.max())
        # NumPy takes an array sooner than a Python number.
        self._divisor = np.array(self.most_chunk_rows, np.int64)

    def locate(self, rows: Rows) -> tuple[Rows, Rows]:
        """Each row's chunk, and its place in that."""
        if len(self.layouts) == 1:
            numbers = rows // self.most_chunk_rows
            return numbers, rows - numbers * self.most_chunk_rows
        variables = np.searchsorted(self._bounds, rows, "right") - 1
        numbers, within = np.divmod(rows - self._bounds[variables], self._chunk_rows[variables])
        return numbers + self.first_chunks[variables], within

    def chunks_of(self, rows: Rows) -> Rows:
        """Each row's chunk."""
        return rows // self._divisor if len(self.layouts) == 1 else self.locate(rows)[0]

    def first_rows(self, numbers: Rows) -> Rows:
        """The row that each of some chunks starts with."""
        variables = self._variables(numbers)
        within = (numbers - self.first_chunks[variables]) * self._chunk_rows[variables]
        rows: Rows = self._bounds[variables] + within
        return rows

    def cut(self, starts: Rows, counts: Rows) -> tuple[Rows, Rows, Rows]:
        """What `cut_runs` gives with the chunks as its segments."""
        if len(self.layouts) == 1:
            return cut_runs(self.most_chunk_rows, starts, counts)
        variables, starts, counts = cut_runs(self._bounds, starts, counts)
        sizes, stops = self._chunk_rows[variables], starts + counts
        pieces = (stops - 1) // sizes - starts // sizes + 1
        numbers, sizes = expand_runs(starts // sizes, pieces), np.repeat(sizes, pieces)
        begin = np.maximum(np.repeat(starts, pieces) - numbers * sizes, 0)
        end = np.minimum(np.repeat(stops, pieces) - numbers * sizes, sizes)
        return numbers + np.repeat(self.first_chunks[variables], pieces), begin, end - begin

    def chunk_bytes(self, numbers: Rows) -> Rows:
        """The size of each of some chunks' values. A last chunk is padded to the others' size."""
        sizes: Rows = self._chunk_rows[self._variables(numbers)] * self.row_bytes
        return sizes

    def shards_of(self, numbers: Rows) -> list[tuple[int, int]]:
        """Each chunk's variable, and its shard in that."""
        variables = self._variables(numbers)
        shards = (numbers - self.first_chunks[variables]) // self._chunks_per_shard[variables]
        return list(zip(variables.tolist(), shards.tolist(), strict=True))

    def _variables(self, numbers: Rows) -> Rows:
        return np.searchsorted(self.first_chunks, numbers, "right") - 1
