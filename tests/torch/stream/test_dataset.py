import gc
import itertools
import json
import os
import signal
import sys
import threading
import time
import tracemalloc
import warnings

import numpy as np
import psutil
import pytest
import torch
import xarray as xr
from PIL import Image
from torch.utils.data import DataLoader

import lazyds
from lazyds.cache.read.mmap import MmapColumn
from lazyds.torch import Flip, RandomResizedCrop, StreamDataset, balanced_weights
from lazyds.torch.stream import reader
from tests.making import numbered, ragged, ragged_rows, write_h5

pytestmark = pytest.mark.filterwarnings("ignore:A memory_budget")
REPEATS_AN_EPOCH = pytest.mark.filterwarnings("ignore:Epoch . was read to its end")
ORDERS = {
    "global": {},
    "in order": {"shuffle": False},
    "block": {"shuffle": "block", "memory_budget": 14_000},
    "weighted": {"weights": np.arange(100) % 4},
    "weighted block": {"weights": np.arange(100) % 4, "shuffle": "block", "memory_budget": 14_000},
}


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(batches):
    """The ids, without padding."""
    keep = slice(None)
    return [n for b in batches for n in b["id"][~b["padded"] if "padded" in b else keep].tolist()]


def through_json(state):
    text = json.dumps(state)
    assert len(text) < 400
    return json.loads(text)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.slow
def test_the_batches_are_the_same_however_they_are_read(hundred, order):
    def stream(**options):
        return StreamDataset(hundred, 8, seed=3, **ORDERS[order], **options)

    expected = ids_of(stream())
    assert [len(batch) for batch in expected] == [8] * 12 + [4] and len(stream()) == 13
    for options in ({"threads": 0}, {"threads": 3}, {"in_memory": True}, {"transform": dict}):
        assert ids_of(stream(**options)) == expected
    for workers in (0, 1, 3):
        assert ids_of(DataLoader(stream(), batch_size=None, num_workers=workers)) == expected
    assert all((batch["x"][:, 0] == batch["id"]).all() for batch in list(stream()))


@REPEATS_AN_EPOCH
@pytest.mark.parametrize("order", ORDERS)
def test_resuming_at_any_batch_repeats_and_loses_nothing(hundred, order):
    def stream():
        return StreamDataset(hundred, 8, **ORDERS[order])

    first = stream()
    first.set_epoch(2)
    whole = ids_of(first)
    for stop in range(14):
        batches = iter(first)
        head = ids_of(itertools.islice(batches, stop))
        resumed = stream()
        resumed.load_state_dict(through_json(first.state_dict()))
        resumed.set_epoch(2)
        assert len(resumed) == 13 - stop
        assert head + ids_of(resumed) == whole
        assert ids_of(resumed) == whole


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("before", "after"), [(3, 2), (1, 7), (4, 4)])
def test_resuming_on_another_number_of_ranks(hundred, order, before, after):
    def streams(size, batch_size):
        place = ({"rank": rank, "world_size": size} for rank in range(size))
        return [StreamDataset(hundred, batch_size, **each, **ORDERS[order]) for each in place]

    old, new = streams(before, 8), streams(after, 5)
    seen = [n for stream in old for n in flat(itertools.islice(stream, 2))]
    assert len({json.dumps(stream.state_dict()) for stream in old}) == 1
    for stream in new:
        stream.load_state_dict(old[0].state_dict())
        seen += flat(stream)
    assert sorted(seen) == sorted(flat(streams(1, 8)[0]))


def test_resuming_reads_only_what_is_left(hundred, monkeypatch):
    stream, rows, take = StreamDataset(hundred, 8, keys=["x"]), [], MmapColumn.take
    stream.set_step(11)
    monkeypatch.setattr(MmapColumn, "take", lambda self, at: rows.extend(at) or take(self, at))
    assert len(list(stream)) == 2 and len(rows) == 12


