"""Signs in a table of records that a default has misread the files, or wastes much room.

They are found from the table alone, so a cache of any age shows them too.
"""

import contextlib
import re
from collections.abc import Iterator

import numpy as np

from lazyds.errors import LazydsError
from lazyds.model.column import TEXT
from lazyds.model.table import RECORD, SAMPLE, Table
from lazyds.progress import format_bytes
from lazyds.sources.hdf5.records.options import RecordOptions

# Well over a SMILES string or an instruction, and under a scene's XML.
_LONG_TEXT_BYTES = 2048
_PROBES = 8


def doubts_about(table: Table, options: RecordOptions, label: str, files: int) -> Iterator[str]:
    """A warning for each sign."""
    if options.record is None and files > 1 and "dropped_records" not in table.attrs:
        names = set(
            table.fields[RECORD].column.take(np.array([0, len(table) // 2, len(table) - 1]))
        )
        if len(names) == 1:
            yield (
                f"The records of {label} have the same name, {names.pop()!r}, so split takes "
                "them for one. Pass record='.' if each file is one record, or record='*' to name "
                "each group after its file."
            )
    if options.keys is not None:
        return
    if options.record is None and (groups := _numbered_groups(table)):
        yield (
            f"Each record of {label} holds only numbered groups, such as {groups[0]!r} and "
            f"{groups[1]!r}, which became variables. Pass record='*/*' if those are the records, "
            "or record='*' if this is right."
        )
    for name in _repeated_long_text(table):
        size = format_bytes(table.fields[name].column.nbytes)
        yield (
            f"{name!r} in {label} is a record's long text, and is repeated for each of its "
            f"samples, which comes to about {size} in a cache. List the keys= that you need. To "
            "read it once for each record, open it apart, as the only one of keys=, with "
            "kinds='per_record'."
        )


def _numbered_groups(table: Table) -> list[str]:
    """The groups that all the variables lie in, if their names differ only in a number."""
    parts = [name.partition(".") for name in table.fields if name != RECORD]
    groups = sorted({group for group, _, _ in parts})
    stems = {re.sub(r"\d+", "#", group) for group in groups}
    return groups if all(rest for _, _, rest in parts) and len(stems) == 1 < len(groups) else []


def _repeated_long_text(table: Table) -> Iterator[str]:
    """The long texts that are equal in neighbouring samples of a record, where most have one."""
    if len(table) < 2:
        return
    rows = np.unique(np.linspace(0, len(table) - 2, _PROBES).astype(np.int64))
    records = table.fields[RECORD].column
    for name, field in table.fields.items():
        column = field.column
        is_text = name != RECORD and field.dims[0] == SAMPLE and column.dtype == TEXT
        if not is_text or column.row_bytes < _LONG_TEXT_BYTES:
            continue
        # A value that cannot be read is for a read of its row to report.
        with contextlib.suppress(LazydsError):
            pairs = rows[records.take(rows) == records.take(rows + 1)]
            if 2 * len(pairs) > len(rows) and (column.take(pairs) == column.take(pairs + 1)).all():
                yield name
