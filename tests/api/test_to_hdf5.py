import json
import subprocess
import sys
import tracemalloc

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from lazyds import HDF5, DatasetError, to_hdf5
from lazyds.export import writing
from lazyds.imaging.expectations import check_images
from tests.sources.hdf5.arrays.oracle import write

DIMS = ("sample", "channel", "y", "x")


def images(count, size=4):
    pixels = np.random.default_rng(0).integers(0, 256, (count, 3, size, size), np.uint8)
    return xr.Dataset({"image": (DIMS, pixels), "label": ("sample", np.arange(count, dtype="i2"))})


@pytest.fixture
def photos(tmp_path):
    for number in range(70):
        folder = tmp_path / "photos" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 9), (number, 0, 9)).save(folder / f"{number}.png")
    return tmp_path / "photos"


@pytest.mark.parametrize("compression", [None, "lzf"])
@pytest.mark.parametrize(("count", "blocks"), [(1, None), (7, None), (1234, None), (1234, 333)])
def test_biggans_file(tmp_path, count, blocks, compression):
    ds = images(count)
    path = to_hdf5(
        ds.chunk(sample=blocks) if blocks else ds,
        tmp_path / "new" / "a.h5",
        compression=compression,
    )
    assert list(path.parent.iterdir()) == [path]
    with h5py.File(path) as file:
        assert set(file) == {"imgs", "labels"} and not file.attrs
        for name, values in {"imgs": ds.image.values, "labels": np.arange(count)}.items():
            np.testing.assert_array_equal(file[name][:], values, strict=True)
            assert file[name].chunks == (min(count, 500), *values.shape[1:])
            assert (file[name].maxshape, file[name].compression) == (values.shape, compression)


def test_from_a_source_a_cache_and_a_selection(photos, tmp_path):
    source = lazyds.Images(photos, size=8)
    view = lazyds.open(source)
    for ds in (view, lazyds.materialize(source), lazyds.select(view, [69, 3, 3])):
        with h5py.File(to_hdf5(ds, tmp_path / "a.h5", chunk_rows=50)) as file:
            np.testing.assert_array_equal(file["imgs"][:], ds.image.values)
            np.testing.assert_array_equal(file["labels"][:], ds.label.values)


def test_channels_last_and_other_names(tmp_path):
    pixels = images(5, size=8).image.values
    path = write(tmp_path / "a.h5", x=pixels.transpose(0, 2, 3, 1), y=np.arange(5)[:, None])
    with h5py.File(to_hdf5(lazyds.open(HDF5(path)), tmp_path / "b.h5")) as file:
        np.testing.assert_array_equal(file["imgs"][:], pixels)
        assert file["labels"][:].tolist() == list(range(5))


def test_legacy_darkening(tmp_path):
    ds = images(1, size=16)
    ds.image.values[0, 0] = np.arange(256).reshape(16, 16)
    with h5py.File(to_hdf5(ds, tmp_path / "a.h5", legacy_darkening=True)) as file:
        assert file["imgs"][0, 0].ravel().tolist() == [0, *range(63), *range(64, 256)]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_other_datasets_keep_everything(tmp_path, compression):
    ds = xr.Dataset(
        {
            "x": (("sample", "k"), np.ones((3, 2), "f4"), {"units": "m", "big": np.ones(20000)}),
            "name": ("sample", ["a", "né", ""]),
            "none": (("sample", "zero"), np.ones((3, 0))),
            "version": 2,
            "title": "text",
        },
        attrs={"classes": {"a": 0}},
    )
    back = lazyds.open(HDF5(to_hdf5(ds, tmp_path / "a.h5", compression=compression)))
    assert {n: back[n].values.tolist() for n in back} == {n: ds[n].values.tolist() for n in ds}
    np.testing.assert_equal(back.x.attrs, ds.x.attrs)
    assert json.loads(back.attrs["classes"]) == {"a": 0}


def test_keys(tmp_path):
    with h5py.File(to_hdf5(images(3), tmp_path / "a.h5", keys={"g/y": "label"})) as file:
        assert list(file) == ["g"] and file["g/y"].dtype == "i2"
    with h5py.File(to_hdf5(images(3), tmp_path / "a.h5", keys=["image"])) as file:
        assert list(file) == ["image"]


