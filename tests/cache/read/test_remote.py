"""Caches on S3, and behind plain HTTP."""

import json
import logging
import shutil
import threading

import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.cli import main
from lazyds.convert.dataset import from_dataset
from lazyds.storage import retry
from lazyds.storage.remote import RemoteStore, open_store
from tests.http_server import Fault, serve
from tests.making import assert_ragged, flip_byte, numbered, ragged, shard_files, where
from tests.s3 import SECRET, on_both_servers


@on_both_servers
@pytest.mark.slow
def test_building_finding_and_pruning_on_s3(s3, tmp_path, cache_dir, caplog, capsys):
    fs, remote = s3
    caplog.set_level(logging.DEBUG, "lazyds")
    source, options = ragged(tmp_path / "r.h5"), remote["storage_options"]
    cached = lazyds.materialize(source, **remote)
    url = cached.encoding["source"]
    assert url.startswith("s3://") and cached.checksum == lazyds.materialize(source).checksum
    assert lazyds.materialize(source, **remote).encoding["source"] == url
    assert_ragged(lazyds.open(url, storage_options=options), range(20))
    assert_ragged(xr.open_zarr(url, storage_options=options), range(20))
    lazyds.verify(cached, storage_options=options)
    newer = lazyds.materialize(source, force=True, **remote)
    stored = [*fs.cat(remote["cache_dir"], recursive=True, on_error="omit").values()]
    local = [path.read_bytes() for path in cache_dir.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in each for each in stored + local)
    assert SECRET not in caplog.text + repr(cached) + repr(cached.encoding)
    flags = ["--cache-dir", remote["cache_dir"], "--storage-options", json.dumps(options)]
    assert main(["prune", "--json", *flags]) == 0
    assert [row["location"] for row in json.loads(capsys.readouterr().out)] == [url]
    assert not fs.find(url)
    assert_ragged(newer, range(20))
    fs.rm_file(newer.encoding["source"] + "/points/c.0.0")
    with pytest.raises(lazyds.CacheError, match=r"points/c\.0\.0.*missing"):
        newer.points.load()


@pytest.mark.slow
def test_a_per_file_cache_on_s3_grows_and_is_deleted_whole(s3, tmp_path):
    fs, remote = s3
    options, found = remote["storage_options"], []
    for week in (1, 2):
        np.save(tmp_path / f"week{week}.npy", [week])
        ds = lazyds.materialize(lazyds.NumPy(tmp_path / "*.npy"), per_file=True, name="w", **remote)
        found.append(fs.glob(f"{remote['cache_dir']}/week1-*/*/data/c*"))
    assert len(found[0]) == 1 and found[1] == found[0]
    flags = ["--cache-dir", remote["cache_dir"], "--storage-options", json.dumps(options)]
    assert main(["prune", *flags]) == 0
    assert lazyds.open(ds.encoding["source"], storage_options=options)["data"].values.tolist() == [
        1,
        2,
    ]
    assert main(["rm", "w", *flags]) == 0
    # A real server keeps the emptied cache folder itself as an object.
    assert all(path.endswith("/caches") for path in fs.find(remote["cache_dir"]))


@pytest.mark.slow
def test_a_stopped_build_on_s3_resumes(s3, tmp_path, monkeypatch, caplog):
    from lazyds.cache.write import build

    source = numbered(tmp_path / "a.h5")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(build, "metadata_files", lambda *args: 1 / 0)
        lazyds.materialize(source, **s3[1])
    caplog.set_level(logging.INFO, "lazyds")
    assert lazyds.materialize(source, **s3[1]).id.values.tolist() == list(range(100))
    assert "Resuming with 3 of 3 shards finished" in caplog.messages


@pytest.mark.slow
def test_both_adapters_read_s3_in_forked_workers(s3, tmp_path):
    torch, adapters = pytest.importorskip("torch"), pytest.importorskip("lazyds.torch")
    cached = lazyds.materialize(numbered(tmp_path / "a.h5", 40), **s3[1])
    items, stream = adapters.MapDataset(cached), adapters.StreamDataset(cached, 10, shuffle="block")
    assert items[3]["id"] == 3
    for dataset, batch_size in ((items, 10), (stream, None)):
        loader = torch.utils.data.DataLoader(dataset, batch_size, num_workers=2, timeout=100)
        assert sorted(int(n) for batch in loader for n in batch["x"][:, 0]) == list(range(40))


