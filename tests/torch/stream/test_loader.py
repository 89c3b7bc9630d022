import itertools
import json
import pickle

import numpy as np
import pytest
import torch

import lazyds
from lazyds.torch import MapDataset, StreamDataset, StreamLoader
from lazyds.torch.stream.ranks import RankShare

WORKERS = [
    {},
    pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
    pytest.param({"num_workers": 3, "persistent_workers": True}, marks=pytest.mark.slow),
]


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


def epoch_of(ds, epoch, **options):
    stream = StreamDataset(ds, 20, **options)
    stream.set_epoch(epoch)
    return ids_of(stream)


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_a_resume_is_exact_at_every_step(hundred, options):
    def loader():
        return StreamLoader(StreamDataset(hundred, 20), **options)

    first, whole, states = loader(), [], []
    for _ in range(2):
        for batch in first:
            whole.append(batch["id"].tolist())
            states.append(json.dumps(first.state_dict()))
    assert whole == epoch_of(hundred, 0) + epoch_of(hundred, 1)
    for done, state in enumerate(states, 1):
        resumed = loader()
        resumed.load_state_dict(json.loads(state))
        assert len(resumed) == 5 and json.dumps(resumed.state_dict()) == state
        assert [each for _ in range(resumed.epoch, 2) for each in ids_of(resumed)] == whole[done:]


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_only_what_the_loop_took_counts(hundred, options):
    stream = StreamDataset(hundred, 20)
    stream.set_step(3)
    loader = StreamLoader(stream, **options)
    next(iter(loader))
    assert loader.state_dict()["position"] == 80
    assert ids_of(loader) == epoch_of(hundred, 0)[3:]
    assert ids_of(itertools.islice(loader, len(loader))) == epoch_of(hundred, 1)
    assert ids_of(loader) == epoch_of(hundred, 2)


def test_a_loop_may_choose_its_epochs(hundred):
    loader = StreamLoader(StreamDataset(hundred, 20))
    for epoch in (4, 4, 2):
        loader.set_epoch(epoch)
        assert ids_of(loader) == epoch_of(hundred, epoch)
    resumed = StreamLoader(StreamDataset(hundred, 20))
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(2)
    assert ids_of(resumed) == [] and ids_of(resumed) == epoch_of(hundred, 3)


def test_exact_ranks_agree_on_their_states(hundred):
    def states(rank):
        stream = StreamDataset(hundred, 11, rank=rank, world_size=3, remainder="exact")
        loader = StreamLoader(stream)
        return [*(loader.state_dict()["position"] for _ in loader), loader.state_dict()["position"]]

    assert states(0) == [33, 66, 99, 100, 100] and states(2) == [33, 66, 99, 100]


@pytest.mark.parametrize("options", WORKERS[::2], ids=str)
def test_a_loader_made_and_used_before_the_process_group(hundred, monkeypatch, options):
    monkeypatch.setenv("WORLD_SIZE", "3")
    loader = StreamLoader(StreamDataset(hundred, 20), **options)
    monkeypatch.delenv("WORLD_SIZE")
    assert len(loader) == 5 and "padded" not in next(iter(loader))
    for name, value in {"is_initialized": True, "get_rank": 2, "get_world_size": 3}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert len(loader) == 2 and (batches := list(loader))[-1]["padded"][-1]
    assert ids_of(batches) == epoch_of(hundred, 0, rank=2, world_size=3)


def test_options_reach_the_batches_and_the_loader_pickles(hundred):
    stream = StreamDataset(hundred, 20, keys=["id", "x"], as_tuple=True)
    assert type(next(iter(loader := StreamLoader(stream)))) is tuple
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 5
    assert list(StreamLoader(stream, collate_fn=len)) == [2] * 5


@pytest.mark.parametrize("option", [{"batch_size": 4}, {"shuffle": True}, {"in_order": False}])
def test_options_that_would_break_the_order_are_refused(hundred, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        StreamLoader(StreamDataset(hundred, 20), **option)
    with pytest.raises(TypeError, match="takes a StreamDataset"):
        StreamLoader(MapDataset(hundred))


def test_a_state_of_other_data_is_refused(hundred):
    state = StreamLoader(StreamDataset(hundred, 20, seed=1)).state_dict()
    with pytest.raises(lazyds.DatasetError, match="seed was 1 and is now 0"):
        StreamLoader(StreamDataset(hundred, 20)).load_state_dict(state)


def test_cutting_the_gathered_last_step_drops_just_the_padding():
    for size, start, ranks in itertools.product(range(8, 40), (0, 7), (1, 2, 3, 5)):
        shares = [RankShare(size, start, 3, n, ranks, "pad", pads_last=True) for n in range(ranks)]
        gathered = [
            np.concatenate([each.positions(each.indices(range(n, n + 1))) for each in shares])
            for n in range(shares[0].steps)
        ]
        gathered[-1] = gathered[-1][: shares[0].unpadded_last_rows or None]
        assert sorted(np.concatenate(gathered)) == list(range(start, size))
