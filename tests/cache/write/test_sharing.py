"""Derived caches take unchanged variables from their parents, and from one another."""

import errno
import os
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.cache.write.tasks import BuildGraph
from lazyds.cli import main
from lazyds.fingerprint.folders import listing_digest
from lazyds.storage.store import LocalStore
from tests.cache.write.test_crashes import count_writes
from tests.making import (
    assert_ragged,
    flip_byte,
    numbered,
    ragged,
    run_python,
    shard_files,
    where,
    write_h5,
)

SMALL = {"shard_bytes": 400}


@pytest.fixture
def source(tmp_path):
    return numbered(tmp_path / "a.h5")


@pytest.fixture
def parent(source):
    return lazyds.materialize(source, **SMALL)


def extended(ds, factor=2, **options):
    return lazyds.materialize(ds.assign(y=ds.id * factor), **SMALL | options)


def inodes(cached, name):
    return [path.stat().st_ino for path in shard_files(cached, name)]


def assert_right(child, factor=2):
    assert child.x.values[:, 0].tolist() == child.id.values.tolist() == list(range(100))
    assert child.y.values.tolist() == list(range(0, 100 * factor, factor))


def test_only_the_new_variable_is_written_and_the_result_is_the_same(parent, tmp_path, monkeypatch):
    apart = extended(parent, cache_dir=tmp_path / "apart")
    assert set(inodes(apart, "x")).isdisjoint(inodes(parent, "x"))
    written = count_writes(monkeypatch)
    child = extended(parent)
    assert len(written()) == len(shard_files(child, "y"))
    assert len(inodes(child, "x")) == 4 and inodes(child, "x") == inodes(parent, "x")
    assert child.checksum == apart.checksum


def test_variables_that_swap_names_keep_their_own_values(parent):
    child = lazyds.materialize(parent.rename(id="label", label="id"), **SMALL)
    assert inodes(child, "label") == inodes(parent, "id")
    assert child.label.values.tolist() == list(range(100)) and child.id.max() == 4


@pytest.mark.parametrize(
    "edit",
    [
        lambda ds: ds.isel(sample=slice(None, None, -1)),
        lambda ds: lazyds.select(ds, np.roll(np.arange(100), 1)),
        lambda ds: ds.assign(x=ds.x + 1),
        lambda ds: ds.assign(x=ds.x.copy(data=np.ones((100, 4), "f4"))),
    ],
)
def test_other_values_of_the_same_shape_are_not_shared(parent, edit):
    extended(parent)
    child = lazyds.materialize(edit(parent), **SMALL)
    np.testing.assert_array_equal(child.x, edit(parent.compute()).x)


def test_data_that_was_edited_in_memory_is_not_shared(parent):
    extended(parent.load())
    parent.x.values[3] = -1
    assert extended(parent).x.values[3, 0] == -1


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_ragged_text_and_scalars_are_shared(tmp_path, compression):
    ds = lazyds.open(ragged(tmp_path / "r.h5"))
    ds = ds.assign(text=("sample", [str(n) * 900 for n in range(20)]), scalar=1.5)
    parent = lazyds.materialize(ds, compression=compression)
    child = lazyds.materialize(parent.assign(y=parent.id + 1), compression=compression)
    alone = {path.parent.name for path in where(child).glob("*/c*") if path.stat().st_nlink == 1}
    assert alone == {"y"}
    assert_ragged(child, range(20))
    assert child.text.values[19] == "19" * 900 and child.scalar == 1.5
    lazyds.verify(child)


def test_another_layout_is_written_and_the_log_says_so(parent, caplog):
    caplog.set_level("INFO", "lazyds")
    assert_right(extended(parent, compression="zstd"))
    assert "Writing id, label, x again: to share shards takes the same" in caplog.text


def test_edits_of_an_opened_source_share_with_its_cache_and_each_other(source):
    first, second = (extended(lazyds.open(source), factor) for factor in (2, 3))
    assert inodes(first, "x") == inodes(second, "x")
    assert inodes(extended(lazyds.open(source), 3, force=True), "x") != inodes(first, "x")
    with h5py.File(source.path, "r+") as file:
        file["x"][0] = -1
    cached = lazyds.materialize(source, **SMALL)
    third = extended(lazyds.open(source))
    assert inodes(third, "x") == inodes(cached, "x") and third.x.values[0, 0] == -1


