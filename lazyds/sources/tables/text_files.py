"""The small text and JSON files that describe a dataset."""

import json
from typing import Any

from lazyds.errors import SourceError
from lazyds.fetch.in_place import fetch_whole
from lazyds.fetch.workspace import Workspace
from lazyds.sources.wording import some
from lazyds.storage.local import LocalFile


def fetch_one(workspace: Workspace, path: str) -> LocalFile:
    files = workspace.find(path)
    if len(files) > 1:
        raise SourceError(f"{files[0].label} is one of {len(files)} files that match. Name one.")
    return fetch_whole(workspace, files[0])


def read_bytes(file: LocalFile) -> bytes:
    with file.open() as handle:
        return handle.readall()


def read_text(file: LocalFile) -> str:
    """A text file in any Unicode encoding, with or without a byte order mark."""
    data = read_bytes(file)
    try:
        # DOS editors end a file with Ctrl-Z.
        return data.decode(json.detect_encoding(data)).rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SourceError(
            f"{file.label} is not UTF-8 text (line {line}). Save it as UTF-8."
        ) from None


def read_json(file: LocalFile) -> Any:
    return parse_json(read_text(file), file.label)


def parse_json(text: str, label: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise SourceError(f"{label} gives {some([key])} two values. Keep one.")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except SourceError:
        raise
    except (json.JSONDecodeError, RecursionError) as error:
        raise SourceError(f"{label} is not valid JSON ({error}). Mend it there.") from None
    except ValueError:
        raise SourceError(
            f"{label} holds a number of thousands of digits. Mend it there."
        ) from None
