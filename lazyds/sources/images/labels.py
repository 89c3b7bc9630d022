"""`labels=`: each image's class, from a table that names the images or follows their order."""

import csv
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from lazyds.errors import SourceError
from lazyds.progress import printable
from lazyds.sources.archives.listing import SUFFIXES
from lazyds.sources.archives.report import Report
from lazyds.sources.tables.names import AMBIGUOUS, NameFinder
from lazyds.sources.tables.numbers import NUMBER, whole_number
from lazyds.sources.tables.raw_table import RawTable
from lazyds.sources.tables.reading import read_json_rows
from lazyds.sources.tables.text_files import read_json, read_text
from lazyds.sources.wording import counted, some
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import PathLike

Labels: TypeAlias = Mapping[str, str | int] | Sequence[str | int] | PathLike
_CLASS_HEADINGS = {"label", "labels", "class", "target", "category"}
_NAME_HEADING = re.compile(r"(image|img|file)[ _]?(id|name|path)?|id|path", re.IGNORECASE)
# Kaggle's table for ImageNet follows each class with its boxes.
_KAGGLE_HEADING = "predictionstring"
_NUMBERS_AT_END = re.compile(r"(^|\s)-?[\d.]+\s+-?[\d.]+$")
_PROBED_LINES = 200


def classes_from(labels: Labels | LocalFile, names: Sequence[str], report: Report) -> list[str]:
    """The class of each named image. It is empty where `labels` gives none."""
    finder = NameFinder(names)
    found: Any = labels
    label = "labels"
    if isinstance(labels, LocalFile):
        label = labels.label
        suffix = os.path.splitext(label)[1].lower()
        if suffix in {".json", ".jsonl", ".ndjson"}:
            found = read_json(labels) if suffix == ".json" else [{}]
            if isinstance(found, list) and found and isinstance(found[0], Mapping):
                return _by_name(_objects(read_json_rows(labels), finder), finder, label, report)
        else:
            lines = io.StringIO(read_text(labels), newline=None)
            filled = [line.strip("\n") for line in lines if line.strip()]
            if pairs := _table(filled, finder, label):
                return _by_name(pairs, finder, label, report)
            found = _column(filled, finder, label)
    if isinstance(found, Mapping):
        return _by_name(
            [(str(k), _class(v, label)) for k, v in found.items()], finder, label, report
        )
    if not isinstance(found, list | tuple) or len(found) != len(names):
        count = f"{len(found):,} classes" if isinstance(found, list | tuple) else "no classes"
        raise SourceError(
            f"{label} lists {count} and no image names, but there are {len(names):,} images. Give "
            "one class for each image in sample order, with no heading, or name the images."
        )
    return [_class(value, label) for value in found]


def _class(value: object, label: str) -> str:
    if isinstance(value, str):
        return value.strip()
    if (number := whole_number(value)) is None:
        raise SourceError(
            f"{label} gives the class {printable(repr(value)[:80])}. Each image takes one name or "
            "one whole number. Add other targets with lazyds.join."
        )
    return str(number)


def _by_name(
    pairs: Sequence[tuple[str, str]], finder: NameFinder, label: str, report: Report
) -> list[str]:
    classes, unknown = [""] * len(finder.names), []
    for name, value in pairs:
        row = finder.find(name)
        if row is None:
            unknown.append(name)
        elif row == AMBIGUOUS:
            raise SourceError(
                f"{some([name])} in {label} fits several images. Write more of its path, as in "
                f"{some(finder.names[:1])}."
            )
        elif classes[row] not in ("", value):
            raise SourceError(
                f"{label} gives {some([finder.names[row]])} two classes, "
                f"{some([classes[row], value])}. Keep one."
            )
        else:
            classes[row] = value
    if len(unknown) == len(pairs):
        raise _no_match(unknown, finder, label)
    if unknown:
        report.note(
            f"{printable(label)} names {counted(len(unknown), 'missing image')}: {some(unknown)}.",
            labels_without_image=len(unknown),
        )
    return [classes[row] for row in finder.first_copies()]


def _no_match(written: Sequence[str], finder: NameFinder, label: str) -> SourceError:
    return SourceError(
        f"{label} names none of the images: it has {some(written) or 'nothing'}, and they are "
        f"{some(finder.names)}. Give each image's name and then its class."
    )


def _objects(raw: RawTable, finder: NameFinder) -> list[tuple[str, str]]:
    """The names and classes in JSON rows, such as those of `metadata.jsonl`."""
    texts = {heading: list(map(str, cells)) for heading, cells in raw.columns}
    named = [
        heading
        for heading, cells in texts.items()
        if heading.lower() not in _CLASS_HEADINGS and any(map(finder.has, cells))
    ]
    if not named:
        raise _no_match([cells[0] for cells in texts.values()], finder, raw.label)
    # A row's number may be an image's name too.
    on = max(
        named,
        key=lambda h: (texts[h][0].lower().endswith(SUFFIXES), bool(_NAME_HEADING.fullmatch(h))),
    )
    others = [heading for heading in texts if heading != on]
    headed = [heading for heading in others if heading.lower() in _CLASS_HEADINGS]
    if len(headed) != 1:
        raise SourceError(
            f"{raw.label} has {some(others) or 'nothing'} beside the image names. Call the one "
            f"that holds the classes 'label', or add them all with {_join_call(on)}."
        )
    cells = zip(texts[on], raw.cells(headed[0]), strict=True)
    return [(name, "" if cell is None else _class(cell, raw.label)) for name, cell in cells]


