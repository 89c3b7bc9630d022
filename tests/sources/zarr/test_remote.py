"""Stores on S3 and on a web server, both on loopback."""

import pytest
import xarray as xr

import lazyds
from lazyds.cache.write import tasks
from lazyds.storage import retry
from tests.http_server import Fault, serve
from tests.making import where
from tests.s3 import SECRET
from tests.sources.zarr.making import counting, weather, write, zipped

pytest.importorskip("aiohttp")


@pytest.mark.slow
def test_s3_is_read_in_place_and_known_by_etags(s3, tmp_path, monkeypatch):
    fs, remote = s3
    url, options = f"{remote['cache_dir']}/a", {"storage_options": remote["storage_options"]}
    group = counting(tmp_path / "a", rows=40)
    group.create_array("y", data=group["x"][:30, 0], chunks=(2,), shards=(8,)).resize((40,))
    fs.put(str(tmp_path / "a"), url, recursive=True)

    def cached():
        part = lazyds.select(lazyds.open(url, **options), [0, 1])
        return [lazyds.materialize(each, **options) for each in (url, part)]

    whole, part = cached()
    xr.testing.assert_equal(whole, lazyds.open(tmp_path / "a"))
    assert where(lazyds.materialize(lazyds.open(url, **options))) == where(whole)
    assert SECRET not in (where(whole) / "zarr.json").read_text()
    fs.pipe(f"{url}/x/c/3/0", fs.cat(f"{url}/x/c/3/0"))
    assert list(map(where, cached())) == [where(whole), where(part)]
    fs.pipe(f"{url}/x/c/3/0", fs.cat(f"{url}/x/c/4/0"))
    changed, same = cached()
    assert changed.x[6, 0] == 9 and where(same) == where(part)

    def changing(*args):
        fs.rm_file(f"{url}/x/c/0/0")
        return real(*args)

    real = tasks._confirmed
    monkeypatch.setattr(tasks, "_confirmed", changing)
    with pytest.raises(lazyds.SourceError, match=r"x/c/0/0 of 'x' in s3://.* has changed"):
        lazyds.materialize(url, force=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [False, True])
def test_a_web_server(tmp_path, monkeypatch, ranges):
    monkeypatch.setattr(retry, "PAUSES", (0.001,) * 3)
    ds = weather(8)[["rain"]]
    ds.rain.encoding["shards"] = (8, 3, 4)
    path = write(ds, tmp_path / "w.zarr", consolidated=True)
    expected = lazyds.open(path).compute()
    with serve(tmp_path) as server:
        server.ranges = ranges
        ds = lazyds.open(server.url("w.zarr") + "?token=hush")
        assert not any("rain" in request.path for request in server.requests)
        server.fail(Fault(status=503))
        xr.testing.assert_identical(ds.compute(), expected)
        assert {request.query for request in server.requests} == {"token=hush"}
        assert where(lazyds.materialize(ds)) == where(
            lazyds.materialize(lazyds.open(server.url("w.zarr")))
        )
        # Neither a refusal nor an outage may pass for an absent chunk.
        for status in (403, 500):
            server.always = Fault(status=status)
            with pytest.raises(lazyds.SourceError) as caught:
                ds.rain.compute()
            assert "hush" not in str(caught.value)


def test_a_remote_zip_is_downloaded(tmp_path):
    counting(tmp_path / "a")
    zipped(tmp_path / "a", tmp_path / "a.zip")
    with serve(tmp_path) as server:
        xr.testing.assert_identical(lazyds.open(server.url("a.zip")), lazyds.open(tmp_path / "a"))
