"""Joins of joins, and joins of labels."""

import functools
import pickle

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds import concat, select
from lazyds.convert.dataset import from_dataset
from lazyds.model.provenance import key_of
from tests.fingerprint.test_released_names import doubled, opened
from tests.making import assert_ragged, ragged


def in_a_loop(parts):
    return functools.reduce(lambda whole, part: concat([whole, part]), parts)


def loop(name):
    return in_a_loop(select(opened(name), [n, 3]) for n in range(5))


def optimized(ds):
    (piece,) = ds.x.data[2:9][1:4].to_delayed().ravel()
    array = da.from_delayed(piece, (3, *ds.x.shape[1:]), ds.x.dtype)
    return ds[["x"]].isel(sample=slice(3)).copy(data={"x": array})


DERIVED = {
    "loop": lambda: loop("fixed"),
    "ragged loop": lambda: loop("ragged"),
    "tree": lambda: concat([loop("ragged"), concat([opened("ragged")]), loop("ragged")]),
    "rows of a loop": lambda: concat([select(loop("fixed"), [4, 1]), loop("fixed")]),
    "arithmetic on a loop": lambda: doubled(loop("fixed")),
    "a loop and arithmetic": lambda: concat([loop("fixed"), doubled(opened("fixed"))]),
    "slice": lambda: opened("fixed").isel(sample=slice(2, 5)),
    "list": lambda: opened("ragged").isel(sample=[5, 1]),
    "optimized": lambda: optimized(opened("fixed")),
}
# As release 66b0c78 gave them. Never change one.
KEYS = {
    "loop": "5a82a2bd7bc933f8a941515955372213",
    "ragged loop": "af2947c43bbfe11cb84488f6316bff1e",
    "tree": "ad34ef03914cf0a05292901346c83f14",
    "rows of a loop": "f38ee9245224ae3c76aa72cba3e1f79e",
    "arithmetic on a loop": "30db7773357626b8da7f3d9a7f077cc1",
    "a loop and arithmetic": "c4354c68fab271057fd970ed5191eb72",
    "slice": "564dc4384b02a660dc0884fac2b4f57c",
    "list": "74c45ad95645d852a793d44165d29d22",
    "optimized": "e979d524ad7c1892f7c982ed55a6b935",
}


@pytest.mark.parametrize("name", DERIVED)
def test_released_keys(name):
    assert lazyds.materialize(DERIVED[name]()).attrs["lazyds"]["key"] == KEYS[name]


@pytest.mark.slow
def test_a_loop_of_joins_stays_flat(tmp_path):
    source = lazyds.open(ragged(tmp_path / "r.h5"))
    parts = [select(source, [n, 19 - n]) for n in range(10)]
    whole = in_a_loop(parts * 110)
    table = pickle.loads(pickle.dumps(from_dataset(whole)))
    assert len(table.fields["points"].column.inputs) == 1100
    assert len({key_of(column.provenance) for _, column in table.columns()}) == 5
    ids = [each for n in range(10) for each in (n, 19 - n)] * 110
    assert_ragged(pickle.loads(pickle.dumps(whole)), ids)


def labelled(attrs, on_label=False, **variables):
    ds = xr.Dataset(variables or {"label": ("sample", [0, 1])})
    return ds.assign(label=ds.label.assign_attrs(attrs)) if on_label else ds.assign_attrs(attrs)


def flags(meanings, **numbers):
    return {"flag_meanings": meanings, **(numbers or {"flag_values": np.array([0, 1], "i1")})}


CLASHING = [
    ({"coarse_class_to_index": {"a": 0, "b": 1}}, {"coarse_class_to_index": {"c": 0, "b": 1}}),
    ({"class_to_idx": {"a": 0}}, {"class_to_idx": {"a": 1}}),
    ({"id2label": {"0": "a", "1": "b"}}, {"id2label": {0: "b", 1: "a"}}),
    ({"classes": ["a", "b"]}, {"classes": ["b", "c"]}),
    ({"ClassNames": np.array([b"a", b"b"])}, {"ClassNames": np.array(["b", "a"], object)}),
    ({"label_names": "a, b"}, {"label_names": "b, a"}),
    ({"label_map": '{"a": 3, "b": 7}'}, {"label_map": b'{"a": 7, "b": 3}'}),
    ({"anything": {"a": 0, "b": 1}}, {"anything": {"a": 1, "b": 0}}),
    (flags("land sea"), flags("sea land")),
    (flags("land sea"), flags("land sea", flag_values=[1, 2])),
    (flags("wet hot", flag_masks=[1, 2]), flags("wet hot", flag_masks=[2, 1])),
]
AGREEING = [
    ({"classes": ["a", "b"]}, {"classes": ["a", "b", "c"]}),
    ({"classes": ["a", "b"]}, {"classes": np.array([b"a", b"b"])}),
    ({"classes": ["a", "b"]}, {}),
    ({"enum": {"a": 0, "also a": 0}}, {"enum": {"a": 0, "b": 1}}),
    (flags("land sea"), flags("sea land", flag_values=[1, 0])),
    ({"class_counts": {"a": 10, "b": 12}}, {"class_counts": {"a": 12, "b": 10}}),
    ({"settings": {"seed": 1}}, {"settings": {"seed": 0}}),
    ({"files": ["a.h5", "b.h5"]}, {"files": ["c.h5", "d.h5"]}),
    ({"labels": "made by hand"}, {"labels": "made by a model"}),
    ({"num_classes": 2, "label": "train"}, {"num_classes": 3, "label": "test"}),
]


@pytest.mark.parametrize("on_label", [False, True])
@pytest.mark.parametrize(("one", "other"), CLASHING)
def test_labels_that_mean_different_things_are_refused(one, other, on_label):
    with pytest.raises(lazyds.DatasetError, match=r"Datasets 1 and 2 differ in .* in the other"):
        concat([labelled({}), labelled(one, on_label), labelled(other, on_label)])


@pytest.mark.parametrize("on_label", [False, True])
@pytest.mark.parametrize(("one", "other"), AGREEING)
def test_attrs_that_merely_differ_are_dropped(one, other, on_label):
    whole = concat([labelled(one, on_label), labelled(other, on_label)])
    assert whole.label.values.tolist() == [0, 1, 0, 1]


def test_a_legend_without_its_labels_is_no_obstacle():
    maps = [{"class_to_index": {"a": 0}, "coarse_class_to_index": {name: 0}} for name in "xy"]
    assert concat([labelled(each) for each in maps]).attrs == {"class_to_index": {"a": 0}}
    named = [labelled({"classes": [name]}, label=("sample", [name])) for name in "xy"]
    assert concat(named).label.values.tolist() == ["x", "y"]
    with pytest.raises(lazyds.DatasetError, match="0 means 'x' in one, and 'y' in the other"):
        concat([labelled(each).assign(renamed=("sample", [0, 0])) for each in maps])


def test_hdf5_enums_that_clash_are_refused(tmp_path):
    for name, members in ("a", {"cat": 0, "dog": 1}), ("b", {"cat": 1, "dog": 0}):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file.create_dataset("pet", data=[0, 1], dtype=h5py.enum_dtype(members, "i1"))
    with pytest.raises(lazyds.DatasetError, match="'enum' of 'pet'"):
        concat([lazyds.open(tmp_path / "a.h5"), lazyds.materialize(tmp_path / "b.h5")])