@pytest.fixture
def served(tmp_path, cache_dir):
    """A server, the URL of a cache of 16 MB in 8 shards, and that cache on the disk."""
    cached = lazyds.materialize(numbered(tmp_path / "a.h5", 4000, 1024, 100), shard_bytes="2MiB")
    with serve(cache_dir) as server:
        yield server, server.url(where(cached).relative_to(cache_dir).as_posix()), cached


def shard_requests(server):
    return [request for request in server.gets if "/x/c." in request.path]


def test_http_reads_are_merged_and_retried(served, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,) * len(retry.PAUSES))
    server, url, _ = served
    ds = lazyds.open(url)
    assert lazyds.select(ds, range(400)).x.values[:, 0].tolist() == list(range(400))
    assert len(shard_requests(server)) == 2
    server.fail(Fault(status=503), Fault(cut_after=10), Fault(hang_up=True))
    assert lazyds.select(ds, [3999, 7]).x.values[:, 0].tolist() == [3999, 7]
    server.ranges = False
    assert lazyds.select(ds, [2000]).x.values[0, 0] == 2000
    server.always = Fault(wrong_bytes=True)
    with pytest.raises(lazyds.CacheError, match="CRC32C"):
        ds.x.load()


def test_a_signed_url_reaches_the_server_and_no_message(served):
    server, url, _ = served
    ds = lazyds.open(f"{url}?token={SECRET}")
    assert ds.id.values[5] == 5 and server.gets[-1].query == f"token={SECRET}"
    server.always = Fault(status=403)
    with pytest.raises(lazyds.CacheError, match="403") as caught:
        ds.x.load()
    assert SECRET not in str(caught.value) + ds.encoding["source"]


@pytest.mark.parametrize(("world_size", "reorder"), [(1, False), (4, False), (1, True)])
@pytest.mark.slow
def test_the_block_shuffle_fetches_each_chunk_about_once(served, world_size, reorder):
    adapters = pytest.importorskip("lazyds.torch")
    server, url, _ = served
    # The ranks share out every window's chunks evenly, the last one's too.
    size = 4000 if world_size == 1 else 3968
    ds, seen = lazyds.select(lazyds.open(url), slice(size)), []
    if reorder:
        ds = lazyds.select(ds, np.random.default_rng(0).permutation(size))
    for rank in range(world_size):
        options = {"memory_budget": "14MB", "rank": rank, "world_size": world_size}
        for batch in adapters.StreamDataset(ds, 64, shuffle="block", **options):
            seen += batch["x"][:, 0].tolist()
    assert sorted(seen) == list(range(size))
    assert sum(request.length for request in shard_requests(server)) < 1.1 * size * 4096


@pytest.mark.slow
def test_the_shard_cache_keeps_to_its_limit_and_mends_itself(served, tmp_path):
    server, url, cached = served

    def copies():
        return list((tmp_path / "local").rglob("c.*"))

    def read(limit):
        server.requests.clear()
        ds = lazyds.open(url, shard_cache=limit, cache_dir=tmp_path / "local")
        assert ds.x.values[:, 0].tolist() == list(range(4000))
        return {request.path for request in shard_requests(server)}

    assert len(read("7MB")) == len(shard_files(cached, "x")) == 8
    assert len(copies()) == 3 and sum(path.stat().st_size for path in copies()) <= 7e6
    assert len(read("7MB")) == 5
    assert len(read("20MB")) == 5
    assert not read("20MB")
    flip_byte(copies()[0], 100)
    assert read("20MB")


