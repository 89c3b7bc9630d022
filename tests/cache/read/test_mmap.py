import errno
import sys

import h5py
import pytest

import lazyds
from lazyds.cache.read import mmap
from tests.making import numbered, run_python, where


@pytest.mark.parametrize("code", [errno.ENOMEM, errno.ENODEV])
def test_shards_that_cannot_be_mapped_are_read_as_files(tmp_path, monkeypatch, code):
    cached, real, tries = (
        lazyds.materialize(numbered(tmp_path / "a.h5"), shard_bytes=400),
        mmap._map,
        [],
    )

    def only_once(descriptor):
        tries.append(descriptor)
        if len(tries) > 1:
            raise OSError(code, "refused")
        return real(descriptor)

    monkeypatch.setattr(mmap, "_map", only_once)
    for rows in ([99, 0, 50, 1], [70, 2, 30]):
        assert lazyds.select(cached, rows).x.values[:, 0].tolist() == rows
    assert len(tries) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.slow
def test_maps_leave_room_under_a_limit_on_address_space(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (1000, 100_000), "u1", fillvalue=3)
    code = """
        import resource, sys, lazyds, numpy as np, psutil
        from lazyds.convert.dataset import from_dataset
        column = from_dataset(lazyds.open(sys.argv[1])).fields["x"].column
        limit = psutil.Process().memory_info().vms + 80_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        print(sum(int(column.take(np.arange(n, 1000, 10))[:, -1].sum()) for n in range(10)))
    """
    assert run_python(code, where(lazyds.materialize(tmp_path / "a.h5"))) == "3000"
