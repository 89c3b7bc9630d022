"""The patterns of `Samples`: which field a file is, and of which sample."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from lazyds.errors import SourceError
from lazyds.progress import printable
from lazyds.sources.tables.names import comparable

_SUFFIX = re.compile(r"\.[A-Za-z0-9]+\Z")
# A file on disk with one of these endings may be an archive to look into.
_PACKED = (".tar", ".zip", ".gz", ".bz2", ".xz", ".zst", ".tgz")


class _Pattern(NamedTuple):
    field: int
    literal_length: int
    regex: re.Pattern[str]


class FieldPatterns:
    """Each field's pattern. A field is known by its place among them."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        self.fields = fields
        compiled = (_compiled(number, *each) for number, each in enumerate(fields.items()))
        self._patterns = sorted(compiled, key=lambda each: -each.literal_length)

    def suffixes(self) -> tuple[str, ...]:
        """The endings of the files worth listing. The empty one is any."""
        found = {suffix_of(pattern) for pattern in self.fields.values()}
        return tuple(sorted({"" if suffix in _PACKED else suffix for suffix in found}))

    def match(self, prefix: str, path: str) -> tuple[int, str] | None:
        """A file's field and its sample's name, by its path without or else with its archives'."""
        path, found, longest = comparable(path), None, 0
        for field, literal_length, regex in self._patterns:
            if literal_length < longest:
                break
            if fit := regex.fullmatch(path) or (
                prefix and regex.fullmatch(comparable(prefix) + path)
            ):
                if found:
                    raise self._ambiguous(prefix + path, found[0], field)
                found, longest = (field, "/".join(fit.groups())), literal_length
        return found

    def _ambiguous(self, path: str, *fields: int) -> SourceError:
        first, second = (list(self.fields.values())[field] for field in fields)
        return SourceError(
            f"'{printable(path)}' fits both {first!r} and {second!r}, and neither has more literal "
            "text. Spell more of one out, so that each file has one field."
        )


def suffix_of(name: str) -> str:
    """The last ending of a file's name or of a pattern, in lower case."""
    found = _SUFFIX.search(name)
    return found[0].lower() if found else ""


def _compiled(number: int, field: str, pattern: str) -> _Pattern:
    if "*" not in pattern or "**" in pattern:
        raise SourceError(
            f"The pattern of {field!r} is {pattern!r}, but a pattern has a single * for each part "
            "that differs between samples, as in 'images/*.jpg'. A * also spans folders."
        )
    text, suffix = comparable(pattern).removeprefix("./"), suffix_of(pattern)
    literals = text[: len(text) - len(suffix)].split("*")
    # Cameras write .JPG, and one folder often has both.
    expression = "(.*)".join(map(re.escape, literals)) + f"(?i:{re.escape(suffix)})"
    return _Pattern(number, len(text) - text.count("*"), re.compile(expression, re.DOTALL))
