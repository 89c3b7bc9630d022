"""Which file each sample of `Records` is from, for `materialize(per_file=True)`."""

from collections.abc import Sequence

import numpy as np

from lazyds.digests import digest_arrays
from lazyds.fetch.locate import File
from lazyds.fetch.workspace import Workspace
from lazyds.model.table import RECORD, Table
from lazyds.source_protocol import Division, FilePart
from lazyds.sources.saved_index import SavedIndex

_HOW_READ = ("name", "path", "field", "is_repeated", "is_image", "row_elements", "has_conformers")


def divide(
    workspace: Workspace, files: Sequence[File], saved: SavedIndex, table: Table, *, prefixed: bool
) -> Division:
    """The samples by file.

    What a key's axes mean, and which records stay, depends on all the files. So each part's cache
    key covers both.

    Args:
        prefixed: Whether records are named after their files, and so by what others are called.
    """
    file_of, _, _, lengths = runs = saved["runs"]
    variables = [[each[name] for name in _HOW_READ] for each in saved.facts["variables"]]
    edges = np.searchsorted(file_of, np.arange(len(files) + 1)).tolist()
    parts = [
        FilePart(file.stem, [workspace.digest(file)], [variables, digest_arrays([runs[1:, a:b]])])
        for file, a, b in zip(files, edges, edges[1:], strict=False)
    ]
    names = [name for name in table.fields if name != RECORD or not prefixed]
    return Division(table, names, parts, np.repeat(file_of, lengths), ("file_names",))