@pytest.mark.slow
def test_a_derived_cache_on_s3_uploads_only_what_is_new(s3, tmp_path, monkeypatch):
    fs, remote = s3
    parent = lazyds.materialize(lazyds.HDF5(numbered(tmp_path / "a.h5").path, keys=["x"]), **remote)
    kind, uploaded = type(open_store(remote["cache_dir"])), []
    real = kind.writing
    monkeypatch.setattr(kind, "writing", lambda s, n: uploaded.append(n) or real(s, n))
    child = lazyds.materialize(parent.assign(y=parent.x * 3), name="n", **remote)
    assert sum(name.startswith("c.") for name in uploaded) == 1
    flags = "--cache-dir", remote["cache_dir"], "--storage-options"
    flags = *flags, json.dumps(remote["storage_options"])
    assert main(["rm", parent.encoding["source"], *flags]) == 0
    assert child.x.values[:, 0].tolist() == (child.y.values[:, 0] // 3).tolist() == list(range(100))
    assert main(["rm", "n", *flags]) == 0
    # A store that has real folders keeps the cache folder itself.
    assert all(path.endswith("/caches") for path in fs.find(remote["cache_dir"]))


def test_each_shard_comes_once_from_a_server_that_ignores_ranges(served, tmp_path, caplog):
    server, url, _ = served
    server.ranges = False
    ds, rows = lazyds.open(url), range(0, 1000, 37)
    assert [lazyds.select(ds, [row]).x.values[0, 0] for row in rows] == list(rows)
    # The answer to the one range that was asked for is not read.
    assert [bool(each.range) for each in shard_requests(server)] == [True, False, False]
    assert sum("ignores ranges" in message for message in caplog.messages) == 1
    assert lazyds.open(url).x[7, 0] == 7 and len(shard_requests(server)) == 3
    small = lazyds.open(url, shard_cache="1MB", cache_dir=tmp_path / "local")
    with pytest.raises(lazyds.CacheError, match=r"ignores ranges.*no room.*shard_cache"):
        lazyds.select(small, [0]).x.load()


def test_the_shard_cache_copies_several_shards_at_once(served, tmp_path, monkeypatch):
    server, url, _ = served
    together, read_ranges = threading.Barrier(4, timeout=10), RemoteStore.read_ranges

    def meeting(self, ranges):
        if ranges:
            together.wait()
        return read_ranges(self, ranges)

    ds = lazyds.open(url, shard_cache="20MB", cache_dir=tmp_path / "local")
    monkeypatch.setattr(RemoteStore, "read_ranges", meeting)
    rows = [0, 600, 1200, 1800]
    assert from_dataset(ds).fields["x"].column.take(np.array(rows))[:, 0].tolist() == rows
    assert len(shard_requests(server)) == 4


def test_an_outage_leaves_the_shard_cache_as_it_is(served, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", ())
    server, url, _ = served
    ds = lazyds.open(url, shard_cache="20MB", cache_dir=tmp_path / "local")
    assert ds.x[0, 0] == 0
    server.stop()
    with pytest.raises(lazyds.CacheError, match="Cannot reach"):
        ds.x[3999, 0].load()
    assert ds.x[1, 0] == 1


def test_403_for_a_missing_file_means_not_here(served, tmp_path):
    server, url, _ = served
    server.denies_missing = True
    assert lazyds.open(url.rpartition("/")[0]).id[5] == 5
    shutil.copy(tmp_path / "a.h5", server.folder / "no-suffix")
    assert lazyds.open(server.url("no-suffix")).id[5] == 5
    with pytest.raises(lazyds.SourceError, match=r"absent: .*403.*credentials"):
        lazyds.open(server.url("absent"))


def test_names_that_mean_something_in_a_url(cache_dir):
    ds = xr.Dataset(
        {name: ("sample", [n]) for n, name in enumerate(["a#b", "c?d", "e%20f", "é g"])}
    )
    path = where(lazyds.materialize(ds)).relative_to(cache_dir).as_posix()
    with serve(cache_dir) as server:
        xr.testing.assert_equal(lazyds.open(server.url(path)), ds)
        xr.testing.assert_equal(lazyds.open(lazyds.Zarr(server.url(path))), ds)


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.slow
def test_a_long_read_keeps_within_its_room_and_checks_each_chunk(served, redirected, monkeypatch):
    # A small variable would keep its chunks, and not read the damaged one.
    monkeypatch.setattr("lazyds.cache.read.ranges._SMALL_BYTES", 0)
    server, url, cached = served
    if redirected:
        for path in shard_files(cached, "x"):
            name = "/" + path.relative_to(server.folder).as_posix()
            shutil.copy(path, server.folder / path.name)
            server.redirects[name] = server.url(path.name)
    column = from_dataset(lazyds.open(url)).fields["x"].column.bounded(200_000)
    out = column.empty(4000)
    column.take_into(np.arange(4000), out)
    assert out[:, 0].tolist() == list(range(4000))
    sent = [each.length for each in server.gets if each.range and "c." in each.path]
    assert max(sent) < 200_000
    path = shard_files(cached, "x")[3]
    flip_byte(server.folder / path.name if redirected else path, 100)
    with pytest.raises(lazyds.CacheError, match="CRC32C"):
        column.take_into(np.arange(4000), out)
