"""The encoded frames of windows: their files, and those as pictures to draw."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lazyds.errors import DatasetError
from lazyds.imaging.decode import ImageDecoder
from lazyds.imaging.pictures import Picture
from lazyds.model.batches import Batch, read_batch
from lazyds.model.column import Array
from lazyds.model.runs import Rows, offsets_of
from lazyds.model.table import Field, Table
from lazyds.views.windows import ENCODED_FRAMES, FRAME_SIZES, FRAME_VALID


def holds_frame_files(field: Field) -> bool:
    return str(field.attrs.get("encoded")) == ENCODED_FRAMES


def frame_sizes(table: Table, key: str) -> Field:
    """The variable that gives the size of each step's file."""
    name = str(table.fields[key].attrs.get(FRAME_SIZES))
    if name not in table.fields or len(table.fields[name].dims) != 2:
        raise DatasetError(_lost(key))
    return table.fields[name]


def frame_companions(table: Table, names: Sequence[str]) -> list[str]:
    """The other variables without which those of `names` that are encoded frames cannot be read."""
    needed = []
    for name in names:
        attrs = table.fields[name].attrs
        if holds_frame_files(table.fields[name]):
            own = [attrs.get(FRAME_SIZES), *([attrs[FRAME_VALID]] if FRAME_VALID in attrs else [])]
            if lost := [each for each in own if each not in table.fields]:
                raise DatasetError(
                    f"The frames in {name!r} cannot be told apart without {lost}, which the "
                    "dataset has lost. Keep those under their names, and choose with keys=."
                )
            needed += [str(each) for each in own if each not in names]
    return needed


def split_frames(batch: Batch, name: str, attrs: Mapping[str, Any]) -> list[list[Array]]:
    """The files of each window in a batch that also has their sizes."""
    sizes = batch.values[attrs[FRAME_SIZES]]
    if sizes.ndim != 2 or (sizes.sum(1) != batch.counts[name]).any():
        raise DatasetError(
            f"{attrs[FRAME_SIZES]!r} no longer gives the sizes of the frames in {name!r}. Choose "
            "steps by the offsets of lazyds.windows, and not with isel."
        )
    files, steps = np.split(batch.values[name], offsets_of(sizes.ravel())[1:]), sizes.shape[1]
    return [files[at * steps : (at + 1) * steps] for at in range(len(sizes))]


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