def test_a_zarr_store_whose_chunk_changed_is_read_again(tmp_path):
    zarr = pytest.importorskip("zarr")
    group = zarr.create_group(tmp_path / "s.zarr")
    for name in ("id", "x"):
        group.create_array(name, data=np.arange(100), chunks=(10,), dimension_names=["sample"])
    first, second = (extended(lazyds.open(tmp_path / "s.zarr"), factor) for factor in (2, 3))
    assert inodes(first, "x") == inodes(second, "x")
    group["x"][5] = -1
    third = extended(lazyds.open(tmp_path / "s.zarr"), 4)
    assert third.x.values[5] == -1 and inodes(third, "id") == inodes(first, "id")


def test_a_cache_of_the_first_release_is_shared(cache_dir):
    entries = sorted((Path(__file__).parents[2] / "format-1").rglob("current.json"))
    assert entries
    for entry in entries:
        old = lazyds.open(shutil.copytree(entry.parent, cache_dir / entry.parent.name))
        options = old.attrs["lazyds"]["parts"]["options"]
        same = {name: options.get(name) for name in ("compression", "shard_bytes")}
        child = lazyds.materialize(old.assign(added=1), **same)
        assert any(path.stat().st_nlink > 1 for path in where(child).glob("*/c*"))
        assert child.drop_vars("added").equals(old)


def test_a_child_outlives_its_parent_even_under_a_reader(parent):
    child = extended(parent)
    assert lazyds.select(child, [7, 2]).x.values[:, 0].tolist() == [7, 2]
    assert main(["rm", str(where(parent))]) == 0 and not where(parent).exists()
    for each in (child, lazyds.open(where(child)), xr.open_zarr(where(child))):
        assert_right(each)
    lazyds.verify(child)


def test_a_link_is_no_change_to_those_who_read_the_parent_as_files(parent, tmp_path, monkeypatch):
    path, elsewhere = parent.encoding["source"], tmp_path / "elsewhere"
    store = lazyds.open(lazyds.Zarr(path))
    lazyds.materialize(store, cache_dir=elsewhere)
    listed, write = listing_digest(path), BuildGraph.write

    def link_meanwhile(*args):
        monkeypatch.setattr(BuildGraph, "write", write)
        extended(parent)
        return write(*args)

    monkeypatch.setattr(BuildGraph, "write", link_meanwhile)
    lazyds.materialize(xr.open_zarr(path), cache_dir=elsewhere)
    assert shard_files(parent, "x")[0].stat().st_nlink == 2
    assert store.x.equals(parent.x) and listing_digest(path) == listed
    flip_byte(shard_files(parent, "x")[0], 0)
    assert listing_digest(path) != listed


