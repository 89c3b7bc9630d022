"""Brace ranges, such as `shard-{000..146}.tar`."""

import itertools
import math
import os
import re

from lazyds.errors import LazydsError, SourceError
from lazyds.fetch.download import current_version
from lazyds.storage.urls import StorageOptions, is_url, redact

# LAION-5B, the largest set of shards in common use, has about half as many.
MAX_PATHS = 1_000_000
_RANGE = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}")


def brace_ranges(location: str) -> list[re.Match[str]]:
    """The ranges in a normalized location. Braces are plain in a name that exists on disk."""
    ranges = list(_RANGE.finditer(location))
    if is_url(location):
        return ranges
    ends = ((location + os.sep).index(os.sep, each.end()) for each in ranges)
    return [
        each for each, end in zip(ranges, ends, strict=True) if not os.path.lexists(location[:end])
    ]


def expand_braces(location: str) -> list[str]:
    """Each location that the ranges stand for, in a shell's order and with its padding."""
    ranges = brace_ranges(location)
    count = math.prod(abs(int(each[2]) - int(each[1])) + 1 for each in ranges)
    if count > MAX_PATHS:
        raise SourceError(
            f"{redact(location)} stands for {count:,} paths, and the limit is {MAX_PATHS:,}. "
            "Check the numbers in its braces."
        )
    parts, done = list[list[str]](), 0
    for each in ranges:
        parts += [location[done : each.start()]], _numbers(each[1], each[2])
        done = each.end()
    return ["".join(each) for each in itertools.product(*parts, [location[done:]])]


def is_on_server(url: str, options: StorageOptions) -> bool:
    """Whether a URL names a file just as it stands, braces and all."""
    try:
        current_version(url, options)
    except LazydsError:
        # Servers answer 400 or 403 too. Any lasting fault shows again on the first file.
        return False
    return True


def _numbers(first: str, last: str) -> list[str]:
    is_padded = any(len(end) > 1 and end[0] == "0" for end in (first, last))
    width = max(len(first), len(last)) if is_padded else 0
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]
