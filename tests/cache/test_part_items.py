"""Per-file caches under names, `prune` and `rm`, and under kills."""

import os
import shutil
import sys
import time

import numpy as np
import pytest

import lazyds
from lazyds.cli import main
from tests.cache.write.test_crashes import count_writes
from tests.making import run_python, where, write_h5


@pytest.fixture
def put(tmp_path):
    return lambda name, value: write_h5(tmp_path / f"{name}.h5", x=np.full(3, value))


def cached(path, **options):
    return lazyds.materialize(lazyds.HDF5(path), per_file=True, **options)


def values_of(ds):
    return lazyds.open(where(ds)).x.values[::3].tolist()


def listed(state=None):
    return sorted("+".join(e.sources) for e in lazyds.caches() if state in (None, e.state))


@pytest.mark.parametrize("name", [None, "weeks"])
def test_prune_takes_the_parts_of_changed_and_removed_files_only(tmp_path, put, name):
    put("a", 1), put("b", 2), put("c", 3)
    cached(tmp_path / "*.h5", name=name)
    put("b", 4), (tmp_path / "c.h5").unlink()
    cached(tmp_path / "*.h5", name=name)
    assert listed("superseded") == ["a.h5+b.h5+c.h5", "b.h5", "c.h5"]
    assert len({each.name for each in lazyds.caches()}) == 1
    # The older part is the current one again.
    put("b", 2)
    ds = cached(tmp_path / "*.h5", name=name)
    assert main(["prune"]) == 0
    assert listed() == listed("current") == ["a.h5", "a.h5+b.h5", "b.h5"]
    assert values_of(ds) == [1, 2]


def test_datasets_that_share_parts_do_not_take_them_from_each_other(put, cache_dir, capsys):
    a, b, c = put("a", 1), put("b", 2), put("c", 3)
    one, two = cached([a, b], name="one"), cached([a, c], name="two")
    cached([b], name="one")
    assert main(["prune"]) == 0 and values_of(two) == [1, 3] and not where(one).exists()
    (part,) = cache_dir.glob("c-*")
    assert main(["rm", str(part)]) != 0 and "is a part of" in capsys.readouterr().err
    other = cached([c, b])
    assert main(["rm", "two"]) == 0 and values_of(other) == [3, 2]
    assert main(["rm", str(where(other))]) == 0
    assert listed() == ["b.h5", "b.h5"]
    shutil.rmtree(next(cache_dir.glob("b-*")))
    assert [each.state for each in lazyds.caches()] == ["damaged"]


def test_a_part_is_as_new_as_its_manifest_and_goes_after_it(tmp_path, put, cache_dir):
    put("a", 1)
    cached(tmp_path / "*.h5")
    for path in cache_dir.rglob("*"):
        os.utime(path, (time.time() - 1e6,) * 2)
    put("b", 2)
    ds = cached(tmp_path / "*.h5")
    assert main(["prune", "--older-than", "1d"]) == 0 and values_of(ds) == [1, 2]
    total = sum(each.size for each in lazyds.caches())
    assert main(["prune", "--max-size", f"{total - 1}B"]) == 0
    assert listed() == ["a.h5", "b.h5"]


# Each child updates a copy of a per-file cache, and kills itself at its nth step.
KILLED_EVERYWHERE = """
    import itertools, os, shutil, signal, sys, dask, lazyds, zarr
    source, before, folder = sys.argv[1:]
    dask.config.set(scheduler="synchronous")
    for fatal in itertools.count():
        shutil.copytree(before, f"{folder}/{fatal}")
        if not (child := os.fork()):
            calls = itertools.count()
            def deadly(function):
                def call(*args):
                    if next(calls) == fatal:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return function(*args)
                return call
            os.replace, os.link = map(deadly, (os.replace, os.link))
            lazyds.materialize(source, cache_dir=f"{folder}/{fatal}", per_file=True, shard_bytes=16)
            os._exit(0)
        if not os.waitpid(child, 0)[1]:
            break
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="forks and POSIX signals")
def test_a_kill_at_any_point_leaves_nothing_wrong_and_the_next_run_resumes(
    tmp_path, put, cache_dir, monkeypatch
):
    put("a", 1), put("b", 2)
    cached(glob := str(tmp_path / "*.h5"), shard_bytes=16)
    # Hashing is killed in tests of its own.
    lazyds.materialize(put("b", 3), name="hashed")
    main(["rm", "hashed"])
    run_python(KILLED_EVERYWHERE, glob, cache_dir, tmp_path / "killed")
    resumed = set()
    for folder in (tmp_path / "killed").iterdir():
        for each in lazyds.caches(folder):
            if each.state in ("unfinished", "building"):
                with pytest.raises(lazyds.CacheError, match="no finished cache"):
                    lazyds.open(each.location)
            else:
                values = lazyds.open(each.location).x.values.tolist()
                known = ([1], [2], [3], [1, 2], [1, 3])
                assert values in [np.repeat(one, 3).tolist() for one in known]
        finished = sum(not path.name.endswith(".tmp") for path in folder.glob("*/2*/x/c.*")) - 4
        with monkeypatch.context() as patch:
            written = count_writes(patch)
            ds = cached(glob, cache_dir=folder, shard_bytes=16)
        assert len(written()) == 2 - finished
        resumed.add(finished)
        main(["prune", "--cache-dir", str(folder)])
        assert values_of(ds) == [1, 3] and len(lazyds.caches(folder)) == 3
    assert resumed == {0, 1, 2}
