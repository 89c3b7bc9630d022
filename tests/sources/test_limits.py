"""Small files that declare absurd sizes or depths are refused at once."""

import os
import pickle

import h5py
import pytest

import lazyds
from tests.sources.images.making import pictures, write_tar


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("x", (10**15,), "u1"),
        ("x", (10**15, 0), "u1"),
        ("x", (3, 10**11), "u1"),
        ("x", (10**9,), h5py.vlen_dtype("u1")),
        ("x", (10**14,), h5py.string_dtype()),
        ("sample", (10**10,), "i8"),
    ],
)
@pytest.mark.parametrize("call", [lazyds.open, lazyds.materialize])
def test_a_shape_that_the_file_cannot_hold(tmp_path, name, shape, dtype, call):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(name, shape, dtype, chunks=True, maxshape=[None] * len(shape))
    with pytest.raises(lazyds.SourceError, match=rf"{name}' in .*a\.h5.*declares.*damaged"):
        call(lazyds.HDF5(tmp_path / "a.h5"))


def test_a_large_dataset_that_is_partly_written_opens(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**8, 100), "u1", chunks=(100, 100))[5] = 7
    assert lazyds.sample(lazyds.open(tmp_path / "a.h5"), 5)["x"].tolist() == [7] * 100


def deep(record):
    record["g/" * 1100 + "x"] = [1]


def doubling(record):
    for _ in range(40):
        record["b"] = inner = record.create_group("a")
        record = inner


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (deep, "more than 64 deep"),
        pytest.param(doubling, "more than 20,000", marks=pytest.mark.slow),
        (lambda r: r.create_dataset("x", (10**15,), "u1", chunks=(9,)), "r/x in .* declares"),
        (lambda r: r.update(n_configs=10**15, name="a"), "n_configs in .* declares"),
    ],
)
def test_a_record_past_a_limit(tmp_path, fill, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        fill(file.create_group("r"))
    with pytest.raises(lazyds.SourceError, match=message):
        lazyds.open(lazyds.Records(tmp_path / "a.h5"))


def test_folders_past_the_limit(tmp_path):
    os.makedirs(tmp_path.joinpath(*"d" * 300))
    with pytest.raises(lazyds.SourceError, match="more than 256 deep"):
        lazyds.open(lazyds.Images(tmp_path))


def multiplied(levels):
    value = [0]
    for _ in range(levels):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.json", b'{"a":' + b"1" * 5000 + b"}"),
        ("m.json", b"[" * 100_000),
        ("m.json", b'["\\ud800"]'),
        ("m.pkl", pickle.dumps({"a": 10**5000})),
        ("m.pkl", pickle.dumps({10**5000: 1})),
        ("m.pkl", pickle.dumps([10**5000])),
        ("m.pkl", pickle.dumps({"a": multiplied(60)})),
        ("m.pkl", pickle.dumps(multiplied(60))),
    ],
    ids=range(8),
)
def test_an_absurd_class_map(tmp_path, name, content):
    write_tar(tmp_path / "a.tar", pictures(["a/1.png"]))
    (tmp_path / name).write_bytes(content)
    with pytest.raises(lazyds.SourceError, match=name) as caught:
        lazyds.open(lazyds.Images(tmp_path / "a.tar", class_map=tmp_path / name))
    assert len(str(caught.value)) < 500
