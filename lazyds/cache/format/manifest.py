"""What makes a cache the manifest of a per-file cache: its list of parts.

A part is an ordinary cache beside it, with what one source file alone decides. The manifest's own
arrays are those that all the files decide together, such as labels.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

# The field of the `lazyds` attribute that holds it.
MANIFEST = "manifest"


class PartEntry(NamedTuple):
    """Where a part is in the cache folder, and what it must hold."""

    folder: str
    checksum: str

    @property
    def key(self) -> str:
        return self.folder.rpartition("-")[2]


@dataclass(frozen=True)
class Manifest:
    """How parts make one dataset.

    Attributes:
        variables: The names of all the dataset's variables, in order.
        attrs: Those of each variable that is in the parts, as `to_stored` gives them.
        part_variable: The array that has each sample's part, unless the parts lie end to end.
            A part's samples keep their order.
    """

    parts: list[PartEntry]
    variables: list[str]
    attrs: dict[str, Any]
    part_variable: str | None

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        parts = [PartEntry(*each) for each in stored["parts"]]
        if not parts or any(
            {"/", "\\"} & {*each.folder} or not each.key.isalnum() for each in parts
        ):
            raise ValueError("its parts must be caches in its own cache folder")
        return cls(parts, stored["variables"], stored["attrs"], stored["part_variable"])

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    def checksum(self, own: str) -> str:
        """That of the whole dataset, given that of the manifest's own arrays."""
        text = json.dumps([own, self.part_variable, *(each.checksum for each in self.parts)])
        return "sha256:" + hashlib.sha256(text.encode()).hexdigest()
