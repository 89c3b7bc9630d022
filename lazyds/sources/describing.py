"""The `repr` of a source: no credentials and no page of labels, but never alike if unlike."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lazyds.digests import digest_json
from lazyds.files.urls import redact


def describe(source: Any) -> str:
    """A dataclass's first field, and each other that is not at its default."""
    first, *options = fields(source)
    shown = [
        f"{each.name}={_brief(getattr(source, each.name))}"
        for each in options
        if getattr(source, each.name) != each.default
    ]
    return f"{type(source).__name__}({', '.join([_brief(getattr(source, first.name)), *shown])})"


def _brief(value: Any) -> str:
    if isinstance(value, tuple | Mapping) and len(value) > 8:
        return f"<{len(value)} entries, {digest_json(value)}>"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_brief(key)}: {_brief(each)}' for key, each in value.items())}}}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_brief, value))}]"
    return repr(redact(value) if isinstance(value, str) else value)
