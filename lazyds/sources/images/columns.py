"""The variables of `Images`. Each pickles as the paths of two stages."""

import math
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from lazyds.errors import CacheError
from lazyds.imaging.decode import CHANNELS, check_image, decode_image
from lazyds.imaging.pictures import square
from lazyds.model.column import SLAB_BYTES, TEXT, Array, Column, RunColumn
from lazyds.model.runs import Rows, cut_runs, group_by, offsets_of
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.images.sidecars import texts_of
from lazyds.sources.images.survey import OFFSET_BITS, SHRUNK_FILE, DecodeOptions
from lazyds.sources.saved_index import SavedIndex
from lazyds.storage.ranges import fill_ranges
from lazyds.threads import cached_property


class _SampleColumn(Column):
    dtype: np.dtype[Any] = TEXT

    def __init__(self, index: MemberIndex, samples: SavedIndex) -> None:
        self.index, self.samples = index, samples
        self.shape = samples["members"].shape

    def release(self) -> None:
        self.index.release()
        self.samples.release()


class NameColumn(_SampleColumn):
    """Each image's name."""

    def take(self, rows: Rows) -> Array:
        return np.array(self.index.names(self.samples["members"][rows]), TEXT)


class SidecarColumn(_SampleColumn):
    """What each image's sidecar of one kind says."""

    def __init__(self, index: MemberIndex, samples: SavedIndex, kind: str) -> None:
        super().__init__(index, samples)
        self.kind, self.block_rows = kind, 4096

    @cached_property
    def string_bytes(self) -> int:
        # The index has each sidecar's size, so none is read.
        members = self.samples[self.kind][:: len(self) // 65536 + 1]
        total = int(self.index["sizes"][members[members >= 0]].sum())
        return math.ceil(total / max(1, len(members)))

    def take(self, rows: Rows) -> Array:
        texts = texts_of(self.index, self.samples[self.kind][rows])
        return np.array([text.strip() for text in texts] if self.kind == "cls" else texts, TEXT)


class ByteCountColumn(_SampleColumn):
    """How many bytes each image has."""

    dtype = np.dtype(np.int64)

    def take(self, rows: Rows) -> Array:
        edges = self.samples["edges"]
        sizes: Array = edges[rows + 1] - edges[rows]
        return sizes


class PixelColumn(_SampleColumn):
    """Each image's centre square, resized."""

    # A notebook that shows one image waits for a whole block.
    block_rows = 32

    def __init__(
        self, index: MemberIndex, samples: SavedIndex, size: int, decoding: DecodeOptions
    ) -> None:
        super().__init__(index, samples)
        self.decoding = decoding
        self.shape = (len(self), CHANNELS[decoding.mode], size, size)
        self.dtype = np.dtype(np.uint8)

    def take(self, rows: Rows) -> Array:
        out, members = self.empty(len(rows)), self.samples["members"][rows]
        _, channels, size, _ = self.shape
        mode, upright = self.decoding.mode, self.decoding.exif_orientation
        files = self.index.read_named(members)
        for planes, (data, name) in zip(out, files, strict=True):
            image = decode_image(data, mode=mode, exif_orientation=upright, name=name)
            pixels = np.frombuffer(square(image, size).tobytes(), np.uint8)
            planes[...] = pixels.reshape(size, size, channels).transpose(2, 0, 1)
        return out


class ImageFileColumn(_SampleColumn, RunColumn):
    """The images' files, end to end."""

    block_rows = SLAB_BYTES

    def __init__(
        self,
        index: MemberIndex,
        samples: SavedIndex,
        decoding: DecodeOptions,
        *,
        checking: bool = False,
    ) -> None:
        self.index, self.samples, self.decoding, self.checking = index, samples, decoding, checking
        self.shape, self.dtype = (int(samples["edges"][-1]),), np.dtype(np.uint8)

    def for_storage(self) -> Column:
        """The same bytes, but an image that does not decode raises, and so is never cached."""
        return ImageFileColumn(
            self.index, self.samples, self.decoding, checking=not self.decoding.surveyed
        )

    def runs(self, starts: Rows, counts: Rows) -> Array:
        rows, within, lengths = cut_runs(self.samples["edges"], starts, counts)
        edges = offsets_of(lengths)
        out, members = self.empty(int(edges[-1])), self.samples["members"][rows]
        pieces = [edges[:-1], members, within, lengths]
        if self.decoding.max_side is not None:
            offsets = self.samples["shrunk"][rows]
            shrunk = offsets >= 0
            self._fill_shrunk(out, edges[:-1][shrunk], (offsets + within)[shrunk], lengths[shrunk])
            pieces = [each[~shrunk] for each in pieces]
        self.index.fill(out, *pieces)
        if self.checking:
            # Reads cut through images. The one that gets an image's first byte checks all of it.
            first = within == 0
            self._check(out, edges[:-1][first], members[first], lengths[first])
        return out

    def _fill_shrunk(self, out: Array, at: Rows, offsets: Rows, lengths: Rows) -> None:
        folders = self.samples.facts.get("shrunk_folders") or [self.samples.folder]
        numbers, offsets = np.divmod(offsets, 1 << OFFSET_BITS)
        for number, chosen in group_by(numbers):
            spans = np.column_stack([offsets, at, at + lengths])[chosen].tolist()
            try:
                with FileIO(Path(folders[number], SHRUNK_FILE)) as file:
                    fill_ranges(
                        file, ((place, out.data[a:b]) for place, a, b in spans), SHRUNK_FILE
                    )
            except FileNotFoundError:
                raise CacheError(
                    f"The shrunk images in {folders[number]} have gone. Open the source again."
                ) from None

    def _check(self, out: Array, at: Rows, members: Rows, lengths: Rows) -> None:
        whole = (lengths == self.index["sizes"][members]).tolist()
        rest = self.index.read_each(members[np.logical_not(whole)])
        spans = zip(at.tolist(), (at + lengths).tolist(), whole, strict=True)
        for name, (begin, end, is_whole) in zip(self.index.described(members), spans, strict=True):
            check_image(out.data[begin:end] if is_whole else next(rest), name=name)
