"""A block-shuffled epoch over a store in place."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest

import lazyds
from lazyds.sources.zarr import chunks
from tests.sources.zarr.making import counting

adapters = pytest.importorskip("lazyds.torch")


@pytest.mark.parametrize("options", [{}, {"shards": (64, 256)}], ids=["plain", "sharded"])
@pytest.mark.parametrize("budget", ["1GiB", "1MiB"])
def test_an_epoch_decodes_each_chunk_once(tmp_path, monkeypatch, decoded, options, budget):
    monkeypatch.setattr(chunks, "KEPT_BYTES", 0)
    group = counting(tmp_path / "a", rows=803, chunk=4, width=256, **options)
    group.create_array("id", data=np.arange(1, 804), chunks=(300,))
    ds = lazyds.open(tmp_path / "a")
    stream = adapters.StreamDataset(ds, 32, shuffle="block", memory_budget=budget)
    batches = list(stream)
    ids = np.concatenate([batch["id"] for batch in batches])
    assert sorted(ids) == list(range(1, 804)) != ids.tolist()
    assert all((batch["x"] == batch["id"][:, None]).all() for batch in batches)
    assert Counter(Counter(decoded).values()) == {1: 201 + 3}


@pytest.mark.slow
def test_an_epoch_keeps_to_its_budget(tmp_path):
    counting(tmp_path / "a", rows=2400, chunk=4, width=16384)
    ds, budget = lazyds.open(tmp_path / "a"), 32 << 20
    stream = adapters.StreamDataset(ds, 8, shuffle="block", memory_budget=budget, threads=2)
    tracemalloc.start()
    try:
        assert sum(len(batch["x"]) for batch in stream) == 2400
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert budget / 4 < peak < budget < ds.nbytes / 4


def test_small_arrays_are_decoded_once_and_never_stale(tmp_path, decoded):
    array = counting(tmp_path / "a", chunk=24)["x"]
    items = adapters.MapDataset(lazyds.open(tmp_path / "a"))
    assert [items[row]["x"][0] for row in range(5)] == [1, 2, 3, 4, 5] and len(decoded) == 1
    array[0] = 9
    assert items[0]["x"][0] == 9
