"""The name that a file gives to its records under `record=`."""

import re
from collections.abc import Sequence

from lazyds.fetch.braces import brace_ranges
from lazyds.fetch.locate import File, Paths
from lazyds.fetch.patterns import Pattern
from lazyds.storage.urls import as_location

_SEPARATOR = re.compile(r"[/\\]")


def file_names(files: Sequence[File], path: Paths) -> list[str]:
    """Each file's stem, after those of its folders that lie at or below a wildcard in `path`.

    More folders are added only where names would be equal. So when other files arrive, a file keeps
    its name, and its records keep their part of a stable split.
    """
    parts = {
        file.location: [*_SEPARATOR.split(file.label.partition("?")[0])[:-1], file.stem]
        for file in files
    }
    deepest = max(map(len, parts.values()))
    fixed = _fixed_folders(path) or deepest
    for depth in range(1, deepest + 1):
        names = {at: "/".join(each[-max(depth, len(each) - fixed) :]) for at, each in parts.items()}
        if len(set(names.values())) == len(names):
            break
    else:
        names = {location: f"{each[-1]}#{i}" for i, (location, each) in enumerate(parts.items())}
    return [names[file.location] for file in files]


def _fixed_folders(path: Paths) -> int | None:
    """How many folders come before the first wildcard or brace range, if there is one."""
    if not isinstance(path, str):
        return None
    location = as_location(path)
    fixed = [location[: each.start()] for each in brace_ranges(location)]
    fixed += [pattern.base] if (pattern := Pattern.of(location)) else []
    return min((len(_SEPARATOR.findall(each)) for each in fixed), default=None)
