"""Computations that look alike never share a key, and equal ones always do."""

import functools
import threading
import types

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lazyds
from tests.making import numbered, where

# Has the name of an attribute that a function below uses.
sqrt = threading.Lock()


@pytest.fixture
def ds(tmp_path):
    return lazyds.open(numbered(tmp_path / "a.h5"), chunks=10)


def mapped(ds, function):
    return xr.Dataset({"y": (ds.x.dims, ds.x.data.map_blocks(function, dtype="f4"))})


def disguised(k):
    return functools.wraps(np.sum)(lambda block: block * k)


def from_attrs(k):
    held = xr.DataArray(0, attrs={"k": k})
    return lambda block: block * held.attrs["k"]


def from_module(k):
    package = types.ModuleType("settings")
    package.inner = types.ModuleType("settings.inner")
    package.inner.K = k
    return lambda block: block * package.inner.K


def from_class_attribute(k):
    class Scale:
        apply = functools.partial(np.multiply, k)

        def __call__(self, block):
            return Scale.apply(block)

    return Scale()


def vectorized(k):
    return np.vectorize(lambda value: value * k, otypes=["f4"])


@pytest.mark.parametrize(
    "make", [disguised, from_attrs, from_module, from_class_attribute, vectorized]
)
def test_a_constant_counts_wherever_it_is_kept(ds, make):
    two, three = (mapped(ds, make(k)) for k in (2, 3))
    first = lazyds.materialize(two)
    assert (first.y.values[5, 0], lazyds.materialize(three).y.values[5, 0]) == (10, 15)
    assert where(lazyds.materialize(two)) == where(first)


def test_a_ufunc_that_hides_its_function_is_not_taken_by_its_name(ds):
    for k in (2, 3):
        ufunc = np.frompyfunc(lambda value, k=k: value * k, 1, 1)
        values = ds.id.data.map_blocks(ufunc, dtype=object).astype(int)
        with pytest.warns(lazyds.LazydsWarning, match="a ufunc object"):
            assert lazyds.materialize(xr.Dataset({"y": ("sample", values)})).y[5] == 5 * k


def test_a_global_that_only_shares_an_attributes_name_does_not_count(ds):
    derived = mapped(ds, lambda block: np.sqrt(block))
    assert where(lazyds.materialize(derived)) == where(lazyds.materialize(derived))


def test_a_librarys_decorated_function_counts_by_its_name(ds, monkeypatch):
    function = functools.singledispatch(lambda block: block)
    function.__module__, function.__qualname__ = "toolz", "dispatched"
    monkeypatch.setattr("toolz.dispatched", function, raising=False)
    assert len({where(lazyds.materialize(mapped(ds, function))) for _ in "ab"}) == 1


def test_a_version_never_stands_in_for_data_however_it_is_held(ds):
    def by_rows(rows):
        return lambda: ds.id.values[rows]

    def by_helper(rows):
        config = types.SimpleNamespace(parts=[lazyds.select(ds, rows)])
        helper = lambda: config.parts[0].id.values  # noqa: E731
        return lambda: helper()

    for make in (by_rows, by_helper):
        for rows in ([1, 2], [3, 4]):
            values = da.from_delayed(dask.delayed(make(np.array(rows)))(), (2,), int)
            cached = lazyds.materialize(xr.Dataset({"y": ("sample", values)}), version=1)
            assert cached.y.values.tolist() == rows


def test_a_view_of_memory_follows_an_edit_in_place(ds):
    loaded = ds.compute()
    view = lazyds.select(loaded, [5])
    for value in (7, 8):
        loaded.x.values[5] = value
        assert lazyds.materialize(view).x.values[0, 0] == value
        assert lazyds.materialize(view + 1).x.values[0, 0] == value + 1


def test_empty_datasets_keep_their_row_shapes():
    for width in (3, 4):
        empty = xr.Dataset({"v": (("sample", "k"), np.empty((0, width)))})
        assert lazyds.materialize(empty).v.shape == (0, width)


def test_arrays_that_dask_gave_one_name_are_joined_and_mapped_apart(ds):
    two, three = xr.map_blocks(lambda b: b * 2, ds), xr.map_blocks(lambda b: b * 3, ds)
    joined = lazyds.concat([two, three])
    for each in (joined, lazyds.materialize(joined)):
        assert each.id.values[[5, 105]].tolist() == [10, 15]
    both = xr.Dataset({"a": two.id, "b": three.id})
    assert lazyds.map_batches(lambda b: {"y": b["a"] + b["b"]}, both).y.values[5] == 25


@pytest.mark.slow
def test_windows_across_blocks(ds):
    smooth = ds.x.data.map_overlap(lambda b: np.roll(b, 1, 0), depth={0: 1}, boundary="reflect")
    for derived in (ds.rolling(sample=3).mean(), xr.Dataset({"y": (ds.x.dims, smooth)})):
        xr.testing.assert_equal(lazyds.materialize(derived), derived.compute())


def test_an_unedited_cache_is_not_copied_unless_it_must_be(ds, tmp_path):
    for cached in (lazyds.materialize(ds), lazyds.materialize(ds * 2, version=1)):
        assert where(lazyds.materialize(cached)) == where(cached)
        assert where(lazyds.materialize(where(cached))) == where(cached)
        others = [
            lazyds.materialize(cached, compression="zstd"),
            lazyds.materialize(cached, cache_dir=tmp_path / "elsewhere"),
            lazyds.materialize(cached.assign_attrs(note="a")),
            lazyds.materialize(cached[["x"]]),
        ]
        assert len({where(each) for each in (cached, *others)}) == 5
        assert all(each.x.equals(cached.x) for each in others)


@pytest.mark.filterwarnings("ignore:DatetimeIndex.values")
def test_what_cannot_be_stored_or_counted_is_refused_with_its_remedy(ds):
    stacked = ds.expand_dims(copy=2, axis=-1).stack(p=(ds.x.dims[1], "copy"))
    with pytest.raises(lazyds.DatasetError, match=r"reset_index\('p'\)"):
        lazyds.materialize(stacked)
    assert lazyds.materialize(stacked.reset_index("p")).sizes["p"] == stacked.sizes["p"]
    zoned = ds.assign_coords(sample=pd.date_range("2020", periods=100, tz="UTC"))
    # pandas 2 gives such times as plain numbers, which get the general remedy.
    remedy = "Convert them" if pd.__version__.startswith("2.") else "tz_convert"
    with pytest.raises(lazyds.DatasetError, match=remedy):
        lazyds.materialize(zoned)
    masked = xr.Dataset({"y": ("sample", ds.id.data[ds.id.data > 3])})
    with pytest.raises(lazyds.DatasetError, match="number of samples is unknown"):
        lazyds.select(masked, [0])
    with pytest.raises(lazyds.DatasetError, match="'y' that differ in shape"):
        lazyds.map_batches(lambda b: {"y": [np.ones((1, n)) for n in b["id"]]}, ds)


def test_the_wrong_kind_of_argument_is_refused_with_the_right_one(ds, tmp_path):
    with pytest.raises(TypeError, match="to_dataset"):
        lazyds.materialize(ds.x)
    with pytest.raises(TypeError, match="in a list"):
        lazyds.concat(ds)
    with pytest.raises(lazyds.CacheError, match="what materialize returned"):
        lazyds.verify(lazyds.HDF5(tmp_path / "a.h5"))
