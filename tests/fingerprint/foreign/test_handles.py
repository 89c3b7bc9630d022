"""A handle may show what its file no longer holds. That is never stored under the file's key."""

import os
import shutil
import subprocess
import sys

import pytest
import xarray as xr

import lazyds
from tests.fingerprint.foreign.making import weather, write
from tests.making import where

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="locks files")]


def pair(folder, engine):
    """Two files that differ in one value. They are in chunks, since HDF5 keeps those in memory."""
    encoding = {} if engine == "scipy" else {"u": {"chunksizes": (2, 3)}}
    return [write(folder / f"{n}.nc", engine, weather(n)[["u"]], encoding=encoding) for n in (1, 2)]


def middle(ds):
    return -lazyds.materialize(ds).u.values[5, 1]


@pytest.mark.parametrize(("engine", "chunks"), [("netcdf4", {}), ("scipy", {}), ("h5netcdf", None)])
def test_a_replaced_file(tmp_path, engine, chunks):
    path, newer = pair(tmp_path, engine)
    with xr.open_dataset(path, engine=engine, chunks=chunks) as old:
        os.replace(newer, path)
        with xr.open_dataset(path, engine=engine, chunks=chunks) as new:
            assert middle(new) == 2
        if chunks is None:
            assert middle(old) == 1
        else:
            with pytest.warns(lazyds.LazydsWarning, match=r"1\.nc holds now.*open it again"):
                assert middle(old) == 1
    with xr.open_dataset(path, engine=engine, chunks=chunks) as new:
        assert middle(new) == 2


def test_a_link_that_now_leads_elsewhere(tmp_path):
    first, second = pair(tmp_path, "scipy")
    (link := tmp_path / "latest.nc").symlink_to(first)
    with xr.open_dataset(link, engine="scipy", chunks={}) as old:
        link.unlink()
        link.symlink_to(second)
        with pytest.warns(lazyds.LazydsWarning, match="holds now"):
            assert middle(old) == 1


def test_a_new_handle_shares_what_hdf5_kept_of_an_overwritten_file(tmp_path):
    path, newer = pair(tmp_path, "netcdf4")
    with xr.open_dataset(path, chunks={}) as old:
        old.compute()
        shutil.copyfile(newer, path)
        with xr.open_dataset(path, chunks={}) as new:
            assert new.u.values[5, 1] == -1
            with pytest.warns(lazyds.LazydsWarning, match="Close every dataset"):
                lazyds.materialize(new)
    with xr.open_dataset(path, chunks={}) as new:
        assert middle(new) == 2


def test_a_hit_starts_no_process(tmp_path, monkeypatch):
    path, _ = pair(tmp_path, "scipy")
    first = lazyds.materialize(xr.open_dataset(path, chunks={}))
    monkeypatch.setattr(subprocess, "run", None)
    assert where(lazyds.materialize(xr.open_dataset(path, chunks={}))) == where(first)


def test_a_workers_handle(tmp_path):
    distributed = pytest.importorskip("distributed")
    path, newer = pair(tmp_path, "scipy")
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", **options) as client:
        ds = xr.open_dataset(path, engine="scipy", chunks={})
        first = lazyds.materialize(ds)
        assert where(lazyds.materialize(xr.open_dataset(path, engine="scipy", chunks={}))) == where(
            first
        )
        client.run(lambda ds, dask_worker: setattr(dask_worker, "kept", ds), ds)
        ds.compute()
        ds.close()
        os.replace(newer, path)
        with pytest.warns(lazyds.LazydsWarning, match="holds now"):
            lazyds.materialize(ds)
