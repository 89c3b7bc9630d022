"""Long strings count by their real size, and short ones as they always did."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask
import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.cache.format.integrity import DIGEST
from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.shards import DamageError, audit_shard, write_shard
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.write import build
from lazyds.convert.dataset import from_dataset
from lazyds.convert.loading import load_table
from lazyds.digests import digest_arrays
from lazyds.model import column as columns
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import TEXT
from lazyds.storage.store import LocalStore
from lazyds.views.selection import select_rows
from tests.making import where
from tests.sources.images.making import picture, write_tar

SIZE = 20_000


def texts(count, size=SIZE):
    return [f"{n:06}é".ljust(size - 1, "a") for n in range(count)]


def in_memory(folder, values):
    return xr.Dataset({"t": ("sample", np.array(values, object))})


def in_hdf5(folder, values, **options):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("t", data=values, dtype=h5py.string_dtype(), **options)
    return lazyds.open(folder / "a.h5")


def in_records(folder, values):
    with h5py.File(folder / "a.h5", "w") as file:
        for number, text in enumerate(values):
            file[f"{number:06}/t"] = text
    return lazyds.open(lazyds.Records(folder / "a.h5"))[["t"]]


def in_sidecars(folder, values):
    members = {f"a/{n}.txt": text.encode() for n, text in enumerate(values)}
    write_tar(
        folder / "a.tar", members | dict.fromkeys((f"{m[:-3]}png" for m in members), picture(0))
    )
    return lazyds.open(lazyds.Images(folder / "a.tar", size=1))[["txt"]].rename(txt="t")


def in_cache(folder, values, compression=None):
    return lazyds.materialize(in_memory(folder, values), compression=compression)


def in_released_cache(folder, values, compression=None):
    """As the first release wrote it: 128 bytes a string, and neither their size nor a digest."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "string_bytes", lambda *_: {"t": 0})
        place = where(
            lazyds.materialize(in_memory(folder, values), cache_dir=folder, compression=compression)
        )
    document = json.loads((place / "zarr.json").read_bytes())
    record = document["attributes"]["lazyds"]
    del record[DIGEST], record["content_ids"], record["fingerprints"]
    del record["variables"]["t"]["string_bytes"]
    (place / "zarr.json").write_text(json.dumps(document))
    return lazyds.open(place)


ROUTES = {
    "memory": in_memory,
    "hdf5": in_hdf5,
    "gzip": lambda *given: in_hdf5(*given, compression="gzip"),
    "records": in_records,
    "sidecars": in_sidecars,
    "cache": in_cache,
    "zstd cache": lambda *given: in_cache(*given, "zstd"),
    "released cache": in_released_cache,
    "released zstd cache": lambda *given: in_released_cache(*given, "zstd"),
    "dask": lambda *given: in_memory(*given).chunk(sample=5),
    "dask in few blocks": lambda *given: in_memory(*given).chunk(sample=10),
    "view": lambda *given: lazyds.concat([lazyds.select(in_cache(*given), slice(None))]),
}


def layout_of(cached):
    return FinishedBuild(LocalStore(str(where(cached)))).layouts["t"]


@pytest.mark.parametrize("route", ROUTES)
def test_blocks_chunks_and_shards_follow_the_real_size(route, tmp_path):
    values = texts(60)
    with dask.config.set({"array.chunk-size": "200kB"}):
        ds = ROUTES[route](tmp_path, values)
    assert route == "memory" or max(ds.t.chunks[0]) <= 10
    cached = lazyds.materialize(ds, shard_bytes="300kB")
    assert (layout_of(cached).chunk_rows, layout_of(cached).shard_rows) == (3, 15)
    assert ds.t.values.tolist() == cached.t.values.tolist() == values
    assert lazyds.select(ds, [59, 2, 2]).t.values.tolist() == [values[n] for n in (59, 2, 2)]
    assert xr.open_zarr(where(cached)).t.values.tolist() == values


@pytest.mark.parametrize("route", ["memory", "hdf5", "dask", "released zstd cache"])
def test_short_text_is_cut_as_it_was_released(route, tmp_path):
    with dask.config.set({"array.chunk-size": 16 * 550}):
        ds = ROUTES[route](tmp_path, texts(600, 256))
    assert route in ("memory", "dask") or ds.t.chunks[0] == (550, 50)
    assert layout_of(lazyds.materialize(ds)).chunk_rows == 512


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_text_in_few_blocks_is_computed_once(compression):
    values, calls = texts(60), []

    def spell(batch):
        calls.append(len(batch["n"]))
        return {"t": [values[n] for n in batch["n"]]}

    ds = xr.Dataset({"n": ("sample", np.arange(60))})
    derived = lazyds.map_batches(spell, ds, batch_size=15)
    calls.clear()
    cached = lazyds.materialize(derived, compression=compression, version=1)
    assert calls == [15] * 4 and layout_of(cached).chunk_rows == 3
    assert sorted(path.name for path in where(cached).iterdir()) == ["t", "zarr.json"]
    assert cached.t.values.tolist() == values
    lazyds.verify(cached)


def test_long_text_of_several_dimensions(tmp_path):
    values = np.array(texts(24), object).reshape(4, 2, 3)
    cached = lazyds.materialize(xr.Dataset({"t": (("sample", "a", "b"), values)}))
    assert layout_of(cached).chunk_rows == 1
    assert lazyds.select(cached, [3, 0]).t.values.tolist() == values[[3, 0]].tolist()


