import gzip
import pickle

import h5py
import numpy as np
import pytest

import lazyds
from lazyds import HDF5, SourceError
from lazyds.sources.hdf5.arrays import walk
from tests.sources.hdf5.arrays.oracle import write

IMAGES = np.ones((100, 3, 4, 4), "u1")


def names(count):
    return np.array([b"name"] * count)


@pytest.fixture
def nested(tmp_path):
    table = np.array([(n, -n) for n in range(4)], [("up", "i4"), ("down", "i4")])
    arrays = {"train/x": np.arange(4), "train/t": table, "test/x": np.arange(3), "v1.0/n": 5}
    return write(tmp_path / "a.h5", **arrays)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"group": "train"}, {"x": [0, 1, 2, 3], "t.up": [0, 1, 2, 3], "t.down": [0, -1, -2, -3]}),
        ({"group": "/test/"}, {"x": [0, 1, 2]}),
        ({"keys": ["test/x", "v1.0/n"]}, {"test.x": [0, 1, 2], "v1.0.n": 5}),
        ({"keys": ["test.x", "v1.0.n"]}, {"test.x": [0, 1, 2], "v1.0.n": 5}),
        ({"keys": "test"}, {"test.x": [0, 1, 2]}),
        ({"keys": ["train.t.down"]}, {"train.t.down": [0, -1, -2, -3]}),
        ({"keys": {"a": "t/up", "b": "/v1.0/n"}, "group": "train"}, {"a": [0, 1, 2, 3], "b": 5}),
        ({"keys": {"a": "test/x", "b": "test/x"}}, {"a": [0, 1, 2], "b": [0, 1, 2]}),
    ],
)
def test_keys_and_group(nested, options, expected):
    ds = lazyds.open(HDF5(nested, **options))
    assert {name: ds[name].values.tolist() for name in ds} == expected


def test_the_cache_follows_keys_and_group_but_not_their_order(nested):
    def place(**options):
        return lazyds.materialize(HDF5(nested, **options)).encoding["source"]

    both = place(group="train", keys=["x", "t"])
    assert place(group="/train/", keys=["t", "x"]) == both
    others = [
        place(group="train", keys=["x"]),
        place(group="test", keys=["x"]),
        place(keys={"x": "train/x"}),
        place(keys={"x": "test/x"}),
    ]
    assert len({both, *others}) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["x"]}, "no dataset 'x'.*'test/x'.*'train/t'"),
        ({"keys": ["train/t/left"]}, "no dataset 'train/t/left'"),
        ({"group": "valid"}, "no group 'valid'.*'train'"),
        ({"group": "train/x"}, "no group 'train/x'"),
        ({"keys": ["train/x", "test/x"]}, "4 rows in 'train.x'; 3 rows in 'test.x'"),
        ({}, "unequal lengths.*group="),
        ({"keys": []}, "keys must be one or more names"),
        ({"keys": [1]}, "keys must be one or more names"),
        ({"keys": ["test/x", "test.x"]}, "both give a variable named 'test.x'"),
    ],
)
def test_bad_selections(nested, options, message):
    with pytest.raises(SourceError, match=message):
        lazyds.materialize(HDF5(nested, **options))


def test_names_that_collide(tmp_path):
    path = write(tmp_path / "a.h5", **{"a/b": [1, 2], "a.b": [3, 4]})
    with pytest.raises(SourceError, match=r"both give a variable named 'a\.b'"):
        lazyds.open(HDF5(path))
    ds = lazyds.open(HDF5(path, keys={"one": "a/b", "two": "a.b"}))
    assert (ds.one.values.tolist(), ds.two.values.tolist()) == ([1, 2], [3, 4])


@pytest.mark.parametrize("other", [names(2), names(1000), np.zeros(3), np.zeros((10, 5)), 1.5])
def test_small_arrays_ride_along(tmp_path, other):
    ds = lazyds.open(HDF5(write(tmp_path / "a.h5", x=IMAGES, y=np.arange(100), other=other)))
    assert ds.sizes["sample"] == 100 and ds.y.dims == ("sample",)
    assert "sample" not in ds.other.dims


