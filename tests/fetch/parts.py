"""What the tests of the file layer share."""

import contextlib
import gzip
import hashlib
import multiprocessing
import os
import random
import time
from pathlib import Path

from lazyds.fetch.workspace import Workspace
from lazyds.storage import stages

DATA = random.Random(0).randbytes(300_000)
OTHER = random.Random(1).randbytes(len(DATA))
PACKED = gzip.compress(DATA, mtime=0)

if "forkserver" in multiprocessing.get_all_start_methods():
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["pytest", __name__])
else:
    processes = multiprocessing.get_context("spawn")


def checksum(content, algorithm="md5"):
    return f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"


def fetch(path, *declared, **settings):
    """Fetch one file in a new workspace, as a new run would."""
    workspace = Workspace(**settings)
    (file,) = workspace.find(path, *declared)
    return workspace.fetch(file)


def digest(path, *declared, **settings):
    workspace = Workspace(**settings)
    (file,) = workspace.find(path, *declared)
    return workspace.digest(file)


def content(file):
    with file.open() as handle:
        return handle.readall()


def snapshot(folder):
    """Changes whenever anything below a folder is written."""
    return {path: path.stat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


def payloads(folder):
    """The files below a folder that are larger than any record."""
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 5000]


def rewrite(path, new):
    """Change a file's content, and put its time back."""
    status = os.stat(path)
    Path(path).write_bytes(new)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def together(count, work, *arguments, leases=True):
    """The results of `work` in several processes that start it at one moment."""
    barrier, results = processes.Barrier(count), processes.Queue()
    settings = (barrier, results, leases, work, arguments)
    children = [processes.Process(target=_run, args=settings) for _ in range(count)]
    for child in children:
        child.start()
    found = [results.get(timeout=120) for _ in children]
    for child in children:
        child.join()
    for each in found:
        if isinstance(each, Exception):
            raise each
    return found


def _run(barrier, results, leases, work, arguments):
    if not leases:
        stages.lease = lambda *_: contextlib.nullcontext()
    barrier.wait()
    try:
        results.put(work(*arguments))
    except Exception as error:
        results.put(error)


@contextlib.contextmanager
def killed(work, *arguments):
    """Run `work` in a process, which gets SIGKILL when the block ends."""
    child = processes.Process(target=work, args=arguments)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()
