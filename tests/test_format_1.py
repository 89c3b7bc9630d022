"""The caches in format-1/ were written by the first release, and must always open whole."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from tests.making import ragged_rows

FOLDER = Path(__file__).parent / "format-1"
IDS = np.arange(12)


def entry(name):
    (path,) = FOLDER.glob(f"{name}-*")
    return path


def check_fixed(ds):
    np.testing.assert_array_equal(ds.x, IDS[:, None, None] * np.ones((2, 3), "f4"))
    assert ds.x.dtype == "f4" and ds.flag.values.tolist() == (IDS % 2 == 0).tolist()
    assert ds.text.values.tolist() == [f"nº {n}" for n in IDS]
    assert ds.scale.values == 0.5 and ds.classes.values.tolist() == ["even", "odd"]


def check_ragged(ds):
    for n in IDS:
        found = lazyds.sample(ds, n)
        np.testing.assert_array_equal(found["points"], ragged_rows(n), strict=True)
        assert found["record"] == f"r{n:04}"


def check_encoded(ds):
    assert ds.attrs["class_to_index"] == {"a": 0, "b": 1} and ds.image.attrs["encoded"] == "image"
    for n in IDS[:4]:
        found = lazyds.sample(ds, n)
        image = Image.open(io.BytesIO(found["image"].tobytes()))
        assert (image.size, image.getpixel((0, 0))) == ((n + 1, 2), (n, 0, 255))
        assert (found["label"], found["name"]) == (n // 2, f"{'ab'[n // 2]}/{n}.png")


KINDS = {
    "fixed": check_fixed,
    "compressed": check_fixed,
    "ragged": check_ragged,
    "encoded": check_encoded,
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_whole(kind):
    ds = lazyds.open(entry(kind))
    assert ds.attrs["lazyds"]["format"] == 1
    lazyds.verify(ds)
    KINDS[kind](ds)
    KINDS[kind](xr.open_zarr(ds.encoding["source"]))


def test_attrs_come_back_exactly():
    attrs = lazyds.open(entry("fixed")).x.attrs
    assert repr(attrs["_FillValue"]) == repr(np.float32(-1)) and attrs["units"] == "seconds"
    np.testing.assert_array_equal(attrs["range"], np.array([0, np.inf]), strict=True)


@pytest.mark.parametrize(
    ("kind", "source", "options"),
    [
        ("fixed", lazyds.HDF5, {}),
        ("compressed", lazyds.HDF5, {"compression": "zstd"}),
        ("ragged", lazyds.Records, {}),
        ("encoded", lazyds.Images, {}),
    ],
)
def test_it_is_still_found_by_its_key(kind, source, options, cache_dir):
    """The source is gone, so nothing but a hit can succeed."""
    shutil.copytree(FOLDER, cache_dir, dirs_exist_ok=True)
    (declared,) = lazyds.open(entry(kind)).attrs["sources"]
    gone = source(declared["name"], checksum=declared["checksum"])
    KINDS[kind](lazyds.materialize(gone, shard_bytes=150, **options))
