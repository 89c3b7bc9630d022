"""Epochs of a chosen size, and mixtures."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyds
from lazyds.torch import Flip, StreamDataset, StreamLoader, mix_weights
from tests.sources.zarr.conftest import decoded  # noqa: F401
from tests.sources.zarr.making import counting
from tests.torch.stream.test_dataset import ORDERS, flat, ids_of

pytestmark = pytest.mark.filterwarnings("ignore:A memory_budget")
UNWEIGHTED = [name for name in ORDERS if "weights" not in ORDERS[name]]


def epochs(stream, count):
    for epoch in range(count):
        stream.set_epoch(epoch)
        yield flat(stream)


def numbers(start, stop):
    return xr.Dataset({"id": ("sample", np.arange(start, stop))})


@pytest.mark.parametrize("order", UNWEIGHTED)
@pytest.mark.parametrize("size", [7, 60, 100, 230])
def test_each_epoch_goes_on_where_the_last_one_ended(hundred, order, size):
    whole = list(itertools.chain(*epochs(StreamDataset(hundred, 8, **ORDERS[order]), 7)))
    stream = StreamDataset(hundred, 8, epoch_size=size, **ORDERS[order])
    assert len(stream) == -(-size // 8)
    assert list(epochs(stream, 3)) == [whole[n * size :][:size] for n in range(3)]


@pytest.mark.parametrize("order", ["weighted", "weighted block"])
@pytest.mark.parametrize("size", [30, 1000])
def test_weights_are_met_within_each_epoch(hundred, order, size):
    weights = ORDERS[order]["weights"]
    first, second = epochs(StreamDataset(hundred, 8, epoch_size=size, **ORDERS[order]), 2)
    for ids in (first, second):
        counts = np.bincount(ids, minlength=100)
        assert len(ids) == size and not counts[weights == 0].any()
        assert (abs(counts - size * weights / weights.sum()) < 2).all()
    assert first != second


@settings(max_examples=60)
@given(
    st.sampled_from(list(ORDERS)),
    st.integers(1, 260),
    st.integers(0, 5),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 20)), min_size=2, max_size=2),
    st.floats(0, 1),
)
@pytest.mark.slow
def test_other_ranks_resume_exactly(hundred, order, size, epoch, shapes, part):
    def ranks(world_size, batch_size):
        options = {"world_size": world_size, "epoch_size": size, "threads": 0, **ORDERS[order]}
        streams = [StreamDataset(hundred, batch_size, rank=r, **options) for r in range(world_size)]
        for each in streams:
            each.set_epoch(epoch)
        return streams

    def dealt(each_rank):
        turns = itertools.zip_longest(*map(flat, each_rank))
        return [n for turn in turns for n in turn if n is not None]

    before, after = ranks(*shapes[0]), ranks(*shapes[1])
    steps = int(part * len(before[0]))
    taken = dealt([list(itertools.islice(each, steps)) for each in before])
    for each in after:
        each.load_state_dict(json.loads(json.dumps(before[-1].state_dict())))
    assert len({len(each) for each in after}) == 1
    assert taken + dealt(after) == flat(ranks(1, 16)[0])


@pytest.mark.parametrize("order", ["block", "weighted"])
@pytest.mark.slow
def test_a_loader_with_workers_resumes_and_goes_on(hundred, order):
    def stream():
        return StreamDataset(hundred, 8, epoch_size=70, **ORDERS[order])

    first, second = StreamLoader(stream(), num_workers=2), StreamLoader(stream(), num_workers=1)
    ids = flat(first) + flat(itertools.islice(first, 4))
    second.load_state_dict(first.state_dict())
    ids += flat(second) + flat(second)
    assert ids == list(itertools.chain(*epochs(stream(), 3)))
    assert (len(second), second.epoch) == (9, 3)


def test_steps_and_remainders_count_in_draws(hundred):
    whole = ids_of(StreamDataset(hundred, 10))
    stream = StreamDataset(hundred, 10, epoch_size=30)
    stream.set_step(7)
    assert stream.epoch == 2 and ids_of(stream) == whole[7:9]
    for remainder, sizes in ("exact", [13, 12]), ("drop", [10, 10]):
        options = {"epoch_size": 25, "world_size": 2, "remainder": remainder}
        assert [len(flat(StreamDataset(hundred, 5, rank=r, **options))) for r in (0, 1)] == sizes


def test_a_state_is_tied_to_the_size_and_the_shares():
    parts = [numbers(0, 10), numbers(10, 100)]

    def stream(size, shares=(1, 1)):
        weights = mix_weights(parts, shares)
        return StreamDataset(lazyds.concat(parts), 8, weights=weights, epoch_size=size)

    for saved, now in (50, 60), (50, None), (None, 50):
        with pytest.raises(lazyds.DatasetError, match=f"epoch_size was {saved} and is now {now}"):
            stream(now).load_state_dict(stream(saved).state_dict())
    with pytest.raises(lazyds.DatasetError, match="weights was"):
        stream(50, (1, 2)).load_state_dict(stream(50).state_dict())
    assert stream(100).state_dict() == stream(None).state_dict()
    assert "epoch_size" not in stream(None).state_dict()["order"]


def test_a_sample_that_comes_again_is_augmented_afresh():
    ds = xr.Dataset({"image": (("sample", "y", "x"), np.arange(2, dtype="u1").reshape(1, 1, 2))})
    (batch,) = StreamDataset(ds, 40, epoch_size=40, augment=[Flip()])
    assert set(batch["image"][..., 0].ravel().tolist()) == {0, 1}


def test_an_unshuffled_part_that_starts_over_warns(hundred):
    stream = StreamDataset(hundred, 8, shuffle=False, epoch_size=16)
    list(stream)
    with pytest.warns(lazyds.LazydsWarning, match="set_epoch"):
        list(stream)


@pytest.mark.parametrize("weights", [None, np.ones(1600)], ids=["plain", "weighted"])
def test_a_short_epoch_reads_chunks_about_once(tmp_path, monkeypatch, decoded, weights):  # noqa: F811
    monkeypatch.setattr("lazyds.sources.zarr.chunks.KEPT_BYTES", 0)
    counting(tmp_path / "a", rows=1600, chunk=4, width=256)
    options = {"shuffle": "block", "memory_budget": "512KiB", "weights": weights}
    stream = StreamDataset(lazyds.open(tmp_path / "a"), 32, epoch_size=400, **options)
    stream.set_epoch(1)
    assert sum(len(batch["x"]) for batch in stream) == 400
    assert set(Counter(decoded).values()) == {1}
    assert len(decoded) <= (400 if weights is not None else 200)


@pytest.mark.parametrize("shuffle", [True, False, "block"])
def test_each_dataset_gets_its_share_of_every_epoch(shuffle):
    parts = [numbers(0, 10), numbers(0, 0), numbers(10, 1000), numbers(1000, 1050)]
    weights = mix_weights(iter(parts), [3, 0, 1, 0])
    stream = StreamDataset(
        lazyds.concat(parts), 64, weights=weights, epoch_size=400, shuffle=shuffle
    )
    runs = list(epochs(stream, 2))
    for ids in runs:
        assert np.histogram(ids, [0, 10, 1000, 1050])[0].tolist() == [300, 100, 0]
    assert set(runs[0]) != set(runs[1])


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ([1, -1, 0], "dataset 1 is -1"),
        ([np.nan, 1, 0], "dataset 0 is nan"),
        ([1, np.inf, 0], "dataset 1 is inf"),
        ([0, 0, 0], "shares are all zero"),
        ([1, 1], "each of the 3 datasets"),
        (0.5, "each of the 3 datasets"),
        ({"a": 1}, "shares must be a list of numbers"),
        ([1, 1, 1], "Dataset 2 is empty"),
    ],
)
def test_bad_shares_are_named(shares, message):
    with pytest.raises(lazyds.DatasetError, match=message):
        mix_weights([numbers(0, 3), numbers(3, 5), numbers(0, 0)], shares)


def test_there_must_be_datasets_and_samples():
    with pytest.raises(TypeError, match="in a list"):
        mix_weights(numbers(0, 3), [1])
    with pytest.raises(lazyds.DatasetError, match="nothing to mix"):
        mix_weights([], [])
    with pytest.raises(lazyds.DatasetError, match="empty, so an epoch_size of 5"):
        StreamDataset(numbers(0, 0), 2, epoch_size=5)


@pytest.mark.parametrize("size", [0, -1, 0.5, 1e3, True, "10", 2**63])
def test_a_bad_epoch_size_is_named(size):
    with pytest.raises(lazyds.DatasetError, match=f"epoch_size must be .* not {size!r}"):
        StreamDataset(numbers(0, 3), 2, epoch_size=size)


@pytest.mark.parametrize("order", ["global", "block"])
def test_a_late_epoch_of_the_largest_size_begins(hundred, order):
    stream = StreamDataset(hundred, 300, epoch_size=2**40, **ORDERS[order])
    stream.set_epoch(2**40)
    assert set(next(iter(stream))["id"].tolist()) == set(range(100))
