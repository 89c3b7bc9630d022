"""Real kills, a real limit on writes, and real races."""

import json
import signal
import sys

import pytest
import xarray as xr

import lazyds
from lazyds.cli import main
from lazyds.storage.store import LocalStore
from tests.making import flip_byte, numbered, run_python, start_python, where

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="forks and POSIX signals")

# Each child kills itself at its nth call that makes something durable or visible.
KILLED_EVERYWHERE = """
    import itertools, os, signal, sys, dask, lazyds, zarr
    source, folder = sys.argv[1:]
    dask.config.set(scheduler="synchronous")
    for fatal in itertools.count():
        if not (child := os.fork()):
            calls = itertools.count()
            def deadly(function):
                def call(*args):
                    if next(calls) == fatal:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return function(*args)
                return call
            os.replace, os.link, os.fsync = map(deadly, (os.replace, os.link, os.fsync))
            lazyds.materialize(source, cache_dir=f"{folder}/{fatal}", shard_bytes=800)
            os._exit(0)
        if not os.waitpid(child, 0)[1]:
            break
"""


def count_writes(monkeypatch):
    written, real = [], LocalStore.writing
    monkeypatch.setattr(LocalStore, "writing", lambda s, n: written.append(n) or real(s, n))
    return lambda: [name for name in written if name.startswith("c.")]


@pytest.mark.slow
def test_a_kill_at_any_point_leaves_nothing_wrong_and_the_next_run_resumes(tmp_path, monkeypatch):
    source = numbered(tmp_path / "a.h5")
    clean = lazyds.materialize(source, shard_bytes=800)
    total = len(list(where(clean).glob("*/c.*")))
    run_python(KILLED_EVERYWHERE, source.path, tmp_path / "killed")
    folders, finished_counts = list((tmp_path / "killed").iterdir()), set()
    assert len(folders) > 20
    for folder in folders:
        for build in folder.glob("a-*/2*"):
            if (build / "zarr.json").exists():
                lazyds.verify(build)
            else:
                with pytest.raises(lazyds.CacheError, match="no finished cache"):
                    lazyds.open(build)
                with pytest.raises(Exception, match=r"(?i)group|exist"):
                    xr.open_zarr(build)
        finished = sum(not path.name.endswith(".tmp") for path in folder.glob("a-*/*/*/c.*"))
        finished_counts.add(finished)
        with monkeypatch.context() as patch:
            written = count_writes(patch)
            cached = lazyds.materialize(source, cache_dir=folder, shard_bytes=800)
        assert len(written()) == total - finished
        assert cached.attrs["checksum"] == clean.attrs["checksum"]
        lazyds.verify(cached)
        assert len(list(folder.glob("a-*/2*"))) == 1
    assert finished_counts == set(range(total + 1))


@pytest.mark.slow
def test_a_full_disk_is_explained_and_sound_shards_are_kept(tmp_path, cache_dir, monkeypatch):
    source = lazyds.HDF5(numbered(tmp_path / "a.h5").path, keys=["x"])
    code = """
        import glob, os, resource, signal, sys, dask, lazyds
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        dask.config.set(scheduler="synchronous")
        def replace(old, new, real=os.replace):
            real(old, new)
            if len(glob.glob(os.path.dirname(new) + "/c.*")) == 3:
                resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
        os.replace = replace
        try:
            lazyds.materialize(lazyds.HDF5(sys.argv[1], keys=["x"]), shard_bytes=160)
        except lazyds.CacheError as error:
            print(error)
    """
    assert "Free some space" in run_python(code, source.path)
    assert not list(cache_dir.rglob("zarr.json"))
    finished = list(cache_dir.glob("a-*/*/x/*"))
    assert len(finished) == 3
    flip_byte(finished[0], 5)
    written = count_writes(monkeypatch)
    lazyds.verify(lazyds.materialize(source, shard_bytes=160))
    assert len(written()) == 10 - 2


RACERS = """
    import contextlib, fcntl, multiprocessing, sys, lazyds, lazyds.storage.stages as stages
    from lazyds.cache.write import build
    def broken(*args):
        raise OSError(37, "No locks available")
    fcntl.flock = fcntl.lockf = broken
    if sys.argv[2] == "no leases":
        stages.lease = lambda *args: contextlib.nullcontext()
    context = multiprocessing.get_context("fork")
    barrier, real = context.Barrier(6), build.new_build_id
    def say(line):
        sys.stdout.write(line + "\\n")
        sys.stdout.flush()
    build.new_build_id = lambda: say("built") or real()
    def race():
        barrier.wait()
        cached = lazyds.materialize(sys.argv[1], shard_bytes=4000)
        assert cached.id.values.tolist() == list(range(1000))
        say(cached.encoding["source"])
    racers = [context.Process(target=race) for _ in range(6)]
    [racer.start() for racer in racers]
    [racer.join() for racer in racers]
    sys.exit(any(racer.exitcode for racer in racers))
"""


@pytest.mark.parametrize("leases", ["leases", "no leases"])
@pytest.mark.slow
def test_racing_builders_get_one_cache(tmp_path, cache_dir, leases):
    source = numbered(tmp_path / "a.h5", 1000)
    lines = run_python(RACERS, source.path, leases).splitlines()
    places = [line for line in lines if line != "built"]
    assert len(places) == 6 and len(set(places)) == 1
    assert lines.count("built") == 1 if leases == "leases" else lines.count("built") > 1
    lazyds.verify(places[0])
    (entry,) = cache_dir.glob("a-*")
    assert len([path for path in entry.iterdir() if not path.name.startswith(".")]) == 2


STALLED = """
    import sys, time, lazyds
    def stall(block):
        if block.size and block[0] >= 50:
            print("stalled", flush=True)
            time.sleep(200)
        return block
    ds = lazyds.open(sys.argv[1], chunks=50)[["id"]]
    ds["id"] = ds.id.copy(data=ds.id.data.map_blocks(stall, dtype="i8"))
    lazyds.materialize(ds, shard_bytes=400, version=sys.argv[2])
"""


@pytest.mark.slow
def test_prune_takes_only_what_is_ours_and_not_live(tmp_path, cache_dir, capsys):
    def run(*args):
        assert main([*args, "--json"]) == 0
        return [row for row in json.loads(capsys.readouterr().out) if row["kind"] == "cache"]

    source = numbered(tmp_path / "a.h5")
    old, new = lazyds.materialize(source), lazyds.materialize(source, force=True)
    theirs = [cache_dir / "notes.txt", cache_dir / f"mine-{'0' * 32}/x", where(old) / "notes.txt"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's")
    dead, live = (start_python(STALLED, source.path, name) for name in ("dead", "live"))
    try:
        assert [each.stdout.readline() for each in (dead, live)] == ["stalled\n"] * 2
        dead.send_signal(signal.SIGKILL)
        dead.communicate()
        states = sorted(row["state"] for row in run("ls"))
        assert states == ["building", "current", "superseded", "unfinished"]
        assert sorted(row["state"] for row in run("prune", "-n")) == ["superseded", "unfinished"]
        lazyds.verify(old)
        assert len(run("prune", "--older-than", "1d")) == 2
        lazyds.verify(new)
        run("prune", "--max-size", "0")
        assert [row["state"] for row in run("ls") if row["name"] != "a"] == ["building"]
        assert not where(new).exists()
        assert all(path.read_text() == "the user's" for path in theirs)
    finally:
        live.kill()
        live.communicate()
