"""Runs, names, leaks, keys and bad input of `lazyds.windows`."""

import tracemalloc

import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds import DatasetError, LazydsWarning, windows
from tests.making import ragged, ragged_rows, where


def series(size=12, **variables):
    return xr.Dataset(
        {"id": ("sample", np.arange(size))} | {n: ("sample", v) for n, v in variables.items()}
    )


@pytest.fixture
def episodes(tmp_path):
    with h5py.File(tmp_path / "demos.h5", "w") as file:
        for number, steps in enumerate([5, 6, 4, 7]):
            file[f"d{number}/id"] = 100 * number + np.arange(steps)
            file[f"d{number}/action"] = np.full((steps, 2), number, "f4")
    return lazyds.open(lazyds.Records(tmp_path / "demos.h5", kinds="per_system"))


def test_time_ends_a_run_at_a_gap_a_repeat_and_a_missing_value():
    time = np.array([0, 6, 12, 24, 30, 30, 36, "NaT", 48, 57], "m8[h]") + np.datetime64(
        "2000-01-01"
    )
    for ds in (series(10).assign_coords(time=("sample", time)),):
        with pytest.warns(LazydsWarning, match="1 of the 5 runs give none.*gap in 'time'"):
            view = windows(ds, {"sample": 2})
        assert view.id.values.tolist() == [[0, 1], [1, 2], [3, 4], [5, 6], [8, 9]]
        assert view.attrs["short_runs"] == 1 and view.step.values.tolist() == [0, 1]
    inside = xr.Dataset({"u": (("sample", "t"), [np.arange(5)])}, {"t": time[:5]})
    assert windows(inside, {"t": 2}).u.values.tolist() == [[0, 1], [1, 2], [3, 4]]


def test_offsets_by_variable(episodes):
    view = windows(episodes, {"sample": {"id": [-1, 0]}}, pad="edge")
    first = lazyds.sample(view, 5)
    assert view.id.dims[:2] == ("sample", "id_step") and "action_valid" not in view
    assert first["id"].ravel().tolist() == [100, 100] and first["id_valid"].tolist() == [
        False,
        True,
    ]
    assert first["action"].tolist() == [1, 1] and first["record"] == "d1"
    ds = xr.Dataset({name: (("sample", "t"), np.arange(8).reshape(2, 4)) for name in "uf"})
    inside = windows(ds, {"t": {"u": [1, 2]}})
    assert inside.u.dims == ("sample", "u_t") and inside.f.values.tolist() == [0, 1, 4, 5]
    assert inside.u.values.tolist() == [[1, 2], [2, 3], [5, 6], [6, 7]]


@pytest.mark.parametrize("pad", ["edge", 0])
def test_ragged_steps_lie_end_to_end(tmp_path, pad):
    ds = lazyds.open(ragged(tmp_path / "r.h5"))
    view = windows(ds, {"sample": [2, 0]}, by=np.zeros(20), pad=pad)
    with pytest.warns(LazydsWarning, match="times the data"):
        cached = lazyds.materialize(view)
    for each in (view, cached):
        for row in range(20):
            steps = [
                ragged_rows(min(n, 19))[: 9 * (n < 20 or pad == "edge")] for n in (row + 2, row)
            ]
            found = lazyds.sample(each, row)
            np.testing.assert_array_equal(found["points"], np.concatenate(steps))
            assert found["points_sizes"].tolist() == list(map(len, steps))


