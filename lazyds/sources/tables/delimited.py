"""CSV and its kin. The heading of the keys tells where a table starts, and what parts its cells."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterable, Iterator

from lazyds.errors import SourceError
from lazyds.sources.tables.raw_table import RawTable
from lazyds.sources.wording import some

_TITLE_LINES = 100


def read_delimited(text: str, label: str, on: str) -> RawTable:
    """The table under the first line that has the heading `on`."""
    lines = list(io.StringIO(text, newline=None))
    top, separator = _heading_line(lines, label, on)
    try:
        rows = list(_rows(lines, top, separator, label, csv.QUOTE_MINIMAL))
    except SourceError:
        if separator != "\t":
            raise
        # Most programs that write tabs quote nothing, so a caption may well start with a quote.
        rows = list(_rows(lines, top, separator, label, csv.QUOTE_NONE))
    headings = rows[0][1]
    width = max(at for at, heading in enumerate(headings) if heading) + 1
    # Files that were put end to end repeat their headings.
    rows = [(line, cells) for line, cells in rows if cells != headings]
    keys = headings.index(on)
    for line, cells in rows:
        # A key may equal its heading. But in the first row, or beside other headings, it is more
        # likely a second line of headings.
        if on in cells[keys : keys + 1] and (
            line == rows[0][0] or len({*cells} & {*headings} - {""}) > 1
        ):
            raise SourceError(
                f"Lines {top + 1} and {line} of {label} both have the heading {on!r}, but differ. "
                "Delete the one that is a title, or give all parts of the table the same columns."
            )
        if any(cells[width:]):
            raise SourceError(
                f"Line {line} of {label} has more cells than the {width} headings: "
                f"{some([lines[line - 1].strip()])}. Put quotes round a cell that holds "
                f"{separator!r}, such as a caption or a number with a decimal comma, or add the "
                "missing heading."
            )
    columns = [
        (heading, [cells[at] if at < len(cells) else "" for _, cells in rows])
        for at, heading in enumerate(headings[:width])
    ]
    return RawTable(label, columns, [line for line, _ in rows], "line", separator)


def _heading_line(lines: list[str], label: str, on: str) -> tuple[int, str]:
    # Spaces come last, since a title may have the heading among its words.
    for separators in (",\t;|", " "):
        for (at, line), separator in itertools.product(enumerate(lines[:_TITLE_LINES]), separators):
            with contextlib.suppress(csv.Error):
                cells = _stripped(
                    next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                )
                if on in cells and any(cell not in ("", on) for cell in cells):
                    return at, separator
    start = [line.strip() for line in lines[:_TITLE_LINES] if line.strip()][:3]
    raise SourceError(
        f"{label} has no line of headings with {on!r} and another column. It starts with "
        f"{some(start) or 'nothing'}. Give one of its headings as on=, in the same case. "
        "If it has none, pass pandas.read_csv(path, names=[...])."
    )


def _rows(
    lines: list[str], top: int, separator: str, label: str, quoting: int
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each row that has something in it, with the number of its first line."""
    # pandas would drop a stray quote without a word, and cannot tell a row's line.
    reader = csv.reader(
        lines[top:],
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=quoting,  # type: ignore[arg-type]
    )
    line = top + 1
    try:
        for row in reader:
            if any(cells := _stripped(row)):
                yield line, cells
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise SourceError(
            f"Line {line} of {label} cannot be read ({error}). Check its quotes: one inside a "
            "quoted cell is written twice. Or read the table with pandas, and pass the DataFrame."
        ) from None


def _stripped(cells: Iterable[str]) -> tuple[str, ...]:
    # The garbage collector soon forgets a tuple of strings, but would visit each list many times.
    return tuple(map(str.strip, cells))
