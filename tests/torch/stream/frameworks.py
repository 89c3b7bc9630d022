"""Training runs under Lightning and Accelerate. Each check runs alone, and on each of two ranks."""

import itertools
import socket
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import xarray as xr

from lazyds.torch import StreamDataset
from tests.making import output_of, start_python

SIZE, EPOCHS = 13, 3
# The validation set leaves the second of two ranks a batch short.
HELD_OUT = 9


def ids(size=SIZE):
    return xr.Dataset({"id": ("sample", np.arange(size))})


def batch_size(world_size):
    """An epoch has four steps."""
    return 4 // world_size


def training_stream(world_size):
    return StreamDataset(ids(), batch_size(world_size), seed=7)


def validation_stream():
    return StreamDataset(ids(HELD_OUT), 2, remainder="exact")


def expected(rank, world_size, epochs=EPOCHS, limit=None):
    """A rank's batches through a whole run, from a stream that is told everything."""
    stream = StreamDataset(ids(), batch_size(world_size), seed=7, rank=rank, world_size=world_size)
    batches = []
    for epoch in range(epochs):
        stream.set_epoch(epoch)
        batches += [batch["id"].tolist() for batch in itertools.islice(stream, limit)]
    return batches


def of_all_ranks(values):
    if not dist.is_initialized():
        return sorted(values)
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, values)
    return sorted(itertools.chain(*gathered))


def network():
    """It has buffers, which DDP sends between ranks."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    layers.register_buffer("unused", torch.zeros(1))
    return layers


def loss(model, batch):
    return model(batch["id"][:, None] / SIZE).square().mean()


def on_ranks(check, folder, world_size=2):
    """Call `check(folder, world_size)` in processes with the environment that torchrun gives."""
    # torch's own store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    code = f"""
        import pathlib, sys, warnings, lazyds, torch
        sys.path.insert(0, {str(Path(__file__).parents[3])!r})
        from {check.__module__} import {check.__name__} as check
        warnings.simplefilter("error", lazyds.LazydsWarning)
        check(pathlib.Path(sys.argv[1]), {world_size})
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        start_python(code, folder, RANK=str(n), LOCAL_RANK=str(n), **shared)
        for n in range(world_size)
    ]
    try:
        for rank in ranks:
            output_of(rank)
    finally:
        for rank in ranks:
            rank.kill()
        del store
