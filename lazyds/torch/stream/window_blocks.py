"""The blocks of a block shuffle over a view of `lazyds.windows`.

Neighbouring anchors share rows, so memory goes by those rows. And a block's ends reach into chunks
that other blocks read too, so a block spans several.
"""

from lazyds.errors import warn
from lazyds.model.holding import held_bytes
from lazyds.model.table import Table
from lazyds.model.windows import windows_in
from lazyds.progress import format_bytes

# A block is this many times what its ends add to it, if the budget allows.
_REACHES = 8
_GOOD_MIX, _FAIR_MIX, _LEAST_MIX = 96, 32, 8
# What the order itself holds for each anchor.
_INDEX_BYTES = 64
# The order of a window of the shuffle is worked out at once, which must not hold up a first batch.
_MOST_ANCHORS = 1 << 21


def blocks_of_windows(table: Table, budget: int, parts: int) -> tuple[int, int]:
    """The anchors in a block, and how many blocks fit into one of the budget's `parts`."""
    size, room = len(table), budget // parts

    def cost(anchors: int) -> int:
        held = (
            held_bytes(column, anchors) if len(column) == size else column.nbytes * anchors // size
            for _, column in table.columns()
        )
        return sum(held) + _INDEX_BYTES * anchors

    if cost(size) <= room and size <= _MOST_ANCHORS:
        rows = max(1, size // _GOOD_MIX)
        return rows, max(_GOOD_MIX, size // rows // _GOOD_MIX * _GOOD_MIX + _GOOD_MIX)
    chunk = rows = 1
    views = [view for _, c in table.columns() for view in windows_in(c) if view.follows_samples]
    if view := max(views, key=lambda each: each.column.nbytes, default=None):
        unit = max(view.column.grain, view.column.block_rows or 1)
        span = view.cuts[0].span if view.cuts[0] else 1
        chunk, rows = view.anchors_in(unit), view.anchors_in(_REACHES * (unit + span - 1))
    if (heaviest := max((c for _, c in table.columns()), key=lambda c: c.nbytes)).shape[0] != size:
        # Ragged values, such as encoded frames, set the size of a chunk.
        unit = max(heaviest.grain, heaviest.block_rows or 1) * size // max(1, len(heaviest))
        rows = max(rows, _REACHES * unit)
    ideal = rows = min(rows, size)
    while rows > chunk and _FAIR_MIX * cost(rows) > room:
        rows = max(chunk, rows // 2)
    while rows > 1 and (_LEAST_MIX * cost(rows) > room or _LEAST_MIX * rows > _MOST_ANCHORS):
        rows //= 2
    if _FAIR_MIX * cost(ideal) > 4 * room:
        warn(
            f"A memory_budget of {format_bytes(budget)} holds few of the rows under these windows, "
            "so chunks will be read several times an epoch, or batches be poorly mixed. Allow "
            f"{format_bytes(_FAIR_MIX * cost(ideal) * parts)}, or take windows of a local cache "
            "and use shuffle=True."
        )
    count = max(1, min(room // cost(rows), _MOST_ANCHORS // rows))
    multiple = _GOOD_MIX // 2 if count >= _GOOD_MIX else _LEAST_MIX if count >= _LEAST_MIX else 1
    return rows, count // multiple * multiple
