"""The encoded frames of windows, as pictures to draw."""

from collections.abc import Iterator

import numpy as np

from lazyds.errors import DatasetError
from lazyds.imaging.decode import ImageDecoder
from lazyds.imaging.pictures import Picture
from lazyds.model.batches import read_batch
from lazyds.model.runs import Rows
from lazyds.model.table import Field, Table
from lazyds.views.windows import ENCODED_FRAMES, FRAME_SIZES


def holds_frame_files(field: Field) -> bool:
    return str(field.attrs.get("encoded")) == ENCODED_FRAMES


def frame_sizes(table: Table, key: str) -> Field:
    """The variable that gives the size of each step's file."""
    name = str(table.fields[key].attrs.get(FRAME_SIZES))
    if name not in table.fields or len(table.fields[name].dims) != 2:
        raise DatasetError(_lost(key))
    return table.fields[name]


def decoded_frames(table: Table, key: str, rows: Rows) -> Iterator[Picture]:
    """The frames of some windows, one window after another."""
    decoder = ImageDecoder.from_attrs(table.fields[key].attrs)
    windows = read_batch(table.only([key]), rows).pieces(key)
    all_sizes = frame_sizes(table, key).column.take(rows)
    for row, files, sizes in zip(rows.tolist(), windows, all_sizes, strict=True):
        if sizes.sum() != len(files):
            raise DatasetError(_lost(key))
        for file in np.split(files, np.cumsum(sizes)[:-1]):
            yield np.atleast_3d(np.asarray(decoder.decode(file, "window {}".format, row)))


def _lost(key: str) -> str:
    return (
        f"The sizes of the frames in {key!r} were dropped or cut. To choose steps, call "
        "lazyds.windows with other offsets."
    )
