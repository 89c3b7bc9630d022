"""Moving batches to a device ahead of their use."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch


class DeviceTransfer:
    """`send` runs on a prefetch thread, and `receive` on the thread that uses the batch.

    To a CUDA device, the copy goes through pinned memory on a side stream, so that it overlaps the
    training step. With no device, batches stay where they are.
    """

    def __init__(self, device: torch.device | None) -> None:
        self.device, self._stream, self._gpu = device, None, None
        # Asked on the user's thread, since others do not inherit the current device.
        if device is not None and device.type == "cuda":
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
            self.device, self._stream = torch.device("cuda", self._gpu), _side_stream(self._gpu)
        elif torch.cuda.is_initialized():
            self._gpu = torch.cuda.current_device()

    def gpu_current(self) -> contextlib.AbstractContextManager[Any]:
        """Make the batches' GPU, or else the user's, the current one of a prefetch thread."""
        return contextlib.nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)

    def send(self, batch: Any) -> tuple[Any, Any]:
        if self.device is None:
            return batch, None
        if self._stream is None:
            return _each_movable(batch, lambda each: each.to(self.device)), None
        with self.gpu_current(), torch.cuda.stream(self._stream):
            return _each_movable(batch, self._start_copy), self._stream.record_event()

    def receive(self, sent: tuple[Any, Any]) -> Any:
        batch, copied = sent
        if copied is None:
            return batch
        torch.cuda.current_stream(self.device).wait_event(copied)
        return _each_movable(batch, self._end_copy)

    def _start_copy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        pinned = value.pin_memory() if value.device.type == "cpu" else value
        return pinned.to(self.device, non_blocking=True)

    def _end_copy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            # Its tensors are out of reach of `record_stream`, so it moves on the user's stream.
            return value.to(self.device)
        # Else the allocator could reuse the memory while the user's stream still reads it.
        value.record_stream(torch.cuda.current_stream(self.device))
        return value


@functools.cache
def _side_stream(gpu: int) -> torch.cuda.Stream:
    """One for each device, since torch reuses memory only on the stream that allocated it."""
    return torch.cuda.Stream(gpu)


def _each_movable(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of a batch, of the same types, with a function applied to all that has a `to`."""
    if isinstance(value, str | bytes | type):
        return value
    if callable(getattr(value, "to", None)):
        return function(value)
    each = functools.partial(_each_movable, function=function)
    if isinstance(value, tuple):
        items = map(each, value)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping | MutableSequence):
        clone = copy.copy(value)
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            clone[key] = each(item)
        return clone
    if isinstance(value, Mapping):
        return {key: each(item) for key, item in value.items()}
    # `pin_memory` is how a class tells a `DataLoader` that it holds tensors.
    if dataclasses.is_dataclass(value) or hasattr(value, "pin_memory"):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        clone = copy.copy(value)
        for name in {*getattr(value, "__dict__", ()), *(field.name for field in fields)}:
            if hasattr(value, name):
                # A dataclass may be frozen.
                object.__setattr__(clone, name, each(getattr(value, name)))
        return clone
    return value
