"""What was left out of a set of images, or looks wrong, kept to be told at each opening."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lazyds.errors import warn
from lazyds.progress import printable
from lazyds.sources.wording import counted, some

_LEFT_OUT = {
    "link": "links whose data is not there. Mend them, or make the tar with `tar --dereference`",
    "archive": (
        "archives that lie among the images. To read them, give them as the path. Extract a "
        "nested one first"
    ),
    "format": "images in a format that lazyds does not read. Convert them to JPEG or PNG",
    "loose": "they lie outside the class folders or the tars. Move them inside",
}


@dataclass
class Report:
    """Warnings, and the attrs that record them. Its fields are JSON values.

    Attributes:
        left_out: For each reason, how many files, and the first of them.
    """

    messages: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, tuple[int, str]] = field(default_factory=dict)

    def note(self, message: str, **attrs: object) -> None:
        self.messages.append(message)
        self.attrs.update(attrs)

    def leave_out(self, reason: str, name: str) -> None:
        count, first = self.left_out.get(reason, (0, name))
        self.left_out[reason] = count + 1, first

    def add(self, other: "Report") -> None:
        self.messages += other.messages
        self.attrs.update(other.attrs)
        for reason, (more, name) in other.left_out.items():
            count, first = self.left_out.get(reason, (0, name))
            self.left_out[reason] = count + more, first

    def sentences(self) -> list[str]:
        return self.messages + [
            f"Left out {counted(count, 'file')}, such as {some([first])}: {_LEFT_OUT[reason]}."
            for reason, (count, first) in self.left_out.items()
        ]

    def tell(self, label: str) -> dict[str, Any]:
        """Warn, and give the attrs."""
        for sentence in self.sentences():
            warn(f"{printable(label)}: {sentence}")
        counts = {reason: count for reason, (count, _) in self.left_out.items()}
        return {**self.attrs, "left_out": counts} if counts else dict(self.attrs)


def skipped_doubts(attrs: Mapping[str, Any]) -> list[str]:
    """The warning for a cache that lacks some samples. Opening its files gives a fuller one."""
    if "lazyds" not in attrs or not (names := attrs.get("skipped")):
        return []
    return [
        f"The cache {printable(attrs['lazyds']['name'])} lacks {counted(len(names), 'sample')} "
        f'that its build skipped, which attrs["skipped"] lists: {some(names)}.'
    ]
