"""select, concat and split, and what ordinary xarray does to ragged data."""

import pickle

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyds
from lazyds.convert.columns import DaskColumn
from lazyds.convert.dataset import from_dataset
from tests.making import assert_ragged, numbered, ragged, ragged_rows, write_h5


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    one = lazyds.open(ragged(folder / "a.h5"), cache_dir=folder)
    other = ragged(folder / "b.h5", range(20, 40))
    return one, lazyds.materialize(other, cache_dir=folder, shard_bytes=100)


@pytest.fixture
def ds(tmp_path):
    return lazyds.open(numbered(tmp_path / "a.h5"))


def edited(ds):
    return [name for name, f in from_dataset(ds).fields.items() if isinstance(f.column, DaskColumn)]


@settings(max_examples=40)
@given(st.data())
def test_any_chain_of_views_gives_the_right_samples(pair, data):
    ds, ids = pair[0], list(range(20))
    for _ in range(data.draw(st.integers(1, 4))):
        step = data.draw(st.sampled_from(["select", "isel", "concat", "arithmetic"]))
        if step == "concat":
            ds, ids = lazyds.concat([pair[1], ds]), [*range(20, 40), *ids]
        elif step == "arithmetic":
            ds = ds.assign(points=ds.points * 1)
        elif ids:
            rows = data.draw(st.lists(st.integers(-len(ids), len(ids) - 1), max_size=12))
            ds = (
                lazyds.select(ds, rows) if step == "select" else ds.isel(sample=np.array(rows, int))
            )
            ids = [ids[row] for row in rows]
    assert_ragged(ds, ids)
    for row, sample in enumerate(ids[:3]):
        np.testing.assert_array_equal(lazyds.sample(ds, row)["points"], ragged_rows(sample))


def test_select_takes_masks_and_slices_and_refuses_the_rest(ds):
    assert lazyds.select(ds, ds.label == 4).id.values.tolist() == list(range(80, 100))
    assert lazyds.select(ds, slice(None, 95, -2)).id.values.tolist() == [99, 97]
    for rows, message in (([100], "no sample 100"), ([0.5], "float64"), ([True], "a boolean")):
        with pytest.raises(lazyds.DatasetError, match=message):
            lazyds.select(ds, rows)


def test_a_view_is_not_changed_by_editing_the_rows_it_was_given(ds):
    rows = np.array([1, 2])
    view = lazyds.select(ds, rows)
    rows[:] = 0
    assert view.id.values.tolist() == [1, 2]


def test_only_untouched_variables_keep_the_direct_path(ds):
    view = lazyds.concat([lazyds.select(ds, [1, 2]), ds]).rename(x="y").assign(z=lambda d: d.id + 1)
    assert edited(pickle.loads(pickle.dumps(view))) == ["z"]
    assert edited(ds.isel(sample=slice(None, None, -1))) == ["id", "label", "x"]
    ds["id"][3] = -1
    assert edited(ds) == ["id"]
    assert lazyds.sample(ds, 3)["id"] == -1


def test_views_compute_nothing(ds):
    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("dask ran")):
        parts = lazyds.split(lazyds.concat([ds, ds]), [0.5, 0.5], seed=0, stratify="label")
        assert "dask.array" in repr(parts[0])


def test_select_narrows_ragged_values(pair):
    view = lazyds.select(pair[0], [4, 1, 4])
    assert sorted(set(view.points.values.astype(int).ravel())) == [1, 4]
    assert len(view.points) == 5


