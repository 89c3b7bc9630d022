"""Datasets derived with xarray and dask: right under any blocks, and never stale."""

import functools
import json
import os
import pickle
import sys
import threading
from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import lazyds
from tests.making import assert_ragged, numbered, output_of, ragged, start_python, where


@pytest.fixture
def ds(tmp_path):
    return lazyds.open(numbered(tmp_path / "a.h5"), chunks=10)


def mapped(ds, function):
    return xr.Dataset({"y": (ds.x.dims, ds.x.data.map_blocks(function, dtype="f4"))})


@pytest.mark.slow
def test_blocks_that_cross_shards_lose_nothing():
    values = np.arange(10000).reshape(100, 100)
    for _ in range(20):
        ds = xr.Dataset({"v": (("sample", "k"), da.from_array(values, chunks=(23, 25)))})
        with dask.config.set(scheduler="threads", num_workers=4):
            cached = lazyds.materialize(ds, shard_bytes=40_000, force=True)
        np.testing.assert_array_equal(cached.v.values, values)


@pytest.mark.slow
def test_every_difference_gives_another_cache(ds, tmp_path):
    other = lazyds.open(numbered(tmp_path / "b.h5", classes=2), chunks=10)
    variants = [
        ds * 2,
        ds * 3,
        ds + 2,
        other * 2,
        ds[["x"]],
        ds.rename(x="z"),
        ds.assign_attrs(note="a"),
        ds.isel(sample=slice(None, None, -1)),
        ds.isel(sample=[1, 2]),
        ds.isel(sample=[2, 1]),
        lazyds.select(ds, [3, 4]),
        lazyds.select(ds, [4, 3]),
        ds.assign(label=other.label),
        ds.assign(extra=("sample", np.zeros(100))),
        ds.assign(extra=("sample", np.ones(100))),
        xr.map_blocks(lambda b: b * 2, ds),
        xr.map_blocks(lambda b: b * 3, ds),
        mapped(ds, functools.partial(np.multiply, 2)),
        mapped(ds, functools.partial(np.multiply, 3)),
        ds - ds.mean("sample"),
        ds.where(ds.label.compute() == 1, drop=True),
    ]
    caches = [lazyds.materialize(each) for each in variants]
    assert len({where(each).parent for each in caches}) == len(variants)
    for variant, cached in zip(variants, caches, strict=True):
        xr.testing.assert_equal(cached, variant.transpose("sample", ...).compute())
        assert where(lazyds.materialize(variant)) == where(cached)


def test_variables_that_dask_gave_one_name_keep_their_own_values(ds):
    two, three = xr.map_blocks(lambda b: b * 2, ds).id, xr.map_blocks(lambda b: b * 3, ds).id
    cached = lazyds.materialize(xr.Dataset({"two": two, "three": three}))
    assert (cached.two.values[5], cached.three.values[5]) == (10, 15)


ORDINARY = """
    import json, sys, dask, dask.array as da, numpy as np, xarray as xr, lazyds
    ds = lazyds.open(sys.argv[1], chunks=10)
    class Scale:
        def __init__(self, factor):
            self.factor, self.tags = factor, {"a", "b", "c"}
        def __call__(self, block):
            return block * self.factor
    def double(block):
        return block * 2
    wrap = lambda array: xr.Dataset({"y": (ds.x.dims, array)})
    variants = [
        (ds - ds.mean("sample")) / 2,
        ds.isel(sample=[5, 77, 3]).astype("f8"),
        ds.where(ds.label.compute() > 2, drop=True),
        ds.rolling(sample=3).mean(),
        xr.dot(ds.x, ds.x, dim=ds.x.dims[1]).to_dataset(name="y"),
        xr.map_blocks(double, ds),
        xr.apply_ufunc(double, ds, dask="parallelized", output_dtypes=["f4"])[["x"]],
        xr.concat([ds, ds * 2], "sample").chunk(sample=64),
        wrap(ds.x.data.map_blocks(Scale(2), dtype="f4")),
        wrap(da.from_delayed(dask.delayed(double)(ds.x.data), ds.x.shape, "f4")),
        lazyds.concat(lazyds.split(ds, [0.5, 0.5], seed=0)),
        lazyds.map_batches(lambda b, k: {"y": b["x"] * k}, ds, setup=lambda: 2),
        xr.open_dataset(sys.argv[1], engine="lazyds", chunks={}) + 1,
    ]
    print(json.dumps([lazyds.materialize(each).attrs["lazyds"]["key"] for each in variants]))
"""


