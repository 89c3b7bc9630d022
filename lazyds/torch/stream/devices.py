"""Moving batches to a device ahead of their use."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


class DeviceTransfer:
    """`send` runs on a prefetch thread, and `receive` on the thread that uses the batch.

    To a CUDA device, the copy goes through pinned memory on a side stream, so that it overlaps the
    training step.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, None
        if device.type == "cuda":
            # Made on the user's thread, since the current device is not inherited by others.
            self.stream = torch.cuda.Stream(device)
            self.device = self.stream.device

    def send(self, batch: Any) -> tuple[Any, Any]:
        if self.stream is None:
            return _each_tensor(batch, lambda tensor: tensor.to(self.device)), None
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            return _each_tensor(batch, self._copy), self.stream.record_event()

    def receive(self, sent: tuple[Any, Any]) -> Any:
        batch, copied = sent
        if copied is not None:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(copied)
            # Else the allocator could reuse the memory while the user's stream still reads it.
            _each_tensor(batch, lambda tensor: tensor.record_stream(current))
        return batch

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        pinned = tensor.pin_memory() if tensor.device.type == "cpu" else tensor
        return pinned.to(self.device, non_blocking=True)


def _each_tensor(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: _each_tensor(each, function) for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = [_each_tensor(each, function) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