BREAKAGES = {
    "alone": lambda a, b: a[["points"]],
    "where": lambda a, b: a.drop_vars("record").where(a.id > 3),
    "concat": lambda a, b: xr.concat([a, b], "sample", data_vars="all"),
    "override": lambda a, b: xr.concat(
        [a, b], "sample", data_vars="minimal", coords="minimal", compat="override"
    ),
    "override, then cut": lambda a, b: BREAKAGES["override"](a, b).isel(sample=slice(20, None)),
    "cut values": lambda a, b: a.isel({a.points.dims[0]: slice(1, None)}),
    "reset coords": lambda a, b: a.reset_coords(),
    "drop start": lambda a, b: a.drop_vars(f"{a.points.dims[0]}_start"),
    "rename dimension": lambda a, b: a.rename_dims({a.points.dims[0]: "other"}),
    "transpose": lambda a, b: a.transpose(),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_ragged_data_that_xarray_broke_is_refused(pair, breakage):
    broken = BREAKAGES[breakage](*pair)
    for use in (lazyds.materialize, lambda ds: lazyds.sample(ds, 0)):
        with pytest.raises(lazyds.DatasetError, match=r"lazyds\.(select|concat)|keys="):
            use(broken)


def test_arithmetic_and_reductions_leave_ragged_data_sound(pair):
    doubled = (pair[0].drop_vars("record") * 2).assign(
        mean=pair[0].points.mean(pair[0].points.dims[0])
    )
    found = lazyds.sample(lazyds.materialize(doubled), 3)
    np.testing.assert_array_equal(found["points"], ragged_rows(3) * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ds: ds[["x"]], "has the variables"),
        (lambda ds: ds.astype("f8"), "int64.*float64"),
        (lambda ds: ds.assign_attrs(class_to_index={"a": 0}), "class_map"),
        (lambda ds: ds.assign(x=ds.x.assign_attrs(units="nm")), "'units' of 'x'"),
        (lambda ds: ds.assign(constant=2), "'constant' has no 'sample'"),
    ],
)
def test_concat_refuses_datasets_that_differ(ds, change, message):
    ds = ds.assign(constant=1)
    with pytest.raises(lazyds.DatasetError, match=message):
        lazyds.concat([ds, change(ds)])


def ids_of(parts):
    return [part.id.values.tolist() for part in parts]


def test_split_is_seeded_disjoint_and_complete(ds):
    parts = ids_of(lazyds.split(ds, [0.335, 0.335, 0, 0.33], seed=1))
    assert [len(part) for part in parts] == [34, 33, 0, 33]
    assert sorted(n for part in parts for n in part) == list(range(100))
    assert parts == ids_of(lazyds.split(ds, [0.335, 0.335, 0, 0.33], seed=1))
    assert parts != ids_of(lazyds.split(ds, [0.335, 0.335, 0, 0.33], seed=2))
    with pytest.raises(lazyds.DatasetError, match="add up to 1"):
        lazyds.split(ds, [80, 20], seed=0)


def test_split_by_group_and_stratified(ds, tmp_path):
    by_label = lazyds.split(ds, [0.6, 0.4], seed=0, by="label")
    assert [len(set(part.label.values)) for part in by_label] == [3, 2]
    for part, share in zip(
        lazyds.split(ds, [0.75, 0.25], seed=0, stratify="label"), (15, 5), strict=True
    ):
        assert np.bincount(part.label.values).tolist() == [share] * 5
    rare = lazyds.open(write_h5(tmp_path / "rare.h5", id=np.arange(300), label=np.arange(300) // 3))
    assert [len(p) for p in ids_of(lazyds.split(rare, [0.8, 0.2], seed=0, stratify="label"))] == [
        240,
        60,
    ]
    with pytest.raises(lazyds.DatasetError, match="several classes"):
        lazyds.split(ds, [0.5, 0.5], seed=0, by=np.arange(100) % 2, stratify="label")


def test_split_warns_of_an_empty_part():
    ds = xr.Dataset({"record": ("sample", list("aaabbb"))})
    with pytest.warns(lazyds.LazydsWarning, match=r"\[0\.1\] empty.* 2 records.*by='sample'"):
        parts = lazyds.split(ds, [0.45, 0.45, 0.1], seed=0)
    assert [part.sizes["sample"] for part in parts] == [3, 3, 0]
    with pytest.warns(lazyds.LazydsWarning, match="6 samples. Use more even"):
        lazyds.split(ds, [0.9, 0.1], seed=0, by="sample")
    assert lazyds.split(ds, [0.5, 0, 0.5], seed=0)[1].sizes["sample"] == 0


def test_split_keeps_records_whole_unless_told(ds):
    ds = ds.assign(record=("sample", [f"molecule {n % 10}" for n in range(100)]))
    whole = [set(part.record.values) for part in lazyds.split(ds, [0.8, 0.2], seed=0)]
    assert [len(each) for each in whole] == [8, 2]
    loose = [set(part.record.values) for part in lazyds.split(ds, [0.8, 0.2], seed=0, by="sample")]
    assert loose[0] & loose[1]


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        (40, (40, 40, 20)),
        (-1, (100,)),
        ({"sample": (1, 99)}, (1, 99)),
        ("800B", (50, 50)),
        ({}, (100,)),
    ],
)
def test_chunks_mean_what_they_do_in_xarray(tmp_path, chunks, expected):
    assert lazyds.open(numbered(tmp_path / "a.h5"), chunks=chunks).chunks["sample"] == expected
