"""Which file each sample of an array source is from, for `materialize(per_file=True)`."""

from collections.abc import Sequence

import numpy as np

from lazyds.errors import SourceError
from lazyds.fetch.locate import File
from lazyds.source_protocol import Division, FilePart, Identity
from lazyds.sources.arrays.table import JoinedFiles

# The option of an `Identity` that says how many other files each file links to. In
# `Identity.files`, their digests follow that file's own.
LINKED = "linked"


def divide(joined: JoinedFiles, files: Sequence[File], identity: Identity) -> Division:
    """The largest file decides which axes count the samples, so each part's key covers those."""
    if not joined.axes:
        raise SourceError(
            f"per_file=True stores each file's samples, but {files[0].label} has no arrays along "
            "'sample'. Pass sample_dim='file' to make each file one sample, or leave per_file out."
        )
    parts, digests = [], iter(identity.files)
    for file, links in zip(files, identity.options.get(LINKED, [0] * len(files)), strict=True):
        parts.append(FilePart(file.stem, [next(digests) for _ in range(1 + links)], joined.axes))
    owners = np.repeat(np.arange(len(files)), joined.lengths)
    names = [name for name in joined.table.fields if name in joined.axes]
    return Division(joined.table, names, parts, owners, (LINKED,))
