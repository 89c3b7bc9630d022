"""Checksums, written `algorithm:hexdigest`."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lazyds.errors import ChecksumError, SourceError
from lazyds.progress import progress
from lazyds.storage.local import LocalFile

# Large enough that Python's share is nothing, and small enough to stay in the processor's cache.
BLOCK_BYTES = 1 << 20
# The default for an argument `like`, which takes any checksum of the kind that is wanted.
SHA256 = "sha256:" + "0" * 64


def parse(checksum: object) -> str:
    """A declared checksum in its one spelling: hashlib's name, and lower case."""
    parts = re.fullmatch(r"\s*([\w-]+)\s*:\s*([0-9a-f]+)\s*", str(checksum).lower())
    if not parts:
        raise SourceError(
            f"{checksum!r} is not a checksum. Write the algorithm, a colon and the digest in hex, "
            "such as 'md5:9e107d9d372bb6826bd81d3542a419d6'."
        )
    written, digits = parts.groups()
    known = {re.sub("[-_]", "", name.lower()): name for name in hashlib.algorithms_available}
    try:
        hasher = _new(known[re.sub("[-_]", "", written)])
    except (KeyError, ValueError):
        raise SourceError(
            f"The checksum {checksum!r} names an algorithm that hashlib lacks. Use one of "
            f"{', '.join(sorted(hashlib.algorithms_guaranteed))}."
        ) from None
    # SHAKE gives as many digits as are asked for.
    length = 2 * hasher.digest_size or max(len(digits) + len(digits) % 2, 32)
    if len(digits) != length:
        raise SourceError(
            f"The checksum {checksum!r} has {len(digits)} hex digits, but {hasher.name} gives "
            f"{length}. Check the algorithm, and that the whole digest was copied."
        )
    return f"{hasher.name}:{digits}"


def kind_of(checksum: str) -> tuple[str, int]:
    """The algorithm and the length. Only checksums of one kind can be compared."""
    algorithm, _, digits = checksum.partition(":")
    return algorithm, len(digits)


def expect(label: str, expected: str, actual: str) -> None:
    """Raise unless two checksums are equal."""
    if actual != expected:
        raise ChecksumError(
            f"{label} has the wrong checksum: expected {expected}, but found {actual}. It is "
            "damaged or another version. Get the right file, or correct the declared checksum."
        )


class Hasher:
    """Computes a checksum of the same kind as `like`."""

    def __init__(self, like: str) -> None:
        self._algorithm, self._length = kind_of(like)
        self._hasher = _new(self._algorithm)

    def update(self, block: bytes | memoryview) -> None:
        self._hasher.update(block)

    def checksum(self) -> str:
        length = () if self._hasher.digest_size else (self._length // 2,)
        return f"{self._algorithm}:{self._hasher.hexdigest(*length)}"


def hash_file(file: LocalFile, like: str) -> str:
    """Read a whole file for its checksum of the same kind as `like`."""
    hasher = Hasher(like)
    with progress(f"Hashing {file.label}", file.stamp.size) as advance:
        for block in _blocks(file):
            hasher.update(block)
            advance(len(block))
    return hasher.checksum()


def _blocks(file: LocalFile) -> Iterator[memoryview]:
    """A file's bytes. The next block is read while the caller hashes this one."""
    size = min(4 * BLOCK_BYTES, file.stamp.size + 1)
    current, spare = memoryview(bytearray(size)), memoryview(bytearray(size))
    with file.open() as handle, ThreadPoolExecutor(1) as reader:
        filled = handle.readinto(current)
        while filled:
            following = reader.submit(handle.readinto, spare)
            yield current[:filled]
            filled, current, spare = following.result(), spare, current


def _new(algorithm: str) -> Any:
    # Systems in FIPS mode refuse MD5 otherwise, and many datasets publish nothing else.
    return hashlib.new(algorithm, usedforsecurity=False)
