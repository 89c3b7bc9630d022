"""Which part of a split a value falls in, whatever other values there are."""

import numbers
import re
from typing import Any

import numpy as np
import xxhash

from lazyds.errors import DatasetError
from lazyds.model.column import Array
from lazyds.model.draws import seed_of, uniform
from lazyds.model.runs import Rows

# Its own list of endings, since one more would move samples between parts.
_ARCHIVES = re.compile(r"(?is)\A.*\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz|tzst|zip)/")


def stable_parts(values: Array, shares: Array, seed: int) -> Rows:
    """The part of each value. Users keep these across releases, so this must never change."""
    chances = uniform(seed_of("stable split", seed), _numbers(values))
    edges = np.cumsum(shares)
    return np.searchsorted(edges / edges[-1], chances, "right")


def without_archives(names: Array) -> Array:
    """Each name as it is inside its innermost tar or zip.

    What comes before that depends on the other archives: a lone one is left out of names, and
    several are named from their common folder.
    """
    if names.dtype.kind not in "TUO":
        return names
    inner = (_ARCHIVES.sub("", each) if isinstance(each, str) else each for each in names.tolist())
    return np.fromiter(inner, object, len(names))


def _numbers(values: Array) -> Rows:
    """64 bits for each value. They ignore its dtype, which a new file may widen."""
    kind = values.dtype.kind
    if kind in "biu":
        return values.astype(np.int64)
    if kind == "f":
        floats = np.where(np.isnan(values), np.nan, values.astype(np.float64))
        is_whole = (np.abs(floats) < 2.0**63) & (floats == np.floor(floats))
        whole = np.where(is_whole, floats, 0).astype(np.int64)
        return np.where(is_whole, whole, floats.view(np.int64))
    if kind in "mM":
        seconds = values.astype(f"{kind}8[s]")
        rest: Rows = (values - seconds).astype("m8[ns]").astype(np.int64)
        return seconds.astype(np.int64) * 10**9 + rest
    return np.fromiter(map(_number, values.tolist()), np.int64, len(values))


def _number(value: Any) -> int:
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value) >> 1
    if isinstance(value, numbers.Real) and (array := np.array([value])).dtype.kind in "biuf":
        return int(_numbers(array)[0])
    raise DatasetError(
        f"stable=True splits by text, real numbers or times, but by= holds a value of type "
        f"{type(value).__name__}. Convert the values, as with astype(str)."
    )
