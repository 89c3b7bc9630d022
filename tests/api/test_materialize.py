import json
import logging
import os
import shutil
import stat
import sys

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import lazyds
from lazyds.storage.local import LocalFile
from lazyds.storage.store import LocalStore
from tests.making import numbered, run_python, snapshot, where, write_h5


@pytest.fixture
def source(tmp_path):
    return numbered(tmp_path / "data.h5")


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "lazyds")
    return caplog


def test_attrs_carry_checksums_and_keys(source, cache_dir):
    import hashlib

    cached = lazyds.materialize(source)
    content = open(source.path, "rb").read()  # noqa: SIM115
    attrs = zarr.open_group(where(cached), mode="r", use_consolidated=True).attrs
    assert attrs["data_keys"] == ["id", "label", "x"]
    checksum = "sha256:" + hashlib.sha256(content).hexdigest()
    assert attrs["sources"] == [{"name": "data.h5", "size": len(content), "checksum": checksum}]
    assert attrs["checksum"] == cached.attrs["checksum"]
    assert attrs["lazyds"]["format"] == 1
    assert where(cached).parent == cache_dir / f"data-{attrs['lazyds']['key']}"
    assert str(cache_dir.parent) not in (where(cached) / "zarr.json").read_text()
    plain = xr.open_zarr(where(cached), consolidated=False)
    xr.testing.assert_identical(plain, xr.open_zarr(where(cached)))


def test_a_hit_reads_no_source_and_writes_nothing(source, cache_dir, monkeypatch, log):
    first = lazyds.materialize(source)
    before = snapshot(cache_dir)
    monkeypatch.setattr(LocalFile, "open", lambda self: pytest.fail("the source was read"))
    monkeypatch.setattr(h5py, "File", lambda *a, **k: pytest.fail("the source was opened"))
    assert where(lazyds.materialize(source)) == where(first)
    assert snapshot(cache_dir) == before
    assert "Reusing" in log.messages[-1]


def test_the_opened_source_its_path_and_keys_in_any_order_share_a_cache(source):
    first = where(lazyds.materialize(source))
    assert where(lazyds.materialize(lazyds.open(source, chunks=7))) == first
    assert where(lazyds.materialize(source.path)) == first
    orders = (["x", "id"], ["id", "x"])
    assert len({where(lazyds.materialize(lazyds.HDF5(source.path, keys=k))) for k in orders}) == 1


