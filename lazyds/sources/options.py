"""The arguments of the built-in sources: checked, frozen and shown in one way."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar, dataclass_transform

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.storage.urls import redact

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def source_class(cls: type[T]) -> type[T]:
    """A frozen dataclass, which is hashed by its path alone since mappings have no hash."""
    kind: Any = cls
    kind.__repr__, kind.__hash__ = _source_repr, lambda source: hash(source.path)
    return dataclass(frozen=True, repr=False)(cls)


def freeze_options(source: Any, **given: Any) -> None:
    """Replace a source's options, by `given` or else by copies of themselves."""
    for name in (each.name for each in fields(source)):
        object.__setattr__(source, name, _plain(given.get(name, getattr(source, name))))


def _plain(value: Any) -> Any:
    """A copy in built-in types, so that the caller's later edits cannot change the source."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "items"):
        return {str(_plain(key)): _plain(each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, set | frozenset | bytes):
        raise TypeError(f"Expected a list, whose order counts, but got a {type(value).__name__}.")
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(map(_plain, value))
    return value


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


def _source_repr(source: Any) -> str:
    """The path, and each option that is set. It shows no credentials and no page of labels."""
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
