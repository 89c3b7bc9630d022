"""Digests of users' functions and values one by one, which tell which of them an edit touched.

They are in no key. A function's covers its own code, and not that of what it calls.
"""

import contextlib
import os
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from lazyds.digests import digest_json
from lazyds.fingerprint.code import globals_of, is_library, members_of
from lazyds.fingerprint.hashing import Fingerprinter, UnidentifiedError

_CODE = (types.FunctionType, types.ModuleType, type)


def ingredients_of(printer: Fingerprinter) -> dict[str, str]:
    """Short digests of what `printer` has hashed, by words such as `the function scale`."""
    found: dict[str, set[str]] = {}
    for each in [] if printer.versioned else printer.met():
        # Not `isinstance`, which asks the object.
        if issubclass(type(each), types.FunctionType | type) and not is_library(each):
            with contextlib.suppress(UnidentifiedError):
                for label, value in _labelled(each, printer.files):
                    found.setdefault(label, set()).add(printer.of(value))
    for path in list(printer.files):
        found.setdefault(f"the file {os.path.basename(path)}", set()).add(printer.of(path))
    return {label: digest_json(sorted(digests))[:8] for label, digests in sorted(found.items())}


def _labelled(code: types.FunctionType | type, files: set[str]) -> Iterator[tuple[str, Any]]:
    name = code.__qualname__.rpartition("<locals>.")[2]
    if isinstance(code, type):
        values = {f"{name}.{each}": value for each, value in members_of(code).items()}
    else:
        yield f"the function {name}", (code.__code__, code.__defaults__, code.__kwdefaults__)
        cells = zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)
        values = {each: cell.cell_contents for each, cell in cells if cell != types.CellType()}
        values |= globals_of(code)
    for each, value in values.items():
        is_file = issubclass(type(value), str | PurePath) and str(value) in files
        if not (is_file or issubclass(type(value), _CODE)):
            yield f"the value of {each}", value
