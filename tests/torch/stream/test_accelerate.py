"""The real Accelerate, with its default settings."""

import sys

import pytest
import torch
from torch.utils.data import DataLoader

import lazyds
from lazyds.torch import StreamDataset, StreamLoader
from tests.torch.stream import frameworks as runs
from tests.torch.stream.frameworks import EPOCHS, HELD_OUT, SIZE, expected

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow


def check_resuming(folder, world_size, workers=0, stops=range(1, 10)):
    def run(resume=None):
        loader = StreamLoader(runs.training_stream(world_size), num_workers=workers)
        accelerator, model, seen = accelerate.Accelerator(cpu=True), runs.network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if resume:
            accelerator.load_state(folder / resume)
        assert len(loader) == 4
        for epoch in range(loader.epoch, EPOCHS):
            for batch in loader:
                accelerator.backward(runs.loss(model, batch))
                optimizer.step()
                optimizer.zero_grad()
                seen.append(batch["id"].tolist())
                if not resume:
                    accelerator.save_state(folder / f"step{len(seen)}")
            if not resume:
                accelerator.save_state(folder / f"epoch{epoch}")
        accelerator.wait_for_everyone()
        return seen, [each.tolist() for each in model.parameters()], accelerator.process_index

    seen, weights, rank = run()
    assert seen == expected(rank, world_size)
    for name, done in {"epoch0": 4, "epoch1": 8, **{f"step{n}": n for n in stops}}.items():
        # The network has dropout, so equal weights show that torch's generator is in step too.
        assert run(name)[:2] == (seen[done:], weights), name


def check_metrics_and_accumulation(world_size):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    streams = runs.training_stream(world_size), runs.validation_stream()
    loader, held_out = accelerator.prepare(*map(StreamLoader, streams))
    gathered, synced = [], []
    for batch in loader:
        with accelerator.accumulate():
            counted = [n for each in held_out for n in each["id"].tolist()]
            assert runs.of_all_ranks(counted) == list(range(HELD_OUT))
            gathered += accelerator.gather_for_metrics(batch["id"]).tolist()
            synced.append(accelerator.sync_gradients)
    assert sorted(gathered) == list(range(SIZE)) and synced == [False, False, True, True]
    assert not accelerator.gradient_state.in_dataloader
    accelerator.gradient_accumulation_steps = 1


def test_one_process(tmp_path):
    check_resuming(tmp_path, 1)
    check_metrics_and_accumulation(1)


def test_batches_reach_the_accelerators_device(monkeypatch):
    def device(prepare, **options):
        loader = StreamLoader(StreamDataset(runs.ids(), 4, **options))
        return next(iter(prepare(loader)))["id"].device.type

    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(accelerate.PartialState(), "device", torch.device("meta"))
    assert device(accelerator.prepare) == device(accelerator.prepare_data_loader) == "meta"
    assert device(accelerator.prepare, device="cpu") == device(lambda loader: loader) == "cpu"


def test_skipping_batches_a_second_time_is_refused():
    loader = accelerate.Accelerator(cpu=True).prepare(StreamLoader(runs.training_stream(1)))
    with pytest.raises(lazyds.DatasetError, match="skip_first_batches"):
        list(accelerate.skip_first_batches(loader, 2))


def check_everything(folder, world_size):
    check_resuming(folder / "a", world_size)
    check_resuming(folder / "b", world_size, workers=2, stops=[3, 4])
    check_metrics_and_accumulation(world_size)
    accelerator = accelerate.Accelerator(cpu=True)
    stock = accelerator.prepare(DataLoader(StreamDataset(runs.ids(16), 2), batch_size=None))
    with pytest.warns(lazyds.LazydsWarning, match="share that out again.*StreamLoader"):
        list(stock)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_ranks(tmp_path):
    runs.on_ranks(check_everything, tmp_path)
