"""Whether the handles that xarray holds show what their files hold now.

A handle outlives a file that is replaced, and HDF5 keeps parts of one that is overwritten. It
shares those among a process's handles, so only another process can tell what is really there.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle
import h5py
import numpy as np
import psutil

from lazyds.digests import digest_arrays
from lazyds.fingerprint.foreign.reads import LazyRead
from lazyds.fingerprint.hashing import UnidentifiedError
from lazyds.progress import log

ReadsByFile: TypeAlias = Mapping[str, Sequence[LazyRead]]
# Calls a function on each worker of the cluster, if there is one.
OnWorkers: TypeAlias = Callable[..., list[Any]]
# A file server's clock may be behind.
_CLOCK_SLACK_SECONDS = 60
_CHILD = f"""
import json, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import digests_shown
print("\\n" + json.dumps(digests_shown(pickle.load(sys.stdin.buffer))))
"""


def confirm_handles(reads: ReadsByFile, on_workers: OnWorkers) -> None:
    """Raise `UnidentifiedError` unless each read gives what a new process would get."""
    for path in filter(_refers_to_other_files, reads):
        raise UnidentifiedError(f"{path}, an HDF5 file that refers to others", is_data=True)
    elsewhere = on_workers(_shown_by_worker, reads) if reads else []
    own = {path: reads[path] for path in _changed_in_this_process(reads)}
    doubted = own | {path: reads[path] for each in elsewhere for path in each}
    if not doubted:
        return
    log(f"Checking that the handle on {next(iter(doubted))} shows what the file holds now")
    with ThreadPoolExecutor(1) as pool:
        true = pool.submit(_shown_by_new_process, doubted, _pickled(doubted))
        for shown in (digests_shown(own), *elsewhere):
            for path, digest in shown.items():
                if digest is None or digest != true.result()[path]:
                    raise UnidentifiedError(
                        f"a handle that does not show what {path} holds now",
                        is_data=True,
                        remedy="Close every dataset of that file, and open it again.",
                    )


def holds_replaced(paths: Collection[str]) -> bool:
    """Whether this process still has a file open that was at one of these paths."""
    real = set(map(os.path.realpath, paths))
    # Windows replaces no file that is open.
    with contextlib.suppress(OSError, psutil.Error):
        for each in psutil.Process().open_files() if real and os.name == "posix" else ():
            if each.path in real and not os.path.samestat(os.fstat(each.fd), os.stat(each.path)):
                return True
    return False


def digests_shown(reads: ReadsByFile) -> dict[str, str | None]:
    """For each file, a digest of what its reads give, or `None` if they fail."""
    digests: dict[str, str | None] = dict.fromkeys(reads)
    for path in reads:
        with contextlib.suppress(Exception):
            slabs = (slab for read in reads[path] for slab in read.slabs())
            digests[path] = digest_arrays(
                np.array(repr(slab.tolist())) if slab.dtype.hasobject else slab for slab in slabs
            )
    return digests


def _shown_by_worker(reads: ReadsByFile) -> dict[str, str | None]:
    held = {os.path.basename(each.path) for each in psutil.Process().open_files()}
    opened = [path for path in reads if os.path.basename(os.path.realpath(path)) in held]
    return digests_shown({path: reads[path] for path in _changed_in_this_process(opened)})


def _pickled(reads: ReadsByFile) -> bytes | None:
    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(sys.path) + cloudpickle.dumps(reads))
    return None


def _shown_by_new_process(reads: ReadsByFile, pickled: bytes | None) -> dict[str, str | None]:
    try:
        done = subprocess.run(
            [sys.executable, "-c", _CHILD], input=pickled or b"", capture_output=True, check=True
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError):
        what = f"a handle on {next(iter(reads))} that a new process could not open again"
        raise UnidentifiedError(what, is_data=True) from None


def _changed_in_this_process(paths: Collection[str]) -> list[str]:
    """The files that may have changed, or been moved into place, since a handle was opened."""
    since = _start_time() - _CLOCK_SLACK_SECONDS if paths else 0

    def is_new(path: Path) -> bool:
        # A move changes both the time of what is moved, and that of the folder that gets it.
        return path.lstat().st_ctime > since and path.parent.stat().st_mtime > since

    def has_changed(path: Path) -> bool:
        steps = {step for end in (path, path.resolve()) for step in (end, *end.parents[:-1])}
        status = path.stat()
        return max(status.st_ctime, status.st_mtime) > since or any(map(is_new, steps))

    return [path for path in paths if has_changed(Path(path))]


def _start_time() -> float:
    """When this process started, or the first that it was forked from and has handles of."""
    process = psutil.Process()
    with contextlib.suppress(psutil.Error):
        while (parent := process.parent()) and parent.cmdline() == process.cmdline():
            process = parent
    return process.create_time()


def _refers_to_other_files(path: str) -> bool:
    def is_outside(name: str, link: Any) -> bool | None:
        found = file[name] if isinstance(link, h5py.HardLink) else None
        is_stored_outside = isinstance(found, h5py.Dataset) and (found.is_virtual or found.external)
        return bool(is_stored_outside or isinstance(link, h5py.ExternalLink)) or None

    # Through a file object, which HDF5 neither locks nor shares with another handle.
    with contextlib.suppress(OSError), open(path, "rb") as raw, h5py.File(raw) as file:
        return bool(file.visititems_links(is_outside))
    return False
