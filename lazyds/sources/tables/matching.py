"""Which row of a table belongs to each sample."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyds.errors import SourceError, warn
from lazyds.model.runs import Rows
from lazyds.progress import printable
from lazyds.sources.tables.names import AMBIGUOUS, NameFinder, comparable
from lazyds.sources.tables.numbers import whole_number
from lazyds.sources.tables.raw_table import RawTable
from lazyds.sources.tables.values import is_blank
from lazyds.sources.wording import counted, some

_NUMBERED_NAME = re.compile(r"(?:.*/)?([0-9]+)(?:\.[A-Za-z]\w*)?")


def match_rows(raw: RawTable, on: str, names: Sequence[str], *, skip: bool) -> Rows:
    """The row for each name. Where there is none it raises, or with `skip` warns and gives -1."""
    keys = list(map(_key, raw.cells(on)))
    finder = NameFinder(names)
    found = np.full(len(names), -1, np.int64)
    for pairs in _candidates(keys, finder):
        # A row that fits loosely may be for a sample of another split, so a closer one wins.
        taken = (found >= 0).tolist()
        for row, sample in pairs:
            if sample == AMBIGUOUS:
                raise SourceError(
                    f"{some([keys[row]])} in {raw.place(row)} of {raw.label} fits several "
                    f"samples. Write more of its name, as in {some(names[:1])}, or open only the "
                    "folder that the table is for."
                )
            if taken[sample]:
                continue
            if found[sample] >= 0:
                raise SourceError(
                    f"{raw.label} has {some([names[sample]])} twice, in "
                    f"{raw.place(found[sample])} and {raw.place(row)}. Keep one. If it has a "
                    "row for each box or label, read it with pandas, and pass "
                    f"table.groupby({on!r}).agg(list)."
                )
            found[sample] = row
    found = found[np.fromiter(finder.first_copies(), np.int64, len(names))]
    if len(names) and (found < 0).all():
        raise SourceError(
            f"{raw.label} names none of the samples: its column {on!r} has "
            f"{some([key for key in keys if key]) or 'nothing'}, and they are {some(names)}. "
            "Choose the column with on=, and the variable with key=."
        )
    _report_missing(raw, on, keys, list(itertools.compress(names, found < 0)), skip)
    return found


def _key(cell: Any) -> str:
    if is_blank(cell):
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace").strip()
    # pandas makes floats of a column of whole numbers that has a gap.
    is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return str(int(cell) if is_whole else cell).strip()


def _candidates(keys: list[str], finder: NameFinder) -> list[list[tuple[int, int]]]:
    """Pairs of a row and a sample: those of equal names, of like names, and of equal numbers."""
    equal, alike, others = [], [], []
    for row, key in enumerate(keys):
        if (sample := finder.find(key) if key else None) is None:
            others.append(row)
        elif sample != AMBIGUOUS and _is_tail(comparable(key), comparable(finder.names[sample])):
            equal.append((row, sample))
        else:
            alike.append((row, sample))
    # Spreadsheets and pandas make 7 of 007.
    numbers = {row: number for row in others if (number := whole_number(keys[row])) is not None}
    samples: dict[int | None, int] = {}
    for name, first in zip(finder.names if numbers else (), finder.first_copies(), strict=False):
        if match := _NUMBERED_NAME.fullmatch(name):
            number = whole_number(match[1])
            samples[number] = first if samples.get(number, first) == first else AMBIGUOUS
    return [equal, alike, [(row, samples[n]) for row, n in numbers.items() if n in samples]]


def _is_tail(key: str, name: str) -> bool:
    """Whether a key that fits a name has no folder that the name lacks."""
    return key.replace("\\", "/").removeprefix("./").count("/") <= name.count("/")


def _report_missing(raw: RawTable, on: str, keys: list[str], lost: list[str], skip: bool) -> None:
    problems = []
    if lost:
        problems.append(f"no row for {counted(len(lost), 'sample')}: {some(dict.fromkeys(lost))}")
    # A spreadsheet's empty rows come through pandas as rows of NaN.
    keyless = {row for row, key in enumerate(keys) if not key}
    filled = {
        row
        for heading, cells in (raw.columns if keyless else ())
        for row, cell in enumerate(cells)
        if heading and row in keyless and _key(cell)
    }
    if filled:
        problems.append(
            f"no {on!r} in {counted(len(filled), 'row')}, first in {raw.place(min(filled))}"
        )
    if problems and not skip:
        raise SourceError(
            f"{raw.label} has {'; and '.join(problems)}. Mend the table, or leave those out "
            'with on_missing="skip".'
        )
    if problems:
        warn(f"{printable(raw.label)} has {'; and '.join(problems)}. Those are left out.")