@pytest.mark.filterwarnings("ignore::lazyds.LazydsWarning")
def test_windows_do_not_bridge_rows_that_were_left_out():
    ds = lazyds.materialize(series(200, group=np.arange(200) // 50))
    for part in lazyds.split(ds, [0.7, 0.3], seed=0):
        for each, by in (
            (part, None),
            (part, "group"),
            (part * 1, None),
            (lazyds.concat([part] * 2), None),
        ):
            assert (np.diff(windows(each, {"sample": 2}, by=by).id.values) == 1).all()
    thinned = windows(lazyds.select(ds, slice(0, 20, 6)), {"sample": 3})
    assert thinned.id.values.tolist() == [[0, 6, 12], [6, 12, 18]]


@pytest.mark.filterwarnings("ignore::lazyds.LazydsWarning")
def test_split_keeps_runs_whole_or_refuses(episodes):
    def routes(view):
        picked = lazyds.select(view, slice(None, None, -1))
        return view, picked, lazyds.concat([view, picked]), lazyds.materialize(view)

    named = windows(series(12, episode=np.arange(12) // 4), {"sample": 2}, by="episode")
    for view in (*routes(windows(episodes, {"sample": 3})), *routes(named)):
        one, other = (set(p.id.values.ravel()) for p in lazyds.split(view, [0.5, 0.5], seed=1))
        assert one and other and not one & other
        with pytest.raises(DatasetError, match="Split first"):
            lazyds.split(view, [0.5, 0.5], seed=1, by="sample")
    padded = windows(
        series(12, episode=np.arange(12) // 4), {"sample": [-1, 0]}, by="episode", pad=-1
    )
    assert [part.sizes["sample"] for part in lazyds.split(padded, [0.5, 0.5], seed=1)] == [8, 4]
    whole, apart = windows(series(), {"sample": 3}), windows(series(), {"sample": 3}, stride=3)
    mixed = lazyds.materialize(lazyds.concat([whole, apart]))
    for view in (*routes(whole), xr.Dataset({"id": whole.id + 1}), mixed):
        with pytest.raises(DatasetError, match="Split first"):
            lazyds.split(view, [0.5, 0.5], seed=1)
    assert [p.sizes["sample"] for p in lazyds.split(apart, [0.5, 0.5], seed=1)] == [2, 2]


@pytest.mark.filterwarnings("ignore::lazyds.LazydsWarning")
@pytest.mark.parametrize("scale", [None, 2])
def test_a_key_covers_every_argument(scale):
    base = lazyds.materialize(series())

    def place(offsets=2, factor=scale, **options):
        ds = base if factor is None else base * factor
        view = windows(ds, {"sample": offsets}, **options).drop_vars("step").drop_attrs()
        return where(lazyds.materialize(view[["id"]]))

    places = [
        place(),
        place([1, 0]),
        place(factor=3),
        place(stride=2),
        place(by=np.arange(12) // 6),
    ]
    places += [place(pad=each) for each in ("edge", 0, 1)]
    assert len(set(places)) == len(places) and place() == places[0]


def test_a_billion_anchors_are_not_listed():
    values = np.random.default_rng(0).integers(0, 9, (1030, 1100), "u1")
    ds = xr.Dataset({"v": (("sample", "y", "x"), np.broadcast_to(values, (1000, 1030, 1100)))})
    tracemalloc.start()
    view = windows(ds, {"sample": 2, "y": 16, "x": 16})
    last = lazyds.sample(view, -1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert view.sizes["sample"] == 999 * 1015 * 1085 and peak < 32 << 20
    np.testing.assert_array_equal(last["v"][1], values[-16:, -16:])


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ({"time": 2}, {}, "no dimension 'time'"),
        ({"sample": {"nope": 2}}, {}, "no variable 'nope'"),
        ({}, {}, "at least one dimension"),
        ({"sample": []}, {}, "no offsets along 'sample'"),
        ({"sample": 0}, {}, "no offsets along 'sample'"),
        ({"sample": [0.5]}, {}, "whole numbers"),
        ({"sample": 13}, {}, "needs a run of 13, but the longest has 12"),
        ({"sample": 2}, {"pad": -1}, "'small' is uint8, which cannot hold pad=-1"),
        ({"sample": 2}, {"pad": np.nan}, "'id' is int64, which cannot hold"),
        ({"sample": 2}, {"pad": 0.5}, "'id' is int64, which cannot hold"),
        ({"sample": 2}, {"pad": "wrap"}, "pad is 'wrap'"),
        ({"sample": 2}, {"stride": 0}, "stride along 'sample'"),
        ({"sample": 2}, {"stride": {"y": 2}}, "dimension 'y'"),
        ({"sample": 2}, {"by": "nope"}, "by names 'nope'"),
        ({"sample": 2}, {"by": [1, 2]}, r"shape \(2,\)"),
        ({"sample": {"small": 2}}, {}, "need the name 'small_step'"),
    ],
)
def test_bad_input(offsets, options, message):
    with pytest.raises(DatasetError, match=message):
        windows(series(small=np.zeros(12, "u1"), small_step=np.zeros(12)), offsets, **options)


def test_equal_record_names_in_joined_datasets_are_two_episodes():
    parts = [
        series(3, record=["demo_0"] * 3).assign(id=("sample", ids))
        for ids in ([0, 1, 2], [7, 8, 9])
    ]
    joined = lazyds.concat(parts)
    for each in (joined, lazyds.select(joined, np.arange(6)), joined.assign(id=joined.id + 0)):
        assert windows(each, {"sample": 2}).id.values.tolist() == [[0, 1], [1, 2], [7, 8], [8, 9]]