@pytest.mark.slow
def test_keys_are_the_same_in_a_new_process_and_place(tmp_path):
    runs = []
    for seed in "12":
        (tmp_path / seed).mkdir()
        path = numbered(tmp_path / seed / "a.h5").path
        runs.append(start_python(ORDINARY, path, PYTHONHASHSEED=seed, PYTHONWARNINGS="error:This"))
    first, second = (json.loads(output_of(run)) for run in runs)
    assert first == second


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Writes a transform and its helper, and imports them afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(factor, offset):
        (tmp_path / "my_helper.py").write_text(f"OFFSET = {offset}")
        (tmp_path / "my_transform.py").write_text(
            f"def f(block):\n    from my_helper import OFFSET\n    return block * {factor} + OFFSET"
        )
        for name in ("my_helper", "my_transform"):
            sys.modules.pop(name, None)
        return __import__("my_transform").f

    return load


def test_an_edit_to_a_transform_or_its_helper_is_never_a_quiet_hit(ds, modules):
    assert lazyds.materialize(mapped(ds, modules(2, 0))).y.values[1, 0] == 2
    assert lazyds.materialize(mapped(ds, modules(3, 0))).y.values[1, 0] == 3
    assert lazyds.materialize(mapped(ds, modules(3, 10))).y.values[1, 0] == 13


@pytest.mark.parametrize("row", [0, 45, 99])
def test_the_spot_check_comes_upon_a_change_to_any_row(ds, monkeypatch, row):
    derived = mapped(ds, lambda block: block + (block == float(os.environ["MARKED_ROW"])))
    monkeypatch.setenv("MARKED_ROW", "-1")
    lazyds.materialize(derived)
    monkeypatch.setenv("MARKED_ROW", str(row))
    with pytest.warns(lazyds.LazydsWarning, match="computed again differs"):
        # Each hit has a chance of one in four or better.
        assert any(lazyds.materialize(derived).y.values[row, 0] == row + 1 for _ in range(100))


def test_shards_of_a_dead_build_are_dropped_if_the_code_gives_other_values(ds, monkeypatch):
    monkeypatch.setenv("OFFSET", "0")

    def fragile(block):
        offset = int(os.environ["OFFSET"])
        if not offset and block.size and block[0, 0] >= 90:
            raise RuntimeError("stopped")
        return block + offset

    derived = mapped(ds, fragile)
    with dask.config.set(scheduler="synchronous"), pytest.raises(RuntimeError):
        lazyds.materialize(derived, shard_bytes=160)
    monkeypatch.setenv("OFFSET", "1")
    assert lazyds.materialize(derived, shard_bytes=160).y.values[:, 0].tolist() == [*range(1, 101)]


def test_a_hit_recomputes_only_a_sample_and_a_version_nothing(ds, tmp_path):
    log = str(tmp_path / "calls")
    (tmp_path / "calls").mkdir()

    def counted(block):
        if block.size > 1:
            open(f"{log}/{int(block[0, 0])}", "w").close()
        return block

    for version, expected in ((None, 3), ("1", 0)):
        first = lazyds.materialize(mapped(ds, counted), version=version)
        for path in (tmp_path / "calls").iterdir():
            path.unlink()
        assert where(lazyds.materialize(mapped(ds, counted), version=version)) == where(first)
        assert len(list((tmp_path / "calls").iterdir())) == expected


def test_a_version_stands_in_for_functions_and_nothing_else(ds, modules):
    train, validation = lazyds.split(ds, [0.5, 0.5], seed=0)

    def place(dataset, version="1"):
        return where(lazyds.materialize(dataset, version=version))

    def closing_over(part):
        load = dask.delayed(lambda: part.x.values)()
        return xr.Dataset({"y": (part.x.dims, da.from_delayed(load, part.x.shape, "f4"))})

    first = place(mapped(train, modules(2, 0)))
    assert place(mapped(train, modules(3, 0))) == first
    others = [
        place(mapped(train, modules(2, 0)), "2"),
        place(mapped(validation, modules(2, 0))),
        place(mapped(train, modules(2, 0)) * 2),
        place(closing_over(train)),
        place(closing_over(validation)),
    ]
    assert len({first, *others}) == 6


def test_what_cannot_be_identified_is_recomputed_with_advice(ds):
    lock = threading.Lock()
    derived = mapped(ds, lambda block: lock and block)
    with pytest.warns(lazyds.LazydsWarning, match="a lock object.*version="):
        assert where(lazyds.materialize(derived)) != where(lazyds.materialize(derived))
    assert len({where(lazyds.materialize(derived, version=1)) for _ in "ab"}) == 1


