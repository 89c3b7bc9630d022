"""Signs that `labels=` or `class_map=` was misread. They are warnings: the labels stand."""

import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from lazyds.model.table import Table
from lazyds.progress import printable
from lazyds.sources.images.classes import ClassMap
from lazyds.sources.images.labels import Labels
from lazyds.sources.tables.numbers import NUMBER
from lazyds.sources.tables.spelling import NO_VALUE
from lazyds.sources.wording import some
from lazyds.storage.urls import redact

_HEADING = re.compile(
    r"\W*(((class|label|category|synset)[ _-]?)?(name|id)s?|class(es)?|labels?|categor(y|ies)"
    r"|synsets?|wnids?|targets?|species|breeds?)\W*",
    re.IGNORECASE,
)
# Detectors keep the number 0 for this, on purpose.
_BACKGROUND = re.compile(r"[\W_]*(background|bg|unlabell?ed|void)[\W_]*", re.IGNORECASE)
_WITHOUT_LINES = (".json", ".pkl", ".pickle")
# A comma and a space may be part of one name, as in "tench, Tinca tinca".
_LIST_MARK = re.compile(r"[;|\n]|,\S|^\[.*,")
_IF_RIGHT = "If these classes are right, list them in class_map=."


def doubts_about_classes(
    table: Table, labels: Labels | None, class_map: ClassMap | None
) -> Iterator[str]:
    """Warnings about the classes of a set of images, be that fresh or cached."""
    numbers = table.attrs.get("class_to_index") or {}
    if isinstance(class_map, str):
        yield from _heading(table, numbers, printable(redact(class_map)))
    elif class_map is None and labels is not None:
        label = printable(redact(labels)) if isinstance(labels, str) else "labels"
        for doubt in (_several, _lookalikes, _placeholders):
            yield from (f"{label} {each} {_IF_RIGHT}" for each in doubt(list(numbers)))


def _heading(table: Table, numbers: dict[str, int], label: str) -> Iterator[str]:
    name = next((name for name, number in numbers.items() if number == 0), None)
    if name is None or _BACKGROUND.fullmatch(name) or label.lower().endswith(_WITHOUT_LINES):
        return
    labels = table.fields["label"].column.load()
    # A title may say anything, but it is then the one line that has no images.
    if labels.all() and (
        _HEADING.fullmatch(name) or 1 < len(np.unique(labels)) == len(numbers) - 1
    ):
        yield (
            f"{label} starts with {some([name])}, which is no image's class. As in timm it takes "
            "the number 0. If it is a heading, every label is one too high: delete that line. If "
            "it is a class, give class_map= as a list."
        )


def _several(names: list[str]) -> Iterator[str]:
    words = {name: re.split(r"[\s,]+", name) for name in names}
    lists = [name for name in names if len(words[name]) > 1]
    # Names are made of ever new words, and sets of labels of the same few.
    are_reused = len({word for name in lists for word in words[name]}) < len(lists)
    several = [
        name
        for name in names
        if _LIST_MARK.search(name)
        or (
            len(words[name]) > 1
            and (are_reused or all(w in words or NUMBER.fullmatch(w) for w in words[name]))
        )
    ]
    if several:
        yield (
            f"seems to give several labels in a cell, such as {some(several)}, and each such cell "
            "has become one class. Keep them apart with lazyds.join: read the table with pandas, "
            "and .str.split() that column."
        )


def _lookalikes(names: list[str]) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for name in names:
        letters = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        seen = "".join(each for each in letters if each.isprintable() and not each.isspace())
        alike.setdefault(seen, []).append(name)
    if groups := [group for group in alike.values() if len(group) > 1]:
        yield (
            "has classes that differ only in a full stop, in case or in spaces, such as "
            f"{ascii(groups[0])[:200]}, and each has its own number. Spell them one way."
        )


def _placeholders(names: list[str]) -> Iterator[str]:
    # "none" is a common name for a real class.
    if found := [name for name in names if name.lower() in NO_VALUE and name != "none"]:
        yield (
            f"has {some(found)}, which seems to stand for no label but has become a class. Empty "
            'those cells, and leave their images out with on_error="skip".'
        )
