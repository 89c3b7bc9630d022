"""Leases, which keep several processes from doing the same work.

A lease is an empty file whose name says who holds it. It needs no `flock`, so it works alike on
a disk, NFS, Lustre and an object store. It only saves work: whatever is done under one must stay
correct when two processes both believe that they hold it.
"""

import contextlib
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import psutil

from lazyds.digests import digest_json
from lazyds.errors import CacheError
from lazyds.progress import logger, printable
from lazyds.storage.store import Store

HEARTBEAT_SECONDS = 10.0
# A holder on another host counts as dead after this long without a heartbeat.
EXPIRY_SECONDS = 90.0
_ANNOUNCE_SECONDS = 2.0
_NAME = re.compile(r"(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-(?P<born>\d+)-[0-9a-f]{8}\.lease")


def is_lease(name: str) -> bool:
    """Whether a file name is a lease's."""
    return _NAME.fullmatch(name) is not None


def live_leases(folder: Store) -> list[str]:
    """The leases on a folder whose holders are still running."""
    files = folder.files(recursive=False)
    return [name for name, file in files.items() if is_lease(name) and _alive(name, file.mtime)]


@contextlib.contextmanager
def lease(folder: Store, work: str) -> Iterator[None]:
    """Wait until nobody else works in `folder`, then hold it. `work` is for the log."""
    name = f"{_host()}-{os.getpid()}-{_start_time(os.getpid())}-{uuid.uuid4().hex[:8]}.lease"
    done = threading.Event()
    heartbeat = threading.Thread(target=_beat, args=(folder, name, done), daemon=True)
    try:
        _acquire(folder, name, work)
        heartbeat.start()
        yield
    finally:
        done.set()
        if heartbeat.is_alive():
            heartbeat.join()
        with contextlib.suppress(OSError, CacheError):
            folder.remove(name)


def _acquire(folder: Store, name: str, work: str) -> None:
    began, announced = time.monotonic(), False
    while True:
        others = live_leases(folder)
        if not others:
            # Of two that announce themselves and then look, at least one sees the other.
            folder.touch(name)
            others = [other for other in live_leases(folder) if other != name]
            if not others:
                break
            folder.remove(name)
        waited = time.monotonic() - began
        if waited > _ANNOUNCE_SECONDS and not announced:
            announced = True
            logger.warning(
                "lazyds: waiting for another process that is %s (it holds %s/%s)",
                printable(work),
                folder.location,
                others[0],
            )
        # Not the global generator: ranks seed that alike, and users expect it left alone.
        time.sleep(random.SystemRandom().uniform(0.5, 1) * min(0.05 + waited / 10, 2))
    for other, file in folder.files(recursive=False).items():
        if is_lease(other) and not _alive(other, file.mtime):
            folder.remove(other)


def _beat(folder: Store, name: str, done: threading.Event) -> None:
    while not done.wait(HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError, CacheError):
            folder.touch(name)


def _alive(name: str, mtime: float) -> bool:
    holder = _NAME.fullmatch(name)
    assert holder
    if holder["host"] != _host():
        return time.time() - mtime < EXPIRY_SECONDS
    try:
        pid = int(holder["pid"])
        # The start time tells the holder from a later process that was given its number.
        same = abs(_start_time(pid) - int(holder["born"])) <= 2
        return same and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _host() -> str:
    return digest_json(socket.gethostname())[:8]


def _start_time(pid: int) -> int:
    return int(psutil.Process(pid).create_time())
