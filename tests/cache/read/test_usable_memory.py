import pytest

from lazyds.cache.read import usable_memory


@pytest.mark.parametrize(
    ("groups", "files", "limits"),
    [
        (None, {}, []),
        ("0::/\n", {"memory.max": "max\n"}, []),
        ("0::/\n", {"memory.max": "700\n", "memory.high": "600\n"}, [700, 600]),
        ("0::/job/step\n", {"job/memory.max": "500\n", "job/step/memory.max": "max\n"}, [500]),
        ("0::/job\n", {"other/memory.max": "500\n"}, []),
        ("5:cpu:/a\n4:memory:/docker/1f\n", {"memory/memory.limit_in_bytes": "300\n"}, [300]),
    ],
)
def test_limits_are_found_in_either_kind_of_cgroup(tmp_path, groups, files, limits):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory.cgroup_limits(tmp_path) == limits


def test_the_lowest_limit_holds(monkeypatch):
    monkeypatch.setattr(usable_memory, "cgroup_limits", lambda root: [2**60, 500, 700])
    assert usable_memory.usable_memory() == 500
