"""A dataset's images as arrays, however they are stored."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lazyds.convert.blocks import read_edges
from lazyds.errors import DatasetError
from lazyds.imaging.decode import CHANNELS, ImageDecoder
from lazyds.imaging.fields import find_image, layout_of, name_of
from lazyds.model.batches import read_batch
from lazyds.model.runs import Rows
from lazyds.model.table import Table
from lazyds.threads import read_ahead, usable_cores

Picture: TypeAlias = NDArray[np.uint8]
_TASK_ROWS = 8
_MOST_THREADS = 8


class PictureReader:
    """One variable's images as (y, x, channel) arrays.

    Args:
        table: The dataset.
        key: The variable, if it is not `image` or the only one with images.
        size: Crop each image to its central square and resize it, exactly as `Images` does.
    """

    def __init__(self, table: Table, key: str | None = None, size: int | None = None) -> None:
        if size is not None and not (isinstance(size, int | np.integer) and size > 0):
            raise ValueError(f"size must be a positive whole number or None, not {size!r}.")
        self.table, self.key, self.size = table, find_image(table, key), size
        self.field = table.fields[self.key]
        self.layout, self.name = layout_of(self.field), name_of(table)
        if self.layout == "encoded" and table.ragged_dim(self.key) is None:
            raise DatasetError(
                f"The files in {self.key!r} have lost their starts and counts. Open the dataset "
                "again, and choose samples with lazyds.select."
            )

    def __len__(self) -> int:
        return len(self.table)

    def take(self, rows: Rows) -> Iterator[Picture]:
        """Some images. They are read together, and decoded one at a time."""
        if self.layout == "encoded":
            yield from self._decoded(rows)
            return
        batch = self.field.column.take(rows)
        for image in batch.transpose(0, 2, 3, 1) if self.layout == "chw" else batch:
            image = np.atleast_3d(image)
            if self.size and image.shape[:2] != (self.size, self.size):
                planes = map(Image.fromarray, image.transpose(2, 0, 1))
                image = np.dstack([np.asarray(square(plane, self.size)) for plane in planes])
            yield image

    def every(self) -> Generator[Picture, None, None]:
        """All the images in order, read a little ahead on threads that end when this is closed."""
        ragged = self.table.ragged.get(self.field.dims[0])
        column = ragged.count if ragged else self.field.column
        # dask's blocks are large, so only one is read ahead.
        threads = 1 if column.uses_dask else usable_cores(_MOST_THREADS)
        pairs = itertools.pairwise(read_edges(column, _TASK_ROWS))
        jobs = (partial(list[Picture], self.take(np.arange(*pair))) for pair in pairs)
        with closing(read_ahead(jobs, threads, threads)) as batches:
            yield from itertools.chain.from_iterable(batches)

    def _decoded(self, rows: Rows) -> Iterator[Picture]:
        files = read_batch(self.table.only([self.key]), rows).pieces(self.key)
        decoder = ImageDecoder.from_attrs(self.field.attrs)
        for row, file in zip(rows.tolist(), files, strict=True):
            image = decoder.decode(file, self.name, row)
            yield np.atleast_3d(np.asarray(square(image, self.size) if self.size else image))


def square(image: Image.Image, size: int) -> Image.Image:
    """The central square, resized: BigGAN's crop."""
    width, height = image.size
    # Halves round to even, as in torchvision. `resize(box=)` would blend in what lies outside.
    side = min(width, height)
    left, top = round((width - side) / 2), round((height - side) / 2)
    image = image.crop((left, top, left + side, top + side))
    return image.resize((size, size), Image.Resampling.BILINEAR)


def as_rgb(picture: Picture) -> Picture:
    """Three channels: grey is repeated, and alpha dropped."""
    if picture.shape[2] not in CHANNELS.values():
        raise DatasetError(
            f"The images have {picture.shape[2]} channels, so they are not grey, RGB or RGBA. "
            "Choose one or three, as with ds.isel(channel=[0, 1, 2])."
        )
    return np.broadcast_to(picture[..., :3], (*picture.shape[:2], 3))
