"""Finding samples by the names that a table has for them."""

import unicodedata
from collections.abc import Iterator, Sequence

from lazyds.sources.archives.listing import SUFFIXES

AMBIGUOUS = -1


def comparable(name: str) -> str:
    """A name in one Unicode form: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


class NameFinder:
    """Finds a sample by its name, or by the end of it, with or without the suffix."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._whole: dict[str, int] = {}
        for row, name in enumerate(names):
            self._whole.setdefault(comparable(name), row)
        self._ends: dict[str, int] | None = None

    def find(self, written: str) -> int | None:
        """The first sample of that name, or `AMBIGUOUS` if it fits several names."""
        name = comparable(written.strip()).removeprefix("./")
        if name in self._whole:
            return self._whole[name]
        if self._ends is None:
            self._ends = {}
            for whole, row in self._whole.items():
                for end in _ends(whole):
                    for form in (end, end.rpartition(".")[0]):
                        self._ends[form] = row if self._ends.get(form, row) == row else AMBIGUOUS
        name = name.replace("\\", "/").removeprefix("./")
        if name in self._ends:
            return self._ends[name]
        # A table may know the images by a longer path than the archive does.
        forms = list(_ends(name))
        if name.lower().endswith(SUFFIXES):
            # A sample of several files has no suffix, but a table names it by its image.
            forms += _ends(name.rpartition(".")[0])
        return next((self._whole[form] for form in forms if form in self._whole), None)

    def has(self, written: str) -> bool:
        return self.find(written) is not None

    def first_copies(self) -> Iterator[int]:
        """For each sample, the first that has its name."""
        return (self._whole[comparable(name)] for name in self.names)


def _ends(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.partition("/")[2]
