"""From a DataFrame, or a file of any format, to a `RawTable`."""

import io
import json
import os
import re

import pandas as pd

from lazyds.errors import SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.progress import printable
from lazyds.sources.tables.delimited import read_delimited
from lazyds.sources.tables.raw_table import RawTable
from lazyds.sources.tables.text_files import fetch_one, parse_json, read_bytes, read_text
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import PathLike

# A second suffix is that of a compressed file, which has been unpacked.
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.\w+)?$", re.IGNORECASE)
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(table: pd.DataFrame | PathLike, on: str) -> RawTable:
    """A table whose keys are in the column `on`."""
    if isinstance(table, pd.DataFrame):
        return _from_frame(table, "The table", on)
    if not isinstance(table, str | os.PathLike):
        raise TypeError(
            f"Expected a pandas.DataFrame or the path of a table, got {type(table).__name__}."
        )
    file = fetch_one(Workspace(), os.fspath(table))
    with file.open() as handle:
        mark = handle.read(4)
    if mark == b"PAR1":
        return _from_frame(_read_parquet(file), file.label, on)
    if mark in _WORKBOOK_MARKS:
        raise SourceError(
            f"{file.label} is a workbook or a zip. Save the table as CSV, or pass "
            "pandas.read_excel(path)."
        )
    if _JSON_NAME.search(file.label):
        return read_json_rows(file)
    return read_delimited(read_text(file), file.label, on)


def read_json_rows(file: LocalFile) -> RawTable:
    """An object on each line, or one array of objects."""
    # pandas would round the numbers, and make numbers or dates of some text.
    text = read_text(file)
    if text.lstrip().startswith("["):
        unit, rows = "entry", dict(enumerate(parse_json(text, file.label)))
    elif _is_one_object(text):
        raise SourceError(
            f"{file.label} is one JSON object, and not a list of rows. Make a DataFrame of it with "
            "a row for each sample, and pass that to lazyds.join."
        )
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        unit = "line"
        rows = {
            number: parse_json(line.strip(), f"Line {number} of {file.label}")
            for number, line in lines
            if line.strip()
        }
    if not rows:
        raise SourceError(f"{file.label} has no rows. Export it again.")
    for number, row in rows.items():
        if not isinstance(row, dict):
            raise SourceError(
                f"{unit.title()} {number} of {file.label} is no JSON object. Write each row as "
                '{"heading": value, ...}.'
            )
    headings = dict.fromkeys(heading for row in rows.values() for heading in row)
    columns = [(heading, [row.get(heading) for row in rows.values()]) for heading in headings]
    return RawTable(file.label, columns, list(rows), unit)


def _is_one_object(text: str) -> bool:
    """Whether JSON is one object over several lines, as COCO's annotations may be."""
    try:
        return "\n" in text.strip() and isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _read_parquet(file: LocalFile) -> pd.DataFrame:
    content = io.BytesIO(read_bytes(file))
    try:
        return pd.read_parquet(content)
    except ImportError:
        raise SourceError(
            f"{file.label} is a Parquet file, which pandas reads with pyarrow. Run "
            "`pip install pyarrow`."
        ) from None
    except (ValueError, OSError) as error:
        raise SourceError(
            f"{file.label} is not a whole Parquet file ({printable(str(error)[:200])}). Get it "
            "again."
        ) from error


def _from_frame(frame: pd.DataFrame, label: str, on: str) -> RawTable:
    # The keys may be the index, as they are after `groupby`.
    if on not in frame.columns and on in frame.index.names:
        frame = frame.reset_index(on)
    columns = [(str(heading), cells) for heading, cells in frame.items()]
    return RawTable(label, columns, range(len(frame)))
