"""The real Lightning, as Trainer and as Fabric."""

import itertools
import sys

import pytest
import torch

import lazyds
from lazyds.torch import StreamDataset, StreamLoader
from tests.torch.stream import frameworks as runs
from tests.torch.stream.frameworks import EPOCHS, HELD_OUT, SIZE, expected

lightning = pytest.importorskip("lightning")
ModelCheckpoint = lightning.pytorch.callbacks.ModelCheckpoint
STEPS = 4 * EPOCHS
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.seen, self.validations = runs.network(), [], []

    def training_step(self, batch, _):
        self.seen.append(batch["id"].tolist())
        return runs.loss(self.network, batch)

    def predict_step(self, batch, _):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class ValidatedModel(Model):
    def on_validation_epoch_start(self):
        self.validations.append([])

    def validation_step(self, batch, _):
        self.validations[-1] += batch["id"].tolist()
        self.log("total", batch["id"].sum().float(), reduce_fx="sum", sync_dist=True, batch_size=1)

    def on_validation_epoch_end(self):
        # Lightning cuts that one short.
        if self.trainer.sanity_checking:
            self.validations.pop()


def trainer(world_size=1, callbacks=(), **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=world_size,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(callbacks),
        callbacks=list(callbacks),
        **options,
    )


def fit(world_size=1, resume=None, workers=0, validate=False, **options):
    """A run with new objects, of which the first are made before the process group."""
    model = ValidatedModel() if validate else Model()
    loader = StreamLoader(runs.training_stream(world_size), num_workers=workers)
    held_out = StreamLoader(runs.validation_stream()) if validate else None
    running = trainer(world_size, **options)
    running.fit(model, loader, held_out, ckpt_path=resume)
    for seen in model.validations:
        assert runs.of_all_ranks(seen) == list(range(HELD_OUT))
        assert running.callback_metrics["total"] == sum(range(HELD_OUT))
    return model.seen, running.global_rank


def check_trainer(folder, world_size, workers=0, stops=range(1, 10), **options):
    kinds = {
        "step": {"every_n_train_steps": 1},
        "epoch": {"save_on_train_epoch_end": True},
        "validation": {"save_on_train_epoch_end": False},
    }
    savers = [
        type(name, (ModelCheckpoint,), {})(folder / name, "{step}", save_top_k=-1, **when)
        for name, when in kinds.items()
    ]
    seen, rank = fit(world_size, None, workers, callbacks=savers, **options)
    assert seen == expected(rank, world_size)
    saved = [path for stop in stops for path in sorted(folder.glob(f"*/step={stop}.ckpt"))]
    assert len(saved) > len(stops)
    for path in saved:
        rest, _ = fit(world_size, path, workers, **options)
        assert rest == seen[int(path.stem.removeprefix("step=")) :], path


@pytest.mark.parametrize("length", [{"max_epochs": EPOCHS}, {"max_steps": STEPS}], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"validate": True}, {"validate": True, "val_check_interval": 2}],
    ids=str,
)
def test_the_trainer_resumes_from_any_checkpoint(tmp_path, length, options):
    check_trainer(tmp_path, 1, **length, **options)


@pytest.mark.parametrize("stop", [3, 4, 6])
def test_a_run_that_max_steps_stopped_goes_on_exactly(tmp_path, stop):
    head, _ = fit(max_steps=stop, callbacks=[saver := ModelCheckpoint(tmp_path)])
    assert head + fit(1, saver.best_model_path, max_steps=STEPS)[0] == expected(0, 1)


def test_a_resumed_run_resumes_again(tmp_path):
    for name, resume in (("first", None), ("second", tmp_path / "first/step=4.ckpt")):
        saver = ModelCheckpoint(tmp_path / name, "{step}", save_top_k=-1, every_n_train_steps=1)
        fit(1, resume, max_steps=STEPS, callbacks=[saver])
    for done in (5, 8):
        rest, _ = fit(1, tmp_path / f"second/step={done}.ckpt", max_steps=STEPS)
        assert rest == expected(0, 1)[done:]


def test_limited_epochs_each_have_a_new_order(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    options = {"max_epochs": EPOCHS, "limit_train_batches": 3}
    seen, _ = fit(callbacks=[saver], **options)
    assert seen == expected(0, 1, limit=3)
    assert fit(1, tmp_path / "step=2.ckpt", **options)[0] == seen[2:]


def test_loaders_that_a_data_module_makes_anew():
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return StreamLoader(runs.training_stream(1))

        predict_dataloader = train_dataloader

    trainer(max_epochs=EPOCHS, reload_dataloaders_every_n_epochs=1).fit(model := Model(), Data())
    assert model.seen == expected(0, 1)
    assert trainer().predict(model, Data()) == expected(0, 1, 1)
    assert trainer().predict(model, StreamLoader(runs.training_stream(1))) == expected(0, 1, 1)


def test_a_bare_stream_warns_of_its_one_order():
    with pytest.warns(lazyds.LazydsWarning, match="starts over.*StreamLoader"):
        trainer(max_epochs=2).fit(Model(), StreamDataset(runs.ids(), 4))


def check_fabric(folder, world_size, workers=0, stops=range(1, 10)):
    def run(resume=None):
        loader = StreamLoader(runs.training_stream(world_size), num_workers=workers)
        fabric = lightning.Fabric(accelerator="cpu", devices=world_size)
        fabric.launch()
        batches, seen = fabric.setup_dataloaders(loader), []
        state = {"loader": batches}
        if resume:
            fabric.load(folder / resume, state)
        assert len(batches) == 4
        for epoch in range(loader.epoch, EPOCHS):
            for batch in batches:
                seen.append(batch["id"].tolist())
                if not resume:
                    fabric.save(folder / f"step{len(seen)}", state)
            if not resume:
                fabric.save(folder / f"epoch{epoch}", state)
        return seen, fabric

    seen, fabric = run()
    assert seen == expected(fabric.global_rank, world_size)
    for name, done in {"epoch0": 4, "epoch1": 8, **{f"step{n}": n for n in stops}}.items():
        assert run(name)[0] == seen[done:], name
    held_out = fabric.setup_dataloaders(StreamLoader(runs.validation_stream()))
    counted = [n for batch in held_out for n in batch["id"].tolist()]
    assert runs.of_all_ranks(counted) == list(range(HELD_OUT))


def test_fabric_resumes_from_any_checkpoint(tmp_path):
    check_fabric(tmp_path, 1)


def check_everything(folder, world_size):
    options = {"max_epochs": EPOCHS, "validate": True}
    check_trainer(folder / "a", world_size, stops=[1, 3, 4, 5], **options)
    check_trainer(folder / "b", world_size, workers=2, stops=[3, 4], max_epochs=EPOCHS)
    check_fabric(folder / "c", world_size)
    check_fabric(folder / "d", world_size, workers=2, stops=[3, 4])


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_ranks(tmp_path):
    epoch = itertools.chain(*expected(0, 2, 1), *expected(1, 2, 1))
    assert set(epoch) == set(range(SIZE))
    runs.on_ranks(check_everything, tmp_path)