def _join_call(on: str) -> str:
    return f"lazyds.join(ds, path, on={printable(repr(on[:80]))})"


def _split(lines: Sequence[str], separator: str) -> list[list[str]]:
    if separator == " ":
        # Names may hold spaces, so one with a suffix is taken whole.
        pattern = re.compile(r"""\s*"?(.+?\.\w+|\S+?)"?\s+"?(.*?)"?\s*""")
        pairs = [list(m.groups()) if (m := pattern.fullmatch(line)) else [line] for line in lines]
        # So may classes, but two numbers at the end are columns, such as a box or attributes.
        if any(_NUMBERS_AT_END.search(cell) for pair in pairs for cell in pair[1:]):
            return [[name, *"".join(rest).split()] for name, *rest in pairs]
        return pairs
    # Without its line break, a quoted cell of two labels would read as one word.
    rows = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _layout(lines: Sequence[str], finder: NameFinder, label: str) -> tuple[str, int] | None:
    """The separator that gives the most cells that name images, and the column of those."""
    probed = [*lines[:10], *lines[10 :: 1 + len(lines) // _PROBED_LINES]]
    tables = {each: [row for row in _split(probed, each) if len(row) > 1] for each in "\t;,| "}
    separator = max(tables, key=lambda by: sum(any(map(finder.has, row)) for row in tables[by]))
    columns = [set(each) - {""} for each in zip_longest(*tables[separator], fillvalue="")]
    named = [at for at, cells in enumerate(columns) if any(map(finder.has, cells))]
    if named and all(not _CLASS_HEADINGS.isdisjoint(map(str.lower, columns[at])) for at in named):
        # Only the classes fit any names, and must not pass for them.
        for cells in (each for at, each in enumerate(columns) if at not in named):
            if any(map(_NAME_HEADING.fullmatch, cells)):
                raise _no_match(sorted(cells), finder, label)
    # Where images are named by number, classes and row numbers look like names too.
    tests: list[Callable[[set[str]], bool]] = [
        lambda cells: _CLASS_HEADINGS.isdisjoint(map(str.lower, cells)),
        lambda cells: any(cell.lower().endswith(SUFFIXES) for cell in cells),
        lambda cells: 2 * sum(map(finder.has, cells)) > len(tables[separator]),
        lambda cells: any(map(_NAME_HEADING.fullmatch, cells)),
    ]
    for could_be_names in tests:
        named = [at for at in named if could_be_names(columns[at])] or named
    if len(named) > 1 and sum(map(bool, columns)) > 2:
        raise SourceError(
            f"Columns {[at + 1 for at in named]} of {label} could each be the images' names. Write "
            "the names with their suffixes, or keep only the names and the classes."
        )
    return (separator, named[0]) if named else None


def _table(lines: Sequence[str], finder: NameFinder, label: str) -> list[tuple[str, str]]:
    """The names and classes in a table, or nothing if it names no image."""
    try:
        if not (layout := _layout(lines, finder, label)):
            return []
        separator, named = layout
        rows = [row for row in _split(lines, separator) if any(row)]
    except csv.Error as error:
        raise SourceError(f"{label} is not a table ({error}). Check its quotes.") from None
    cells = [row[named] if named < len(row) else "" for row in rows]
    first = next(n for n, c in enumerate(cells) if finder.has(c) or c.lower().endswith(SUFFIXES))
    headings = rows[first - 1] if first else []
    column = _class_column(rows[first:], named, headings, label)
    values = [row[column] if column < len(row) else "" for row in rows[first:]]
    if "".join(headings[column : column + 1]).lower() == _KAGGLE_HEADING:
        values = [value.partition(" ")[0] for value in values]
    return list(zip(cells[first:], values, strict=True))


def _class_column(rows: list[list[str]], named: int, headings: list[str], label: str) -> int:
    others = {column for row in rows for column, cell in enumerate(row) if cell} - {named}
    if not others:
        raise SourceError(f"{label} has no class beside any image's name. Fill them in.")
    headed = {at for at, heading in enumerate(headings) if heading.lower() in _CLASS_HEADINGS}
    # pandas and R write their row numbers first, under no heading.
    unnumbered = others - {0} if headings[:1] == [""] else others
    # Tiny ImageNet follows each class with a box.
    is_boxed = not headings and all(len(row) == 6 and _is_box_after_name(row) for row in rows)
    for choices in (others, headed & others, unnumbered, {1} if is_boxed and not named else set()):
        if len(choices) == 1:
            return choices.pop()
    call = (
        _join_call(headings[named])
        if named < len(headings)
        else "lazyds.join(ds, pandas.read_csv(path, sep=..., names=[...]), on=...)"
    )
    raise SourceError(
        f"{label} has {len(others)} columns beside the image names, as in "
        f"{some(max(rows, key=len))}. Head the one that holds the classes 'label', or add them all "
        f"with {call}."
    )


def _is_box_after_name(row: list[str]) -> bool:
    return not NUMBER.fullmatch(row[1]) and all(map(NUMBER.fullmatch, row[2:]))


def _column(lines: Sequence[str], finder: NameFinder, label: str) -> list[str]:
    """One class to a line. A table whose names fit no image must not pass for that."""
    words = [line.strip() for line in lines]
    if any(re.search(r"[\s;,|]", word) or word.lower().endswith(SUFFIXES) for word in words):
        raise _no_match(words, finder, label)
    return words