@REPEATS_AN_EPOCH
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_the_epoch_and_the_position_reach_workers(hundred, persistent):
    direct, stream = StreamDataset(hundred, 8), StreamDataset(hundred, 8)
    loader = DataLoader(stream, batch_size=None, num_workers=2, persistent_workers=persistent)
    for epoch in (0, 1):
        direct.set_epoch(epoch), stream.set_epoch(epoch)
        assert ids_of(loader) == ids_of(direct)
    head = ids_of(itertools.islice(loader, 5))
    with pytest.raises(lazyds.DatasetError, match="batches_consumed"):
        stream.state_dict()
    state = stream.state_dict(batches_consumed=5)
    stream.set_epoch(9)
    stream.load_state_dict(state)
    assert len(loader) == 8 and head + ids_of(loader) == ids_of(direct)
    assert stream.state_dict(batches_consumed=1)["position"] == 48
    assert len(loader) == 13 and ids_of(loader) == ids_of(direct)


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [3, 13, None])
@pytest.mark.slow
def test_torchdata_stateful_loader(hundred, workers, stop):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def loader():
        return stateful(StreamDataset(hundred, 8), batch_size=None, num_workers=workers)

    direct, old, new = StreamDataset(hundred, 8), loader(), loader()
    direct.set_epoch(1), old.dataset.set_epoch(1)
    head = ids_of(itertools.islice(old, stop))
    new.load_state_dict(old.state_dict())
    if stop:
        assert head + ids_of(new) == ids_of(direct)
    direct.set_epoch(2), new.dataset.set_epoch(2)
    assert ids_of(new) == ids_of(direct)


def test_a_run_of_many_epochs_starts_at_a_step(hundred):
    def run(step):
        stream = StreamDataset(hundred, 8, rank=1, world_size=3)
        stream.set_step(step)
        for epoch in range(stream.epoch, 3):
            stream.set_epoch(epoch)
            yield from ids_of(stream)

    whole = list(run(0))
    assert all(list(run(step)) == whole[step:] for step in (4, 5, 7, 15))


def test_a_state_is_tied_to_its_data_and_order(hundred, tmp_path):
    state = StreamDataset(hundred, 8).state_dict()
    elsewhere = lazyds.materialize(numbered(tmp_path / "b.h5"), shard_bytes=400)
    StreamDataset(elsewhere, 4, in_memory=True).load_state_dict(state)
    others = [
        StreamDataset(lazyds.select(hundred, slice(None, None, -1)), 8),
        StreamDataset(lazyds.materialize(numbered(tmp_path / "c.h5", classes=2)), 8),
        StreamDataset(hundred, 8, seed=1),
        *(StreamDataset(hundred, 8, **ORDERS[name]) for name in list(ORDERS)[1:]),
    ]
    for other in others:
        with pytest.raises(lazyds.DatasetError, match="repeat or lose"):
            other.load_state_dict(state)


@pytest.mark.parametrize("shuffle", [True, "block"])
@pytest.mark.parametrize(("size", "world_size"), [(101, 3), (10, 4), (2, 4), (1, 4), (0, 2)])
def test_remainders(tmp_path, size, world_size, shuffle):
    ds = lazyds.select(lazyds.open(numbered(tmp_path / "a.h5", 101)), range(size))
    for remainder in ("pad", "exact") + ("drop",) * (size > 100):
        options = {"world_size": world_size, "remainder": remainder, "shuffle": shuffle}
        streams = [StreamDataset(ds, 8, rank=rank, **options) for rank in range(world_size)]
        batches = [list(stream) for stream in streams]
        assert [len(each) for each in batches] == [len(stream) for stream in streams]
        ids = sorted(n for each in batches for n in flat(each))
        if remainder != "exact":
            assert len({tuple(map(len, ids_of(each))) for each in batches}) == 1
        assert len(set(ids)) == 96 if remainder == "drop" else ids == list(range(size))


def test_padding_changes_a_tuple_only_when_asked(hundred):
    def first(transform, **options):
        place = {"rank": 0, "world_size": 2}
        return next(iter(StreamDataset(hundred, 2, transform=transform, **place, **options)))

    def pair(item):
        return item["x"], item["id"]

    assert len(first(pair)) == 2 and len(first(pair, mark_padded=True)) == 3
    with pytest.raises(lazyds.DatasetError, match="no place"):
        first(lambda item: item["x"], mark_padded=True)


@REPEATS_AN_EPOCH
def test_a_look_at_another_pass_does_not_move_the_state(hundred):
    stream = StreamDataset(hundred, 8)
    for step, _ in enumerate(stream, 1):
        assert stream.state_dict()["position"] == min(100, 8 * step)
        next(iter(stream))


