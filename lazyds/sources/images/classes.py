"""Class maps: from class names to the numbers that a model sees."""

import io
import numbers
import os
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from lazyds.errors import SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.progress import printable
from lazyds.sources.archives.report import Report, some
from lazyds.sources.tables.numbers import is_huge, whole_number
from lazyds.sources.tables.text_files import fetch_one, read_bytes, read_json, read_text
from lazyds.sources.unpickling import unpickle
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import PathLike, is_url

ClassMap: TypeAlias = Mapping[str, int] | Mapping[int, int] | Sequence[str] | PathLike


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
    if isinstance(found, list | tuple):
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
                "to whole numbers. Turn it round, or give a list of names."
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


def _lines(text: str, label: str, report: Report) -> list[str]:
    # DOS editors end a file with Ctrl-Z.
    lines = [line.strip() for line in io.StringIO(text.rstrip("\x1a").rstrip(), newline=None)]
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
                f"Entry {number} of {label} is {_shown(name)}, and no name. Give a "
                "list of names, or a mapping from name to number."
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
