"""Names, sizes, `rm` and the order of pruning."""

import json
import os

import pandas as pd
import pytest

import lazyds
from lazyds.cache.inventory import list_items, prune
from lazyds.cli import main
from lazyds.storage.lease import lease
from lazyds.storage.store import LocalStore
from tests.making import numbered, snapshot, where


@pytest.fixture
def parent(tmp_path):
    return lazyds.materialize(numbered(tmp_path / "a.h5", width=500))


@pytest.fixture
def root(cache_dir):
    return LocalStore(str(cache_dir))


def extended(ds, factor, **options):
    return lazyds.materialize(ds.assign(y=ds.id * factor), **options)


def states():
    return {each.location: (each.name, each.state) for each in lazyds.caches()}


def current():
    return {location for location, (_, state) in states().items() if state == "current"}


def places(*datasets):
    return {str(where(each)) for each in datasets}


def on_disk(folder):
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({each.st_ino: each.st_size for each in files}.values())


def test_the_newest_of_a_name_supersedes_the_others(parent, root):
    other = extended(parent, 9, name="other")
    edits = [extended(parent, factor, name="features") for factor in (1, 2, 3)]
    assert where(edits[0]).parent.name.startswith("features-")
    assert current() == places(parent, other, edits[2])
    assert where(extended(parent, 1, name="features")) == where(edits[0])
    assert {root.child(each.path).location for each in prune(root)} == places(*edits[1:])
    assert set(states()) == current() == places(parent, other, edits[0])


def test_a_name_is_no_part_of_the_key_and_a_cache_may_have_two(parent):
    first = extended(parent, 1)
    assert places(*(extended(parent, 1, name=name) for name in "pq")) == places(first)
    extended(parent, 2, name="q")
    assert states()[str(where(first))] == ("p", "current")
    extended(parent, 3, name="p")
    assert states()[str(where(first))][1] == "superseded"


def test_caches_without_a_given_name_supersede_nothing(parent):
    named = extended(parent, 3, name="a_derived")
    assert places(parent, named, extended(parent, 1), extended(parent, 2)) == current()


def test_a_name_falls_back_when_its_cache_is_deleted(parent, cache_dir):
    old, new = (extended(parent, factor, name="n") for factor in (1, 2))
    assert main(["rm", str(where(new))]) == 0
    assert current() == places(parent, old)
    assert main(["rm", "n"]) == 0 and not (cache_dir / "names").exists()


def test_a_named_hit_writes_nothing_and_needs_no_right_to(parent, cache_dir, monkeypatch):
    first = extended(parent, 1, name="n")
    before = snapshot(cache_dir)
    extended(parent, 1, name="n")
    assert snapshot(cache_dir) == before

    def refuse(*args):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(LocalStore, "writing", refuse)
    assert where(extended(parent, 1, name="other")) == where(first)


def test_names_stay_text(parent, cache_dir, capsys):
    names = ["../up", "a/b", "a_b", "A_b", "特征", "\x1b[2J", "*", "n" * 300]
    for factor, name in enumerate(names):
        assert where(extended(parent, factor, name=name)).parents[1] == cache_dir
    assert list(states().values())[1:] == [(name, "current") for name in names]
    assert main(["ls"]) == main(["rm", "*", "a/b"]) == 0 and "\x1b" not in capsys.readouterr().out
    assert len(lazyds.caches()) == len(names) - 1
    for name in ("", " ", 3):
        with pytest.raises(ValueError, match="name must be some text"):
            lazyds.materialize(parent, name=name)


def test_shared_bytes_count_once(parent, cache_dir, capsys):
    child = extended(parent, 2)
    first, second = lazyds.caches()
    assert (first.size, first.shared) == (on_disk(where(parent)), 0)
    assert second.size + second.shared == on_disk(where(child)) and second.shared > 200_000
    assert pd.DataFrame(lazyds.caches()).sources.tolist() == [("a.h5",)] * 2
    main(["ls", "--json"])
    rows = json.loads(capsys.readouterr().out)
    assert 0 <= on_disk(cache_dir) - sum(row["size"] for row in rows) < 200
    for names, freed in ((["a"], first.size - second.shared), (["a", "a_derived"], first.size)):
        main(["rm", *names, "--dry-run", "--json"])
        sizes = [row["size"] for row in json.loads(capsys.readouterr().out)]
        assert sum(sizes) == freed + second.size * (len(names) - 1)


def test_ls_folds_stages(parent, tmp_path, capsys):
    lazyds.materialize(numbered(tmp_path / "b.h5"))
    main(["ls"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[:-1]] == ["cache", "cache", "stages"]
    main(["ls", "--all"])
    assert len(capsys.readouterr().out.splitlines()) == int(lines[-1].split()[0]) + 1 > 4


def test_max_size_takes_derived_caches_before_their_parents(parent, root):
    child = extended(parent, 2)
    grandchild = extended(child, 3)
    order = [each for each in prune(root, max_size=0, dry_run=True) if each.kind == "cache"]
    assert [each.build for each in order] == [where(ds).name for ds in (grandchild, child, parent)]


def test_a_per_file_cache_is_listed_shared_and_pruned_as_one(tmp_path, root, capsys):
    paths = [numbered(tmp_path / f"{n}.h5", 10 + n).path for n in range(2)]
    joined = lazyds.materialize(lazyds.HDF5(paths), per_file=True)
    first, second = (extended(joined, factor) for factor in (2, 3))
    assert (where(first) / "x/c.0.0").samefile(where(second) / "x/c.0.0")
    assert second.drop_vars("y").equals(joined)
    main(["ls"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[:-1]] == [*["cache"] * 3, "parts", "stages"]
    order = [each.build for each in prune(root, max_size=0, dry_run=True) if each.kind == "cache"]
    assert order[:3] == [where(ds).name for ds in (first, second, joined)]


def test_max_size_counts_what_deleting_frees(parent, root):
    children = [extended(parent, factor) for factor in (2, 3)]
    for each in list_items(root):
        if each.kind != "cache":
            assert main(["rm", each.path]) == 0
    total = sum(each.size for each in list_items(root))
    assert prune(root, max_size=total) == []
    # Either child has 200 kB of shards, but to delete it frees only its own.
    limit = total - lazyds.caches()[1].size - 1
    assert sum(each.size for each in prune(root, max_size=limit)) >= total - limit
    assert current() == places(parent) and not any(where(each).exists() for each in children)


def test_rm_deletes_all_that_it_is_given_or_nothing(parent, cache_dir, tmp_path, capsys):
    child = extended(parent, 2, name="n")
    for wrong in ("nothing", str(tmp_path), str(cache_dir), str(where(child) / "x"), ""):
        assert main(["rm", "n", wrong]) == 1 and "nothing was deleted" in capsys.readouterr().err
    with lease(LocalStore(str(where(parent).parent)), "building"):
        assert main(["rm", "n", "a"]) == 1 and "being built" in capsys.readouterr().err
    assert current() == places(parent, child)
    (where(child) / "notes.txt").write_text("the user's")
    assert main(["rm", os.path.join(where(child).parent, "")]) == 0
    assert current() == places(parent) and os.listdir(where(child)) == ["notes.txt"]


def test_rm_does_not_bring_back_what_a_forced_build_replaced(parent):
    old, new = extended(parent, 2), extended(parent, 2, force=True)
    assert main(["rm", str(where(new))]) == 0
    assert where(extended(parent, 2)) not in (where(old), where(new))
