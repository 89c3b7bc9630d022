"""Unpacking gzip, bzip2, xz and zstd files, within limits."""

import bz2
import lzma
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any

from lazyds.errors import CacheError, SourceError
from lazyds.progress import format_bytes, progress
from lazyds.storage.checksums import BLOCK_BYTES, Hasher
from lazyds.storage.local import LocalFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LIMIT_VARIABLE = "LAZYDS_MAX_UNPACKED_BYTES"
# ImageNet-21k, the largest archive in common use, is 1.3 TB.
MAX_BYTES = 4 * 10**12
# Real data shrinks by a few times, and sparse masks by a hundred. Zeros shrink by 1,000 or more.
MAX_RATIO = 500
# No ratio is suspect below this size. Past it, the ratio so far is a fair guess at the whole.
GRACE_BYTES = 10**9
# Small, so that the position in the archive is a close measure of how much has been unpacked.
_INPUT_BYTES = 1 << 16

_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    # pzstd begins with a frame that readers skip.
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
    # Large archives are often made with `--long=31`, which is past the default.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
}


class DamagedArchiveError(SourceError):
    """A compressed file is cut or damaged."""


def compression_of(file: LocalFile) -> str | None:
    """How a file is compressed, by its first bytes: servers and users both misname files."""
    with file.open() as handle:
        return compression_in(handle.read(10))


def compression_in(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def unpack(archive: LocalFile, compression: str, target: Path, like: str) -> str:
    """Write an archive's content to `target`, and return its checksum of the kind of `like`."""
    hasher, limits = Hasher(like), UnpackLimits(archive, target.parent)
    with (
        archive.open() as handle,
        target.open("xb") as output,
        progress(f"Unpacking {archive.label}", archive.stamp.size) as advance,
    ):
        position = written = 0
        for block in _content(archive.label, compression, handle):
            advance(handle.tell() - position)
            position, written = handle.tell(), written + len(block)
            limits.check(position, written)
            hasher.update(block)
            output.write(block)
    return hasher.checksum()


def _content(label: str, compression: str, handle: FileIO) -> Iterator[bytes]:
    """The content of all the streams in a file.

    `bz2.open` and `lzma.open` will not do: they take a damaged later stream for the end.
    """
    stream: Any = None
    while data := handle.read(_INPUT_BYTES):
        # Zeros may pad a stream.
        while stream or (data := data.lstrip(b"\0")):
            stream = stream or _DECOMPRESSORS[compression]()
            try:
                block = stream.decompress(data, BLOCK_BYTES)
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise DamagedArchiveError(
                    f"{label} is a damaged {compression} file, before byte {handle.tell()}: "
                    f"{error}. Get it again."
                ) from error
            yield block
            if stream.eof:
                stream, data = None, stream.unused_data
                continue
            # Only zlib hands back the input that it has not reached.
            data = getattr(stream, "unconsumed_tail", b"")
            if not data and len(block) < BLOCK_BYTES:
                break
    if stream:
        raise DamagedArchiveError(
            f"{label} is cut short: its {compression} data stops at byte {handle.tell()}, "
            "with no end marker. Get it again."
        )


class UnpackLimits:
    """None of the formats states its size up front, so it is judged while it comes out."""

    def __init__(self, archive: LocalFile, folder: Path) -> None:
        self.label, self.size = archive.label, archive.stamp.size
        self.free = shutil.disk_usage(folder).free
        self.chosen = chosen_limit()
        self.limit = self.chosen or min(max(MAX_RATIO * self.size, GRACE_BYTES), MAX_BYTES)

    def check(self, position: int, written: int) -> None:
        # At the least, what is left of the archive comes out about as large as it is.
        expected = written + 0.9 * max(self.size - position - _INPUT_BYTES, 0)
        guessing = not self.chosen and written > GRACE_BYTES
        guess = written * self.size / position if guessing else 0
        if max(expected, guess) > self.limit:
            raise SourceError(
                f"{self.label} ({format_bytes(self.size)}) unpacks to more than the limit of "
                f"{format_bytes(self.limit)}. If you trust it, set {LIMIT_VARIABLE} to a larger "
                "number of bytes."
            )
        # The rest of a file may well compress less than its start did.
        if max(expected, guess / 2) > self.free:
            raise CacheError(
                f"{self.label} unpacks to {'about' if guess > expected else 'at least'} "
                f"{format_bytes(max(expected, guess))}, but the cache folder has only "
                f"{format_bytes(self.free)} free. Free some space (see `lazyds prune`), or name "
                "another folder with cache_dir= or LAZYDS_CACHE."
            )


def chosen_limit() -> int | None:
    """The limit on unpacked bytes that the user has set, if any."""
    text = os.environ.get(LIMIT_VARIABLE)
    if not text:
        return None
    try:
        if (limit := int(float(text))) > 0:
            return limit
    except (ValueError, OverflowError):
        pass
    raise SourceError(f"{LIMIT_VARIABLE} is {text!r}. Set it to a number of bytes, such as 8e12.")
