"""What a key covers of an array's files, and how reads are held to that."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np
import xxhash

from lazyds.errors import CacheError, SourceError
from lazyds.model.column import Array
from lazyds.model.runs import Rows, group_by
from lazyds.sources.zarr.files import StoreFiles
from lazyds.storage.stages import MARKER
from lazyds.storage.store import LocalStore, write
from lazyds.threads import read_ahead, usable_cores

# The files of an array are numbered in C order, and this many neighbours are kept together.
PAGE_FILES = 4096
_PAGES_IN_MEMORY = 16


def changed_error(label: str) -> SourceError:
    return SourceError(
        f"{label} has changed while lazyds was using it, so old and new data could mix. Open the "
        "store again when nothing is writing to it."
    )


class KeyedStates:
    """The state that each file of an array had when a key was last made of it.

    Reads insist on it, so a build can store only what its key describes. All of a process's
    readers of one array in one opening share one of these, and a task carries its own entries.
    """

    def __init__(self) -> None:
        self.pages: dict[int, Array] = {}

    def get(self, numbers: Rows) -> Array:
        """The code of each file's state, which is 0 where no key covers it."""
        codes = np.zeros(len(numbers), np.uint64)
        for page, at in group_by(numbers // PAGE_FILES) if self.pages else ():
            if page in self.pages:
                codes[at] = self.pages[page][numbers[at] % PAGE_FILES]
        return codes

    def set(self, numbers: Rows, codes: Array) -> None:
        for page, at in group_by(numbers // PAGE_FILES):
            if page not in self.pages:
                self.pages.setdefault(page, np.zeros(PAGE_FILES, np.uint64))
            self.pages[page][numbers[at] % PAGE_FILES] = codes[at]


_keyed: weakref.WeakValueDictionary[str, KeyedStates] = weakref.WeakValueDictionary()


def keyed_states(name: str) -> KeyedStates:
    """The one of this name in this process, for as long as some column holds it."""
    return _keyed.setdefault(name, KeyedStates())


def state_code(state: str) -> int:
    """A state as a number that is never 0."""
    return xxhash.xxh3_64_intdigest(state.encode()) | 1


class DigestLog:
    """The digests of an array's local files, so that each is hashed once for each of its states.

    A page is a text file in the store's one stage, which any process appends to. A line that is
    lost or torn only means that a file is hashed again.
    """

    def __init__(self, folder: LocalStore, prefix: str) -> None:
        self.folder, self.prefix = folder, prefix
        self._pages: dict[int, dict[str, str]] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[LocalStore, str]]:
        return type(self), (self.folder, self.prefix)

    def digests(
        self, files: StoreFiles, page: int, names: Sequence[str], states: Sequence[str]
    ) -> list[str]:
        """The digest of each of these files of one page. That of an absent one is empty."""
        known = self._page(page)
        entries = [f"{_short(n)} {_short(s)}" for n, s in zip(names, states, strict=True)]
        new = [at for at, entry in enumerate(entries) if states[at] and entry not in known]
        if new:
            threads = usable_cores(8) if len(new) > 1 else 0
            jobs = (partial(files.digest, names[at]) for at in new)
            found = list(read_ahead(jobs, threads, 2 * threads))
            for at, state in zip(new, files.states([names[at] for at in new]), strict=True):
                if state != states[at]:
                    raise changed_error(f"{files.label}/{names[at]}")
            fresh = dict(zip((entries[at] for at in new), found, strict=True))
            known.update(fresh)
            # In a read-only cache folder they are hashed each time.
            with contextlib.suppress(OSError):
                if not os.path.exists(self.folder.path(MARKER)):
                    self.folder.touch(MARKER)
                with open(self.folder.path(self._name(page)), "ab") as file:
                    file.write(_lines(fresh))
        return [known[entry] if state else "" for entry, state in zip(entries, states, strict=True)]

    def _name(self, page: int) -> str:
        return f"{self.prefix}-{page}.txt"

    def _page(self, page: int) -> dict[str, str]:
        known = self._pages.get(page)
        if known is None:
            lines = list(self._read(page))
            latest = {name: (f"{name} {state}", digest) for name, state, digest in lines}
            known = dict(latest.values())
            if len(lines) > 2 * len(known):
                with contextlib.suppress(OSError, CacheError):
                    write(self.folder, self._name(page), _lines(known))
            self._pages = dict([*self._pages.items()][1 - _PAGES_IN_MEMORY :]) | {page: known}
        return known

    def _read(self, page: int) -> Iterator[list[str]]:
        with contextlib.suppress(OSError):
            for line in self.folder.read(self._name(page)).decode(errors="replace").split("\n"):
                if list(map(len, parts := line.split(" "))) == [16, 16, 32]:
                    yield parts


def _short(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="surrogateescape"))


def _lines(digests: dict[str, str]) -> bytes:
    # Each starts a line, since the last write may have ended in the middle of one.
    return "".join(f"\n{entry} {digest}" for entry, digest in digests.items()).encode()