def test_a_file_system_without_hard_links_gets_copies(parent, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    child = extended(parent)
    assert set(inodes(child, "x")).isdisjoint(inodes(parent, "x"))
    assert_right(child)


DAMAGE = {
    "flipped": lambda files: flip_byte(files[1], 9),
    "cut": lambda files: os.truncate(files[1], 100),
    "misplaced": lambda files: shutil.copyfile(files[2], files[1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_parent_gives_no_child(parent, source, damage):
    # Reads that have checked a chunk once do not check it again.
    lazyds.select(parent, np.arange(100)[::-1]).x.load()
    DAMAGE[damage](shard_files(parent, "x"))
    for _ in range(2):
        with (
            pytest.warns(lazyds.LazydsWarning, match=r"c\.1\.0 is damaged"),
            pytest.raises(lazyds.CacheError, match=r"a-\w+.*c\.1\.0 cannot be read"),
        ):
            extended(parent)
    assert {each.name: each.state for each in lazyds.caches()}["a_derived"] == "unfinished"
    assert_right(extended(lazyds.materialize(source, force=True, **SMALL)))


@pytest.mark.parametrize("edit", [lambda ds: ds, lambda ds: ds * 2])
@pytest.mark.parametrize("parts", [1, 2])
def test_damage_after_a_read_does_not_pass_into_rows_that_are_written(parent, edit, parts):
    view = edit(lazyds.select(lazyds.concat([parent] * parts), np.arange(0, 100 * parts, 2)))
    view.compute()
    with shard_files(parent, "x")[0].open("r+b") as file:
        file.seek(34)
        file.write(b"\xff")
    with pytest.raises(lazyds.CacheError, match="CRC32C"):
        lazyds.materialize(view)


def test_damage_in_a_cache_that_is_not_read_costs_one_shard(source):
    first = extended(lazyds.open(source))
    flip_byte(shard_files(first, "x")[1], 9)
    with pytest.warns(lazyds.LazydsWarning, match=r"c\.1\.0 is damaged"):
        second = extended(lazyds.open(source), 3)
    assert len({*inodes(first, "x")} & {*inodes(second, "x")}) == 3
    assert_right(second, 3)


def test_a_parent_that_is_deleted_during_the_build_gives_an_error(parent, monkeypatch):
    real = LocalStore.link

    def link(*args):
        shutil.rmtree(where(parent), ignore_errors=True)
        real(*args)

    monkeypatch.setattr(LocalStore, "link", link)
    with pytest.raises(lazyds.CacheError, match="it is missing"):
        extended(parent)
    assert "current" not in [each.state for each in lazyds.caches()]


# Each child kills itself at its nth call that makes something durable or visible.
KILLED_EVERYWHERE = """
    import itertools, os, shutil, signal, sys, dask, lazyds, zarr
    source, folder = sys.argv[1:]
    dask.config.set(scheduler="synchronous")
    # So that each child need not import what a build does.
    warm = lazyds.open(source)
    lazyds.materialize(warm.assign(y=warm.id * 2), cache_dir=f"{folder}-warm")
    for fatal in itertools.count():
        here = shutil.copytree(os.environ["LAZYDS_CACHE"], f"{folder}/{fatal}")
        if not (child := os.fork()):
            parent = lazyds.materialize(source, cache_dir=here, shard_bytes=400)
            calls = itertools.count()
            def deadly(function):
                def call(*args):
                    if next(calls) == fatal:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return function(*args)
                return call
            os.replace, os.link = map(deadly, (os.replace, os.link))
            ds = parent.assign(y=parent.id * 2)
            lazyds.materialize(ds, cache_dir=here, shard_bytes=400, name="child")
            os._exit(0)
        if not os.waitpid(child, 0)[1]:
            break
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="forks and POSIX signals")
def test_a_kill_at_any_point_of_a_linking_build(tmp_path, monkeypatch):
    ids = np.arange(100)
    source = write_h5(tmp_path / "a.h5", id=ids, x=np.repeat(ids[:, None], 4, 1).astype("f4"))
    lazyds.materialize(source, **SMALL)
    run_python(KILLED_EVERYWHERE, source, tmp_path / "killed")
    clean, finished_counts = extended(lazyds.materialize(source, **SMALL)), set()
    assert_right(clean)
    for folder in (tmp_path / "killed").iterdir():
        for build in folder.glob("child-*/2*"):
            if (build / "zarr.json").exists():
                lazyds.verify(build)
            else:
                with pytest.raises(lazyds.CacheError, match="no finished cache"):
                    lazyds.open(build)
        finished = sum(not path.name.endswith(".tmp") for path in folder.glob("child-*/*/*/c.*"))
        finished_counts.add(finished)
        parent = lazyds.materialize(source, cache_dir=folder, **SMALL)
        with monkeypatch.context() as patch:
            written, linked, real = count_writes(patch), [], LocalStore.link
            patch.setattr(LocalStore, "link", lambda *a, r=real, n=linked: n.append(a) or r(*a))
            child = extended(parent, cache_dir=folder, name="child")
        assert len(written()) + len(linked) == 8 - finished and len(written()) <= 2
        assert inodes(child, "x") == inodes(parent, "x")
        assert child.checksum == clean.checksum
        assert [each.state for each in lazyds.caches(folder)] == ["current"] * 2
    assert finished_counts == set(range(9))
