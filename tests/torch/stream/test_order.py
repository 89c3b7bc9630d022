"""The order alone, with no storage."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyds.torch.stream.order import BlockShape, EpochOrder, Sampling
from lazyds.torch.stream.ranks import RankShare


def order(size, seed=0, epoch=0, **options):
    return EpochOrder(Sampling(size, seed, True, **options), epoch)(np.arange(size))[0]


@settings(max_examples=200)
@given(
    st.integers(1, 12_000),
    st.none() | st.builds(BlockShape, st.integers(1, 300), st.integers(1, 50)),
)
@pytest.mark.slow
def test_an_epoch_is_a_permutation(size, blocks):
    assert sorted(order(size, blocks=blocks).tolist()) == list(range(size))


@settings(max_examples=200)
@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 9), st.integers(1, 7))
def test_ranks_share_what_is_left(start, left, batch_size, world_size):
    size = start + left
    for remainder in ("pad", "drop", "exact"):
        shares = [
            RankShare(size, start, batch_size, r, world_size, remainder) for r in range(world_size)
        ]
        taken = sorted(p for s in shares for p in s.positions(s.indices(range(s.steps))).tolist())
        assert taken == list(range(start, start + len(taken)))
        if remainder == "exact":
            assert len(taken) == left
        else:
            assert len({share.rows for share in shares}) == 1
            slack = len(taken) - left if remainder == "pad" else left - len(taken)
            assert 0 <= slack < world_size * (1 if remainder == "pad" else batch_size)


def test_seed_and_epoch_count_apart():
    assert len({order(50, seed, epoch).tobytes() for seed in (0, 1) for epoch in (0, 1)}) == 4


def test_the_order_is_pinned():
    """A saved state holds only a position, so another order would repeat and lose samples."""
    assert order(10).tolist() == [7, 8, 5, 2, 4, 1, 9, 3, 6, 0]
    assert order(100_000)[:5].tolist() == [13637, 45558, 26244, 34611, 72333]
    assert order(100_000, blocks=BlockShape(64, 96))[:5].tolist() == [
        82480,
        36357,
        36903,
        17288,
        25144,
    ]


def test_the_shuffle_is_uniform():
    size, trials = 5000, 400
    firsts = np.array(
        [EpochOrder(Sampling(size, s, True), 0)(np.arange(50))[0] for s in range(trials)]
    )
    for values in (firsts, np.diff(firsts) % size):
        counts = np.bincount(values.ravel() // 100, minlength=50)
        # 49 degrees of freedom pass 95 once in ten thousand times.
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 95


def test_a_billion_rows_are_ordered_without_being_held():
    tracemalloc.start()
    rows, _ = EpochOrder(Sampling(10**9, 0, True), 3)(np.arange(10**9 - 100_000, 10**9))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(rows.tolist())) == 100_000 and rows.max() < 10**9
    assert rows.mean() == pytest.approx(5e8, rel=0.01)
    assert peak < 20e6


@pytest.mark.parametrize("blocks", [None, BlockShape(10, 8)])
def test_each_row_is_drawn_about_as_often_as_its_weight_says(blocks):
    weights = np.random.default_rng(0).integers(0, 6, 1000) ** 2.0
    counts = np.bincount(order(1000, blocks=blocks, cumulative=weights.cumsum()), minlength=1000)
    assert (abs(counts - weights / weights.mean()) < 2).all()
    assert not counts[weights == 0].any()