def test_exact_ranks_end_in_the_same_state(hundred):
    for rank in range(3):
        stream = StreamDataset(hundred, 11, rank=rank, world_size=3, remainder="exact")
        assert len(list(stream)) == (3 if rank else 4)
        assert stream.state_dict()["position"] == 100


def test_a_damaged_state_is_refused(hundred):
    stream = StreamDataset(hundred, 8)
    for state in ({"version": 1}, stream.state_dict() | {"position": -5}):
        with pytest.raises(lazyds.DatasetError):
            stream.load_state_dict(state)


def test_a_stream_made_before_the_process_group_is_refused(hundred, monkeypatch):
    early, placed = StreamDataset(hundred, 8), StreamDataset(hundred, 8, rank=0, world_size=1)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(lazyds.DatasetError, match="before init_process_group"):
        iter(early)
    assert len(list(placed)) == 13


def test_the_budget_holds_behind_a_slow_transform_and_a_long_last_window():
    ds = xr.Dataset({"x": (("sample", "k"), np.zeros((2600, 16384), np.uint8))})
    options = {"shuffle": "block", "memory_budget": "30MB", "threads": 2}
    stream = StreamDataset(ds, 16, batch_transform=lambda batch: time.sleep(0.002), **options)
    tracemalloc.start()
    list(stream)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


def test_class_balanced_weights(tmp_path):
    ds = lazyds.open(write_h5(tmp_path / "a.h5", label=np.repeat([0, 1, 2], [540, 50, 10])))
    stream = StreamDataset(ds, 64, weights=balanced_weights(ds))
    assert torch.cat([batch["label"] for batch in stream]).bincount().tolist() == [200] * 3
    with pytest.raises(lazyds.DatasetError, match="600 finite numbers"):
        StreamDataset(ds, 64, weights=[1, 2])


@pytest.mark.slow
def test_the_block_shuffle_mixes_sorted_classes_within_its_budget(tmp_path, monkeypatch):
    ds = lazyds.materialize(numbered(tmp_path / "a.h5", 10_000, 2048, 100), compression="zstd")
    loaded, real = [], reader.load_table

    def measuring(table, *args, **kwargs):
        loaded.append(sum(column.nbytes for _, column in table.columns()))
        return real(table, *args, **kwargs)

    monkeypatch.setattr(reader, "load_table", measuring)
    stream = StreamDataset(ds, 64, shuffle="block", memory_budget="30MB", remainder="drop")
    classes = [len(batch["label"].unique()) for batch in stream]
    # A uniform shuffle gives 47.4 on average, with a deviation of 2.7.
    assert np.mean(classes) > 45 and classes[0] > 38
    assert len(loaded) > 5 and max(map(sum, itertools.pairwise(loaded))) < 30e6


@pytest.mark.parametrize(
    "options", [{}, {"in_memory": True}, ORDERS["block"] | {"memory_budget": 3000}]
)
@pytest.mark.slow
def test_ragged_batches_from_a_view(tmp_path, options):
    ds = lazyds.materialize(ragged(tmp_path / "r.h5", range(60)), shard_bytes=100)
    view, seen = lazyds.select(ds, ds.id.values.ravel() % 3 > 0), []
    for batch in StreamDataset(view, 7, **options):
        ids = batch["id"].ravel().tolist()
        np.testing.assert_array_equal(batch["points"], np.concatenate([*map(ragged_rows, ids)]))
        assert batch["points_count"].tolist() == [n % 5 for n in ids]
        seen += ids
    assert sorted(seen) == [n for n in range(60) if n % 3]


@pytest.fixture
def pictures(tmp_path):
    for n in range(12):
        (tmp_path / str(n % 2)).mkdir(exist_ok=True)
        Image.effect_noise((40 + n, 30), 60).convert("RGB").save(tmp_path / f"{n % 2}/{n}.jpg")
    return lazyds.materialize(tmp_path)