def test_a_miss_says_why(source, log):
    def reason(*args, **options):
        return lazyds.materialize(*args, **options).attrs["lazyds"]["reason"]

    assert reason(source) == "no cache of it exists yet"
    assert reason(lazyds.HDF5(source.path, keys=["x"])) == "keys differ (was all, now ['x'])"
    assert reason(source, compression="zstd") == "option compression differs (was None, now zstd)"
    assert reason(source, force=True) == "it was forced"
    times = os.stat(source.path)
    with h5py.File(source.path, "r+") as file:
        file["id"][3] = -1
    os.utime(source.path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert os.stat(source.path).st_size == times.st_size
    assert reason(source) == "source changed"
    assert "Building data: source changed" in log.messages
    assert lazyds.materialize(source).id.values[3] == -1


@pytest.mark.slow
def test_a_moved_source_and_cache_are_a_hit_in_a_new_process(source, cache_dir, tmp_path):
    first = lazyds.materialize(source)
    moved = shutil.copytree(cache_dir, tmp_path / "elsewhere")
    renamed = shutil.copy(source.path, tmp_path / "renamed.h5")
    code = "import lazyds, sys; print(lazyds.materialize(sys.argv[1]).encoding['source'])"
    found = run_python(code, renamed, LAZYDS_CACHE=str(moved), PYTHONHASHSEED="7")
    assert found == str(moved / where(first).relative_to(cache_dir))


def test_a_build_opens_alone_when_copied(source, tmp_path):
    cached = lazyds.materialize(source)
    copy = shutil.copytree(where(cached), tmp_path / "copy.zarr")
    xr.testing.assert_identical(lazyds.open(copy), cached)
    xr.testing.assert_identical(lazyds.open(where(cached).parent), cached)


def test_a_dataset_whose_source_has_changed_is_refused(source):
    ds = lazyds.open(source)
    numbered(source.path, size=50)
    with pytest.raises(lazyds.SourceError, match="changed"):
        lazyds.materialize(ds)


def test_a_file_that_joins_a_glob_later_does_not_get_the_old_rows_cached(tmp_path):
    numbered(tmp_path / "a.h5", 10)
    source = lazyds.HDF5(tmp_path / "*.h5")
    ds = lazyds.open(source)
    numbered(tmp_path / "b.h5", 10)
    assert lazyds.materialize(ds).sizes["sample"] == 10
    assert lazyds.materialize(source).sizes["sample"] == 20


def test_a_reader_keeps_its_build_through_a_forced_rebuild(source):
    old = lazyds.materialize(source, shard_bytes=200)
    new = lazyds.materialize(source, shard_bytes=200, force=True)
    assert where(new) != where(old)
    assert where(lazyds.materialize(source, shard_bytes=200)) == where(new)
    assert new.attrs["checksum"] == old.attrs["checksum"]
    assert old.x.values[:, 0].tolist() == list(range(100))


def test_attrs_survive_exactly_and_stock_xarray_decodes_nothing(tmp_path):
    values = np.array([0, 1, -1], "i2")
    cf = {"_FillValue": np.int16(-1), "scale_factor": np.float32(0.1), "units": "days since 2000"}
    odd = {
        "nan": float("nan"),
        "raw": b"\xff",
        "array": np.eye(2, dtype="f4"),
        "pair": (1, {2: "b"}),
    }
    own = {"checksum": "the user's", "coordinates": "lat lon"}
    ds = xr.Dataset({"v": ("sample", values, cf | {"long_name": "x"})}, attrs=odd | own)
    cached = lazyds.materialize(ds)
    assert repr(sorted(cached.v.attrs.items())) == repr(sorted(ds.v.attrs.items()))
    assert [repr(cached.attrs[name]) for name in odd] == [repr(each) for each in odd.values()]
    assert cached.attrs["source_attrs"] == {"checksum": "the user's"}
    stock = xr.open_zarr(where(cached))
    np.testing.assert_array_equal(stock.v.values, values, strict=True)
    assert stock.v.attrs["long_name"] == "x"
    json.loads((where(cached) / "zarr.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
def test_files_honour_the_umask(source, cache_dir):
    old = os.umask(0o002)
    try:
        lazyds.materialize(source)
    finally:
        os.umask(old)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in cache_dir.rglob("*")}
    assert modes == {(True, 0o775), (False, 0o664)}


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
@pytest.mark.slow
def test_a_hit_works_in_a_read_only_folder_and_a_miss_is_explained(cache_dir):
    code = """
        import os, sys, tempfile, pathlib, shutil, h5py, lazyds
        folder = pathlib.Path(tempfile.mkdtemp())
        with h5py.File(folder / "a.h5", "w") as file:
            file["x"] = [1, 2, 3]
        os.environ["LAZYDS_CACHE"] = str(folder / "cache")
        lazyds.materialize(folder / "a.h5").x.values
        paths = [folder, *folder.rglob("*")]
        for path in paths:
            if path.name != "a.h5":
                path.chmod(0o555)
        root = os.geteuid() == 0
        try:
            if root:
                os.seteuid(65534)
            print(lazyds.materialize(folder / "a.h5").x.values)
            lazyds.materialize(folder / "a.h5", compression="zstd")
        except lazyds.CacheError as error:
            print(error)
        finally:
            if root:
                os.seteuid(0)
            for path in paths:
                path.chmod(0o755)
            shutil.rmtree(folder)
    """
    hit, miss = run_python(code).splitlines()
    assert hit == "[1 2 3]"
    assert "Cannot write to" in miss and "cache_dir=" in miss


def test_a_build_that_cannot_fit_is_refused_before_it_writes(tmp_path, cache_dir, monkeypatch):
    source = lazyds.HDF5(write_h5(tmp_path / "a.h5", x=np.zeros((4000, 1000), "u1")))
    monkeypatch.setattr(LocalStore, "free_bytes", lambda self: 2_000_000)
    with pytest.raises(lazyds.CacheError, match=r"needs about 4\.0\dMB.*only 2\.00MB"):
        lazyds.materialize(source, shard_bytes="1MB")
    assert not list(cache_dir.rglob("c.*"))
    assert lazyds.materialize(source, shard_bytes="1MB", compression="zstd").x.shape == (4000, 1000)


def test_a_newer_format_and_a_foreign_store_are_refused(source, tmp_path):
    path = where(lazyds.materialize(source)) / "zarr.json"
    document = json.loads(path.read_text())
    document["attributes"]["lazyds"] = {"format": 2}
    path.write_text(json.dumps(document))
    with pytest.raises(lazyds.CacheError, match=r"format 2.*Upgrade lazyds"):
        lazyds.open(path.parent)
    zarr.create_group(tmp_path / "other.zarr")
    with pytest.raises(lazyds.CacheError, match="not a lazyds cache"):
        lazyds.verify(tmp_path / "other.zarr")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"a/b": ("sample", [1])}, "Rename"),
        ({"v": ("sample", np.array([1, "a"], object))}, "not all text"),
        ({"v": ("sample", np.zeros(2, "i4,f4"))}, "no registered type"),
    ],
)
def test_what_zarr_cannot_hold_is_refused(variables, message, cache_dir):
    with pytest.raises(lazyds.DatasetError, match=message):
        lazyds.materialize(xr.Dataset(variables))
    assert not list(cache_dir.rglob("zarr.json"))


@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04 not ours"])
def test_a_bad_bare_path_is_named(tmp_path, content, cache_dir):
    path = tmp_path / "mystery.bin"
    if content is not None:
        path.write_bytes(content)
    cause = "does not exist" if content is None else "neither an HDF5 file nor a tar"
    cause = "damaged zip" if content and content.startswith(b"PK") else cause
    with pytest.raises(lazyds.LazydsError, match=f"mystery.bin.*{cause}"):
        lazyds.materialize(path)
    assert not list(cache_dir.rglob("zarr.json"))


def test_progress_suits_a_log_file_and_can_be_turned_off(source, capsys):
    lazyds.materialize(source, progress=True)
    shown = capsys.readouterr().err
    assert "Building data: 100%" in shown and "\r" not in shown
    lazyds.materialize(source, force=True)
    assert capsys.readouterr().err == ""
