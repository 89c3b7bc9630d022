"""What a key covers, and what it takes to work one out."""

import os
import pickle
import shutil

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr

import lazyds
from lazyds.cache.write import tasks
from tests.making import where
from tests.sources.zarr.making import counting, weather, write

YEARS = {
    "select": lambda ds: lazyds.select(ds, slice(8, 12)),
    "twice": lambda ds: lazyds.select(lazyds.select(ds, slice(4, 20)), [7, 4, 5, 6]),
    "isel": lambda ds: ds.isel(sample=slice(8, 12)),
    "listed": lambda ds: ds.isel(sample=[11, 8, 9]),
    "derived": lambda ds: ds.isel(sample=slice(8, 12)) * 2,
    "derived-first": lambda ds: (ds * 2).isel(sample=slice(8, 12)),
    "select-derived": lambda ds: lazyds.select(ds, slice(8, 12)) * 2,
    "joined": lambda ds: lazyds.select(lazyds.concat([ds, ds]), [8, 24 + 11]),
    "pickled": lambda ds: pickle.loads(pickle.dumps(ds)).isel(sample=slice(8, 12)),
}


def chunks_in(calls):
    return {name for names in calls.values() for name in names if "/c/" in name}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("way", YEARS)
def test_a_part_is_known_by_its_own_chunks(tmp_path, calls, way, packed):
    array = counting(tmp_path / "a", attributes={"scale_factor": 2.0} if packed else {})["x"]

    def cached():
        return lazyds.materialize(YEARS[way](lazyds.open(tmp_path / "a")))

    first = cached()
    assert chunks_in(calls) == {"x/c/4/0", "x/c/5/0"}
    assert not any(name.startswith("x") for name in calls["names"])
    array[7], array[12] = -1, -1
    assert where(cached()) == where(first)
    array[11] = -1
    second = cached()
    assert where(second) != where(first)
    assert (first.x > 0).all() and (second.x < 0).sum() == 3


@pytest.mark.slow
def test_a_year_of_more_days_than_other_sources_have_blocks(tmp_path, calls):
    times = np.arange("1995", "2005", dtype="M8[D]").astype("M8[ns]")
    heat = dask.array.zeros((len(times), 2), chunks=(1, 2))
    ds = xr.Dataset({"heat": (("time", "k"), heat)}, {"time": times})
    path = write(ds, tmp_path / "a", compute=False)
    first = int(np.searchsorted(times, np.datetime64("2001")))
    zarr.open_array(path / "heat")[first + 3] = 9
    ds = lazyds.open(path).set_xindex("time")
    year = lazyds.materialize(ds.sel(time="2001").reset_index("time") + 1)
    assert year.sizes["sample"] == 365 and year.heat.sum() == 20
    touched = {name for name in chunks_in(calls) if name.startswith("heat")}
    assert touched == {f"heat/c/{day}/0" for day in range(first, first + 365)}


def test_opening_ten_million_chunks_touches_none(tmp_path, calls):
    zarr.create_array(tmp_path / "a", shape=(10**7, 4), chunks=(1, 4), dtype="f4")
    assert lazyds.open(tmp_path / "a").sizes["sample"] == 10**7
    assert not any("c/" in name for names in calls.values() for name in names)
    assert not calls["names"]


def write_one(path):
    zarr.open_array(path / "x")[5, 1] = 77


def write_and_hide(path):
    status = (path / "x/c/2/0").stat()
    write_one(path)
    os.utime(path / "x/c/2/0", ns=(status.st_atime_ns, status.st_mtime_ns))


def swap_two(path):
    for old, new in (("1/0", "0/t"), ("2/0", "1/0"), ("0/t", "2/0")):
        (path / "x/c" / old).rename(path / "x/c" / new)


def add_one(path):
    zarr.open_array(path / "x")[23] = 1


CHANGES = [write_one, write_and_hide, swap_two, add_one, lambda p: (p / "x/c/2/0").unlink()]


@pytest.fixture
def store(tmp_path):
    """Its last chunk is absent."""
    counting(tmp_path / "a", compressors=None)["x"][22:] = 0
    return tmp_path / "a"


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_a_miss_even_for_an_open_dataset(store, change):
    ds = lazyds.open(store)
    routes = [lambda: store, lambda: ds, lambda: lazyds.select(ds, slice(None)), lambda: ds + 0]
    before = [where(lazyds.materialize(route())) for route in routes]
    assert before[0] == before[1]
    change(store)
    for route, old in zip(routes, before, strict=True):
        new = lazyds.materialize(route())
        assert where(new) != old
        np.testing.assert_array_equal(new.x, zarr.open_array(store / "x")[...])


