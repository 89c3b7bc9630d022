"""Records that lack a key, conformers with NaN and the element filter."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyds
from lazyds import LazydsWarning, SourceError
from lazyds.sources.hdf5.records import filters
from tests.sources.hdf5.records.files import (
    Stored,
    assert_samples,
    conformers,
    load,
    molecule,
    molecules,
    tagged,
    write,
)


@pytest.mark.parametrize("lacking", ["ammonia", "methane"])
def test_a_missing_key(tmp_path, lacking):
    records = molecules()
    del records[lacking]["energy"]
    path = write(tmp_path / "a.h5", records)
    with pytest.raises(SourceError, match=f"'energy' is missing from 1 of 4.*'{lacking}'.*skip"):
        load(path)
    assert load(path, keys=["positions"]).sizes["sample"] == 11
    with pytest.warns(LazydsWarning, match="'energy'"):
        ds = load(path, on_missing="drop_key")
    assert "energy" not in ds
    assert ds.attrs == {"dropped_keys": {"energy": "missing from 1 of 4 records"}}
    with pytest.warns(LazydsWarning, match="1 record lacking a key"):
        ds = load(path, on_missing="skip")
    del records[lacking]
    assert_samples(ds, "positions", conformers(records, "positions"))
    assert ds.attrs == {"dropped_records": {"missing_key": 1}}


@pytest.mark.parametrize("on_missing", ["raise", "skip", "drop_key"])
def test_a_key_that_no_record_has(tmp_path, on_missing):
    path = write(tmp_path / "a.h5", molecules())
    with pytest.raises(SourceError, match=r"No record .* 'energies'.*'energy'"):
        load(path, keys=["positions", "energies"], on_missing=on_missing)


def test_all_that_is_dropped_is_counted_and_reported_once(tmp_path):
    records = molecules() | {"a": molecule([1, 1], 0), "b": {"n_configs": 0}}
    records["methane"]["positions"].values[[1, 2], 4, 0] = np.nan
    records["methane"]["energy"].values[[2, 4]] = np.nan
    records["methane"]["energy"].values[0] = np.inf
    records["ammonia"]["energy"].values[:] = np.nan
    del records["water"]["energy"]
    path = write(tmp_path / "a.h5", records)
    with pytest.warns(LazydsWarning) as caught:
        ds = load(path, on_missing="skip", on_nan="skip", elements=[(-9,)])
    assert len(caught) == 1
    assert ds.attrs == {
        "dropped_records": {"missing_key": 1, "empty": 2, "elements": 1, "nan": 1},
        "dropped_conformers": {"elements": 1, "nan": 5},
    }
    assert_samples(ds, "positions", records["methane"]["positions"].values[[0, 3]])
    assert ds.energy.values[0] == np.inf
    assert ds.atomic_numbers.values.ravel().tolist() == [6, 1, 1, 1, 1]


def test_nan_is_kept_or_refused(tmp_path):
    records = molecules()
    records["methane"]["positions"].values[3, 0, 0] = np.nan
    for keys in records.values():
        keys["note"] = tagged(np.nan, "meta_data")
    path = write(tmp_path / "a.h5", records)
    assert np.isnan(load(path).positions.values).sum() == 1
    with pytest.raises(SourceError, match="'positions' holds a NaN in conformer 3 of record 'meth"):
        load(path, on_nan="raise")
    # Neither metadata nor a key that was not asked for counts.
    assert load(path, keys=["energy", "note"], on_nan="skip").sizes["sample"] == 11


def test_nan_in_a_record_that_is_one_sample(tmp_path):
    path = write(tmp_path / "a.h5", {"a": {"v": [1, np.nan]}, "b": {"v": []}, "c": {"v": [2.0]}})
    with pytest.warns(LazydsWarning, match="1 record with NaN"):
        assert_samples(load(path, on_nan="skip"), "v", [[], [2]])


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.booleans(), min_size=1, max_size=5), min_size=1, max_size=4),
    st.sampled_from([None, {"compression": "gzip"}]),
)
@pytest.mark.filterwarnings("ignore::lazyds.LazydsWarning")
@pytest.mark.slow
def test_any_pattern_of_nan(tmp_path_factory, spoiled, storage):
    records = {"z": molecule([1], 1)}
    for number, flags in enumerate(spoiled):
        keys = records[f"r{number}"] = molecule([6] * (number + 2), len(flags))
        keys["positions"].values[np.array(flags), -1, 2] = np.nan
        keys["positions"] = Stored(*keys["positions"][:2], storage)
    records = dict(sorted(records.items()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filters, "SLAB_BYTES", 300)
        ds = load(write(tmp_path_factory.mktemp("nan") / "a.h5", records), on_nan="skip")
    sound = [not np.isnan(each).any() for each in conformers(records, "positions")]
    for key in ("positions", "energy"):
        pairs = zip(conformers(records, key), sound, strict=True)
        assert_samples(ds, key, [value for value, stays in pairs if stays])
    numbers = [records[name]["atomic_numbers"].values for name in ds.record.values]
    assert_samples(ds, "atomic_numbers", numbers)


@pytest.mark.parametrize(
    ("elements", "kept"),
    [
        (None, {"ammonia", "fluoromethane", "methane", "water"}),
        ([], {"ammonia", "fluoromethane", "methane", "water"}),
        ([()], {"ammonia", "fluoromethane", "methane", "water"}),
        ([(6,)], {"fluoromethane", "methane"}),
        ([(6, 9)], {"fluoromethane"}),
        ([(6, -9), (8,)], {"methane", "water"}),
        ([(-6, -7)], {"water"}),
    ],
)
@pytest.mark.filterwarnings("ignore::lazyds.LazydsWarning")
def test_the_element_filter(tmp_path, elements, kept):
    ds = load(write(tmp_path / "a.h5", molecules()), keys=["energy"], elements=elements)
    assert set(ds.record.values) == kept
    assert_samples(ds, "energy", conformers({n: molecules()[n] for n in sorted(kept)}, "energy"))


@pytest.mark.parametrize("elements", [[(0,)], [6, 1], [("C",)], [(6.5,)], "CH", [(200,)]])
def test_a_bad_element_filter(elements):
    with pytest.raises(SourceError, match="list of tuples"):
        lazyds.Records("a.h5", elements=elements)


def test_the_element_filter_needs_atomic_numbers(tmp_path):
    path = write(tmp_path / "a.h5", {"a": {"z": [1, 8]}, "b": {"z": [6, 1, 1]}})
    with pytest.raises(SourceError, match="needs integer atomic numbers"):
        load(path, elements=[(6,)])
    with pytest.warns(LazydsWarning):
        ds = load(path, keys={"atomic_numbers": "z"}, elements=[(6,)])
    assert_samples(ds, "atomic_numbers", [[6, 1, 1]])


def test_nothing_left(tmp_path):
    with pytest.raises(SourceError, match=r"No record .* left.* 4 records by the element filter"):
        load(write(tmp_path / "a.h5", molecules()), elements=[(79,)])