def test_the_layout_is_the_same_on_any_scheduler(tmp_path):
    ds = in_memory(tmp_path, [text[: 200 * n] for n, text in enumerate(texts(100))]).chunk(sample=4)
    found = set()
    for scheduler in ("synchronous", "threads"):
        with dask.config.set(scheduler=scheduler):
            found.add(lazyds.materialize(ds, force=True).checksum)
    assert len(found) == 1


def test_a_shard_that_was_cut_otherwise_is_not_taken_over(tmp_path):
    store, rows = LocalStore(str(tmp_path)), MemoryColumn(np.array(texts(4, 300), TEXT))
    write_shard(store, ShardLayout((8,), TEXT, 4, 4, None), 0, rows)
    with pytest.raises(DamageError, match="not of the size"):
        audit_shard(store, ShardLayout((8,), TEXT, 2, 2, None), 0, None)


@pytest.mark.parametrize("shape", [(50,), (25, 2), (20,)])
def test_long_text_in_memory_keeps_its_released_key(shape, monkeypatch):
    monkeypatch.setattr(columns, "SLAB_BYTES", 16 * 20)
    values = np.array(texts(np.prod(shape), 300), TEXT).reshape(shape)
    step = 20 // values[0:1].size
    slabs = [values[at : at + step] for at in range(0, len(values), step)]
    assert MemoryColumn(values).provenance.key() == digest_arrays(slabs)


def peak_of(stream, key):
    seen = []
    tracemalloc.start()
    try:
        for batch in stream:
            seen += key(batch)
        return seen, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def numbers(batch):
    return [int(text[:6]) for text in batch["t"]]


@pytest.mark.filterwarnings("ignore:A memory_budget", "ignore:.*through dask")
@pytest.mark.parametrize("route", ["memory", "gzip", "zstd cache", "released cache", "dask"])
@pytest.mark.slow
def test_the_block_shuffle_keeps_its_budget(route, tmp_path):
    adapters = pytest.importorskip("lazyds.torch")
    ds = ROUTES[route](tmp_path, texts(4000))
    ds = ds.chunk(sample=40) if route == "dask" else ds
    stream = adapters.StreamDataset(ds, 16, shuffle="block", memory_budget="50MB", threads=1)
    seen, peak = peak_of(stream, numbers)
    assert sorted(seen) == list(range(4000)) and peak < 50e6


@pytest.mark.parametrize("is_text", [False, True])
def test_what_dask_computes_is_loaded_without_a_second_copy(is_text, tmp_path):
    numbers = xr.Dataset({"t": (("sample", "x"), np.ones((1000, 5000), "f4"))})
    ds = in_memory(tmp_path, texts(1000, 20_000)) if is_text else numbers
    table = from_dataset(ds.chunk(sample=20))
    table = select_rows(table, np.arange(1, 1000))
    with ThreadPoolExecutor(1) as pool:
        loads = (load_table(table, pool) for _ in range(1))
        (column,), peak = peak_of(loads, lambda loaded: [loaded.fields["t"].column])
    np.testing.assert_array_equal(column.load(), ds["t"].values[1:])
    assert peak < 1.5 * 20e6


@pytest.mark.slow
def test_the_budget_counts_the_chunks_that_are_kept():
    adapters = pytest.importorskip("lazyds.torch")
    values = np.arange(4000, dtype="f8").repeat(1024).reshape(4000, -1)
    ds = xr.Dataset(dict.fromkeys("ab", (("sample", "k"), values)))
    cached = lazyds.materialize(ds, compression="zstd")
    stream = adapters.StreamDataset(cached, 16, shuffle="block", memory_budget="40MB", threads=1)
    seen, peak = peak_of(stream, lambda batch: batch["a"][:, 0].tolist())
    assert sorted(seen) == list(range(4000)) and peak < 40e6


@pytest.mark.filterwarnings("ignore:A memory_budget")
def test_a_released_state_over_long_text_goes_on_in_its_order(tmp_path):
    adapters = pytest.importorskip("lazyds.torch")
    cached = ROUTES["released cache"](tmp_path, texts(1000, 5000))
    stream = adapters.StreamDataset(cached, 4, shuffle="block", memory_budget=10**6)
    # What the first release gave, and the state that it saved after that batch.
    first = [113, 319, 376, 207]
    order = {
        "samples": 1000,
        "seed": 0,
        "shuffle": True,
        "blocks": "384 of 10 rows",
        "weights": None,
    }
    state = {"version": 1, "data": "816a6a9d565cea86a62e7dba70e3c326", "order": order}
    assert numbers(next(iter(stream))) != first
    stream.load_state_dict(state | {"epoch": 0, "position": 4})
    rest = [n for batch in stream for n in numbers(batch)]
    assert rest[:4] == [403, 525, 877, 233] and sorted(first + rest) == list(range(1000))


@pytest.mark.filterwarnings("ignore:A memory_budget")
def test_the_order_changes_only_where_text_broke_the_budget(tmp_path):
    planning = pytest.importorskip("lazyds.torch.stream.planning")

    def plan(size, budget, **others):
        table = from_dataset(in_memory(tmp_path, texts(1000, size)).assign(others))
        return planning.plan_sampling(table, "block", 0, budget, None)

    released = plan(10, 10**6).blocks
    assert released == planning.BlockShape(10, 384) and plan(256, 10**6).blocks == released
    assert plan(900, 10**6).blocks == released and plan(900, 10**6).released is None
    long = plan(5000, 10**6)
    assert long.blocks.rows * long.blocks.per_window * 5000 <= 10**6 / 3
    assert long.released.blocks == released and not long.released.budget
    image = (("sample", "k"), np.zeros((1000, 8000), "u1"))
    assert plan(600, 10**6, image=image).blocks == plan(10, 10**6, image=image).blocks
