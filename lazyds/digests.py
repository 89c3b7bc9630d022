"""Short, stable digests of descriptions and arrays. Cache keys are made of these."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


def digest_json(value: object) -> str:
    """32 hex digits for a JSON value, whatever the order of its mappings."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def digest_arrays(arrays: Iterable[NDArray[Any]]) -> str:
    """32 hex digits for the dtypes, shapes and values of some arrays."""
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        if array.dtype.hasobject:
            digest.update(json.dumps(array.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
