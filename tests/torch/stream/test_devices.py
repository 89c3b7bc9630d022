"""With no GPU, batches go to the meta device, and a stand-in records the calls to CUDA."""

import collections
import contextlib
import dataclasses
import threading
import types

import torch
from torch.nn.utils.rnn import pack_sequence

from lazyds.torch import StreamDataset
from lazyds.torch.stream import devices


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    name: str = "kept"


class Pinnable:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return Pinnable(self.x.pin_memory())


class Movable:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Movable(self.x.to(device))


def test_objects_reach_the_device_and_keep_their_types(hundred):
    kinds = [Frozen, Pinnable, Movable, collections.namedtuple("Named", "x")]

    def nested(batch):
        objects = collections.deque(kind(batch["x"]) for kind in kinds)
        return Frozen(collections.OrderedDict(all=objects, packed=pack_sequence(list(batch["x"]))))

    batch = next(iter(StreamDataset(hundred, 8, batch_transform=nested, device="meta")))
    assert (batch.name, type(batch.x)) == ("kept", collections.OrderedDict)
    assert [(type(each), each.x.is_meta) for each in batch.x["all"]] == [(k, True) for k in kinds]
    assert batch.x["packed"].data.is_meta and batch.x["packed"].batch_sizes.is_cpu


def test_each_gpu_has_one_side_stream(monkeypatch):
    made = []
    monkeypatch.setattr(torch.cuda, "Stream", lambda gpu: made.append(gpu) or object())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    try:
        for name in ("cuda", "cuda:1", "cuda:0", "cuda:0"):
            devices.DeviceTransfer(torch.device(name))
    finally:
        devices._side_stream.cache_clear()
    assert made == [1, 0]


def test_transforms_run_with_the_users_gpu_current(hundred, monkeypatch):
    current = threading.local()

    @contextlib.contextmanager
    def device(gpu):
        current.gpu = gpu
        yield
        del current.gpu

    cuda = types.SimpleNamespace(
        is_initialized=lambda: True, current_device=lambda: 3, device=device
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    stream = StreamDataset(hundred, 50, threads=2, batch_transform=lambda _: current.gpu)
    assert list(stream) == [3, 3]
