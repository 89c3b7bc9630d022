"""What stock xarray opened is known by its files."""

import datetime
import hashlib
import io
import json
import os
import shutil
import uuid
from unittest import mock

import dask
import dask.array as da
import fsspec
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import lazyds
from lazyds.cache.inventory import list_items
from lazyds.storage.store import LocalStore
from tests.fingerprint.foreign.making import PACKAGES, names_of, weather, write, write_grib
from tests.http_server import serve
from tests.making import run_python, where

pytestmark = pytest.mark.usefixtures("old_files")
each_engine = pytest.mark.parametrize("engine", PACKAGES)
with_and_without_dask = pytest.mark.parametrize("chunks", [{}, None], ids=["dask", "plain"])


def cached(path, edit=lambda ds: ds, **options):
    with xr.open_dataset(path, **options) as ds:
        found = lazyds.materialize(edit(ds))
        xr.testing.assert_equal(found.compute(), edit(ds).compute())
        return found


@each_engine
@with_and_without_dask
def test_a_second_call_is_a_hit_and_a_changed_file_a_miss(tmp_path, engine, chunks):
    path, options = write(tmp_path / "w.data", engine), {"engine": engine, "chunks": chunks}
    first = cached(path, **options)
    assert where(cached(path, **options)) == where(first)
    assert names_of(first) == ["w.data"] and where(first).parent.name.startswith("w_derived-")
    if engine != "zarr":
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        assert first.attrs["sources"][0]["checksum"] == f"sha256:{digest}"
    (tmp_path / "moved").mkdir()
    path = path.rename(tmp_path / "moved/w.data")
    assert where(cached(path, **options)) == where(first)
    assert cached(write(path, engine, weather(middle=7)), **options).t.values[5, 1] == 7


@pytest.mark.slow
@each_engine
@with_and_without_dask
def test_decoding_group_variable_and_indexing_all_count(tmp_path, engine, chunks):
    path, options = write(tmp_path / "w.data", engine), {"engine": engine, "chunks": chunks}
    edits = [
        lambda ds: ds.t,
        lambda ds: ds.u,
        lambda ds: ds.t[:6],
        lambda ds: ds.t[6:],
        lambda ds: ds.t[[1, 7, 8, 9, 10, 11]],
        lambda ds: ds.t[::-1],
        lambda ds: ds.t[:3].T,
        lambda ds: ds.t[:3],
    ]

    def bare(edit):
        """With nothing but its values to tell it from the others."""
        return lambda ds: xr.Dataset({"v": edit(ds).variable}).drop_attrs()

    found = [cached(path, bare(edit), **options) for edit in edits]
    found.append(cached(path, bare(edits[0]), mask_and_scale=False, **options))
    if engine != "scipy":
        for group in "ab":
            write(path, engine, weather(middle=ord(group)), group=group, mode="a")
        found += [cached(path, bare(edits[0]), group=group, **options) for group in "ab"]
    assert len(set(map(where, found))) == len(found)


OPEN_ALL = """
    import json, sys, xarray as xr, lazyds
    opened = [xr.open_dataset(f"{sys.argv[1]}/{engine}", engine=engine, chunks=chunks)
              for engine in sys.argv[2:] for chunks in ({}, None)]
    opened.append(xr.open_mfdataset(f"{sys.argv[1]}/*.nc"))
    opened += [ds - ds.mean() for ds in opened]
    print(json.dumps([lazyds.materialize(ds).encoding["source"] for ds in opened]))
"""


@pytest.mark.slow
def test_a_new_process_finds_the_same_caches(tmp_path, monkeypatch, capsys):
    engines = [*PACKAGES, "cfgrib"]
    for engine in PACKAGES:
        write(tmp_path / engine, engine)
    write_grib(tmp_path / "cfgrib", [1, 2])
    for day in (0, 12):
        write(tmp_path / f"{day}.nc", "netcdf4", weather(first_day=day))
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), *engines])
    exec(OPEN_ALL.replace("\n    ", "\n"), {})
    here = json.loads(capsys.readouterr().out)
    assert json.loads(run_python(OPEN_ALL, tmp_path, *engines)) == here


@pytest.mark.parametrize("inline_array", [False, True])
def test_many_files_are_all_named_and_each_counts(tmp_path, inline_array):
    def months():
        with xr.open_mfdataset(f"{tmp_path}/*.nc", inline_array=inline_array) as ds:
            return lazyds.materialize(ds.rename(time="sample"))

    for day in (0, 12, 24):
        write(tmp_path / f"m{day:02}.nc", "netcdf4", weather(first_day=day))
    assert where(first := months()) == where(months())
    assert names_of(first) == ["m00.nc", "m12.nc", "m24.nc"]
    write(tmp_path / "m12.nc", "netcdf4", weather(middle=9, first_day=12))
    assert months().t.values[17, 1] == 9


