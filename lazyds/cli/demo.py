"""`lazyds demo`: from files to a trained model, on data that it makes up."""

import argparse
import importlib.util
import io
import tarfile
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import xarray as xr
from PIL import Image

from lazyds.api.materialize import materialize
from lazyds.api.open import open as open_lazily
from lazyds.cli import arguments
from lazyds.source_protocol import Source
from lazyds.sources.hdf5.arrays.source import HDF5
from lazyds.sources.images.source import Images

_COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200)}
_SAMPLES = 300


def register(commands: arguments.Commands) -> None:
    arguments.add_command(commands, demo).set_defaults(quiet=True)


def demo(args: argparse.Namespace) -> None:
    """Make a small HDF5 file and image tar, cache both, and train on them."""
    with tempfile.TemporaryDirectory(prefix="lazyds-demo-") as name:
        folder = Path(name)
        rng = np.random.default_rng(0)
        labels = rng.integers(len(_COLOURS), size=_SAMPLES)
        colours = np.array(list(_COLOURS.values()))[labels, None, None]
        pixels = (colours + rng.integers(-50, 50, (_SAMPLES, 40, 48, 3))).astype(np.uint8)
        with h5py.File(folder / "colours.h5", "w") as file:
            file["image"], file["label"] = pixels.transpose(0, 3, 1, 2), labels
        _write_tar(folder / "colours.tar", pixels, labels)
        cache_dir = args.cache_dir or folder / "cache"
        _tour(HDF5(folder / "colours.h5"), 'HDF5("colours.h5")', cache_dir)
        _tour(Images(folder / "colours.tar", size=32), 'Images("colours.tar", size=32)', cache_dir)


def _write_tar(path: Path, pixels: np.ndarray, labels: np.ndarray) -> None:
    with tarfile.open(path, "w") as tar:
        for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            content = io.BytesIO()
            Image.fromarray(image).save(content, "JPEG")
            member = tarfile.TarInfo(f"{list(_COLOURS)[label]}/{number}.jpg")
            member.size = content.tell()
            content.seek(0)
            tar.addfile(member, content)


def _tour(source: Source, shown: str, cache_dir: Path) -> None:
    print(f"\n>>> source = lazyds.{shown}\n>>> lazyds.open(source)", flush=True)
    with open_lazily(source, cache_dir=cache_dir) as ds:
        print(ds)
        places = []
        for _ in range(2):
            print(">>> cached = lazyds.materialize(source)", flush=True)
            began = time.perf_counter()
            cached = materialize(source, cache_dir=cache_dir)
            skipped = ", the rebuild was skipped" if cached.encoding["source"] in places else ""
            print(f"{(time.perf_counter() - began) * 1000:.0f} ms{skipped}")
            places.append(cached.encoding["source"])
        equal = xr.open_zarr(places[0]).equals(ds)
        print(f'>>> xarray.open_zarr(cached.encoding["source"]).equals(ds)\n{equal}')
    with cached:
        if importlib.util.find_spec("torch"):
            _train(cached)
        else:
            print("Training is left out: it needs the `torch` extra.")


def _train(cached: xr.Dataset) -> None:
    import torch
    from torch.utils.data import DataLoader

    from lazyds.torch import MapDataset

    print(">>> for batch in DataLoader(MapDataset(cached), batch_size=16, shuffle=True): ...")
    torch.manual_seed(0)
    model = torch.nn.Linear(3, len(_COLOURS))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=2.0), []
    for batch in DataLoader(MapDataset(cached), batch_size=16, shuffle=True):
        logits = model(batch["image"].float().mean((2, 3)) / 255)
        loss = torch.nn.functional.cross_entropy(logits, batch["label"])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    print(f"{len(losses)} batches, loss {losses[0]:.2f} -> {losses[-1]:.2f}")
