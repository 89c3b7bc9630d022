"""The files of one field."""

from collections.abc import Iterator
from dataclasses import dataclass

from lazyds.model.runs import Rows
from lazyds.sources.archives.members import MemberIndex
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

    @property
    def exif_orientation(self) -> bool | None:
        found: bool | None = self.samples.facts["exif_orientation"]
        return found

    def read_named(self, rows: Rows) -> Iterator[tuple[memoryview, str]]:
        return self.index.read_named(self.members[rows])

    def release(self) -> None:
        self.index.release()
        self.samples.release()
