"""A small look through dask reads little, and other tasks still get whole NumPy blocks."""

import pickle

import dask
import h5py
import numpy as np
import pytest

import lazyds
from lazyds.cache.format.layout import CHUNK_BYTES
from lazyds.convert.dataset import to_dataset
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Column
from lazyds.model.table import Field, Table
from lazyds.sources.hdf5.arrays.columns import ConvertedColumn
from tests.http_server import serve
from tests.making import where, write_h5

VALUES = np.arange(200 * 6).reshape(200, 2, 3)


class Counting(Column):
    shape, dtype = VALUES.shape, VALUES.dtype

    def __init__(self):
        self.provenance, self.rows = ("counting", id(self)), []

    def take(self, rows):
        self.rows += rows.tolist()
        return VALUES[rows]


@pytest.fixture
def counted():
    column = Counting()
    return to_dataset(Table({"x": Field(("sample", "a", "b"), column)}), {"sample": 80}), column


LOOKS = {
    "a row": (lambda x: x[5], [5]),
    "a value": (lambda x: x[-1, 1, 2], [199]),
    "a slice across blocks": (lambda x: x[78:82, 1], [78, 79, 80, 81]),
    "a reversed slice": (lambda x: x[9:3:-2], [5, 7, 9]),
    "an empty slice": (lambda x: x[7:7], []),
    "listed rows": (lambda x: x[[150, 5, 6]], [5, 6, 150]),
    "a mask": (lambda x: x[np.arange(200) % 90 == 1], [1, 91, 181]),
    "a chain": (lambda x: x[10:][:, 1][[4, 2]][0], [14]),
    "listed columns first": (lambda x: x[:, :, [2, 0]][3], [3]),
    "arithmetic on two rows": (lambda x: (x[5] * 2 + x[9]).sum(), [5, 9]),
}


@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
@pytest.mark.parametrize("name", LOOKS)
def test_a_look_reads_only_its_rows(counted, name, scheduler):
    (ds, column), (look, rows) = counted, LOOKS[name]
    with dask.config.set(scheduler=scheduler):
        np.testing.assert_array_equal(look(ds.x).values, look(VALUES), strict=True)
    assert sorted(column.rows) == rows


def test_a_look_at_a_whole_dataset_that_was_copied(counted):
    ds, column = counted
    np.testing.assert_array_equal(ds.copy(deep=True).isel(sample=[3, 90]).load().x, VALUES[[3, 90]])
    assert sorted(column.rows) == [3, 90]


def test_a_shuffle_reads_each_block_once_and_in_order(counted):
    (ds, column), order = counted, np.random.default_rng(0).permutation(200)
    np.testing.assert_array_equal(ds.x[order].compute(scheduler="synchronous"), VALUES[order])
    assert sorted(column.rows) == list(range(200))
    assert (np.diff(column.rows) != 1).sum() <= 2


def test_tasks_beside_a_look_get_real_blocks(counted):
    x, seen = counted[0].x.data, []
    mapped = x.map_blocks(lambda block: seen.append(type(block)) or block, meta=VALUES[:0, :0, :0])
    row, whole, after = dask.persist(x[5], x, mapped[7])
    np.testing.assert_array_equal(row, VALUES[5])
    np.testing.assert_array_equal(whole, VALUES)
    np.testing.assert_array_equal(after, VALUES[7])
    assert seen == [np.ndarray]


@pytest.mark.parametrize(
    "index", [np.s_[None, 3], np.s_[3, None], np.s_[2, :, [2, 0]], np.s_[[4, 1], 1], np.s_[3, ...]]
)
def test_odd_indexes_give_what_dask_gives(index):
    table = Table({"x": Field(("sample", "a", "b"), MemoryColumn(VALUES))})
    ours = pickle.loads(pickle.dumps(to_dataset(table, {"sample": 80}))).x.data
    theirs = dask.array.from_array(VALUES, (80, -1, -1))
    for array in (ours, to_dataset(table, {"sample": 80}).x.data):
        np.testing.assert_array_equal(array[index][1:].compute(), theirs[index][1:].compute())


def test_a_row_of_a_remote_cache_fetches_its_chunk(tmp_path):
    values = np.random.default_rng(0).random((400, 1024))
    build = where(lazyds.materialize(write_h5(tmp_path / "a.h5", z=values)))
    with serve(build.parent) as server:
        ds = lazyds.open(server.url(build.name))
        for rows in (5, slice(17, 20), [399, 100]):
            server.requests.clear()
            np.testing.assert_array_equal(ds.z[rows].values, values[rows])
            chunks = len(rows) if isinstance(rows, list) else 1
            assert 0 < sum(each.length for each in server.gets) <= 2 * chunks * CHUNK_BYTES


def test_a_row_of_a_compressed_source_is_all_that_is_asked_of_it(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("z", data=VALUES, chunks=(4, 2, 3), compression="gzip")
    ds, asked, read = lazyds.open(tmp_path / "a.h5"), [], ConvertedColumn.read
    monkeypatch.setattr(ConvertedColumn, "read", lambda c, *at: asked.append(at) or read(c, *at))
    np.testing.assert_array_equal(ds.z[5].values, VALUES[5])
    assert asked == [(5, 6)]
