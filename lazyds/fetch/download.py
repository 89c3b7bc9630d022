"""Downloads that survive dropped connections and killed processes."""

import shutil
from pathlib import Path
from typing import NamedTuple

from lazyds.digests import digest_json
from lazyds.errors import CacheError, SourceError
from lazyds.progress import format_bytes, log, progress
from lazyds.storage.checksums import BLOCK_BYTES, Hasher, hash_file
from lazyds.storage.local import LocalFile
from lazyds.storage.retry import Interrupted, retrying
from lazyds.storage.store import sync_file
from lazyds.storage.url_streams import Response, open_url, peek_url
from lazyds.storage.urls import StorageOptions, redact


class Downloaded(NamedTuple):
    """A finished download, and what the server called its version."""

    checksum: str
    version: str | None


def current_version(url: str, options: StorageOptions) -> str | None:
    """A digest of what the server says about a file now, or `None` if it says too little."""
    remedy = (
        "Without a checksum, lazyds must ask the server whether the file has changed. Try again "
        "with the network up, or declare checksum= to work offline."
    )
    return _version(peek_url(url, options, remedy))


def download(
    url: str, options: StorageOptions, target: Path, like: str, *, has_checksum: bool
) -> Downloaded:
    """Download into a folder of the caller's own, going on from any part that is there.

    Args:
        url: What to download.
        options: Storage options for the URL.
        target: The file to make.
        like: A checksum of the kind to compute.
        has_checksum: Whether the caller will compare the content with a declared checksum.
    """
    transfer = _Transfer(url, options, target.parent, like, has_checksum)
    remedy = "Check the network and try again: the download will go on from where it stopped."
    done = retrying(transfer.attempt, f"download {redact(url)}", remedy, lambda: transfer.furthest)
    # While it still has the name by which a later run would go on from it.
    sync_file(transfer.part)
    transfer.part.rename(target)
    return done


def _version(body: Response) -> str | None:
    return digest_json([body.size, body.version]) if body.version else None


class _Transfer:
    """One download. The part on disk is named after its version, so two versions never mix.

    Comparing versions here does the work of `If-Range`, which some servers ignore.
    """

    def __init__(
        self, url: str, options: StorageOptions, folder: Path, like: str, has_checksum: bool
    ) -> None:
        self.url, self.options, self.folder = url, options, folder
        self.label, self.like, self.has_checksum = redact(url), like, has_checksum
        self.part = next(folder.glob("*.partial-download"), folder / "none")
        for other in folder.iterdir():
            if other != self.part:
                other.unlink()
        # One byte is fetched twice, since servers refuse a range that starts at the very end.
        self.done = max(self.part.stat().st_size - 1, 0) if self.part.exists() else 0
        self.furthest = self.done
        # There is none while the part holds another process's bytes. It is then hashed at the end.
        self.hasher: Hasher | None = None

    def attempt(self) -> Downloaded:
        while True:
            with open_url(self.url, self.options, self.done) as body:
                version = _version(body)
                part = self.folder / f"{version}.partial-download"
                # Without a version or a checksum, nothing would show that two versions were mixed.
                is_guarded = version or self.has_checksum
                if body.start == 0:
                    self._restart(part)
                elif (body.start, part) != (self.done, self.part) or not is_guarded:
                    log(f"{self.label} may have changed; starting again")
                    self.done = 0
                    continue
                else:
                    log(f"Resuming {self.label} from byte {self.done}")
                self._check(body)
                self._copy(body)
            if self.hasher:
                return Downloaded(self.hasher.checksum(), version)
            whole = LocalFile.at(str(self.part), self.label)
            return Downloaded(hash_file(whole, self.like), version)

    def _restart(self, part: Path) -> None:
        # A new file, not a truncated one: an earlier owner may still have the old one open.
        self.part.unlink(missing_ok=True)
        self.part, self.done, self.hasher = part, 0, Hasher(self.like)

    def _check(self, body: Response) -> None:
        if not (body.delimited or self.has_checksum):
            raise SourceError(
                f"The server of {self.label} does not say how long the file is, so a cut download "
                "would go unnoticed. Declare checksum=, or download it and name the local file."
            )
        free = shutil.disk_usage(self.folder).free
        if body.size and body.size - self.done > free:
            raise CacheError(
                f"{self.label} needs {format_bytes(body.size - self.done)}, but the cache folder "
                f"has only {format_bytes(free)} free. Free some space (see `lazyds prune`), or "
                "name another folder with cache_dir= or LAZYDS_CACHE."
            )

    def _copy(self, body: Response) -> None:
        left = body.size and body.size - self.done
        with (
            self.part.open("r+b" if self.done else "xb") as output,
            progress(f"Downloading {self.label}", left) as advance,
        ):
            output.seek(self.done)
            while block := body.read(BLOCK_BYTES):
                if self.done // BLOCK_BYTES != (self.done + len(block)) // BLOCK_BYTES:
                    # This raises if a process that took this one for dead has claimed the part.
                    self.part.stat()
                output.write(block)
                output.flush()
                if self.hasher:
                    self.hasher.update(block)
                self.done += len(block)
                self.furthest = max(self.furthest, self.done)
                advance(len(block))
        if body.size is not None and self.done != body.size:
            raise Interrupted(f"the connection ended at byte {self.done} of {body.size}")