@with_and_without_dask
def test_grib_goes_the_same_way(tmp_path, chunks):
    path, options = write_grib(tmp_path / "a.grib", [1, 2]), {"indexpath": "", "chunks": chunks}

    def steps(year=2001):
        with mock.patch("cfgrib.dataset.datetime") as clock:
            clock.datetime.now.return_value = datetime.datetime(year, 1, 1)
            ds = xr.open_dataset(path, engine="cfgrib", **options)
        assert ds.attrs["history"].startswith(str(year))
        return lazyds.materialize(ds)

    assert where(first := steps()) == where(steps(2002)) and names_of(first) == ["a.grib"]
    write_grib(path, [1, 3])
    assert steps().t.values[:, 0, 0].tolist() == [1, 3]


@pytest.mark.parametrize("name", ["netcdf/netcdf3_tiny.nc", "netcdf/basin_mask.nc"])
def test_real_files(shared_data, name):
    pytest.importorskip("netCDF4")
    assert len({where(cached(shared_data / name, chunks={})) for _ in "ab"}) == 1


def test_attrs_and_encoding_establish_nothing(tmp_path):
    with xr.open_dataset(write(tmp_path / "w.nc", "scipy"), engine="scipy") as ds:
        lazyds.materialize(ds)
        ds.t[0, 0] = 50
        assert lazyds.materialize(ds).t.values[0, 0] == 50
        assert lazyds.materialize(ds.chunk()).t.values[0, 0] == 50
        ds.u.values[0, 0] = 60
        assert lazyds.materialize(ds).u.values[0, 0] == 60


def test_without_dask_the_key_is_that_of_the_values(tmp_path):
    with xr.open_dataset(write(tmp_path / "w.nc", "scipy"), engine="scipy") as ds:
        views = [lambda ds: ds, lambda ds: lazyds.concat([lazyds.select(ds, [3, 1]), ds])]
        ds = ds.rename(time="sample")
        lazy = [where(lazyds.materialize(view(ds))) for view in views * 2]
        assert lazy == [where(lazyds.materialize(view(ds.compute()))) for view in views * 2]


@pytest.fixture
def chunk_reads(monkeypatch):
    """The chunks that lazyds hashes, and those of `t` and `u` that zarr-python reads."""
    names, digest, get = [], hashlib.file_digest, zarr.storage.LocalStore.get

    def hashing(file, kind):
        names.append("/".join(file.name.split(os.sep)[-2:]))
        return digest(file, kind)

    def getting(self, key, *args, **kwargs):
        names.extend([key] if key[:2] in ("t/", "u/") and key[-1].isdigit() else [])
        return get(self, key, *args, **kwargs)

    monkeypatch.setattr(hashlib, "file_digest", hashing)
    monkeypatch.setattr(zarr.storage.LocalStore, "get", getting)
    return names


@with_and_without_dask
def test_only_needed_chunks_are_hashed_and_only_once(tmp_path, cache_dir, chunk_reads, chunks):
    path = write(tmp_path / "w.zarr", "zarr")

    def days(start, stop):
        chunk_reads.clear()
        return lazyds.materialize(xr.open_zarr(path, chunks=chunks).isel(time=slice(start, stop)))

    first = days(2, 6)
    assert set(chunk_reads) == {"t/1.0", "t/2.0", "u/1.0", "u/2.0"}
    zarr.open_array(path / "u")[11] = 1
    assert where(days(2, 6)) == where(first) and not chunk_reads
    zarr.open_array(path / "u")[5] = 1
    assert days(2, 6).u.values[3].tolist() == [1, 1, 1]
    (path / "u/1.0").unlink()
    assert np.isnan(days(2, 6).u.values[:2]).all()
    assert [each.kind for each in list_items(LocalStore(str(cache_dir)))].count("chunks") == 1


@pytest.mark.parametrize("shards", [None, (4, 6)])
@pytest.mark.parametrize(
    "index",
    [
        {"y": slice(1, None, 5)},
        {"y": slice(None, 2, -1), "x": -1},
        {"y": [7, 0], "x": [5]},
        {"y": xr.Variable("p", [0, 7]), "x": xr.Variable("p", [5, 0])},
    ],
)
def test_a_write_to_any_chosen_value_is_a_miss(tmp_path, shards, index):
    options = {"shape": (8, 6), "chunks": (2, 3), "dtype": "f8", "dimension_names": ["y", "x"]}
    array = zarr.open_group(tmp_path / "z").create_array("v", shards=shards, **options)

    def chosen():
        return xr.open_zarr(tmp_path / "z", consolidated=False, chunks=None).isel(index)

    places = xr.DataArray(np.arange(48).reshape(8, 6), dims=["y", "x"]).isel(index).values.ravel()
    for place in (places[0], places[-1]):
        for ds in (chosen(), chosen().chunk()):
            lazyds.materialize(ds)
        array[divmod(int(place), 6)] = 1
        for ds in (chosen(), chosen().chunk()):
            assert np.array_equal(lazyds.materialize(ds).v.values, chosen().v.values, True)


