"""Joined caches are read through one set of maps."""

import pickle

import numpy as np
import pytest

import lazyds
from lazyds.cache.read import shard_maps
from lazyds.convert.dataset import from_dataset
from lazyds.model.batches import read_batch
from lazyds.model.column import Allowance
from tests.making import flip_byte, ragged, ragged_rows, shard_files, write_h5

# Rows, and the size of a shard: each cache has chunks and shards of other sizes.
PARTS = [(40, 100), (0, None), (3, None), (57, 300), (1, 24)]


@pytest.fixture
def caches(tmp_path):
    found, first = [], 0
    for number, (rows, size) in enumerate(PARTS):
        values = np.arange(first * 6, (first := first + rows) * 6, dtype="f4").reshape(-1, 2, 3)
        path = write_h5(tmp_path / f"{number}.h5", x=values)
        found.append(lazyds.materialize(path, shard_bytes=size))
    return found


@pytest.fixture
def gathers(monkeypatch):
    """How many rows of 24 bytes each gather has."""
    counts, gather = [], shard_maps.ShardMaps.gather

    def counting(self, addresses, size):
        counts.extend([len(addresses)] * (size == 24))
        return gather(self, addresses, size)

    monkeypatch.setattr(shard_maps.ShardMaps, "gather", counting)
    return counts


def column_of(ds):
    return from_dataset(ds).fields["x"].column


def test_a_batch_is_one_gather_however_the_caches_are_joined(caches, gathers):
    whole = lazyds.concat(caches)
    joins = [
        whole,
        lazyds.concat([lazyds.concat(caches[:3]), lazyds.concat(caches[3:]), caches[0]]),
        lazyds.concat([lazyds.select(caches[3], [9, 2, 2]), caches[0], caches[2]]),
        lazyds.concat(lazyds.split(whole, [0.5, 0.5], seed=0)),
    ]
    for ds in joins:
        column, rows = column_of(ds), np.random.default_rng(0).permutation(ds.sizes["sample"])
        expected = column.read(0, len(column))[rows]
        for each in (column, pickle.loads(pickle.dumps(column)), column.keeping(Allowance(0))):
            gathers.clear()
            np.testing.assert_array_equal(each.take(rows), expected)
            assert gathers == [len(rows)]
    np.testing.assert_array_equal(whole.x.values.ravel(), np.arange(101 * 6))


@pytest.mark.parametrize("room", [None, 0, 3])
def test_runs_and_crops_cross_caches_with_or_without_room_for_maps(caches, monkeypatch, room):
    if room is not None:
        most = len(shard_maps._open_maps) + room
        monkeypatch.setattr(shard_maps, "_MOST_MAPS", most)
    column, values = column_of(lazyds.concat(caches)), np.arange(606).reshape(-1, 2, 3)
    rows = np.array([100, 0, 41, 43, 39, 99, 40])
    np.testing.assert_array_equal(column.take(rows), values[rows])
    found = column.runs(np.array([3, 50, 100, 38]), np.array([98, 0, 1, 4]))
    np.testing.assert_array_equal(found, values[np.r_[3:101, 100, 38:42]])
    boxes = column.crops(rows, np.ones((len(rows), 2), np.int64), (1, 2))
    np.testing.assert_array_equal(boxes, values[rows, 1:, 1:])


def test_ragged_values_of_joined_selections(tmp_path):
    one, two = (lazyds.materialize(ragged(tmp_path / f"{n}.h5", range(n, n + 9))) for n in (0, 20))
    table = from_dataset(lazyds.concat([lazyds.select(two, [7, 1, 3]), one]))
    batch = read_batch(table.only(["points"]), np.array([11, 0, 2, 3, 6]))
    for found, sample in zip(batch.pieces("points"), [8, 27, 23, 0, 3], strict=True):
        np.testing.assert_array_equal(found, ragged_rows(sample))


def test_damage_names_the_shard_of_the_right_cache(caches):
    flip_byte(shard := shard_files(caches[3], "x")[2], 5)
    with pytest.raises(lazyds.CacheError, match="CRC32C") as error:
        column_of(lazyds.concat(caches)).take(np.arange(101))
    assert f"{shard.parent}/{shard.name}" in str(error.value)
