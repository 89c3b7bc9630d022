"""The bytes of a shard, in Zarr's `sharding_indexed` format. No other module knows them.

    chunk, CRC32C, chunk, CRC32C, ..., digest, index, CRC32C

The 16-byte digest of the shard's values lies in space that the index does not point at, which
Zarr allows. It tells a shard from another of the same size, which no CRC can. A scalar cannot be
sharded, and is one chunk alone.
"""

import itertools
import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import google_crc32c
import numcodecs
import numpy as np
import xxhash

from lazyds.cache.format.layout import ShardLayout
from lazyds.model.column import SLAB_BYTES, Array, Column
from lazyds.model.runs import Rows
from lazyds.storage.store import Store, Write

CRC_BYTES = 4
ZSTD_LEVEL = 3
ZSTD_HEADER_BYTES = 18
_DIGEST_BYTES = 16
_BLOCK_BYTES = 2 << 20
_ABSENT = 2**64 - 1
# A chunk of text is the number of its strings, and then each after its length.
_LENGTH = struct.Struct("<I")


class ShardInfo(NamedTuple):
    """What the cache's metadata records of one shard."""

    digest: str
    size: int


class DamageError(Exception):
    """What is wrong with a shard. Whoever catches it knows which shard that is."""


def write_shard(store: Store, layout: ShardLayout, shard: int, rows: Column) -> ShardInfo:
    """Write a shard from a column of just its rows, in bounded memory."""
    digest, size = xxhash.xxh3_128(), 0
    index = np.full((layout.chunks_per_shard, 2), _ABSENT, "<u8")
    compressor = numcodecs.Zstd(ZSTD_LEVEL) if layout.compression else None
    with store.writing(layout.file_name(shard)) as put:
        blocks = _AlignedWriter(put)
        for number, payload in enumerate(_payloads(layout, rows)):
            digest.update(payload.data)
            if compressor:
                payload = np.frombuffer(compressor.encode(payload), np.uint8)
            index[number] = size, len(payload) + CRC_BYTES
            size += len(payload) + CRC_BYTES
            blocks.add(payload.data)
            blocks.add(_crc(payload))
        if layout.shape:
            blocks.add(digest.digest() + index.tobytes() + _crc(index.view(np.uint8).reshape(-1)))
        blocks.flush()
    return ShardInfo(digest.hexdigest(), size + footer_bytes(layout))


class _AlignedWriter:
    """Writes whole, aligned blocks. Linux caches those as huge pages, which are cheap to map."""

    def __init__(self, put: Write) -> None:
        self.put, self.block, self.used = put, np.empty(_BLOCK_BYTES, np.uint8).data, 0

    def add(self, piece: bytes | memoryview) -> None:
        while len(piece):
            size = min(len(piece), _BLOCK_BYTES - self.used)
            self.block[self.used : self.used + size] = piece[:size]
            piece, self.used = piece[size:], self.used + size
            if self.used == _BLOCK_BYTES:
                self.flush()

    def flush(self) -> None:
        self.put(self.block[: self.used])
        self.used = 0


