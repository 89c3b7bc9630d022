import gc
import json
import multiprocessing
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import lazyds
from lazyds.sources.hdf5 import h5py_lock
from lazyds.sources.hdf5.h5py_lock import collector_paused
from lazyds.sources.hdf5.handles import opened
from lazyds.storage.remote_file import RemoteFile
from lazyds.storage.remote_handle import RemoteHandle
from tests.http_server import Fault, serve
from tests.making import run_python
from tests.sources.hdf5.arrays.oracle import column

READ_AMID_GARBAGE = """
    import faulthandler, gc, json, sys
    from concurrent.futures import ThreadPoolExecutor
    import h5py, lazyds

    def litter(phase, info):
        if phase == "stop" and spare:
            cycle = [spare.pop()]
            cycle.append(cycle)

    ds = lazyds.open(sys.argv[1], download=False, storage_options=json.loads(sys.argv[2]))
    ds.plain.values
    spare = [h5py.h5s.create(h5py.h5s.SCALAR) for _ in range(50_000)]
    gc.callbacks.append(litter)
    gc.set_threshold(20)
    faulthandler.dump_traceback_later(50, exit=True)
    with ThreadPoolExecutor(3) as pool:
        sums = pool.map(lambda name: int(ds[name].values.sum()), ["packed", "plain"] * 3)
        print(sum(sums), gc.isenabled(), bool(spare))
"""


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def server(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["plain"] = np.ones((2, 10), np.uint8)
        # A chunk takes several requests, and so several threads.
        values = np.ones((2, 5 << 20), np.uint8)
        file.create_dataset("packed", data=values, chunks=(1, 5 << 20), fletcher32=True)
    with serve(tmp_path) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_h5pys_garbage_does_not_hang_a_remote_read(request, server, scheme):
    url, options = server.url("a.h5"), None
    if scheme == "s3":
        system, place = request.getfixturevalue("s3")
        url, options = f"{place['cache_dir']}/a.h5", place["storage_options"]
        system.put(str(server.folder / "a.h5"), url)
    printed = run_python(READ_AMID_GARBAGE, url, json.dumps(options))
    assert printed == f"{60 + (30 << 20)} True True"


def test_garbage_is_still_collected_during_a_long_read(server):
    with opened(RemoteFile.at(server.url("a.h5"))) as root:
        garbage = [weakref.ref(Cycle()) for _ in range(2 * gc.get_threshold()[0])]
        assert all(each() for each in garbage)
        assert root["plain"][0, 0] == 1
        assert not any(each() for each in garbage)


def test_old_garbage_is_collected_between_many_short_reads(server, monkeypatch):
    monkeypatch.setattr(h5py_lock, "_next_full_collection", 0.0)
    file, old = RemoteFile.at(server.url("a.h5")), Cycle()
    gc.collect()
    garbage = weakref.ref(old)
    del old
    for _ in range(200):
        with opened(file, ask_server=False):
            pass
    assert garbage() is None


def test_the_collector_is_left_as_it_was_found(server):
    file = RemoteFile.at(server.url("a.h5"))
    server.fail(Fault(status=403))
    with pytest.raises(lazyds.SourceError, match="403"), opened(file):
        pass
    assert gc.isenabled()
    gc.disable()
    try:
        garbage = [weakref.ref(Cycle()) for _ in range(2 * gc.get_threshold()[0])]
        with opened(file) as root:
            assert root["plain"][0, 0] == 1
        assert not gc.isenabled()
        assert all(each() for each in garbage)
    finally:
        gc.enable()


def test_a_pause_waits_for_a_collection_that_is_under_way():
    begun, ended = threading.Event(), threading.Event()

    class Slow(Cycle):
        def __del__(self):
            begun.set()
            time.sleep(0.1)
            ended.set()

    def collect():
        Slow()
        gc.collect()

    threading.Thread(target=collect).start()
    assert begun.wait(60)
    with collector_paused():
        assert ended.is_set()


def test_the_pause_ends_with_the_last_reader():
    first, second = collector_paused(), collector_paused()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_that_is_forked_during_a_pause_collects():
    with collector_paused(), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(gc.isenabled)


def test_one_thread_at_a_time_is_within_hdf5_for_gzipped_chunks(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(0, 256, (40, 20_000), np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(1, 20_000), compression="gzip")
    within, counts, read = [], [], RemoteHandle.readinto

    def counting(self, buffer):
        within.append(self)
        counts.append(len(within))
        try:
            return read(self, buffer)
        finally:
            within.remove(self)

    with serve(tmp_path, latency=0.002) as server, ThreadPoolExecutor(4) as pool:
        reader = column(lazyds.open(server.url("a.h5"), download=False), "x")
        monkeypatch.setattr(RemoteHandle, "readinto", counting)
        parts = list(pool.map(reader.read, range(0, 40, 10), range(10, 50, 10)))
    np.testing.assert_array_equal(np.concatenate(parts), values)
    assert max(counts) == 1
