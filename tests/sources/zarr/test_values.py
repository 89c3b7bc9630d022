"""A store's values are zarr-python's, and xarray's where that opens it."""

import json
import shutil
import zipfile

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr import codecs

import lazyds
from lazyds.cli import main
from lazyds.convert.dataset import from_dataset
from tests.sources.images.making import picture
from tests.sources.zarr.making import counting, weather, write, write_frames, zipped

pytestmark = pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning", "ignore:The data type"
)
VALUES = np.random.default_rng(0).integers(1, 99, (7, 5, 3))


def assert_as_xarray(ds, oracle):
    assert set(ds.variables) == set(oracle.variables) and set(ds.coords) == set(oracle.coords)
    assert ds.attrs == oracle.attrs
    for name, expected in oracle.variables.items():
        expected = expected.transpose("time", ..., missing_dims="ignore")
        assert ds[name].dims == tuple("sample" if d == "time" else d for d in expected.dims)
        assert ds[name].attrs == expected.attrs
        is_text = expected.dtype.kind in "OUT"
        np.testing.assert_array_equal(ds[name].values, expected.values, strict=not is_text)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.parametrize("decode_cf", [False, True])
def test_values_are_xarrays(tmp_path, version, consolidated, decode_cf):
    path = write(weather(), tmp_path / "w.zarr", zarr_format=version, consolidated=consolidated)
    oracle = xr.open_zarr(path, consolidated=consolidated, decode_cf=decode_cf)
    ds = lazyds.open(lazyds.Zarr(path, decode_cf=decode_cf))
    for name in ds.variables if not decode_cf else ():
        fills = (each[name].attrs.pop("_FillValue", None) for each in (ds, oracle))
        np.testing.assert_equal(*fills)
        # Older xarray stores booleans as marked bytes, and decodes those even when told not to.
        if ds[name].attrs.pop("dtype", None) == "bool":
            ds[name] = ds[name].astype(bool)
    assert_as_xarray(ds, oracle)


def sharded(**options):
    return {"serializer": codecs.ShardingCodec(**{"chunk_shape": (1, 2, 3)} | options)}


