"""What the user may say about records, checked and in one form."""

import enum
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lazyds.errors import SourceError
from lazyds.sources.options import check_choice

Kinds: TypeAlias = str | Mapping[str, str] | None
Elements: TypeAlias = Sequence[Sequence[int]] | None

EACH_FILE = "."
_HEAVIEST_ELEMENT = 118


class AxisKind(enum.StrEnum):
    """What an array's leading axes count, with C conformers and A atoms."""

    SYSTEM = "per_system"  # (C, ...)
    ATOM = "per_atom"  # (C, A, ...)
    PAIR = "per_pair"  # (C, A, A, ...)
    RECORD = "per_record"  # (...)
    RECORD_ATOM = "per_record_atom"  # (A, ...)

    @property
    def has_conformers(self) -> bool:
        return self in (AxisKind.SYSTEM, AxisKind.ATOM, AxisKind.PAIR)


@dataclass(frozen=True)
class RecordOptions:
    """All that decides the index, besides the files. Every field is a JSON value.

    Attributes:
        keys: The path within a record of each variable, or `None` for all.
        group: The group that holds the records, without a slash at either end.
        record: The pattern of a record's path below `group`, likewise, or `EACH_FILE`.
        images: The keys that hold image files, spelled as the names of variables.
    """

    keys: dict[str, str] | None
    group: str
    kinds: str | dict[str, str] | None
    on_missing: str
    on_nan: str
    elements: list[list[int]]
    record: str | None = None
    images: list[str] | None = None

    def __post_init__(self) -> None:
        check_choice("on_missing", self.on_missing, ("raise", "skip", "drop_key"))
        check_choice("on_nan", self.on_nan, ("keep", "skip", "raise"))
        if self.kinds is not None:
            for kind in self.kinds.values() if isinstance(self.kinds, dict) else [self.kinds]:
                check_choice("A kind", kind, [each.value for each in AxisKind])


def record_pattern(record: object) -> str | None:
    """A pattern for records in one form, so that equal patterns share a cache."""
    if record is None:
        return None
    parts = [part for part in record.split("/") if part] if isinstance(record, str) else []
    if not parts or {"**", ".."} & set(parts):
        raise SourceError(
            "record must be a pattern with one part for each level below group=, such as '*', "
            f"'*/*' or 'demo_*', or '.' for each file, not {record!r}."
        )
    return "/".join(part for part in parts if part != EACH_FILE) or EACH_FILE


def element_rules(elements: Iterable[Iterable[int]] | None) -> list[list[int]]:
    """An element filter in one order, so that equal filters share a cache."""
    problem = SourceError(
        "The element filter must be a list of tuples of atomic numbers other than 0, such as "
        f"[(6, -9), (7,)] for 'carbon without fluorine, or nitrogen', not {elements!r}."
    )
    try:
        rules = {tuple(sorted(set(map(operator.index, rule)))) for rule in elements or ()}
    except TypeError:
        raise problem from None
    if not all(0 < abs(number) <= _HEAVIEST_ELEMENT for rule in rules for number in rule):
        raise problem
    return [list(rule) for rule in sorted(rules)]
