"""What a column of text cells spells: numbers, truth values, lists, or just text."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from lazyds.errors import SourceError
from lazyds.sources.tables.raw_table import RawTable
from lazyds.sources.wording import some

# What spreadsheets, R, databases and people write where they have no value.
NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "nan", "<na>", "null", "\\n", "none", "-", "?"})
_TRUTH = {"true": True, "false": False}
_CODE = re.compile(r"0[0-9]+|[+-]?[0-9]{19,}")
# A number's pattern for each decimal mark. A plain space does not group thousands here, since it
# may separate several labels.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d?\d?([{other}'\u2019\xa0\u202f]\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)"
        r"(e[+-]?\d+)?|[+-]?inf(inity)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {
    mark: str.maketrans({mark: ".", **dict.fromkeys(f"{other}'\u2019\xa0\u202f")})
    for mark, other in (".,", ",.")
}
_MAYBE_LABELS = re.compile(r"\d+(,\d+)*")
# A number with a currency, a percent sign or marks between its thousands; or several numbers.
_NEARLY_NUMBER = re.compile(
    r"[-+($€£¥\s']*\d+([\s.,'\u2019]\d{3})*([.,]\d+)?[-)%$€£¥\s]*|\d+([\s,;|]+\d+)+"
)
_NUMPY_PRINT = re.compile(r"\[[\s\[]*(-?\d|'|array\().*\]", re.DOTALL)


def spelt_values(raw: RawTable, heading: str) -> Sequence[Any]:
    """A column's values, with `None` for a cell that has none."""
    cells: list[str] = raw.cells(heading)
    filled = [cell for cell in dict.fromkeys(cells) if cell.lower() not in NO_VALUE]

    def refusal(cell: str, cause: str, remedy: str) -> SourceError:
        return SourceError(
            f"The column {heading!r} of {raw.label} has {some([cell])} in "
            f"{raw.place(cells.index(cell))}, {cause}. {remedy}, or leave the column out with "
            "columns=."
        )

    if not filled:
        return [None] * len(cells)
    values = _truths(filled) or _lists(filled, refusal) or _numbers(filled, cells, raw, refusal)
    if not values:
        # Among text, "NA" may be Namibia.
        return [cell or None for cell in cells]
    return list(map(dict(zip(filled, values, strict=True)).get, cells))


_Refusal = Callable[[str, str, str], SourceError]


def _truths(filled: list[str]) -> list[Any] | None:
    are_truths = all(cell.lower() in _TRUTH for cell in filled)
    return [_TRUTH[cell.lower()] for cell in filled] if are_truths else None


def _lists(filled: list[str], refusal: _Refusal) -> list[Any] | None:
    if not all(cell.startswith(("[", "{")) for cell in filled):
        return None
    values = list(map(_literal, filled))
    if None not in values:
        return values
    odd = filled[values.index(None)]
    if any(values) or _NUMPY_PRINT.fullmatch(odd):
        raise refusal(
            odd,
            "which is not a whole list with commas",
            "Write lists as JSON, and turn arrays into lists with .tolist() before saving them",
        )
    return None


def _literal(cell: str) -> Any:
    """A list or a dict as JSON has it, or as pandas writes Python's. It runs no code."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    # NumPy prints no commas, and to Python ['a' 'b'] is ['ab'].
    return value if repr(value).count(",") == cell.count(",") and "' '" not in cell else None


def _numbers(
    filled: list[str], cells: list[str], raw: RawTable, refusal: _Refusal
) -> list[Any] | None:
    texts = [cell.replace("\N{MINUS SIGN}", "-") for cell in filled]
    if all(text.lstrip("+-").isdecimal() for text in texts) and any(map(_CODE.fullmatch, texts)):
        # A number would lose a code's leading zeros, or its last digits.
        return None
    marks = [mark for mark, number in _NUMBER.items() if all(map(number.fullmatch, texts))]
    if not marks:
        _refuse_if_mostly_numbers(filled, cells, refusal)
        return None
    # Semicolons part the cells where commas mark decimals, and there points mark thousands.
    is_continental = raw.separator == ";"
    marked = next((c for c in filled if "," in c or ("." in c and is_continental)), None)
    if marked and len(marks) > 1:
        raise refusal(
            marked,
            "whose mark could be for decimals or for thousands",
            "Say which with pandas.read_csv(path, sep=..., decimal=..., thousands=...) and pass "
            "the DataFrame",
        )
    if (
        marked
        and marks == [","]
        and not is_continental
        and all(map(_MAYBE_LABELS.fullmatch, texts))
    ):
        raise refusal(
            marked,
            "which could be a number with a decimal comma or a list of two",
            "Pass pandas.read_csv(path, sep=..., decimal=',') for numbers, write lists as [1, 2]",
        )
    plain = [text.translate(_PLAIN[marks[0]]) for text in texts]
    are_whole = all(text.lstrip("+-").isdecimal() and len(text) < 20 for text in plain)
    return list(map(int if are_whole else float, plain))


def _refuse_if_mostly_numbers(filled: list[str], cells: list[str], refusal: _Refusal) -> None:
    """One stray cell must not make text of a column of numbers."""
    fitting = max((set(filter(each.fullmatch, filled)) for each in _NUMBER.values()), key=len)
    nearly = fitting | set(filter(_NEARLY_NUMBER.fullmatch, filled))
    if 2 * sum(cell in nearly for cell in cells) >= sum(map(set(filled).__contains__, cells)):
        raise refusal(
            next(cell for cell in filled if cell not in fitting),
            "among cells that look like numbers",
            "Write plain numbers with one kind of decimal mark, and several as [1, 2]. You can "
            "also read the table with pandas, convert or .str.split() the column and pass that",
        )
