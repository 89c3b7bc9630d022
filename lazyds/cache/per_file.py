"""Storing a source as a part for each of its files, and a manifest that joins them.

The source is always read as a whole, so its order, labels and checks are those of a single cache.
Only the storing is divided.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from lazyds.cache.format.attrs import plain, to_stored
from lazyds.cache.format.manifest import Manifest, PartEntry
from lazyds.cache.keys import describe_files
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.recipe import Recipe
from lazyds.digests import digest_arrays, digest_json
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import SliceView
from lazyds.model.runs import Rows, group_by
from lazyds.model.table import SAMPLE, Field, Ragged, Table, make_origin
from lazyds.source_protocol import Division, FilePart
from lazyds.storage.urls import as_location, redact
from lazyds.views.selection import narrow_ragged, select_rows

Obtain = Callable[[Recipe, Callable[[], Table]], FinishedBuild]


def store_parts(division: Division, whole: Recipe, obtain: Obtain) -> tuple[Manifest, Table]:
    """Find or build each part. Gives the manifest, and the table to store with it.

    Args:
        whole: The source's recipe.
        obtain: Finds the cache of a recipe, or stores the table that its second argument gives.
    """
    table, stored = division.table, division.table.only(division.variables)
    builds: dict[str, FinishedBuild] = {}
    entries = []
    for part, rows in _filled(division):
        recipe = _recipe(part, stored, rows, whole, division.joint_options)
        if recipe.key not in builds:
            builds[recipe.key] = obtain(recipe, partial(_part_table, stored, rows, recipe.key))
        folder = builds[recipe.key].store.parent().location.replace("\\", "/").rpartition("/")[2]
        entries.append(PartEntry(folder, builds[recipe.key].checksum))
    own = {name: each for name, each in table.fields.items() if name not in stored.fields}
    part_variable = None
    if (np.diff(division.owners) < 0).any():
        part_variable = "part"
        while part_variable in map(str.lower, (*table.fields, *table.sizes)):
            part_variable += "_"
        numbers = np.unique(division.owners, return_inverse=True)[1]
        numbers = numbers.astype(np.min_scalar_type(len(entries)))
        own[part_variable] = Field((SAMPLE,), MemoryColumn(numbers))
    attrs = {name: to_stored(each.attrs) for name, each in stored.fields.items()}
    return Manifest(entries, list(table.fields), attrs, part_variable), Table(own, {}, table.attrs)


def default_name(source: Any, options: Mapping[str, Any]) -> str:
    """The name of a per-file cache that was given none: one for each path and set of options."""
    paths = [source.path] if isinstance(source.path, str) else source.path
    paths = [redact(as_location(each)) for each in paths]
    # Its `repr` would hold the path as typed, and checksums grow with the files.
    rest = {
        each.name: getattr(source, each.name)
        for each in fields(source)
        if each.name not in ("path", "checksum", "unpacked_checksum")
    }
    digest = digest_json([type(source).__name__, paths, plain(rest), options])
    words = re.findall(r"\w+", " ".join(re.split(r"[/\\]", paths[0])[-2:]))
    return "-".join([*words[:4], digest[:8]])


def _filled(division: Division) -> Iterator[tuple[FilePart, Rows]]:
    """Each part that has samples, and which. With none at all, one still shows the variables."""
    if not len(division.owners):
        yield division.parts[0], division.owners
    for number, rows in group_by(division.owners):
        yield division.parts[number], rows


def _recipe(
    part: FilePart, table: Table, rows: Rows, whole: Recipe, joint: Collection[str]
) -> Recipe:
    """Other files can widen a dtype or make a variable ragged, so the key covers those too."""
    forms = {
        name: [each.dims, each.is_coord, str(each.column.dtype), each.column.shape[1:]]
        for name, each in table.fields.items()
    }
    counts = {dim: digest_arrays([each.count.take(rows)]) for dim, each in table.ragged.items()}
    options = {name: each for name, each in whole.key_parts["options"].items() if name not in joint}
    options["part"] = digest_json([part.key, forms, counts, len(rows)])
    parts = whole.key_parts | {
        "content": [file.checksum for file in part.files],
        "options": options,
    }
    return Recipe(part.name, parts, describe_files(part.files))


def _part_table(table: Table, rows: Rows, key: str) -> Table:
    """The table of some samples in ascending order. A stretch is read faster than a list."""
    is_stretch = len(rows) > 0 and rows[-1] - rows[0] < len(rows)
    part = _stretch(table, int(rows[0]), len(rows)) if is_stretch else select_rows(table, rows)
    ragged = {
        dim: replace(each, origin=make_origin([key, dim], part.sizes[dim]))
        for dim, each in part.ragged.items()
    }
    return Table(part.fields, ragged)


def _stretch(table: Table, start: int, count: int) -> Table:
    cut = partial(SliceView, start=start, stop=start + count)
    own = {
        n: f if table.ragged_dim(n) else replace(f, column=cut(f.column))
        for n, f in table.fields.items()
    }
    ragged = {dim: Ragged(cut(each.start), cut(each.count)) for dim, each in table.ragged.items()}
    return narrow_ragged(Table(own, ragged))
