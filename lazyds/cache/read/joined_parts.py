"""A per-file cache's manifest and parts as one table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lazyds.cache.format.attrs import from_stored
from lazyds.cache.format.manifest import Manifest
from lazyds.model.table import Table
from lazyds.views.concatenation import concat_tables
from lazyds.views.selection import select_rows


def join_parts(manifest: Manifest, own: Table, parts: Sequence[Table]) -> Table:
    """What a single cache would hold, given the tables of the manifest and of each part."""
    # A part has the attrs that the files of its day agreed on, and the manifest has today's.
    attrs = {name: from_stored(*each) for name, each in manifest.attrs.items()}
    alike = [
        Table({n: replace(f, attrs=attrs[n]) for n, f in each.fields.items()}, each.ragged)
        for each in parts
    ]
    joined = concat_tables(alike)
    if manifest.part_variable is not None:
        samples = np.argsort(own.fields[manifest.part_variable].column.load(), kind="stable")
        rows = np.empty_like(samples)
        rows[samples] = np.arange(len(samples))
        joined = select_rows(joined, rows)
    found = own.fields | {n: replace(f, attrs=attrs[n]) for n, f in joined.fields.items()}
    fields = {name: found[name] for name in manifest.variables}
    data_keys = sorted(name for name, each in fields.items() if not each.is_coord)
    return Table(fields, joined.ragged, own.attrs | {"data_keys": data_keys})