def test_an_array_as_long_as_a_later_axis_rides_along(tmp_path):
    ds = lazyds.open(HDF5(write(tmp_path / "a.h5", x=np.ones((10, 500)), nm=np.arange(500))))
    assert ds.sizes["sample"] == 10 and "sample" not in ds.nm.dims


@pytest.mark.parametrize(
    "other", [np.arange(99), np.arange(101), np.arange(50), np.arange(300), names(99), IMAGES[:20]]
)
def test_lengths_that_look_like_a_mistake(tmp_path, other):
    path = write(tmp_path / "a.h5", images=IMAGES, other=other)
    message = rf"100 rows in 'images'; {len(other)} rows in 'other'.*keys=\['images'\]"
    with pytest.raises(SourceError, match=message):
        lazyds.open(HDF5(path))


def test_dimension_names_never_clash(tmp_path):
    path = write(tmp_path / "a.h5", x=np.ones((4, 4)), y=np.ones((4, 2)), x_dim1=np.arange(4))
    ds = lazyds.open(HDF5(path))
    assert (ds.x.dims, ds.y.dims) == (("sample", "x_dim1_"), ("sample", "y_dim1"))
    assert set(ds.data_vars) == {"x", "y", "x_dim1"}


def test_dimension_scales_and_labels(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, shape in {"t": (4,), "x": (4,), "v": (4, 4, 3), "square": (4, 4)}.items():
            file[name] = np.arange(np.prod(shape)).reshape(shape)
        for name, scales in {"v": "tx", "square": "tt"}.items():
            for axis, scale in enumerate(scales):
                file[name].dims[axis].attach_scale(file[scale])
        file["v"].dims[2].label = "channel"
    ds = lazyds.materialize(HDF5(tmp_path / "a.h5"))
    assert {name: each.dims for name, each in ds.variables.items()} == {
        "v": ("sample", "x", "channel"),
        "square": ("sample", "t_"),
        "t": ("sample",),
        "x": ("x",),
    }


def test_an_array_named_sample(tmp_path):
    ds = lazyds.materialize(HDF5(write(tmp_path / "a.h5", sample=[7, 5], x=[1, 2])))
    assert ds["sample"].values.tolist() == [7, 5]
    with pytest.raises(SourceError, match=r"named 'sample'.*keys="):
        lazyds.open(HDF5(write(tmp_path / "b.h5", sample=np.ones((2, 2)))))


def test_files_are_joined_in_natural_order(tmp_path):
    for number, rows in {1: [], 2: range(2), 10: range(2, 30)}.items():
        x = np.array(rows, ">i4" if number == 2 else "<i4")
        write(tmp_path / f"part{number}.h5", x=x, classes=names(2), version=3)
    source = HDF5(tmp_path / "part*.h5")
    for ds in (lazyds.open(source), lazyds.materialize(source)):
        assert ds.x.values.tolist() == list(range(30))
        assert ds.classes.values.tolist() == ["name"] * 2
    backward = HDF5([tmp_path / "part10.h5", tmp_path / "part2.h5"])
    assert lazyds.materialize(backward).x.values.tolist() == [*range(2, 30), 0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((9, 2), "f8")}, r"float32 of shape \(sample, 2\) in .*a\.h5 but float64"),
        ({"x": np.ones((8, 1), "f4")}, r"but float32 of shape \(sample, 1\) in .*b\.h5"),
        ({"y": np.arange(8)}, r"b\.h5 have unequal lengths"),
        ({"classes": [b"c", b"a"]}, r"'classes'.*differs between"),
        ({"extra": 1}, r"'extra' is in .*b\.h5 but not .*a\.h5"),
    ],
)
def test_files_that_do_not_agree(tmp_path, change, message):
    def arrays(rows):
        return {"x": np.ones((rows, 2), "f4"), "y": np.arange(rows), "classes": [b"a", b"c"]}

    paths = write(tmp_path / "a.h5", **arrays(20)), write(tmp_path / "b.h5", **arrays(9) | change)
    with pytest.raises(SourceError, match=message):
        lazyds.open(HDF5(paths))