def test_stores_of_one_shape_keep_their_places_in_a_computation(tmp_path):
    a, b = (xr.open_zarr(write(tmp_path / str(n), "zarr", weather(n))) for n in (1, 4))
    assert [lazyds.materialize(ds).t.values[5, 1] for ds in (a - b, b - a)] == [-3, 3]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", ["dask", "zip", "memory", "memory://"])
def test_other_ways_to_a_zarr_array(tmp_path, kind):
    def opened(middle):
        path = write(tmp_path / "w.zarr", "zarr", weather(middle))
        if kind == "dask":
            return lambda: xr.Dataset({"u": (("y", "x"), da.from_zarr(path / "u"))})
        if kind == "zip":
            archive = shutil.make_archive(tmp_path / str(middle), "zip", path)
            return lambda: xr.open_zarr(zarr.storage.ZipStore(archive))
        store = zarr.storage.MemoryStore() if kind == "memory" else f"memory://{tmp_path.name}"
        write(store, "zarr", weather(middle))
        return lambda: xr.open_zarr(store)

    for middle in (1, 2):
        again = opened(middle)
        assert where(first := lazyds.materialize(again())) == where(lazyds.materialize(again()))
        assert first.u.values[5, 1] == -middle


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
@pytest.mark.parametrize(
    "opener", [lambda p: io.BytesIO(p.read_bytes()), lambda p: fsspec.open(p).open()]
)
def test_file_objects(tmp_path, engine, opener):
    for middle in (1, 2):
        path = write(tmp_path / f"{middle}.nc", engine, weather(middle))
        assert len({where(cached(opener(path), engine=engine, chunks={})) for _ in "ab"}) == 1


@pytest.mark.parametrize("engine", ["scipy", "zarr"])
def test_a_file_that_changes_during_the_build_publishes_nothing(tmp_path, cache_dir, engine):
    path = write(tmp_path / "w.data", engine)
    changed = write(tmp_path / "other", engine, weather(middle=9))
    pair = [str(each / "t/2.0" if engine == "zarr" else each) for each in (changed, path)]
    os.environ["COPY_ONCE"] = json.dumps(pair)

    def copy_once(block):
        if block.size and (names := os.environ.pop("COPY_ONCE", None)):
            with open(json.loads(names)[0], "rb") as new, open(json.loads(names)[1], "r+b") as old:
                old.write(new.read())
        return block

    with xr.open_dataset(path, engine=engine, chunks={"time": 2}) as ds:
        ds["t"] = ds.t.copy(data=ds.t.data.map_blocks(copy_once, meta=np.empty((0, 0))))
        with (
            dask.config.set(scheduler="sync"),
            pytest.raises(lazyds.SourceError, match=r"w\.data.* has changed"),
        ):
            lazyds.materialize(ds)
    assert not [*cache_dir.glob("w_derived*/*/*"), *cache_dir.glob("*/current.json")]


def test_an_hdf5_file_that_refers_to_another_is_never_a_stale_hit(tmp_path):
    pytest.importorskip("h5netcdf")
    with h5py.File(tmp_path / "all.h5", "w") as file:
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource(tmp_path / "part.h5", "v", (2,))
        file.create_virtual_dataset("v", layout)
    for value in (1, 2):
        with h5py.File(tmp_path / "part.h5", "w") as file:
            file["v"] = [value, value]
        options = {"engine": "h5netcdf", "phony_dims": "sort"}
        assert cached(tmp_path / "all.h5", **options).v.values[0] == value
        with pytest.warns(lazyds.LazydsWarning, match="refers to others"):
            assert cached(tmp_path / "all.h5", chunks={}, **options).v.values[0] == value


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zarr", "h5netcdf"])
@with_and_without_dask
def test_objects_count_by_their_etags(tmp_path, emulator, engine, chunks):
    options = {"endpoint_url": emulator, "key": "testing", "secret": "testing"}
    fs = pytest.importorskip("s3fs").S3FileSystem(**options)
    fs.mkdir(bucket := uuid.uuid4().hex)

    def upload(middle):
        path = write(tmp_path / "w.data", engine, weather(middle))
        for file in [path] if path.is_file() else filter(os.path.isfile, path.rglob("*")):
            fs.pipe_file(f"{bucket}/{file.relative_to(tmp_path).as_posix()}", file.read_bytes())

    def remote():
        url = f"s3://{bucket}/w.data"
        return cached(url, engine=engine, chunks=chunks, storage_options=options)

    upload(1)
    assert where(first := remote()) == where(remote()) and names_of(first) == ["w.data"]
    upload(2)
    assert remote().t.values[5, 1] == 2


def test_a_web_server_must_give_etags(tmp_path):
    pytest.importorskip("aiohttp")
    write(tmp_path / "w.zarr", "zarr")
    with serve(tmp_path) as server:

        def remote():
            return cached(server.url("w.zarr"), engine="zarr", chunks={})

        assert where(remote()) == where(remote())
        write(tmp_path / "w.zarr", "zarr", weather(3))
        assert remote().t.values[5, 1] == 3
        server.validators = ()
        with pytest.warns(lazyds.LazydsWarning, match="gives no ETag"):
            assert where(remote()) != where(remote())
