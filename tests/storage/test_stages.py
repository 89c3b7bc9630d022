import contextlib
import errno
import os
import time

import pytest

from lazyds.errors import CacheError
from lazyds.storage import stages
from lazyds.storage.stages import recall, remembered, staged
from tests.fetch.parts import DATA, OTHER, killed, rewrite, snapshot, together, wait_for


def index(root, pause=0.0, key=1):
    def build(draft):
        with (root / "builds").open("a") as log:
            log.write("x")
        (draft / "a.npy").write_bytes(DATA)
        time.sleep(pause)
        (draft / "more").mkdir(parents=True)
        (draft / "more" / "b.npy").write_bytes(OTHER)

    return staged(root, "index", "../train set.tar", key, build)


def whole(folder):
    return [(folder / name).read_bytes() for name in ("a.npy", "more/b.npy")] == [DATA, OTHER]


def builds(root):
    return len((root / "builds").read_text())


def test_a_stage_is_built_once_for_each_key(tmp_path, hashed):
    folder = index(tmp_path)
    assert folder.parents[2] == tmp_path / "stages" / "index"
    assert folder.parents[1].name.startswith("train_set.tar-")
    before, _ = snapshot(tmp_path), hashed.clear()
    assert (index(tmp_path), snapshot(tmp_path), hashed) == (folder, before, [])
    assert index(tmp_path, key=2) != folder
    assert builds(tmp_path) == 2


@pytest.mark.parametrize("leases", [True, False])
@pytest.mark.slow
def test_racing_processes_share_one_whole_stage(tmp_path, leases):
    (folder,) = set(together(6, index, tmp_path, 0.1, leases=leases))
    assert whole(folder)
    assert not list(tmp_path.rglob("*.tmp"))
    assert builds(tmp_path) == 1 or not leases


def test_a_draft_that_was_cleared_midway_is_never_published(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "lease", lambda *_: contextlib.nullcontext())
    rivals = [lambda draft: 1 / 0]

    def build(draft):
        (draft / "a").touch()
        with contextlib.suppress(ZeroDivisionError, IndexError):
            staged(tmp_path, "index", "x", 1, rivals.pop())
        draft.mkdir(parents=True, exist_ok=True)
        (draft / "b").touch()

    assert sorted(os.listdir(staged(tmp_path, "index", "x", 1, build))) == ["a", "b"]


def test_a_killed_builder_leaves_nothing_in_the_way(tmp_path):
    with killed(index, tmp_path, 120):
        wait_for(lambda: list(tmp_path.rglob("a.npy")))
    assert whole(index(tmp_path))
    assert not [*tmp_path.rglob("*.tmp"), *tmp_path.rglob("*.lease")]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: rewrite(folder / "a.npy", OTHER),
        lambda folder: (folder / "more" / "b.npy").unlink(),
        lambda folder: (folder.parents[1] / "made.json").write_text("{"),
    ],
)
def test_a_spoilt_stage_is_built_again(tmp_path, spoil):
    spoil(index(tmp_path))
    assert whole(index(tmp_path))
    assert whole(index(tmp_path))
    assert builds(tmp_path) == 2


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), CacheError),
        (OSError(errno.EIO, "Cannot read the source"), OSError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_build_leaves_no_files(tmp_path, raised, seen):
    def build(draft):
        (draft / "a.npy").touch()
        raise raised

    with pytest.raises(seen):
        staged(tmp_path, "index", "x", 1, build)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [stages.MARKER]


def value(root):
    def compute():
        time.sleep(0.1)
        return (os.getpid(), "text")

    return remembered(root, "count", "x", [1], compute)


def test_a_value_is_computed_by_one_process(tmp_path):
    assert recall(tmp_path, "count", "x", [1]) is None
    values = together(4, value, tmp_path)
    assert values == [recall(tmp_path, "count", "x", [1])] * 4


def test_a_damaged_value_is_computed_again(tmp_path):
    expected = value(tmp_path)
    (path,) = tmp_path.rglob("value.json")
    path.write_text(path.read_text().replace("text", "test"))
    assert value(tmp_path) == expected
