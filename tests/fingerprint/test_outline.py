"""Each build of a dataset that cannot be identified supersedes the one before, and no other."""

import threading

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.cache.inventory import prune
from lazyds.storage.store import LocalStore
from tests.making import where, write_h5

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot identify:lazyds.LazydsWarning")


def dataset(array):
    return xr.Dataset({"v": ("sample", array)})


def through_h5py(folder, n):
    (folder := folder / str(n)).mkdir(exist_ok=True)
    if not (folder / "a.h5").exists():
        write_h5(folder / "a.h5", v=[n, n])
    return dataset(da.from_array(h5py.File(folder / "a.h5")["v"]))


def holding_a_lock(folder, n):
    lock = threading.Lock()
    return dataset(da.zeros(2, dtype=int).map_blocks(lambda b: lock and b + n, dtype=int))


def through_a_ufunc(folder, n):
    ufunc = np.frompyfunc(lambda value: value + n, 1, 1)
    return dataset(da.zeros(2, dtype=int).map_blocks(ufunc, dtype=object).astype(int))


class Device:
    shape, ndim, dtype = (2,), 1, np.dtype(int)

    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def __getitem__(self, index):
        return np.full(2, self.value)[index]


def through_an_object(folder, n):
    return dataset(da.from_array(Device(n), name=False))


@pytest.mark.parametrize("make", [through_h5py, holding_a_lock, through_a_ufunc, through_an_object])
def test_a_plain_prune_leaves_the_newest_build_of_each_dataset(tmp_path, cache_dir, make):
    built = [lazyds.materialize(make(tmp_path, n)) for n in (1, 2, 1, 1)]
    built.append(lazyds.materialize(make(tmp_path, 1), compression="zstd"))
    assert [each.v.values[0] for each in built] == [1, 2, 1, 1, 1]
    assert len(set(map(where, built))) == 5
    assert len(prune(LocalStore(str(cache_dir)))) == 2
    assert [where(each).parent.exists() for each in built] == [False, True, False, True, True]


def test_it_is_never_a_hit_and_adopts_nothing(tmp_path, cache_dir, monkeypatch):
    ds = dataset(da.from_array(Device(0), chunks=1, name=False))

    def reading(*values):
        def read(self, index):
            return np.array([int(each) for each in values[index[0]]], int)

        monkeypatch.setattr(Device, "__getitem__", read)

    for values in (("1", "broken"), ("broken", "1")):
        reading(*values)
        with pytest.raises(ValueError, match="broken"):
            lazyds.materialize(ds, shard_bytes=8)
    for value in (2, 3):
        reading(value, value)
        assert lazyds.materialize(ds, shard_bytes=8).v.values.tolist() == [value, value]


@pytest.mark.slow
def test_results_on_a_cluster(cache_dir):
    distributed = pytest.importorskip("distributed")
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None):
        held = [dataset(da.full(2, n)).persist() for n in (1, 2)]
        built = [lazyds.materialize(held[n]) for n in (0, 1, 0)]
    prune(LocalStore(str(cache_dir)))
    assert [where(each).exists() for each in built] == [False, True, True]
