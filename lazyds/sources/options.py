"""Checks of the arguments that several sources take, made when the source is."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.storage.urls import redact


def check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise SourceError(f"{option} must be one of {list(choices)}, not {value!r}.")


def check_whole(option: str, value: Any, least: int, most: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_whole and least <= value <= most):
        raise SourceError(f"{option} must be a whole number from {least} to {most}, not {value!r}.")


def frozen_names(option: str, value: Any) -> tuple[str, ...] | dict[str, str] | None:
    """A copy of one name, several, or a mapping of them, which the caller cannot edit later."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        texts = [*value, *value.values()]
    else:
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        texts = list(value) if is_several else [value]
    if not texts or not all(isinstance(text, str) and text.strip("/") for text in texts):
        raise SourceError(f"{option} must be one or more names, or None, not {value!r}.")
    return dict(value) if isinstance(value, Mapping) else tuple(dict.fromkeys(texts))


def group_path(group: object) -> str:
    """An HDF5 group's path in one form, without a slash at either end."""
    if not isinstance(group, str | None):
        raise SourceError(f"group must be a path in the file, as text, not {group!r}.")
    return "/".join(part for part in (group or "").split("/") if part)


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