def test_other_libraries_files_are_known_by_their_content_even_under_a_version(tmp_path):
    places = []
    for value in (1, 2, 1):
        xr.Dataset({"v": ("sample", [value])}).to_zarr(tmp_path / "z", mode="w", consolidated=False)
        cached = lazyds.materialize(xr.open_zarr(tmp_path / "z", consolidated=False), version=1)
        assert cached.v.values.tolist() == [value]
        places.append(where(cached))
    assert places[0] == places[2] != places[1]


def test_a_file_that_a_task_names_counts_by_its_content(tmp_path):
    for value in (1, 2):
        np.save(tmp_path / "v.npy", np.array([value]))
        array = da.from_delayed(dask.delayed(np.load)(tmp_path / "v.npy"), (1,), int)
        assert lazyds.materialize(xr.Dataset({"v": ("sample", array)})).v.values == [value]


def test_an_output_of_unknown_length_is_staged_and_packed(ds):
    kept = ds.x.data[ds.id.data % 30 < 4]
    cached = lazyds.materialize(xr.Dataset({"x": (ds.x.dims, kept)}), shard_bytes=100)
    assert cached.x.values[:, 0].tolist() == [n for n in range(100) if n % 30 < 4]
    assert sorted(path.name for path in where(cached).iterdir()) == ["x", "zarr.json"]


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda b: b[:-1], "declared with shape"), (lambda b: b.astype("f8"), "declared as float32")],
)
def test_blocks_that_are_not_as_declared_are_refused(ds, function, message):
    with pytest.raises(lazyds.DatasetError, match=message):
        lazyds.materialize(mapped(ds, function))


def test_ragged_values_are_packed_for_the_rows_that_are_kept(tmp_path):
    ds = lazyds.open(ragged(tmp_path / "r.h5"))
    cached = lazyds.materialize(ds.isel(sample=[9, 3, 5]))
    assert_ragged(cached, [9, 3, 5])
    assert len(cached.points) == 7


def test_lineage_reaches_back_to_the_source(ds):
    first = lazyds.materialize(ds * 2)
    second = lazyds.materialize(lazyds.select(first, [1]))
    lineage = second.attrs["lazyds"]["lineage"]
    assert lineage["operations"]["x"] == ["read", "select"]
    (parent,) = lineage["parents"]
    assert parent["checksum"] == first.attrs["checksum"]
    assert parent["lineage"]["operations"]["x"] == ["read", "mul"]
    assert [each["name"] for each in second.attrs["sources"]] == ["a.h5"]


def test_lineage_grows_in_line_with_its_generations(tmp_path):
    cached, keys = lazyds.materialize(xr.Dataset({"x": ("sample", np.arange(9))})), []
    for _ in range(7):
        parts = [lazyds.materialize(lazyds.select(cached, rows)) for rows in ([8], range(8))]
        keys += [each.attrs["lazyds"]["key"] for each in (cached, *parts)]
        cached = lazyds.materialize(lazyds.concat(parts))
    text = json.dumps(cached.attrs["lazyds"]["lineage"])
    assert text.count('"operations"') == len(keys) + 1
    assert all(1 <= text.count(key) <= 3 for key in keys)
    assert cached.attrs["lazyds"]["lineage"]["ancestors"][-1]["key"] == keys[0]


def test_data_in_memory_is_not_known_by_the_key_that_it_was_pickled_with(ds):
    loaded = ds.compute()
    view = lazyds.select(loaded, [5])
    lazyds.materialize(view)
    for value in (7, 8):
        loaded.x.values[5] = value
        assert lazyds.materialize(pickle.loads(pickle.dumps(view))).x.values[0, 0] == value


@dataclass(frozen=True, repr=False)
class Options:
    """A source whose repr says nothing, and whose one value is the sum of its options."""

    path: str
    options: dict

    def __repr__(self):
        return "Options"

    def identify(self, workspace):
        return lazyds.Identity("options", [], options=self.options)

    def read(self, workspace):
        workspace.watch(self.path)
        return xr.Dataset({"x": ("sample", [sum(map(int, self.options.values()))])})


def test_sources_with_one_repr_are_kept_apart():
    one, five = (lazyds.open(Options(__file__, {"k": k})) for k in (1, 5))
    assert (five.x - one.x).values == lazyds.materialize(five - one).x.values == 4


@pytest.mark.parametrize("name", ["version", "source", "shard_bytes", "source.version"])
def test_a_sources_options_never_clash_with_those_of_materialize(name):
    cases = [({}, 0), ({name: "1"}, 1), ({name: "2"}, 2), ({"version": "3"}, 3)]
    for asked in ({"version": "1", "shard_bytes": 99}, {"version": "3"}, {}):
        for options, value in cases:
            assert lazyds.materialize(Options(__file__, options), **asked).x.values == value
