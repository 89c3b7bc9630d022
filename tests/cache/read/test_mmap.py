import errno
import gc
import sys

import h5py
import numpy as np
import psutil
import pytest

import lazyds
from lazyds.cache.read import shard_maps
from lazyds.convert.dataset import from_dataset
from tests.making import flip_byte, numbered, run_python, shard_files, where, write_h5


@pytest.mark.parametrize("code", [errno.ENOMEM, errno.ENODEV])
def test_shards_that_cannot_be_mapped_are_read_as_files(tmp_path, monkeypatch, code):
    cached, real, tries = (
        lazyds.materialize(numbered(tmp_path / "a.h5"), shard_bytes=400),
        shard_maps.map_file,
        [],
    )

    def only_once(descriptor, size):
        tries.append(descriptor)
        if len(tries) > 1:
            raise OSError(code, "refused")
        return real(descriptor, size)

    monkeypatch.setattr(shard_maps, "map_file", only_once)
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


def column_of(ds):
    return from_dataset(ds).fields["x"].column


@pytest.mark.skipif(sys.platform != "linux", reason="the maps are listed as Linux does it")
def test_maps_hold_no_descriptors_and_end_with_their_column(tmp_path):
    cached = lazyds.materialize(numbered(tmp_path / "a.h5"), shard_bytes=80)
    me, files = psutil.Process(), {str(each.resolve()) for each in shard_files(cached, "x")}
    before = me.num_fds()
    assert column_of(cached).take(np.arange(100))[:, 0].tolist() == list(range(100))
    assert len(files) == 20 and me.num_fds() <= before
    assert files <= {each.path for each in me.memory_maps()}
    column_of(cached).release()
    gc.collect()
    assert not files & {each.path for each in me.memory_maps()}


@pytest.mark.parametrize("shape", [(), (3,), (2, 700), (40_000,)])
@pytest.mark.parametrize("joined", [False, True])
def test_checked_rows_are_read_again_as_at_first(tmp_path, monkeypatch, shape, joined):
    monkeypatch.setattr(shard_maps, "_QUICK_SECONDS", np.inf)
    monkeypatch.setattr(shard_maps, "disk_activity", lambda: (0, 0))
    random = np.random.default_rng(0)
    values = random.integers(0, 2**16, (30, *shape), np.uint16)
    parts = [
        lazyds.materialize(write_h5(tmp_path / f"{n}.h5", x=part), shard_bytes=n * values[0].nbytes)
        for n, part in ({4: values[:11], 7: values[11:]} if joined else {7: values}).items()
    ]
    column = column_of(lazyds.concat(parts))
    for rows in [*random.integers(0, 30, (20, 5)), np.arange(30), np.arange(30)[::-1]]:
        found = column.take(rows)
        np.testing.assert_array_equal(found, values[rows], strict=True)
        assert found.flags.writeable and found.flags.c_contiguous


@pytest.mark.parametrize("row_bytes", [20_000, 40_000])
@pytest.mark.parametrize("known", [0, 3, 9])
def test_a_damaged_row_raises_whatever_was_checked_before(tmp_path, row_bytes, known):
    values = np.random.default_rng(0).integers(0, 256, (12, row_bytes), np.uint8)
    cached = lazyds.materialize(write_h5(tmp_path / "a.h5", x=values), shard_bytes=6 * row_bytes)
    flip_byte(shard_files(cached, "x")[1], 5 * row_bytes + 999)
    column = column_of(cached)
    for _ in range(2):
        np.testing.assert_array_equal(column.take(np.arange(known)), values[:known])
        for rows in (np.arange(12), np.array([11, 11]), np.array([11])):
            with pytest.raises(lazyds.CacheError, match=r"x/c\.1\.0.*CRC32C"):
                column.take(rows)
