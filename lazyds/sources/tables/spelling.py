"""What a column of text cells spells: numbers, truth values, lists, or just text."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from lazyds.errors import SourceError
from lazyds.sources.archives.report import some
from lazyds.sources.tables.sheet import Sheet

# What spreadsheets, R, databases and people write where they have no value.
NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "nan", "<na>", "null", "\\n", "none", "-", "?"})
_TRUTH = {"true": True, "false": False}
_WHOLE = re.compile(r"[+-]?[0-9]+")
_CODE = re.compile(r"0[0-9]+|[0-9]{19,}")
_WITH_POINT = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)", re.I)
_WITH_COMMA = re.compile(r"[+-]?[0-9]+(,[0-9]+)?(e[+-]?[0-9]+)?", re.I)
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# A number with a currency, a percent sign or marks between its thousands; or several numbers.
_NEARLY_NUMBER = re.compile(
    r"[-+($€£¥\s']*\d+([\s.,'\u2019]\d{3})*([.,]\d+)?[-)%$€£¥\s]*|\d+([\s,;|]+\d+)+"
)
_NUMPY_PRINT = re.compile(r"\[[\s\[]*(-?\d|'|array\().*\]", re.DOTALL)


def spelt_values(sheet: Sheet, heading: str) -> Sequence[Any]:
    """A column's values, with `None` for a cell that has none."""
    cells: list[str] = sheet.cells(heading)
    filled = [cell for cell in dict.fromkeys(cells) if cell.lower() not in NO_VALUE]

    def refusal(cell: str, cause: str, remedy: str) -> SourceError:
        return SourceError(
            f"The column {heading!r} of {sheet.label} has {some([cell])} in "
            f"{sheet.place(cells.index(cell))}, {cause}. {remedy}, or leave the column out with "
            "columns=."
        )

    values = filled and (
        _truths(filled) or _lists(filled, refusal) or _numbers(filled, cells, sheet, refusal)
    )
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
    filled: list[str], cells: list[str], sheet: Sheet, refusal: _Refusal
) -> list[Any] | None:
    texts = [cell.replace("\N{MINUS SIGN}", "-") for cell in filled]
    if all(map(_WHOLE.fullmatch, texts)):
        # A number would lose a code's leading zeros, or its last digits.
        return None if any(map(_CODE.fullmatch, texts)) else list(map(int, texts))
    has_points = all(map(_WITH_POINT.fullmatch, texts))
    if has_points or all(map(_WITH_COMMA.fullmatch, texts)):
        marked = [cell for cell in filled if "." in cell or "," in cell]
        # Semicolons part the cells where commas mark decimals, and there points mark thousands.
        may_be_thousands = not has_points or sheet.separator == ";"
        if may_be_thousands and marked and all(map(_THOUSANDS.fullmatch, marked)):
            raise refusal(
                marked[0],
                "whose mark could be for decimals or for thousands",
                "Say which with pandas.read_csv(path, sep=..., decimal=..., thousands=...) and "
                "pass the DataFrame",
            )
        if not has_points and sheet.separator == ",":
            raise refusal(
                marked[0],
                "which could be a number with a decimal comma or a list of two",
                "Pass pandas.read_csv(path, decimal=',') for numbers, write lists as [1, 2]",
            )
        return [float(text.replace(",", ".")) for text in texts]
    plain = {cell for cell, t in zip(filled, texts, strict=True) if _WITH_POINT.fullmatch(t)}
    nearly = plain | set(filter(_NEARLY_NUMBER.fullmatch, filled))
    if 2 * sum(cell in nearly for cell in cells) < sum(map(set(filled).__contains__, cells)):
        return None
    odd = [cell for cell in filled if cell not in plain]
    raise refusal(
        next((cell for cell in odd if not _WITH_COMMA.fullmatch(cell)), odd[0]),
        "among cells that look like numbers",
        "Write plain numbers with one kind of decimal mark, and several as [1, 2]. Or read the "
        "table with pandas, convert or .str.split() the column, and pass the DataFrame",
    )
