"""Checking many chunks that lie end to end with one CRC32C, which runs without the GIL.

A call for each chunk would either hold the GIL or spend its time handing it over. But a CRC is
linear, so that of the whole follows from the stored ones: each is moved past the bytes after its
chunk, and all are XORed. A damaged chunk changes the whole's CRC exactly when it changes its own.
"""

import functools

import fastcrc
import numpy as np

from lazyds.cache.format import shards
from lazyds.model.column import Array
from lazyds.model.runs import Rows

# How many chunks one call checks.
_CHUNKS = 256
_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)


def failing(chunks: Array, crcs: Array) -> Rows:
    """Which rows of a contiguous array of bytes do not match their CRCs, given as stored."""
    moves = _moves(chunks.shape[1])
    for first in range(0, len(chunks), _CHUNKS):
        bits = np.unpackbits(crcs[first : first + _CHUNKS].view(np.uint8), bitorder="little")
        expected = np.bitwise_xor.reduce(moves[-len(bits) :] * bits)
        if fastcrc.crc32.iscsi(chunks[first : first + _CHUNKS].reshape(-1).data) != expected:
            return shards.failing(list(chunks), crcs)
    return np.empty(0, np.int64)


@functools.lru_cache(64)
def _moves(size: int) -> Array:
    """What each bit of the CRCs of `_CHUNKS` chunks of `size` bytes adds to that of the whole."""
    zeros, crc = bytes(size), fastcrc.crc32.iscsi
    step = np.array([crc(zeros, bit) for bit in _BITS.tolist()], np.uint32) ^ np.uint32(crc(zeros))
    moves: Array = _BITS[None]
    while len(moves) < _CHUNKS:
        moves, step = np.concatenate([moves, _moved(moves, step)]), _moved(step, step)
    # Row `n` is for a chunk that `n` others follow.
    return moves[::-1].flatten()


def _moved(crcs: Array, moves: Array) -> Array:
    moved: Array = np.bitwise_xor.reduce(moves * (crcs[..., None] & _BITS != 0), axis=-1)
    return moved
