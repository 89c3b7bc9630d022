"""Class maps: from class names to the numbers that a model sees."""

import csv
import io
import numbers
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, TypeAlias

from lazyds.errors import SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.progress import printable
from lazyds.sources.archives.report import Report
from lazyds.sources.tables.names import comparable
from lazyds.sources.tables.numbers import is_huge, whole_number
from lazyds.sources.tables.text_files import fetch_one, read_bytes, read_json, read_text
from lazyds.sources.unpickling import unpickle
from lazyds.sources.wording import some
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import PathLike, is_url

ClassMap: TypeAlias = Mapping[str, int] | Mapping[int, int] | Sequence[str] | PathLike
_SEPARATORS = "\t;,|: "
# What stands round the numbered names in a YAML file.
_SETTING = re.compile(r"#|[a-z_]+:")
_NUMBERED_ROW = re.compile(r"\d+[\t;,|:].+|.+[\t;,|:] *\d+")


def _is_name(value: object) -> bool:
    return isinstance(value, str | numbers.Integral) and not is_huge(value)


def _shown(value: object) -> str:
    """A value of any size or depth, for a message."""
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring = 2, 80
    try:
        return printable(brief.repr(value)[:80])
    except (ValueError, RecursionError):
        return "something too large to show"


def fetch_beside(workspace: Workspace, path: str, folder: str) -> LocalFile:
    """A file by its path as given, or failing that from the data's folder, as timm finds it."""
    beside = os.path.join(folder, path)
    if not is_url(path) and not os.path.exists(path) and os.path.isfile(beside):
        path = beside
    return fetch_one(workspace, path)


def load_class_map(
    class_map: ClassMap, workspace: Workspace, folder: str, report: Report
) -> dict[str, int]:
    """A class map in any of its forms, in the order of its numbers."""
    found: Any = class_map
    label = "class_map"
    if isinstance(class_map, str | os.PathLike):
        file = fetch_beside(workspace, os.fspath(class_map), folder)
        label, suffix = file.label, os.path.splitext(file.label)[1].lower()
        if suffix in {".pkl", ".pickle"}:
            found = unpickle(io.BytesIO(read_bytes(file)), label)
        elif suffix == ".json":
            found = read_json(file)
        else:
            found = _lines(read_text(file), label, report)
    if isinstance(found, Mapping):
        found = _by_name(found, label, report)
    elif isinstance(found, list | tuple):
        found = _numbered(found, label, report)
    if not isinstance(found, Mapping) or not found:
        raise SourceError(
            f"{label} names no classes. Give a list of names, or a mapping from name to number."
        )
    mapping = {}
    for name, value in found.items():
        number = whole_number(value)
        if number is None or not _is_name(name):
            raise SourceError(
                f"{label} maps {_shown(name)} to {_shown(value)}, but a class map leads from names "
                "to whole numbers, as {'cat': 0, 'dog': 1} does. Give such a dict, or a list of "
                "names."
            )
        # A name from `os.listdir` may stand for bytes that are no UTF-8.
        try:
            stored = str(name).encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise SourceError(
                f"{label} has the name {_shown(name)}, with a lone surrogate. Mend it there."
            ) from None
        mapping[stored.decode(errors="backslashreplace")] = number
    return dict(sorted(mapping.items(), key=lambda pair: (pair[1], pair[0])))


def fit_class_map(class_map: dict[str, int], classes: Collection[str]) -> dict[str, int]:
    """A class map as it is, or read again as a table if its names turn out to be whole rows.

    Only the images' classes can tell: "n01440764 tench" is a row, and "tiger shark" is a name.
    """
    wanted = set(map(comparable, classes))
    if not wanted.isdisjoint(map(comparable, class_map)):
        return class_map
    for separator in _SEPARATORS:
        try:
            rows = [[*_cells(line, separator), "", ""] for line in class_map]
        except csv.Error:
            continue
        for column in (0, 1):
            names = [comparable(row[column]) for row in rows]
            beside = [row[1 - column] for row in rows]
            if any(whole_number(cell) is not None for cell in compress(beside, names)):
                found = _by_number(names, beside)
                # What was passed over as a title must not be a class.
                fits = set() < wanted.intersection(names) <= set(found)
            else:
                # Without numbers, a few first words that are classes may be so by chance.
                found = _by_place(names, beside, class_map.values())
                fits = wanted <= set(found) or set(found) <= wanted
            # A column of numbers could be the classes' names or their labels.
            if fits and None in map(whole_number, list(found)[1:]):
                return found
    return class_map


def _by_number(names: list[str], beside: list[str]) -> dict[str, int]:
    """Each name that has a number beside it, as no title has. Nothing, if one repeats."""
    rows = zip(map(whole_number, beside), names, strict=True)
    pairs = sorted((number, name) for number, name in rows if name and number is not None)
    found = {name: number for number, name in pairs}
    return found if len(found) == len(pairs) else {}


def _by_place(names: list[str], beside: list[str], places: Iterable[int]) -> dict[str, int]:
    """Each name with its place. Nothing, if one repeats or the lines differ in form."""
    rows = [row for row in zip(names, beside, places, strict=True) if any(row[:2])]
    found = {name: place for name, _, place in rows if name}
    are_alike = len({bool(cell) for _, cell, _ in rows}) == 1
    return found if are_alike and len(found) == len(rows) else {}


def _cells(line: str, separator: str) -> list[str]:
    if separator != " ":
        return [
            c.strip() for c in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
    # Beside a number, a name may hold spaces.
    match = re.fullmatch(r"(\d+)\s+(.+)", line) or re.fullmatch(r"(.+?)\s+(\d+)", line)
    return list(match.groups()) if match else line.split(maxsplit=1)


def _by_name(found: Mapping[Any, Any], label: str, report: Report) -> Mapping[Any, Any]:
    """A mapping from names to numbers, where the one given leads from numbers to names."""
    if isinstance(found.get("id2label"), Mapping):
        found = found["id2label"]
    numbers = list(map(whole_number, found))
    if None in numbers or None not in map(whole_number, found.values()):
        return found
    # Keras has a synset and then words for each number.
    names = [
        each[0] if isinstance(each, list | tuple) and each else each for each in found.values()
    ]
    return {name: numbers[at] for name, at in _numbered(names, label, report).items()}


def _lines(text: str, label: str, report: Report) -> list[str]:
    lines = [line.strip() for line in io.StringIO(text.rstrip(), newline=None)]
    # A spreadsheet saves an empty row as bare separators.
    filled = [line if line.strip(_SEPARATORS) else "" for line in lines]
    # In a table with its own numbers, empty rows shift nothing.
    numbered = sum(map(bool, map(_NUMBERED_ROW.fullmatch, filled)))
    rows = [line for line in filled if line and not _SETTING.match(line)]
    if 2 * numbered >= max(3, len(rows)):
        return filled
    if "" in lines:
        report.note(
            f"Line {lines.index('') + 1} of {printable(label)} is blank, and takes up a class "
            "number as in timm. Delete it if the classes after it should move up."
        )
    return lines


def _numbered(names: Sequence[object], label: str, report: Report) -> dict[object, int]:
    found: dict[object, int] = {}
    repeated = []
    for number, name in enumerate(names):
        if not _is_name(name):
            raise SourceError(
                f"Entry {number} of {label} is {_shown(name)}, which is not a name. "
                "Give a list of names, or a mapping from name to number."
            )
        if name in found:
            repeated.append(str(name))
        if name != "":
            found[name] = number
    if repeated:
        report.note(
            f"{printable(label)} repeats {some(repeated)}. The last place counts, as in timm."
        )
    return found
