"""What the first opening must learn from the files: numbers, shapes, dtypes, and which are bad."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lazyds.imaging.decode import BadImageError, check_image
from lazyds.model.runs import Rows, offsets_of
from lazyds.progress import progress
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.zip_reading import BadMemberError
from lazyds.sources.samples import contents
from lazyds.sources.samples.alignment import decode_aligned_masks
from lazyds.sources.samples.contents import ArrayForm
from lazyds.sources.samples.kinds import FieldKind
from lazyds.threads import read_ahead, usable_cores

_BATCH = 256
_BAD = (BadImageError, BadMemberError)


def images_of_masks(kinds: Mapping[str, FieldKind]) -> list[int]:
    """The fields of which one must be a mask's size: `image`, or else all that hold images."""
    images = {name: at for at, (name, kind) in enumerate(kinds.items()) if kind == "image"}
    return [images["image"]] if "image" in images else list(images.values())


@dataclass(frozen=True)
class SampleSurvey:
    """A pass over the files of some samples.

    Attributes:
        members: For each sample and field, the file's number in the index.
        is_sized: Whether pictures become pixels, so that masks need a dtype.
        skip: Whether to decode every file, and note the bad ones instead of raising.
    """

    index: MemberIndex
    members: Rows
    kinds: Mapping[str, FieldKind]
    is_sized: bool
    skip: bool
    exif_orientation: bool | None

    def findings(self, number: int) -> list[Any]:
        """For each sample, what one field's file gave, or its error. Empty, if none is read."""
        name, kind = list(self.kinds.items())[number]
        if not (self.skip or kind in ("int", "array") or (kind == "mask" and self.is_sized)):
            self.index.check(members := self.members[:, number])
            if kind in ("image", "mask"):
                # An empty file has no bytes, so no later read would come across it.
                for each in self.index.described(members[self.index["sizes"][members] == 0][:1]):
                    check_image(b"", name=each)
            return []
        count, found = len(self.members), []
        jobs = (
            partial(self._batch, kind, number, self.members[start : start + _BATCH])
            for start in range(0, count, _BATCH)
        )
        # Only decoding pictures gains from threads.
        threads = usable_cores(16) if self.skip and kind in ("image", "mask") else 0
        with progress(f"Checking {name}", count, unit=" files") as advance:
            for batch in read_ahead(jobs, threads, 2 * threads):
                found += batch
                advance(len(batch))
        return found

    def _batch(self, kind: FieldKind, number: int, samples: Rows) -> list[Any]:
        try:
            return list(self._inspect(kind, number, samples))
        except _BAD as error:
            if not self.skip:
                raise
            if len(samples) == 1:
                # Its traceback would keep the file's bytes.
                return [BadMemberError(str(error))]
        return [each for one in samples[:, None] for each in self._batch(kind, number, one)]

    def _inspect(self, kind: FieldKind, number: int, samples: Rows) -> Iterator[Any]:
        members = samples[:, number]
        if kind == "array" and not self.skip:
            for data, size, name in self._heads(members, contents.is_npy):
                yield contents.array_form(data, size, name)
        elif kind == "mask" and not self.skip:
            for data, _, name in self._heads(members, contents.is_png):
                yield contents.mask_dtype(data, name)
        elif kind == "mask":
            images = [samples[:, each] for each in images_of_masks(self.kinds)]
            masks = decode_aligned_masks(self.index, members, images, self.exif_orientation)
            yield from (mask.dtype for mask in masks)
        else:
            yield from (_finding(kind, *file) for file in self.index.read_named(members))

    def _heads(
        self, members: Rows, is_enough: Callable[[memoryview], bool]
    ) -> Iterator[tuple[memoryview, int, str]]:
        """Each file's first bytes, or all where those are not enough, then its size and name."""
        sizes = self.index["sizes"][members]
        lengths = np.minimum(sizes, contents.HEAD_BYTES)
        edges = offsets_of(lengths)
        heads = np.empty(edges[-1], np.uint8)
        self.index.fill(heads, edges[:-1], members, np.zeros_like(members), lengths, peek=True)
        spans = np.column_stack([edges[:-1], edges[1:], sizes]).tolist()
        for at, name in enumerate(self.index.described(members)):
            begin, end, size = spans[at]
            if not is_enough(data := heads.data[begin:end]):
                (data,) = self.index.read_each(members[at : at + 1])
            yield data, size, name


def _finding(kind: FieldKind, data: memoryview, name: str) -> int | ArrayForm | None:
    """Decode a whole file, and keep what the layout needs of it."""
    if kind == "int":
        return contents.decode_int(data, name)
    if kind == "array":
        values = contents.decode_array(data, name)
        return ArrayForm(values.shape, values.dtype)
    if kind == "image":
        check_image(data, name=name)
    elif kind == "text":
        contents.decode_text(data, name)
    return None
