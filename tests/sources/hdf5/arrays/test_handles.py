import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import lazyds
from lazyds import HDF5, SourceError
from lazyds.sources.hdf5.handles import opened
from lazyds.storage.local import LocalFile
from tests.sources.hdf5.arrays.oracle import column, write


@pytest.fixture(params=[None, "gzip"])
def path(request, tmp_path):
    """Row `i` of `x` holds `i`."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = np.arange(500).repeat(8).reshape(500, 8)
        file.create_dataset("x", data=values, chunks=(10, 8), compression=request.param)
    return tmp_path / "a.h5"


def open_files():
    return h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)


def reads_right(reader, file, seed):
    rows = np.random.default_rng(seed).integers(0, 500, 40)
    with opened(file) as root:
        direct = root["x"][seed, 0]
    return direct == seed and (reader.take(rows) == rows[:, None]).all()


def test_threads(path):
    reader, file = column(lazyds.open(HDF5(path)), "x"), LocalFile.at(str(path))
    before = open_files()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda seed: reads_right(reader, file, seed), range(40)))
    assert open_files() <= before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_after_a_read_in_the_parent(path):
    reader, file = column(lazyds.open(HDF5(path)), "x"), LocalFile.at(str(path))
    with opened(file) as root, multiprocessing.get_context("fork").Pool(4) as pool:
        assert reader.read(0, 1).sum() == 0
        assert all(pool.starmap(reads_right, [(reader, file, seed) for seed in range(16)]))
        assert root["x"][7, 0] == 7


def test_the_user_may_write_after_a_read_and_old_views_refuse(path):
    for _ in range(3):
        ds = lazyds.open(HDF5(path))
        first = ds.x.values[0, 0]
        with h5py.File(path, "r+") as file:
            file["x"][0, 0] += 1
        with pytest.raises(SourceError, match="has changed"):
            ds.load()
        assert lazyds.materialize(HDF5(path)).x.values[0, 0] == first + 1


@pytest.mark.parametrize(
    "options",
    [{"mode": "r"}, {"mode": "r+"}, {"locking": False}, {"locking": True}, {"swmr": True}],
)
@pytest.mark.slow
def test_a_file_that_the_user_has_open(path, options):
    with h5py.File(path, **options) as file:
        dataset = file["x"]
        assert lazyds.open(HDF5(path)).x.values[9, 0] == 9
        assert lazyds.materialize(HDF5(path)).x.values[9, 0] == dataset[9, 0] == 9
    h5py.File(path, "w").close()


def test_unflushed_edits_count(path):
    with h5py.File(path, "r+") as file:
        dataset = file["x"]
        for value in (41, 42):
            dataset[0, 0] = value
            assert lazyds.materialize(HDF5(path)).x.values[0, 0] == value


def test_a_file_that_another_process_has_locked(path):
    code = "import h5py, sys; f = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as holder:
        holder.stdout.readline()
        assert lazyds.open(HDF5(path)).x.values[9, 0] == 9
        holder.communicate(b"\n")


@pytest.mark.slow
def test_rerunning_a_cell_leaks_nothing(path):
    before, kept = open_files(), []
    for _ in range(50):
        kept.append(lazyds.open(HDF5(path)))
        assert column(kept[-1], "x").read(3, 4).sum() == 24
    assert open_files() <= before


def test_records_let_go_of_a_compressed_file_too(tmp_path):
    with h5py.File(tmp_path / "r.h5", "w") as file:
        for size in (2, 3):
            file.create_dataset(f"r{size}/x", data=np.ones((size, 4)), compression="gzip")
    ds = lazyds.open(lazyds.Records(tmp_path / "r.h5"))
    assert ds.x.values.sum() == 20
    h5py.File(tmp_path / "r.h5", "w").close()


def test_a_rewritten_file_is_noticed(tmp_path):
    old = LocalFile.at(str(write(tmp_path / "a.h5", x=1)))
    with opened(old) as root:
        assert list(root) == ["x"]
    (tmp_path / "a.h5").write_bytes(write(tmp_path / "b.h5", y=2).read_bytes())
    new = LocalFile.at(old.path)
    with opened(new) as root:
        assert list(root) == ["y"]
    with pytest.raises(SourceError, match="has changed"), opened(old):
        pass