def test_attrs_that_differ_between_files_are_dropped(tmp_path):
    for name, units in (("a.h5", "m"), ("b.h5", "km")):
        with h5py.File(write(tmp_path / name, x=[1.0]), "r+") as file:
            file["x"].attrs.update(units=units, fill=np.nan)
    with pytest.warns(lazyds.LazydsWarning, match="x@units"):
        ds = lazyds.open(HDF5(tmp_path / "*.h5"))
    assert list(ds.x.attrs) == ["fill"] and list(ds.left_out) == ["x@units"]


@pytest.mark.parametrize(
    ("attr", "values"),
    [("scale_factor", (1, 2)), ("units", ("days since 2000", "days since 2001"))],
)
def test_files_that_are_packed_differently_are_not_joined(tmp_path, attr, values):
    for name, value in zip(("a.h5", "b.h5"), values, strict=True):
        with h5py.File(write(tmp_path / name, x=[1]), "r+") as file:
            file["x"].attrs[attr] = value
    with pytest.raises(SourceError, match=rf"'/x' in .* has another {attr}.*decode_cf"):
        lazyds.open(HDF5(tmp_path / "*.h5"))


def test_bad_files_leave_no_cache(tmp_path, cache_dir):
    whole = write(tmp_path / "whole.h5", x=np.arange(5000)).read_bytes()
    for name, content, message in [
        ("page.h5", b"<html>Not found</html>", "not an HDF5 file.*<html>"),
        ("empty.h5", b"", "not an HDF5 file: it is empty"),
        ("cut.h5", whole[:9000], "truncated.*cut short"),
        ("spoilt.h5", whole[:96] + bytes(2000) + whole[2096:], "damaged"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(SourceError, match=f"{name}.*{message}"):
            lazyds.materialize(HDF5(tmp_path / name))
    with pytest.raises(lazyds.MissingFileError, match=r"absent\.h5"):
        lazyds.materialize(HDF5(tmp_path / "absent.h5"))
    for path in (tmp_path, []):
        with pytest.raises(lazyds.LazydsError):
            lazyds.materialize(HDF5(path))
    assert not list(cache_dir.rglob("zarr.json"))


@pytest.mark.parametrize("rows", [99, 9999])
def test_a_damaged_chunk_is_an_error(tmp_path, rows):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "x", data=np.arange(5 * rows), chunks=(rows,), compression="gzip"
        )
        offset = dataset.id.get_chunk_info(3).byte_offset
    with open(tmp_path / "a.h5", "r+b") as file:
        file.seek(offset + 20)
        file.write(bytes(30))
    with pytest.raises(SourceError, match=r"a\.h5.*damaged"):
        lazyds.materialize(HDF5(tmp_path / "a.h5"))


def test_a_missing_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4,), "u1", compression=333, allow_unknown_filter=True)
    with pytest.raises(SourceError, match=r"filter 333.*hdf5-filters"):
        lazyds.open(HDF5(tmp_path / "a.h5"))


def test_too_many_groups_point_to_records(tmp_path, monkeypatch):
    monkeypatch.setattr(walk, "MOST_OBJECTS", 10)
    path = write(tmp_path / "a.h5", **{f"m{n}/x": [n] for n in range(6)})
    with pytest.raises(SourceError, match=r"more than 10 .*lazyds\.Records"):
        lazyds.open(HDF5(path))
    assert lazyds.open(HDF5(path, keys=["m5.x"]))["m5.x"].values.tolist() == [5]


def test_a_gzipped_file(tmp_path):
    content = write(tmp_path / "a.h5", x=[1, 2]).read_bytes()
    (tmp_path / "b.h5.gz").write_bytes(gzip.compress(content))
    assert lazyds.materialize(HDF5(tmp_path / "b.h5.gz")).x.values.tolist() == [1, 2]


def test_the_source_is_a_plain_description():
    keys = {"a": "b"}
    source = HDF5("https://me:secret@host.invalid/a.h5?token=secret", keys=keys, group="g")
    keys["c"] = "d"
    assert repr(source) == "HDF5('https://host.invalid/a.h5', keys={'a': 'b'}, group='g')"
    assert len({source, pickle.loads(pickle.dumps(source))}) == 1


def test_an_open_file_or_a_set_is_no_path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file, open(__file__) as text:
        for path in (file, text, {"a.h5", "b.h5"}, None):
            with pytest.raises(TypeError, match="Expected a path"):
                lazyds.HDF5(path)
