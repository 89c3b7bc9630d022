import shutil

import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.cache.read import ranges
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.storage.store import LocalStore
from tests.making import flip_byte, numbered, shard_files, where, write_h5

DAMAGE = {
    "missing": lambda files: files[1].unlink(),
    "flipped value": lambda files: flip_byte(files[1], 9),
    "flipped index": lambda files: flip_byte(files[1], -8),
    "cut": lambda files: files[1].write_bytes(files[1].read_bytes()[:-30]),
    "emptied": lambda files: files[1].write_bytes(b""),
    "swapped": lambda files: shutil.copy(files[2], files[1]),
}


def read_by(route, ds):
    if route == "xarray":
        return ds.x.values
    if route == "select":
        return lazyds.select(ds, slice(None, None, -1)).x.values
    adapters = pytest.importorskip("lazyds.torch")
    if route == "stream":
        return list(adapters.StreamDataset(ds, 8))
    return list(adapters.MapDataset(ds, in_memory=route == "memory"))


@pytest.mark.parametrize("route", ["xarray", "select", "items", "memory", "stream"])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.slow
def test_a_bad_shard_raises_and_is_named(tmp_path, damage, compression, route):
    source = numbered(tmp_path / "a.h5")
    cached = lazyds.materialize(source, shard_bytes=400, compression=compression)
    DAMAGE[damage](shard_files(cached, "x"))
    with pytest.raises(lazyds.CacheError, match=r"x/c\.1\.0.*force=True"):
        read_by(route, cached)


def test_a_shard_of_zeros_is_stored_and_read(tmp_path):
    cached = lazyds.materialize(write_h5(tmp_path / "a.h5", x=np.zeros((9, 10))), shard_bytes=240)
    assert len(shard_files(cached, "x")) == 3
    assert not cached.x.values.any()


def test_verify_names_each_bad_shard(tmp_path):
    cached = lazyds.materialize(numbered(tmp_path / "a.h5"), shard_bytes=400)
    lazyds.verify(cached)
    flip_byte(shard_files(cached, "x")[3], 0)
    shard_files(cached, "id")[0].unlink()
    (where(cached) / "label/zarr.json").write_text("{}")
    with pytest.raises(lazyds.CacheError) as caught:
        lazyds.verify(where(cached))
    named = [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:-1]]
    assert sorted(named) == ["id/c.0", "label/zarr.json", "x/c.3.0"]


@pytest.mark.parametrize("victim", ["x/c.0.0", "zarr.json", "../current.json"])
def test_materialize_rebuilds_a_cache_that_is_not_whole(tmp_path, victim):
    source = numbered(tmp_path / "a.h5")
    old = lazyds.materialize(source)
    path = where(old) / victim
    path.write_text("{") if victim.endswith("json") else path.unlink()
    new = lazyds.materialize(source)
    assert where(new) != where(old)
    assert where(lazyds.materialize(source)) == where(new)
    lazyds.verify(new)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("width", [3, 5000, 40_000])
def test_rows_in_stored_order_are_right_and_checked(monkeypatch, compression, width):
    monkeypatch.setattr(ranges, "_SMALL_BYTES", 0)
    values = np.random.default_rng(0).integers(0, 999, (40, width)).astype(np.int16)
    ds = xr.Dataset({"x": (("sample", "k"), values)})
    cached = lazyds.materialize(ds, compression=compression, shard_bytes=200_000)
    build = FinishedBuild(LocalStore(str(where(cached))))
    infos = dict(enumerate(build.shard_infos["x"]))
    column = ranges.RangeReadColumn(build.store.child("x"), build.layouts["x"], infos)
    for rows in (np.arange(40), np.arange(6, 24), np.arange(1, 40, 3), np.array([5, 5, 2])):
        np.testing.assert_array_equal(column.take(rows), values[rows])
    flip_byte(shard_files(cached, "x")[0], 20)
    with pytest.raises(lazyds.CacheError, match="CRC32C"):
        column.take(np.arange(40))