LAYOUTS = {
    "raw": {"compressors": None},
    "gzip-crc": {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
    "blosc": {"compressors": codecs.BloscCodec(shuffle="bitshuffle")},
    "big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "transposed": {"filters": codecs.TransposeCodec(order=(1, 2, 0))},
    "numcodecs": {
        "filters": {"name": "numcodecs.delta", "configuration": {"dtype": "i4"}},
        "compressors": {"name": "numcodecs.lzma", "configuration": {}},
    },
    "old-keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "shards": {"shards": (4, 4, 3)},
    "index-first": sharded(index_location="start", index_codecs=[codecs.BytesCodec()])
    | {"compressors": None},
    "big-index": sharded(index_codecs=[codecs.BytesCodec(endian="big")]) | {"compressors": None},
    "compressed-shards": sharded() | {"compressors": codecs.GzipCodec()},
    "nested-shards": sharded() | {"shards": (4, 4, 3), "compressors": None},
    "v2": {"zarr_format": 2},
    "v2-fortran": {"zarr_format": 2, "order": "F", "dtype": ">i4", "compressors": None},
    "v2-filters": {
        "zarr_format": 2,
        "filters": [numcodecs.Delta("i4", "i2")],
        "compressors": numcodecs.BZ2(),
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_axis_with_absent_chunks(tmp_path, layout):
    if layout in ("compressed-shards", "nested-shards"):
        pytest.importorskip("zarr", "3.1.6", reason="older ones cannot write or read these")
    options = {"dtype": "i4", "chunks": (2, 2, 3), "fill_value": 5} | LAYOUTS[layout]
    array = zarr.create_array(tmp_path / "a", shape=VALUES.shape, **options)
    array[2:, :4] = VALUES[2:, :4]
    for axis in range(3):
        ds = lazyds.open(lazyds.Zarr(tmp_path / "a", sample_dim=axis))
        expected = np.moveaxis(array[...], axis, 0).astype("i4")
        np.testing.assert_array_equal(ds.data.values, expected, strict=True)
        np.testing.assert_array_equal(lazyds.select(ds, [2, 0, 2]).data, expected[[2, 0, 2]])


@settings(max_examples=40)
@given(st.data())
def test_any_rows_of_any_grid(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    chunks = [data.draw(st.integers(1, size + 1)) for size in shape]
    shards = data.draw(st.sampled_from([None, [2 * each for each in chunks]]))
    axis = data.draw(st.integers(0, len(shape) - 1))
    rows = np.array(data.draw(st.lists(st.integers(0, shape[axis] - 1))), np.int64)
    values, path = np.arange(np.prod(shape)).reshape(shape), tmp_path_factory.mktemp("a")
    zarr.create_array(path, data=values, chunks=tuple(chunks), shards=shards and tuple(shards))
    column = from_dataset(lazyds.open(lazyds.Zarr(path, sample_dim=axis))).fields["data"].column
    np.testing.assert_array_equal(column.take(rows), np.moveaxis(values, axis, 0)[rows])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["?", "f2", "c8", "u8", "M8[s]", "m8[ms]", "U3", "S3", "T"])
def test_dtypes(tmp_path, version, dtype):
    values = np.arange(5).astype(dtype)
    array = zarr.create_array(
        tmp_path / "a", shape=(7,), dtype=values.dtype, chunks=(2,), zarr_format=version
    )
    array[:5] = values
    found, expected = lazyds.open(tmp_path / "a").data.values, array[...]
    if dtype[0] in "UST":
        expected = expected.astype("T")
    np.testing.assert_array_equal(found, expected, strict=True)


def test_each_field_of_a_structured_type_is_a_variable(tmp_path):
    values = np.array(
        [(n, n / 2, b"ab") for n in range(5)], [("n", ">i2"), ("v", "f4"), ("s", "S2")]
    )
    zarr.create_array(tmp_path / "a", data=values, chunks=(2,), zarr_format=2)
    ds = lazyds.open(tmp_path / "a")
    assert [ds[f"data.{n}"].values.tolist() for n in "nvs"] == [
        values["n"].tolist(),
        values["v"].tolist(),
        ["ab"] * 5,
    ]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("consolidated", [False, True])
def test_groups_and_keys(tmp_path, version, consolidated):
    root = zarr.create_group(tmp_path / "a", zarr_format=version)
    root.create_array("data/obs/x", data=VALUES, chunks=(2, 5, 3))
    root.create_array("data/y", data=np.arange(7))
    root.create_array("database/z", data=np.arange(7))
    root["data"].attrs["robot"] = "arm"
    if consolidated:
        zarr.consolidate_metadata(tmp_path / "a")

    def opened(**options):
        return lazyds.open(lazyds.Zarr(tmp_path / "a", **options))

    assert list(opened()) == ["data.obs.x", "data.y", "database.z"]
    assert opened().attrs == {"data.robot": "arm"}
    assert list(opened(group="/data")) == ["obs.x", "y"]
    # A fill value of 0 marks nothing as missing unless xarray wrote the store.
    np.testing.assert_array_equal(opened(group="data/y").data.values, np.arange(7), strict=True)
    chosen = opened(keys={"pixels": "data/obs/x"}, dims={"pixels": ("sample", "y", "c")})
    xr.testing.assert_equal(chosen, xr.Dataset({"pixels": (("sample", "y", "c"), VALUES)}))
    with pytest.raises(lazyds.SourceError, match=r"no group 'other'.*'data'"):
        opened(group="other")


def test_keys_keep_their_coordinates(tmp_path):
    path = write(weather(), tmp_path / "w.zarr")
    assert_as_xarray(lazyds.open(lazyds.Zarr(path, keys=["heat"])), xr.open_zarr(path)[["heat"]])


@pytest.mark.parametrize("kind", ["v2", "v3", "fixed"])
def test_encoded_images(tmp_path, kind):
    files = [picture(n, (8 + n, 9)) for n in range(7)]
    if kind == "fixed":
        zarr.create_group(tmp_path / "a").create_array("frames", data=np.array(files), chunks=(3,))
    else:
        write_frames(tmp_path / "a", files, int(kind[1]))
    source = lazyds.Zarr(tmp_path / "a", images=["frames"])
    ds = lazyds.open(source)
    for each in (
        ds,
        lazyds.materialize(source),
        lazyds.materialize(lazyds.select(ds, [0, 1, 2, 6])),
    ):
        last = bytes(lazyds.sample(each, -1)["frames"])
        assert last[: len(files[6])] == files[6] and not any(last[len(files[6]) :])
    with pytest.raises(lazyds.SourceError, match=r"'frames'.*not UTF-8.*images="):
        lazyds.open(tmp_path / "a").frames.values  # noqa: B018


@pytest.mark.parametrize(
    ("top", "compression"),
    [("", zipfile.ZIP_STORED), ("a.zarr/", zipfile.ZIP_DEFLATED), ("", zipfile.ZIP_BZIP2)],
)
def test_a_zip_is_its_folder(tmp_path, top, compression):
    counting(tmp_path / "a.zarr", shards=(8, 3))
    path = zipped(tmp_path / "a.zarr", tmp_path / "a.zip", top, compression)
    xr.testing.assert_identical(lazyds.open(path), lazyds.open(tmp_path / "a.zarr"))
    assert lazyds.materialize(path).encoding == lazyds.materialize(tmp_path / "a.zarr").encoding


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_that_zarr_wrote_to_twice(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        array = zarr.create_array(store, data=np.arange(6), chunks=(2,))
        array[3] = 30
    assert lazyds.open(tmp_path / "a.zip").data.values.tolist() == [0, 1, 2, 30, 4, 5]


@pytest.mark.parametrize("version", [2, 3])
def test_a_bare_path_opens_it_everywhere(tmp_path, capsys, version):
    path = write(weather(), tmp_path / "store", zarr_format=version)
    oracle = xr.open_zarr(path)
    assert_as_xarray(lazyds.open(path), oracle)
    assert_as_xarray(xr.open_dataset(path, engine="lazyds"), oracle)
    assert not main(["build", str(path), "--keys", "rain", "--option", "sample_dim=lat"])
    cached = lazyds.open(capsys.readouterr().out.strip().splitlines()[-1])
    np.testing.assert_array_equal(cached.rain, oracle.rain.transpose("lat", ...))


def test_a_damaged_cache_is_not_taken_for_anothers_store(tmp_path):
    counting(tmp_path / "a")
    cache = shutil.copytree(lazyds.materialize(tmp_path / "a").encoding["source"], tmp_path / "c")
    document = json.loads((cache / "zarr.json").read_text())
    document["attributes"]["lazyd$"] = document["attributes"].pop("lazyds")
    (cache / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(lazyds.CacheError):
        lazyds.open(cache)


def test_a_real_store(shared_data):
    path = shared_data / "zarr/v2_photo.zarr"
    expected = zarr.open_group(path, mode="r")["blosc"][...]
    assert expected.shape == (512, 512, 3) and (expected == 0).any()
    np.testing.assert_array_equal(lazyds.open(path).blosc.values, expected, strict=True)
    planes = lazyds.materialize(lazyds.Zarr(path, dims={"blosc": ("y", "x", "sample")}))
    assert planes.blosc.dims == ("sample", "y", "x")
    np.testing.assert_array_equal(planes.blosc.values, expected.transpose(2, 0, 1), strict=True)
