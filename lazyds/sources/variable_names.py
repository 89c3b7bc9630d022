"""From the paths of arrays in a file, and from `keys`, to the names of variables."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from lazyds.errors import SourceError

Keys: TypeAlias = Sequence[str] | Mapping[str, str] | None


def name_text(name: str | bytes) -> str:
    """The name of a link or an attr as text. h5py gives bytes for one that is not UTF-8."""
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name


def variable_name(path: str | bytes) -> str:
    """The name that a path gives its variable, unless the user chooses another."""
    return name_text(path).strip("/").replace("/", ".")


def paths_by_name(keys: Keys) -> dict[str, str] | None:
    """`keys` as the path for each variable, in the order of their names."""
    if keys is None:
        return None
    paths: dict[str, str] = {}
    for name, path in keys.items() if isinstance(keys, Mapping) else zip(keys, keys, strict=True):
        if (other := paths.setdefault(variable_name(name), path)).strip("/") != path.strip("/"):
            raise collision(variable_name(name), repr(other), repr(path))
    return dict(sorted(paths.items()))


def collision(name: str, first: str, second: str) -> SourceError:
    """The error for two things that would get one name."""
    return SourceError(
        f"{first} and {second} would be named alike: both give a variable named {name!r}. "
        "Name them apart with keys={'new_name': 'path/in/file'}."
    )
