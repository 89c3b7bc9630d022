"""What the array formats do alike with stored types: split compounds, and decode strings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lazyds.errors import SourceError
from lazyds.model.column import TEXT, Array


class Leaf(NamedTuple):
    """A field of a compound dtype, or the whole of any other."""

    field: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def leaves(
    dtype: np.dtype[Any], field: tuple[str, ...] = (), shape: tuple[int, ...] = ()
) -> Iterator[Leaf]:
    """The variables that a dtype gives, as they are stored."""
    if dtype.subdtype:
        yield from leaves(dtype.subdtype[0], field, (*shape, *dtype.subdtype[1]))
    elif dtype.names:
        for name in dtype.names:
            yield from leaves(dtype[name], (*field, name), shape)
    else:
        yield Leaf(field, shape, dtype)


def decode_strings(values: Array, label: str) -> Array:
    """An array of UTF-8 byte strings as an array of text."""
    try:
        texts = [each.decode() for each in values.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise SourceError(
            f"{label} is not UTF-8 text: {error.object[:40]!r}. If it holds image files, name it "
            "in images=. Otherwise store it as UTF-8, or as uint8 if it is not text, or leave it "
            "out with keys=."
        ) from None
    return np.array(texts, TEXT).reshape(values.shape)
