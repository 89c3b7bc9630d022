"""A table's cells as they were read, before any is given a type."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lazyds.errors import SourceError
from lazyds.progress import printable


@dataclass(frozen=True)
class RawTable:
    """Columns of equal length.

    Attributes:
        label: What messages call the table.
        columns: Each heading with its cells. Headings may repeat, or be empty.
        places: Each row's line in the file, or its position.
        unit: What `places` counts.
        separator: The delimiter, if the table is from a CSV file or the like. All its cells are
            then text, which may spell numbers or lists.
    """

    label: str
    columns: list[tuple[str, Any]]
    places: Sequence[int]
    unit: str = "row"
    separator: str | None = None

    @property
    def headings(self) -> list[str]:
        return [heading for heading, _ in self.columns if heading]

    def cells(self, heading: str) -> Any:
        """The one column with that heading."""
        found = [cells for each, cells in self.columns if each == heading]
        if len(found) > 1:
            raise SourceError(
                f"{self.label} has {len(found)} columns named {heading!r}. Rename all but one."
            )
        if not found:
            raise SourceError(
                f"{self.label} has no column {heading!r}. Choose from "
                f"{printable(str(self.headings)[:600])}."
            )
        return found[0]

    def without_keyless(self, on: str) -> "RawTable":
        """A copy in which rows without a key are blank, so that a row of units decides no type."""
        if not self.separator or all(keys := self.cells(on)):
            return self
        columns = [
            (heading, [cell if key else "" for key, cell in zip(keys, cells, strict=True)])
            for heading, cells in self.columns
        ]
        return replace(self, columns=columns)

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.unit} {self.places[row]}"
