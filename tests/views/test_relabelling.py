"""`concat(classes="union")`: every sample keeps the name of its class."""

import pickle

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyds
from lazyds import concat, select
from lazyds.convert.dataset import from_dataset
from tests.making import where, write_h5
from tests.sources.images.making import picture, write_tar


def labelled(classes, labels=None, dtype="i8", name="label"):
    """One sample of each class by default. A string stands for its letters, numbered in turn."""
    classes = {each: n for n, each in enumerate(classes)} if isinstance(classes, str) else classes
    labels = np.array(list(classes.values()) if labels is None else labels, dtype)
    return xr.Dataset({name: ("sample", labels)}, attrs={"class_to_index": classes})


def union(*datasets):
    return concat(datasets, classes="union")


def names_of(ds, variable="label", attr="class_to_index"):
    names = {number: name for name, number in ds.attrs[attr].items()}
    return [names[number] for number in ds[variable].values.tolist()]


def test_image_archives_are_relabelled_without_dask(tmp_path):
    parts = []
    for number, classes in enumerate([("dog", "owl"), ("ant", "dog", "yak")]):
        members = {f"{name}/{n}.png": picture(n) for name in classes for n in range(2)}
        write_tar(tmp_path / f"{number}.tar", members)
        parts.append(lazyds.open(tmp_path / f"{number}.tar"))
    with pytest.raises(lazyds.DatasetError, match="classes='union'"):
        concat(parts)
    whole = union(parts[0], lazyds.materialize(parts[1]))
    assert whole.attrs["class_to_index"] == {"dog": 0, "owl": 1, "ant": 2, "yak": 3}
    assert not any(column.uses_dask for _, column in from_dataset(whole).columns())
    copies = pickle.loads(pickle.dumps(whole)), lazyds.materialize(whole), select(whole, [9, 0, 4])
    for ds in (whole, *copies):
        assert names_of(ds) == [name.split("/")[0] for name in ds.name.values]
    assert parts[1].attrs["class_to_index"] == {"ant": 0, "dog": 1, "yak": 2}


@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from("abcdefg"), min_size=1, unique=True), min_size=1))
@pytest.mark.slow
def test_samples_keep_their_names_and_numbers_stay_dense(lists):
    whole = union(*(labelled("".join(each)) for each in lists))
    names = [name for each in lists for name in each]
    assert names_of(whole) == names
    assert whole.attrs["class_to_index"] == {n: i for i, n in enumerate(dict.fromkeys(names))}


@pytest.mark.parametrize(
    ("other", "labels"),
    [
        ({"c": 5, "a": 3}, [3, 7, 5, 3]),
        ({"c": 3, "a": 5}, [3, 7, 8, 3]),
        ({"none": -1, "b": 0, "c": 1}, [3, 7, -1, 7, 8]),
        ({"b": 0, "also b": 0}, [3, 7, 7, 7]),
    ],
)
def test_numbers_that_fit_are_kept(other, labels):
    assert union(labelled({"a": 3, "b": 7}), labelled(other)).label.values.tolist() == labels


def test_names_match_in_either_unicode_form():
    whole = union(labelled({"a": 0, "caf\u00e9": 1}), labelled({"cafe\u0301": 0}))
    assert names_of(whole) == ["a", "caf\u00e9", "caf\u00e9"]


def test_a_label_without_a_name_stays_unless_it_would_get_one():
    whole = union(labelled("ab", [-1, 1, 255]), labelled("ca", [0, -1, 1]))
    assert whole.label.values.tolist() == [-1, 1, 255, 2, -1, 0]
    with pytest.raises(lazyds.DatasetError, match="'label' holds 2"):
        union(labelled("ab", [0, 2]), labelled("c")).label.compute()


@pytest.mark.parametrize(("count", "dtype"), [(128, "u1"), (129, "i8")])
def test_the_dtype_widens_only_if_it_must(count, dtype):
    whole = union(*(labelled({f"{s}{n}": n for n in range(count)}, dtype="u1") for s in "ab"))
    assert whole.label.dtype == whole.label.values.dtype == dtype
    assert whole.label.values.tolist() == list(range(2 * count))


