"""The files of one field, and the checks that a picture among them must pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lazyds.imaging.decode import image_size
from lazyds.imaging.masks import decode_mask
from lazyds.model.column import Array
from lazyds.model.runs import Rows
from lazyds.progress import printable
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.zip_reading import BadMemberError
from lazyds.sources.saved_index import SavedIndex


@dataclass(frozen=True)
class FieldFiles:
    """One field's file for each sample. It pickles as the paths of two stages."""

    index: MemberIndex
    samples: SavedIndex
    number: int

    def __len__(self) -> int:
        return len(self.members)

    @property
    def members(self) -> Rows:
        return self.samples[f"members_{self.number}"]

    @property
    def edges(self) -> Rows:
        """For a ragged field, where each sample's rows begin, and then their total."""
        return self.samples[f"edges_{self.number}"]

    def each(self, rows: Rows) -> Iterator[tuple[memoryview, str]]:
        return named_files(self.index, self.members[rows])

    def release(self) -> None:
        self.index.release()
        self.samples.release()


def named_files(index: MemberIndex, members: Rows) -> Iterator[tuple[memoryview, str]]:
    """Each file's bytes, and what a message calls it."""
    return zip(index.each(members), index.described(members), strict=True)


def checked_masks(index: MemberIndex, masks: Rows, images: Sequence[Rows]) -> Iterator[Array]:
    """Each mask's ids. `images` has the members of the fields whose size it must have."""
    files = [named_files(index, members) for members in (masks, *images)]
    for (data, name), *pictures in zip(*files, strict=True):
        _check_size(mask := decode_mask(data, name=name), name, pictures)
        yield mask


def _check_size(mask: Array, name: str, images: Sequence[tuple[memoryview, str]]) -> None:
    """A mask must be as large as one of these images, if there are any."""
    sizes = [image_size(data, name=image_name) for data, image_name in images]
    height, width = mask.shape
    if sizes and (width, height) not in sizes:
        raise BadMemberError(
            f"The mask {printable(name)} is {width}x{height} pixels, but its image "
            f"{printable(images[0][1])} is {sizes[0][0]}x{sizes[0][1]}, so their pixels do not "
            'correspond. Save them at one size, or leave the sample out with on_error="skip".'
        )
