"""The variables of `Samples`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lazyds.imaging.decode import check_image, decode_image
from lazyds.imaging.masks import square_mask
from lazyds.imaging.pictures import square
from lazyds.model.column import SLAB_BYTES, TEXT, Array, Column, RunColumn
from lazyds.model.runs import Rows, cut_runs, offsets_of
from lazyds.sources.samples.alignment import decode_aligned_masks
from lazyds.sources.samples.contents import decode_array, decode_text
from lazyds.sources.samples.files import FieldFiles
from lazyds.sources.samples.kinds import FieldKind
from lazyds.threads import cached_property

# A notebook that shows one sample waits for a whole block.
_PICTURES_IN_BLOCK = 32
_MOST_FILES_IN_BLOCK = 4096


class _FieldColumn(Column):
    def __init__(self, files: FieldFiles, shape: tuple[int, ...], dtype: Any) -> None:
        self.files, self.shape, self.dtype = files, shape, np.dtype(dtype)

    def release(self) -> None:
        self.files.release()


class TextFileColumn(_FieldColumn):
    """What each file says."""

    block_rows = _MOST_FILES_IN_BLOCK

    def __init__(self, files: FieldFiles) -> None:
        super().__init__(files, (len(files),), TEXT)

    @cached_property
    def string_bytes(self) -> int:
        # The index has each file's size, so none is read.
        sizes = self.files.index["sizes"][self.files.members[:: len(self) // 65536 + 1]]
        return math.ceil(float(sizes.mean()))

    def take(self, rows: Rows) -> Array:
        return np.array([decode_text(*file) for file in self.files.read_named(rows)], TEXT)


class SquareImageColumn(_FieldColumn):
    """Each image's centre square, resized."""

    block_rows = _PICTURES_IN_BLOCK

    def __init__(self, files: FieldFiles, size: int) -> None:
        super().__init__(files, (len(files), 3, size, size), np.uint8)

    def take(self, rows: Rows) -> Array:
        out = self.empty(len(rows))
        upright = bool(self.files.exif_orientation)
        for planes, (data, name) in zip(out, self.files.read_named(rows), strict=True):
            image = square(decode_image(data, exif_orientation=upright, name=name), self.shape[-1])
            planes[...] = np.asarray(image).transpose(2, 0, 1)
        return out


class SquareMaskColumn(_FieldColumn):
    """Each mask's ids under the pixels of `SquareImageColumn`."""

    block_rows = _PICTURES_IN_BLOCK

    def __init__(
        self, files: FieldFiles, images: Sequence[FieldFiles], size: int, dtype: str
    ) -> None:
        super().__init__(files, (len(files), size, size), dtype)
        self.images = images

    def take(self, rows: Rows) -> Array:
        out = self.empty(len(rows))
        for ids, mask in zip(out, _decode_masks(self.files, self.images, rows), strict=True):
            np.copyto(ids, square_mask(mask, self.shape[-1]), "safe")
        return out


def _decode_masks(masks: FieldFiles, images: Sequence[FieldFiles], rows: Rows) -> Iterator[Array]:
    members = [each.members[rows] for each in images]
    return decode_aligned_masks(masks.index, masks.members[rows], members, masks.exif_orientation)


class FileBytesColumn(_FieldColumn, RunColumn):
    """The files, end to end.

    Attributes:
        unchecked: What they hold, if a build has yet to find that they decode.
        images: For masks, the images whose size they must have.
    """

    block_rows = SLAB_BYTES

    def __init__(
        self,
        files: FieldFiles,
        unchecked: FieldKind | None,
        images: Sequence[FieldFiles],
        *,
        checking: bool = False,
    ) -> None:
        super().__init__(files, (int(files.edges[-1]),), np.uint8)
        self.unchecked, self.images, self.checking = unchecked, images, checking

    def for_storage(self) -> Column:
        """The same bytes, but a picture that does not decode raises, and so is never cached."""
        return FileBytesColumn(self.files, self.unchecked, self.images, checking=True)

    def runs(self, starts: Rows, counts: Rows) -> Array:
        rows, within, lengths = cut_runs(self.files.edges, starts, counts)
        edges = offsets_of(lengths)
        out = self.empty(int(edges[-1]))
        self.files.index.fill(out, edges[:-1], self.files.members[rows], within, lengths)
        if self.checking:
            # Reads cut through files. The one that gets a file's first byte checks all of it.
            self._check(rows[within == 0])
        return out

    def _check(self, rows: Rows) -> None:
        if self.unchecked == "image":
            for data, name in self.files.read_named(rows):
                check_image(data, name=name)
        elif self.unchecked == "mask":
            for _ in _decode_masks(self.files, self.images, rows):
                pass


class ArrayFileColumn(_FieldColumn):
    """Each file's array, where they all have one shape."""

    def __init__(self, files: FieldFiles, shape: Sequence[int], dtype: Any) -> None:
        super().__init__(files, (len(files), *shape), dtype)
        self.block_rows = _files_in_block(math.prod(shape) * self.dtype.itemsize)

    def take(self, rows: Rows) -> Array:
        out = self.empty(len(rows))
        for at, file in enumerate(self.files.read_named(rows)):
            values = decode_array(*file)
            out[at : at + 1] = values.reshape(1, *self.shape[1:])
        return out


class RaggedArrayFileColumn(_FieldColumn, RunColumn):
    """The files' arrays, joined along their first axis."""

    def __init__(self, files: FieldFiles, row_shape: Sequence[int], dtype: Any) -> None:
        super().__init__(files, (int(files.edges[-1]), *row_shape), dtype)
        mean_rows = max(1, len(self) // len(files))
        mean_bytes = mean_rows * math.prod(row_shape) * self.dtype.itemsize
        self.block_rows = mean_rows * _files_in_block(mean_bytes)

    def runs(self, starts: Rows, counts: Rows) -> Array:
        rows, within, lengths = cut_runs(self.files.edges, starts, counts)
        edges = offsets_of(lengths)
        out = self.empty(int(edges[-1]))
        # Neighbouring pieces of one file, as a `take` of its rows makes, share one decoding.
        is_new = np.diff(rows, prepend=-1) != 0
        arrays = (decode_array(*file) for file in self.files.read_named(rows[is_new]))
        pieces = np.column_stack([is_new, edges[:-1], within, lengths]).tolist()
        for new, at, skip, length in pieces:
            if new:
                values = next(arrays)
            out[at : at + length] = values[skip : skip + length]
        return out


def _files_in_block(file_bytes: int) -> int:
    return min(_MOST_FILES_IN_BLOCK, max(1, SLAB_BYTES // max(1, file_bytes)))
