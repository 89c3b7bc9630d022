"""`StreamLoader`: a stream as the loader that training frameworks expect.

The stream holds the place, and counts what the loop took. A copy of it does the reading, so that
nothing which workers read ahead can count. This module shares the stream's private members.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from lazyds.model.draws import seed_of
from lazyds.torch.stream.accelerate import AcceleratePass, called_from
from lazyds.torch.stream.dataset import StreamDataset
from lazyds.torch.stream.ranks import RankShare


class StreamLoader(DataLoader[Any]):
    """A stream's batches, for Lightning, Accelerate or a loop of your own.

    `len` is always a whole epoch, each finished pass starts the next epoch, and `state_dict` counts
    what the loop took, with any workers. A pass that is left early starts over. The loader may be
    made before the process group is.

    Args:
        stream: Decides the batches, their order and the ranks' shares.
        options: `DataLoader`'s, such as `num_workers` and `pin_memory`.

    Examples:
        >>> import xarray as xr
        >>> from lazyds.torch import StreamDataset, StreamLoader
        >>> loader = StreamLoader(StreamDataset(xr.Dataset({"x": ("sample", range(6))}), 4))
        >>> [len(batch["x"]) for batch in loader]
        [4, 2]
        >>> loader.epoch
        1
    """

    # Accelerate's `save_state` and `load_state` cover the loaders that say so.
    use_stateful_dataloader = True

    def __init__(self, stream: StreamDataset, **options: Any) -> None:
        if not isinstance(stream, StreamDataset):
            raise TypeError(
                f"StreamLoader takes a StreamDataset, not a {type(stream).__name__}. Write "
                "StreamLoader(StreamDataset(ds, batch_size))."
            )
        # To predict, Lightning makes a loader again from its attributes.
        if options.get("dataset") is stream:
            del options["dataset"]
        if options.pop("batch_size", None) is not None or any(
            options.get(name) for name in ("shuffle", "sampler", "batch_sampler", "drop_last")
        ):
            raise ValueError(
                "The stream makes the batches and their order. Give batch_size, shuffle, weights "
                "and remainder to the StreamDataset."
            )
        if not options.get("in_order", True):
            raise ValueError(
                "With in_order=False no state could say which batches were taken. Leave it out."
            )
        options["collate_fn"] = options.get("collate_fn") or _unchanged
        super().__init__(stream, batch_size=None, **options)
        self.stream, stream._has_loader = stream, True
        # `DataLoader` takes no sampler for an iterable, but frameworks tell a sampler the epoch.
        self._epochs = vars(self)["sampler"] = EpochFollower(stream)
        self._reader: tuple[StreamDataset, DataLoader[Any]] | None = None
        self._under_accelerate = False
        self._loaded_end: tuple[int, int] | None = None

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self.stream.epoch

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume."""
        self.stream._join_group()
        return self.stream._share.steps

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. A position that was resumed is kept if it is in this epoch."""
        self.stream._join_group()
        self.stream.set_epoch(epoch)
        if self._loaded_end and self._loaded_end[0] == epoch:
            self.stream._move(*self._loaded_end)

    def state_dict(self) -> dict[str, Any]:
        """The stream's state after the batches that the loop has taken. It is JSON-safe."""
        self.stream._join_group()
        return self.stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a loader's or a stream's state. After an epoch's end comes the next epoch."""
        stream, self._loaded_end = self.stream, None
        stream._join_group()
        stream.load_state_dict(state)
        epoch, start, _ = stream._taken
        if start and not replace(stream._share, start=start, rank=0).steps:
            self._loaded_end = epoch, start
            self._end_epoch(epoch, start, 0)
        self._epochs.loaded_between_epochs = not stream._cursor.start

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, since Lightning makes its first iterator before it says the epoch.
        stream, self._loaded_end = self.stream, None
        stream._join_group()
        epoch, start = stream.epoch, stream._cursor.start
        stream._move(epoch, start)
        share = replace(stream._share, start=start, pads_last=self._under_accelerate)
        steps, remainder = share.steps, share.unpadded_last_rows
        accelerate = AcceleratePass(remainder) if self._under_accelerate else None
        self._epochs.begin_pass()
        with accelerate.running() if accelerate else contextlib.nullcontext():
            for count, batch in enumerate(self._batches(epoch, share), 1):
                stream._taken = epoch, start, count
                # A loop that knows the length never asks for more than the last batch.
                if count == steps and stream.epoch == epoch:
                    self._end_epoch(epoch, start, count)
                if accelerate:
                    accelerate.end_of_dataloader = count == steps
                    if not stream._device:
                        batch = accelerate.on_device(batch, self.pin_memory)
                yield batch
        if not steps or stream._taken == (epoch, start, steps):
            # With remainder="exact" this rank may have had a batch fewer than the first.
            self._end_epoch(epoch, start, replace(share, rank=0).steps)

    def _end_epoch(self, epoch: int, start: int, steps: int) -> None:
        self.stream._move(epoch + 1, 0)
        self.stream._taken = epoch, start, steps

    def _batches(self, epoch: int, share: RankShare) -> Iterator[Any]:
        whole = replace(share, start=0)
        # Persistent workers keep the share that they were first given.
        if self._reader is None or self._reader[0]._share != whole:
            copy = self.stream._copy(whole)
            # As they are now: Lightning sets `worker_init_fn` on a finished loader.
            options = {name: getattr(self, name) for name in _OPTIONS}
            self._reader = copy, DataLoader(copy, **options)
        copy, loader = self._reader
        copy._move(epoch, share.start)
        # Else each pass draws from torch's own generator, and a resumed run draws once more.
        seed = seed_of("workers", copy._sampling.seed, epoch, share.start, share.rank)
        loader.generator = self.generator or torch.Generator().manual_seed(int(seed))
        return iter(loader)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` asks this, and has no other way to take a loader without sharding it."""
        self._under_accelerate = self._under_accelerate or called_from("accelerate.accelerator")
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self._under_accelerate = value

    def __getstate__(self) -> dict[str, Any]:
        # Workers belong to the process that started them.
        return vars(self) | {"_reader": None}

    def __repr__(self) -> str:
        return f"StreamLoader({len(self)} batches, epoch {self.epoch})"


class EpochFollower:
    """A loader's `sampler`, whose `set_epoch` Lightning's Trainer and Fabric call before each pass.

    Until a state is loaded or an epoch is chosen, the stream takes their number as its epoch. That
    is needed because the Trainer loads no state when it resumes between epochs.

    Afterwards a new number only shows that an epoch is over. The number itself may be wrong: Fabric
    counts from 0 again, and the Trainer counts an epoch that `max_steps` cut short.

    Attributes:
        loaded_between_epochs: Whether the next pass follows a state with no epoch under way.
    """

    def __init__(self, stream: StreamDataset) -> None:
        self._stream, self.loaded_between_epochs = stream, False
        self._told: int | None = None
        self._choices_at_pass, self._pass_follows_load = -1, False

    def begin_pass(self) -> None:
        self._choices_at_pass = self._stream._choices
        self._pass_follows_load, self.loaded_between_epochs = self.loaded_between_epochs, False

    def set_epoch(self, epoch: int) -> None:
        stream = self._stream
        stream._join_group()
        before, self._told = self._told, epoch
        current, start, taken = stream._taken
        unfinished = taken and current == stream.epoch and self._choices_at_pass == stream._choices
        if not stream._choices:
            stream._move(epoch, 0)
        elif unfinished and before not in (None, epoch):
            if self._pass_follows_load and taken == 1:
                # Resumed between epochs with `max_steps`, the Trainer ends an epoch after a batch.
                stream._move(current, replace(stream._share, start=start).position_after(1))
            else:
                stream._move(current + 1, 0)

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


_OPTIONS = set(inspect.signature(DataLoader).parameters) - {"dataset", "sampler", "shuffle"}


def _unchanged(batch: Any) -> Any:
    """torch's default would copy every list in a batch, and make lists of tuples."""
    return batch