def _payloads(layout: ShardLayout, rows: Column) -> Iterator[Array]:
    """Each chunk's values as bytes. Zarr wants the last padded to the full size."""
    length, size = len(rows) if layout.shape else 1, layout.chunk_rows
    wanted = max(SLAB_BYTES // layout.row_bytes, 1)
    # Reading less than a source's own block would decode that block again and again.
    if rows.block_rows and rows.read_rows * layout.row_bytes <= 16 * SLAB_BYTES:
        wanted = max(wanted, rows.read_rows)
    step = -(-wanted // size) * size
    for start in range(0, length, step):
        slab = rows.read(start, min(start + step, length)) if layout.shape else rows.load()[None]
        for begin in range(0, len(slab), size):
            chunk = slab[begin : begin + size]
            if len(chunk) < size:
                padding = np.zeros((size - len(chunk), *chunk.shape[1:]), chunk.dtype)
                chunk = np.concatenate([chunk, padding])
            if layout.is_text:
                packed = numcodecs.VLenUTF8().encode(chunk.astype(object).reshape(-1))
                yield np.frombuffer(packed, np.uint8)
            else:
                yield chunk.astype(_stored(layout), copy=False).reshape(-1).view(np.uint8)


def footer_bytes(layout: ShardLayout) -> int:
    """The size of all that follows a shard's last chunk."""
    return _DIGEST_BYTES + 16 * layout.chunks_per_shard + CRC_BYTES if layout.shape else 0


def read_footer(layout: ShardLayout, shard: int, footer: Array, info: ShardInfo) -> Rows:
    """Where each chunk starts, and then where the last ends."""
    if len(footer) != footer_bytes(layout):
        raise DamageError("it is cut short")
    if not layout.shape:
        return np.array([0, info.size])
    index = without_crc(footer[_DIGEST_BYTES:], "its index").view("<u8").reshape(-1, 2)
    if footer[:_DIGEST_BYTES].tobytes().hex() != info.digest:
        raise DamageError("its digest is not the one in the cache's metadata")
    starts = index[: layout.chunks_in(shard), 0].astype(np.int64)
    return np.append(starts, info.size - len(footer))


def without_crc(stored: Array, what: str = "a chunk") -> Array:
    """Check the CRC32C that some bytes end with, and return the bytes before it."""
    if len(stored) < CRC_BYTES or _crc(stored[:-CRC_BYTES]) != stored[-CRC_BYTES:].tobytes():
        raise DamageError(f"{what} fails its CRC32C check")
    return stored[:-CRC_BYTES]


def failing(chunks: list[Array], crcs: Array) -> Rows:
    """Which of many chunks do not match their stored CRCs."""
    found = np.fromiter(map(google_crc32c.value, chunks), np.uint32, len(chunks))
    return np.flatnonzero(found != crcs)


def unpack_chunk(layout: ShardLayout, stored: Array) -> Array:
    """A stored chunk's values as bytes: checked, and decompressed."""
    payload = without_crc(stored)
    if layout.compression:
        return np.frombuffer(numcodecs.Zstd().decode(payload), np.uint8)
    return payload


def decode_chunk(layout: ShardLayout, stored: Array) -> Array:
    """A stored chunk's rows, as `str` objects if they are text. It may be read-only."""
    payload = unpack_chunk(layout, stored)
    values = (
        numcodecs.VLenUTF8().decode(payload) if layout.is_text else payload.view(_stored(layout))
    )
    return np.asarray(values).reshape(layout.chunk_rows, *layout.shape[1:])


def decode_chunks(
    layout: ShardLayout, stored: Array, edges: Sequence[int]
) -> Iterator[tuple[int, Array]]:
    """Neighbouring chunks of numbers as arrays of chunks, each with the position of its first.

    Raw chunks come all at once, as a view of `stored`.
    """
    count, size = len(edges) - 1, layout.chunk_rows * layout.row_bytes
    if layout.compression or not len(stored) == edges[-1] == count * (size + CRC_BYTES):
        for offset, (begin, end) in enumerate(itertools.pairwise(edges)):
            yield offset, decode_chunk(layout, stored[begin:end])[None]
        return
    chunks = stored.reshape(count, -1)
    if len(failing(list(chunks[:, :size]), chunks[:, size:].flatten().view("<u4"))):
        raise DamageError("a chunk fails its CRC32C check")
    values = chunks[:, :size].view(_stored(layout))
    yield 0, values.reshape(count, layout.chunk_rows, *layout.shape[1:])


def index_text(layout: ShardLayout, stored: Array) -> tuple[Array, Sequence[int]]:
    """A stored chunk of text with no string decoded, for `strings_in`."""
    payload, edges = unpack_chunk(layout, stored), array("q", [_LENGTH.size])
    for _ in range(_LENGTH.unpack_from(payload.data)[0]):
        edges.append(edges[-1] + _LENGTH.size + _LENGTH.unpack_from(payload.data, edges[-1])[0])
    return payload, edges


def strings_in(payload: Array, edges: Sequence[int], first: int, count: int) -> list[str]:
    """Some consecutive strings of what `index_text` gave."""
    spans = itertools.pairwise(edges[first : first + count + 1])
    return [str(payload.data[begin + _LENGTH.size : end], "utf-8") for begin, end in spans]


def text_overhead(layout: ShardLayout) -> int:
    """The bytes in a chunk of text that are not its strings'."""
    return _LENGTH.size * (1 + _values_in_chunk(layout))


def unpacked_bytes(header: bytes) -> int:
    """The size of a compressed chunk's content, from the frame header of RFC 8878."""
    if len(header) < 6 or header[:4] != b"\x28\xb5\x2f\xfd":
        raise DamageError("a chunk is not Zstandard")
    flags = header[4]
    single_segment = flags >> 5 & 1
    start, width = (
        6 - single_segment + (0, 1, 2, 4)[flags & 3],
        (single_segment, 2, 4, 8)[flags >> 6],
    )
    return int.from_bytes(header[start : start + width], "little") + 256 * (width == 2)


def audit_shard(store: Store, layout: ShardLayout, shard: int, info: ShardInfo | None) -> ShardInfo:
    """Reread a whole shard against `info` or, without that, against its own digest."""
    try:
        content = np.frombuffer(store.read(layout.file_name(shard)), np.uint8)
    except FileNotFoundError:
        raise DamageError("it is missing") from None
    footer = content[max(0, len(content) - footer_bytes(layout)) :]
    info = info or ShardInfo(footer[:_DIGEST_BYTES].tobytes().hex(), len(content))
    check_size(len(content), info)
    edges, digest = read_footer(layout, shard, footer, info).tolist(), xxhash.xxh3_128()
    for begin, end in itertools.pairwise(edges):
        payload = unpack_chunk(layout, content[begin:end])
        # A dead build may have measured its text otherwise, and so cut it otherwise.
        if layout.is_text and _LENGTH.unpack_from(payload.data)[0] != _values_in_chunk(layout):
            raise DamageError("its chunks are not of the size that the metadata says")
        digest.update(payload.data)
    if digest.hexdigest() != info.digest:
        raise DamageError("its values do not match their digest")
    return info


def check_size(size: int, info: ShardInfo) -> None:
    if size != info.size:
        raise DamageError(f"it has {size} bytes, not {info.size}")


def _values_in_chunk(layout: ShardLayout) -> int:
    return layout.chunk_rows * math.prod(layout.shape[1:])


def _crc(payload: Array) -> bytes:
    return int(google_crc32c.value(payload)).to_bytes(CRC_BYTES, "little")


def _stored(layout: ShardLayout) -> np.dtype[np.generic]:
    return layout.dtype.newbyteorder("<")