def test_a_sample_has_the_same_pixels_wherever_it_falls_in_an_epoch(pictures):
    def pixels(batch_size, epoch=0, **options):
        augment = [RandomResizedCrop(16), Flip()]
        stream = StreamDataset(pictures, batch_size, augment=augment, **options)
        stream.set_epoch(epoch)
        return {
            n: i.numpy().tobytes()
            for b in stream
            for n, i in zip(b["name"], b["image"], strict=True)
        }

    whole = pixels(4)
    assert pixels(5, shuffle=False) == whole
    assert pixels(2, rank=1, world_size=3).items() < whole.items()
    assert not pixels(4, epoch=1).items() & whole.items()


@pytest.mark.slow
def test_torchvision_and_timm_transforms(pictures):
    v2, timm = pytest.importorskip("torchvision.transforms.v2"), pytest.importorskip("timm.data")
    for decode, transform in (
        ("tensor", v2.RandomResizedCrop(16)),
        ("pil", timm.create_transform(16, is_training=True)),
    ):
        stream = StreamDataset(
            pictures, 6, decode=decode, transform={"image": transform}, as_tuple=True
        )
        assert [(x.shape, y.shape) for x, y in stream] == [((6, 3, 16, 16), (6,))] * 2


def test_batch_transform_tuples_and_device(hundred):
    options = {"keys": ["x", "id"], "as_tuple": True, "mark_padded": True, "device": "meta"}
    batch = next(iter(StreamDataset(hundred, 8, batch_transform=lambda b: b[::-1], **options)))
    assert [(each.dtype, each.device.type) for each in batch] == [
        (dtype, "meta") for dtype in (torch.bool, torch.int64, torch.float32)
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_reach_a_gpu_intact(hundred):
    batches = list(StreamDataset(hundred, 8, device="cuda"))
    assert batches[0]["x"].is_cuda and ids_of(batches) == ids_of(StreamDataset(hundred, 8))


@pytest.mark.skipif(sys.platform != "linux", reason="looks at /dev/shm")
@pytest.mark.parametrize("shuffle", [True, "block"])
@pytest.mark.slow
def test_no_way_out_of_the_loop_leaves_anything_behind(hundred, shuffle):
    def held():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    def fail(batch):
        raise ZeroDivisionError

    def stream(**options):
        ds = lazyds.open(hundred.encoding["source"])
        return StreamDataset(ds, 2, shuffle=shuffle, memory_budget=14_000, **options)

    list(stream())
    before = held()
    for _ in stream(batch_transform=dict):
        assert threading.active_count() > before[0]
        break
    with pytest.raises(ZeroDivisionError):
        list(stream(batch_transform=fail))
    # A shell starts background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        for _ in stream(batch_transform=dict):
            os.kill(os.getpid(), signal.SIGINT)
    assert all(now <= then for now, then in zip(held(), before, strict=True))
    assert not [name for name in os.listdir("/dev/shm") if f"_{os.getpid()}_" in name]


def test_an_epoch_that_starts_over_unasked_warns(hundred):
    stream, in_order = StreamDataset(hundred, 8), StreamDataset(hundred, 8, shuffle=False)
    next(iter(stream))
    list(stream), stream.set_epoch(0), list(itertools.islice(stream, len(stream)))
    list(in_order), list(in_order)
    with pytest.warns(lazyds.LazydsWarning, match="starts over.*StreamLoader"):
        list(stream)


@pytest.mark.slow
def test_the_first_worker_warns_of_an_epoch_that_starts_over(hundred):
    stream = StreamDataset(hundred, 8)
    loader = DataLoader(stream, batch_size=None, num_workers=2, worker_init_fn=warnings_raise)
    for _ in range(2):
        stream.set_epoch(0), list(loader)
    with pytest.raises(lazyds.LazydsWarning, match="starts over"):
        list(loader)


def warnings_raise(_):
    warnings.simplefilter("error", lazyds.LazydsWarning)


@pytest.mark.parametrize("held", [False, True])
def test_a_loop_that_stops_at_the_length_ends_a_resumed_pass(hundred, held):
    stream = StreamDataset(hundred, 8, shuffle=False)
    stream.set_step(11)
    batches = iter(stream)
    next(batches), next(batches)
    assert len(stream) == 2
    if not held:
        del batches
        assert len(stream) == 13
    assert len(list(iter(stream))) == 13


def test_a_stream_that_runs_outside_its_job_warns(hundred, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(lazyds.LazydsWarning, match="WORLD_SIZE is set"):
        iter(StreamDataset(hundred, 8))
