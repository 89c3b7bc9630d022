"""Builds on a real cluster of worker processes."""

import os
import pickle

import dask
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.cache.write import tasks
from lazyds.cli import main
from tests.making import assert_ragged, numbered, ragged, where

distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(host="127.0.0.1", **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def ds(tmp_path):
    return lazyds.open(numbered(tmp_path / "a.h5", 1000), chunks=70)


def test_any_scheduler_gives_one_checksum_and_the_client_writes_no_shard(ds, client, monkeypatch):
    derived = xr.map_blocks(lambda block: block * 2, ds) - ds.mean("sample")
    checksums = set()
    for scheduler in ("synchronous", "threads"):
        with dask.config.set(scheduler=scheduler):
            checksums.add(lazyds.materialize(derived, shard_bytes=3000, force=True).checksum)
    monkeypatch.setattr(tasks, "write_shard", lambda *args: pytest.fail("the client wrote"))
    monkeypatch.setattr(tasks, "conform", lambda *args: pytest.fail("the client saw data"))
    cached = lazyds.materialize(derived, shard_bytes=3000, force=True)
    assert checksums == {cached.checksum}
    assert where(lazyds.materialize(derived, shard_bytes=3000)) == where(cached)


def test_a_worker_that_is_killed_costs_a_retry(ds, client, tmp_path):
    marker = str(tmp_path / "died")

    def die_once(block):
        if block.size > 1 and block[0] == 490 and not os.path.exists(marker):
            os.mkdir(marker)
            os.kill(os.getpid(), 9)
        return block

    derived = xr.Dataset({"id": ("sample", ds.id.data.map_blocks(die_once, dtype="i8"))})
    cached = lazyds.materialize(derived, shard_bytes=800)
    assert os.path.exists(marker)
    assert cached.id.values.tolist() == list(range(1000))


def test_a_result_that_the_cluster_holds_under_the_same_name_is_not_used(ds, client):
    held = xr.map_blocks(lambda b: b * 2, ds).persist()
    distributed.wait(held)
    cached = lazyds.materialize(xr.map_blocks(lambda b: b * 3, ds))
    assert cached.id.values[5] == 15
    with pytest.warns(lazyds.LazydsWarning, match="held by the cluster"):
        assert lazyds.materialize(held).id.values[5] == 10


def test_a_peer_to_peer_rechunk(ds, client):
    array = ds.x.data.rechunk((1000, 1), method="p2p")
    cached = lazyds.materialize(xr.Dataset({"x": (ds.x.dims, array)}))
    assert cached.x.values[:, 3].tolist() == list(range(1000))


def test_a_model_is_set_up_once_in_each_worker(ds, client, tmp_path):
    folder = str(tmp_path / "setups")
    os.mkdir(folder)

    def setup():
        import tempfile

        tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=folder)
        return 2

    new = lazyds.map_batches(lambda b, k: {"y": b["id"] * k}, ds, setup=setup, batch_size=50)
    assert lazyds.materialize(new).y.values.tolist() == list(range(0, 2000, 2))
    pids = [name.split("-")[0] for name in os.listdir(folder)]
    assert len(pids) == len(set(pids)) and str(os.getpid()) not in pids


def test_the_build_command_takes_a_scheduler(cluster, tmp_path, capsys, monkeypatch):
    path = ragged(tmp_path / "r.h5").path
    monkeypatch.setattr(tasks, "write_shard", lambda *args: pytest.fail("the client wrote"))
    assert main(["build", path, "--kind", "records", "--scheduler", cluster.scheduler_address]) == 0
    assert_ragged(lazyds.open(capsys.readouterr().out.strip()), range(20))


def test_the_graph_grows_with_shards_and_no_task_carries_the_index(tmp_path, monkeypatch):
    ds = lazyds.open(numbered(tmp_path / "big.h5", 400_000, width=1))[["id"]]
    view = lazyds.select(ds, np.random.default_rng(0).permutation(400_000))
    sizes, real = [], tasks.run

    def measuring(label, calls, graph=None):
        calls = list(calls)
        sizes.extend(len(pickle.dumps(call)) for call in calls)
        return real(label, calls, graph)

    monkeypatch.setattr(tasks, "run", measuring)
    lazyds.materialize(view, shard_bytes=320_000)
    assert len(sizes) == 10
    assert max(sizes) < 400_000 * 8 / 9