def test_metadata_counts_and_other_arrays_do_not(tmp_path):
    group = counting(tmp_path / "a", names="xy")
    source = lazyds.Zarr(tmp_path / "a", keys=["x"])
    first, ds = where(lazyds.materialize(source)), lazyds.open(source)
    part = lazyds.select(ds, [1])
    lazyds.materialize(part)
    group["y"][0], group["y"].attrs["units"] = 9, "m"
    assert where(lazyds.materialize(source)) == first
    group["x"].attrs["scale_factor"] = 2.0
    assert lazyds.materialize(source).x[0, 0] == 2
    for stale in (ds, part):
        with pytest.raises(lazyds.SourceError, match=r"metadata.*changed.*Open it again"):
            lazyds.materialize(stale)


def test_times_that_were_loaded_are_in_every_key(tmp_path):
    path = write(weather(), tmp_path / "a")
    ds = lazyds.open(path)
    first = lazyds.materialize(lazyds.select(ds, [0]))
    zarr.open_array(path / "time")[0] = -1
    for stale in (ds, lazyds.select(ds, [0])):
        with pytest.raises(lazyds.SourceError, match=r"'time'.*changed"):
            lazyds.materialize(stale)
    second = lazyds.materialize(lazyds.select(lazyds.open(path), [0]))
    assert first.time.values - second.time.values == np.timedelta64(1, "D")


def test_a_hit_hashes_only_what_has_changed(store, tmp_path, calls, cache_dir):
    first = where(lazyds.materialize(store))
    assert len(calls["digest"]) == 11
    calls["digest"].clear(), calls["read"].clear()
    assert where(lazyds.materialize(store)) == first
    assert not calls["digest"] and not any("/c/" in name for name in calls["read"])
    for _ in range(30):
        os.utime(store / "x/c/3/0")
        assert where(lazyds.materialize(store)) == first
    assert calls["digest"] == ["x/c/3/0"] * 30
    (log,) = cache_dir.glob("stages/*/*/*.txt")
    assert len(list(cache_dir.glob("stages/*/*"))) == 1 and len(log.read_text().split("\n")) < 30
    log.write_bytes(log.read_bytes()[:-9] + b"\xff")
    assert where(lazyds.materialize(store)) == first
    assert where(lazyds.materialize(shutil.copytree(store, tmp_path / "moved/a"))) == first


def test_a_version_stands_in_for_the_store(store, tmp_path, calls):
    def cached(path, version):
        source = lazyds.Zarr(path, version=version)
        part = lazyds.open(source).isel(sample=[5]) + 1
        return where(lazyds.materialize(source)), where(lazyds.materialize(part))

    first = cached(store, 1)
    assert not calls["digest"]
    write_one(store)
    assert cached(store, 1) == first
    other = shutil.copytree(store, tmp_path / "other/a")
    assert len({*first, *cached(store, 2), *cached(other, 1)}) == 6
    shutil.rmtree(store)
    assert where(lazyds.materialize(lazyds.Zarr(store, version=1))) == first[0]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("derive", [None, lambda ds: ds + 0, lambda ds: lazyds.select(ds, [5, 23])])
def test_a_store_that_changes_during_a_build(store, cache_dir, monkeypatch, change, derive):
    def changing(label, calls, graph):
        change(store)
        return real(label, calls, graph)

    real = tasks._confirmed
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "_confirmed", changing)
        with pytest.raises(lazyds.SourceError, match=r"'x' in .* has changed.*Open the store"):
            lazyds.materialize(derive(lazyds.open(store)) if derive else store)
    assert not list(cache_dir.rglob("zarr.json"))
    np.testing.assert_array_equal(lazyds.materialize(store).x, zarr.open_array(store / "x")[...])


@pytest.mark.slow
def test_other_processes_are_held_to_the_key_too(store, monkeypatch):
    def changing(label, calls, graph):
        write_one(store)
        return real(label, calls, graph)

    real = tasks._confirmed
    monkeypatch.setattr(tasks, "_confirmed", changing)
    with (
        dask.config.set(scheduler="processes", num_workers=1),
        pytest.raises(lazyds.SourceError, match="has changed"),
    ):
        lazyds.materialize(lazyds.open(store) + 1)
