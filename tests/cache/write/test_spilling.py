import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.cache.write import tasks
from tests.making import where

ORDER = np.random.default_rng(0).permutation(400)
EXCHANGES = {
    "select": lambda ds: lazyds.select(ds, ORDER),
    "isel": lambda ds: ds.isel(sample=ORDER),
    "transpose": lambda ds: ds.chunk(sample=-1, k=5).rename(sample="k", k="sample").transpose(),
}


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(tasks, "_SPILLED_BYTES", 0)


@pytest.mark.parametrize("dtype", ["i4", "M8[s]", "T", "O"])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_the_values_are_those_of_dask(exchange, dtype):
    values = np.arange(400 * 40).reshape(400, 40)
    values = (values.astype(str) if dtype in "TO" else values).astype(dtype)
    ds = EXCHANGES[exchange](xr.Dataset({"x": (("sample", "k"), da.from_array(values, (50, 40)))}))
    cached = lazyds.materialize(ds, shard_bytes=50_000)
    assert cached.x.values.tolist() == ds.x.transpose("sample", ...).values.tolist()
    assert sorted(path.name for path in where(cached).iterdir()) == ["x", "zarr.json"]


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["select", "isel"])
def test_a_shuffle_does_not_hold_all_the_data(exchange):
    rows = da.arange(400, chunks=10)[:, None] * da.ones((1, 25_000))
    ds = EXCHANGES[exchange](xr.Dataset({"x": (("sample", "k"), rows)}))
    tracemalloc.start()
    with dask.config.set(scheduler="synchronous"):
        cached = lazyds.materialize(ds, shard_bytes="2MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 2
    assert cached.x.values[:, -1].tolist() == ORDER.tolist()