def test_refusals(photos, tmp_path):
    with h5py.File(tmp_path / "ragged.h5", "w") as file:
        file.create_dataset("v", 2, h5py.vlen_dtype("i4"))[0] = [1]
    for ds, options, message in [
        (lazyds.open(lazyds.Images(photos)), {}, "image files.*size="),
        (lazyds.open(HDF5(tmp_path / "ragged.h5")), {}, "'v' is ragged"),
        (images(2).drop_vars("label"), {}, r"needs labels.*keys=\['image'\]"),
        (images(2).assign(label=("sample", [0.5, 1])), {}, "one integer"),
        (images(2).isel(x=slice(2)), {}, "square RGB"),
        (images(2), {"keys": ["img"]}, "no variable 'img'.*'image'"),
        (images(2), {"keys": {"a": "label", "a/b": "image"}}, "rename variables"),
        (xr.Dataset({"t": ("sample", ["a\0b"])}), {}, "cannot store"),
    ]:
        with pytest.raises(DatasetError, match=message):
            to_hdf5(ds, tmp_path / "out" / "a.h5", **options)
    with pytest.raises(DatasetError, match="not a file"):
        to_hdf5(images(2), tmp_path)
    with pytest.raises(lazyds.LazydsError, match="Cannot write"):
        to_hdf5(images(2), tmp_path / "ragged.h5" / "a.h5")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    "derive",
    [
        lazyds.open,
        lazyds.materialize,
        lambda source: lazyds.open(source) * 2,
        lambda source: lazyds.open(source, chunks=None),
        lambda source: lazyds.open(source).load(),
        lambda source: lazyds.select(lazyds.open(source), [1]),
    ],
)
def test_a_source_is_never_overwritten(tmp_path, derive):
    path = write(tmp_path / "a.h5", x=[1, 2])
    ds, content = derive(HDF5(path)), path.read_bytes()
    with pytest.raises(DatasetError, match="comes from"):
        to_hdf5(ds, tmp_path / "." / "a.h5")
    assert path.read_bytes() == content


def test_a_failure_keeps_the_old_file(photos, tmp_path):
    (tmp_path / "out").mkdir()
    path = write(tmp_path / "out" / "a.h5", old=1)
    (photos / "b" / "69.png").write_bytes(b"not an image")
    with pytest.raises(lazyds.SourceError, match=r"69\.png"):
        to_hdf5(lazyds.open(lazyds.Images(photos, size=8)), path, chunk_rows=8)
    with h5py.File(path) as file:
        assert list(file) == ["old"] and list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_full_disk_and_a_kill_leave_no_file_that_looks_whole(tmp_path):
    pytest.importorskip("resource")
    code = """if True:
        import os, resource, sys, dask.array as da, lazyds, xarray as xr
        x = da.ones((40, 10000), chunks=(1, 10000))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            lazyds.to_hdf5(xr.Dataset({"x": (("sample", "k"), x)}), sys.argv[1])
        except lazyds.LazydsError as error:
            print(error, os.listdir(os.path.dirname(sys.argv[1])), flush=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        x = x.map_blocks(lambda b, block_id: os._exit(9) if block_id[0] == 39 else b, meta=x)
        lazyds.to_hdf5(xr.Dataset({"x": (("sample", "k"), x)}), sys.argv[1])
    """
    run = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "a.h5"], capture_output=True, text=True
    )
    assert run.returncode == 9, run.stderr
    assert run.stdout.startswith("Cannot write") and run.stdout.strip().endswith("[]")
    assert [path.suffix for path in tmp_path.iterdir()] == [".tmp"]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_READ_AHEAD_BYTES", 2 << 20)
    x = da.arange(8 << 20, chunks=1 << 17)
    tracemalloc.start()
    to_hdf5(xr.Dataset({"x": ("sample", x)}), tmp_path / "a.h5")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_check_images(photos):
    ds = images(5, size=8)
    assert check_images(ds, resolution=8, classes=5) == check_images(ds) == []
    assert check_images(ds, resolution=16, classes=3) == [
        "'image' is 8x8 pixels, not 16x16.",
        "'label' runs from 0 to 4: 2 of its 5 values are not from 0 to 2.",
    ]
    assert check_images(ds.transpose("sample", "y", "x", "channel"), resolution=8) == []
    assert "runs from -1" in check_images(ds.assign(label=ds.label - 1), classes=5)[0]
    assert "labels" in check_images(ds[["image"]], classes=5)[0]
    assert "images" in check_images(ds[["label"]], resolution=8)[0]
    assert "any size" in check_images(lazyds.open(lazyds.Images(photos)), resolution=8)[0]


def test_the_resolution_is_checked_from_metadata_alone(tmp_path):
    ds = lazyds.open(HDF5(to_hdf5(images(5, size=8), tmp_path / "a.h5")))
    (tmp_path / "a.h5").unlink()
    assert check_images(ds, resolution=8) == []


def test_a_file_of_another_kind_is_never_overwritten(tmp_path):
    ds, classes = lazyds.open(write(tmp_path / "a.h5", x=[1, 2])), tmp_path / "classes.txt"
    classes.write_text("cat")
    with pytest.raises(DatasetError, match="is not HDF5"):
        lazyds.to_hdf5(ds, classes)
    assert classes.read_text() == "cat"