def test_each_class_map_relabels_its_own_variable(tmp_path):
    parts = []
    for fine, coarse in ("ab", "xy"), ("ca", "yx"):
        enum = h5py.enum_dtype({name: n for n, name in enumerate(coarse)}, "u1")
        with h5py.File(tmp_path / f"{fine}.h5", "w") as file:
            file["labels"] = file["coarse_label"] = file["age"] = [0, 1]
            file.create_dataset("mask", data=[[0, 1], [1, 1]], dtype=enum)
        maps = [labelled(each).class_to_index for each in (fine, coarse)]
        ds = lazyds.open(tmp_path / f"{fine}.h5")
        parts.append(ds.assign_attrs(class_to_index=maps[0], coarse_class_to_index=maps[1]))
    whole = union(*parts)
    assert names_of(whole, "labels") == list("abca")
    assert names_of(whole, "coarse_label", "coarse_class_to_index") == list("xyyx")
    assert whole["mask"].values.tolist() == [[0, 1], [1, 1], [1, 0], [0, 0]]
    assert whole["mask"].attrs["enum"] == {"x": 0, "y": 1}
    assert whole.age.values.tolist() == [0, 1, 0, 1]
    with pytest.raises(lazyds.DatasetError, match=r"'enum' of 'mask'.*classes='union'"):
        concat([part[["mask"]].drop_attrs(deep=False) for part in parts])


@pytest.mark.parametrize("edit", [lambda ds: ds, lambda ds: ds.assign(label=ds.label * 1)])
def test_a_key_covers_the_relabelling(tmp_path, edit):
    ds = edit(lazyds.open(write_h5(tmp_path / "a.h5", label=np.arange(3))))

    def cached(order):
        maps = (labelled(each).attrs for each in ("abc", order))
        return lazyds.materialize(union(*map(ds.assign_attrs, maps)))

    # The results have the same attrs, sources and rows.
    first, other, again = map(cached, ("cab", "bca", "cab"))
    assert names_of(first) == list("abccab") and names_of(other) == list("abcbca")
    assert where(first) == where(again) != where(other)


def test_equal_classes_give_the_plain_join(tmp_path):
    ds = lazyds.open(write_h5(tmp_path / "a.h5", label=np.arange(3)))
    parts = [ds.assign_attrs(labelled("abc").attrs)] * 2
    assert where(lazyds.materialize(union(*parts))) == where(lazyds.materialize(concat(parts)))


@pytest.mark.parametrize("dim", ["step", "label_step"])
def test_the_labels_of_windows_are_relabelled(dim):
    steps = ("sample", dim), [[0, 1], [1, 2]]
    parts = (labelled(each).assign(label=steps) for each in ("abc", "dca"))
    assert union(*parts).label.values.tolist() == [[0, 1], [1, 2], [3, 2], [2, 0]]


def test_joining_reads_no_label(tmp_path):
    ds = lazyds.open(write_h5(tmp_path / "a.h5", label=np.arange(2)))
    ds.close()
    (tmp_path / "a.h5").unlink()
    whole = union(*(ds.assign_attrs(labelled(each).attrs) for each in ("ab", "bc")))
    with pytest.raises(FileNotFoundError):
        whole.label.compute()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([labelled("ab").drop_attrs()] * 2, "no dataset names its classes"),
        ([labelled("ab"), labelled("ab").drop_attrs()], "dataset 1 has no names"),
        ([labelled("ab").drop_attrs(), labelled("ab")], "dataset 0 has no names"),
        ([labelled(each, name="y") for each in ("ab", "ba")], r"which of \['y'\]"),
        ([labelled("ab"), labelled({"a": 0, "b": 0})], r"gives \['a', 'b'\] the one number 0"),
        (
            [labelled(each).assign(label=(("sample", "k"), np.eye(2))) for each in ("ab", "ba")],
            "one-hot",
        ),
        (
            [
                labelled(each).assign(y=("sample", [0, 1], {"names": [*each]}))
                for each in ("ab", "ba")
            ],
            "attribute 'names' of 'y'",
        ),
    ],
)
def test_what_cannot_be_relabelled_is_refused(parts, message):
    with pytest.raises(lazyds.DatasetError, match=message):
        union(*parts)


def test_an_unknown_choice_is_refused():
    with pytest.raises(lazyds.DatasetError, match="classes must be 'same' or 'union', not 'all'"):
        concat([labelled("ab")], classes="all")
