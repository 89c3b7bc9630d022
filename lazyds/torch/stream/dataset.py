"""`StreamDataset`: ready batches in an order that is exact, resumable and shared among ranks."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import torch
import xarray as xr
from dask.utils import parse_bytes
from torch.utils.data import IterableDataset, get_worker_info

from lazyds.errors import DatasetError, warn
from lazyds.model.batches import Batch
from lazyds.model.draws import Seeds
from lazyds.model.runs import Rows
from lazyds.threads import cached_property, usable_cores
from lazyds.torch.by_value import ByValue
from lazyds.torch.collation import check_padding, collate
from lazyds.torch.items import Augment, Decode, ItemBuilder, Transform, adapted_table
from lazyds.torch.memory import held_in_memory, keep_freed_memory
from lazyds.torch.stream.accelerate import called_from
from lazyds.torch.stream.cursor import Cursor
from lazyds.torch.stream.devices import DeviceTransfer
from lazyds.torch.stream.order import EpochOrder
from lazyds.torch.stream.planning import plan_sampling
from lazyds.torch.stream.ranks import (
    RankShare,
    Remainder,
    check_alone,
    in_group,
    rank_and_world_size,
)
from lazyds.torch.stream.reader import EpochReader
from lazyds.torch.stream.state import checked_place, describe_data, describe_order

PADDED = "padded"
# Decoding holds the GIL for a tenth of its time or more, so further threads would mostly wait.
_MOST_THREADS = 8
_ACCELERATE_LOADERS = "accelerate.data_loader"


class StreamDataset(IterableDataset[Any]):
    """An iterable of batches, whose order is a pure function of seed, epoch and position.

    Iterate over it directly, which prefetches on threads and is fastest, or under
    `DataLoader(stream, batch_size=None)` with any number of workers. The batches are the same.
    For Lightning or Accelerate, wrap it in a `StreamLoader`.
    `keys`, `in_memory`, `transform`, `decode`, `masks` and `as_tuple` are as in `MapDataset`.

    Args:
        ds: Any dataset with a `sample` dimension: a source, a cache or a view.
        batch_size: Samples in each of this rank's batches.
        shuffle: `True` for a global shuffle. `"block"` reads each chunk once an epoch, for data
            that is remote, compressed or larger than memory. `False` keeps the dataset's order.
        seed: Decides the order and the built-in augmentations. All ranks need the same one.
        rank: This process's rank. The default is from `torch.distributed`.
        world_size: The number of ranks. Give it together with `rank`, or give neither.
        remainder: What to do if the samples do not divide evenly. `"pad"` repeats up to one sample
            on each rank, so that all ranks have as many. `"drop"` gives only full batches.
            `"exact"` gives each sample once, so a rank may have one sample fewer than another.
        batch_transform: Maps one batch to another, on the prefetch threads.
        augment: Built-in augmentations, seeded by sample and epoch.
        weights: A weight for each sample, which says how often it is drawn in an epoch.
        epoch_size: How many samples all ranks together draw in an epoch. The default is the size
            of the dataset. Without weights, each epoch goes on from where the last one ended.
        pad: Pad each ragged variable `v` to the batch's longest, and add the boolean `v_mask`.
        memory_budget: The memory that the block shuffle may use in each process.
        mark_padded: Add the boolean `padded`, which marks the repeated samples, to each batch. By
            default dicts get it if there are several ranks and `remainder="pad"`.
        threads: Prefetch threads. The default is one for each core up to 8, or one in a worker.
        device: Where batches are moved to, ahead of their use.

    Examples:
        >>> import xarray as xr
        >>> from lazyds.torch import StreamDataset
        >>> stream = StreamDataset(xr.Dataset({"x": ("sample", range(6))}), batch_size=4, seed=0)
        >>> for epoch in range(2):
        ...     stream.set_epoch(epoch)
        ...     print([batch["x"].tolist() for batch in stream])
        [[5, 2, 4, 1], [3, 0]]
        [[0, 4, 5, 3], [1, 2]]
    """

    def __init__(
        self,
        ds: xr.Dataset,
        batch_size: int,
        *,
        keys: Sequence[str] | None = None,
        shuffle: bool | Literal["block"] = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Remainder = "pad",
        in_memory: bool = False,
        transform: Transform = None,
        batch_transform: Callable[[Any], Any] | None = None,
        decode: Decode = "tensor",
        augment: Augment = None,
        masks: Sequence[str] | None = None,
        as_tuple: bool = False,
        weights: Any = None,
        epoch_size: int | None = None,
        pad: bool = False,
        memory_budget: int | str = "1GiB",
        mark_padded: bool | None = None,
        threads: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be positive, not {batch_size!r}.")
        if (threads or 0) < 0:
            raise ValueError(f"threads must not be negative, and is {threads!r}.")
        if remainder not in ("pad", "drop", "exact"):
            raise ValueError(f"remainder must be 'pad', 'drop' or 'exact', not {remainder!r}.")
        if remainder == "exact" and weights is not None:
            raise ValueError(
                "remainder='exact' gives each sample once, which weights cannot. Use 'pad' or "
                "'drop' with weights."
            )
        table = adapted_table(ds, keys, masks, as_tuple=as_tuple, in_memory=in_memory)
        seed, budget = operator.index(seed), parse_bytes(memory_budget)
        self._sampling = plan_sampling(table, shuffle, seed, budget, weights, epoch_size)
        self._alone = rank is None and not in_group()
        self._items = ItemBuilder(
            ds, table, decode, augment, transform, as_tuple, masks_given=masks is not None
        )
        check_padding(pad, self._items.ragged, table.fields)
        self._mark_padded, self._pad = mark_padded, pad
        place = rank_and_world_size(rank, world_size)
        self._take_share(
            RankShare(self._sampling.epoch_draws, 0, int(batch_size), *place, remainder)
        )
        self._batch_transform = None if batch_transform is None else ByValue(batch_transform)
        self._threads, self._in_memory = threads, in_memory
        self._device = None if device is None else torch.device(device)
        self._data = describe_data(table) if in_memory else None
        self._table = held_in_memory(table) if in_memory else table
        self._cursor = Cursor()
        keep_freed_memory()
        # The epoch, the start and the batches given, of the pass that this process last took from.
        self._taken = (0, 0, 0)
        self._resumed_worker = self._has_loader = False
        # How often an epoch, a step or a state has been chosen.
        self._choices = 0

    @property
    def epoch(self) -> int:
        """The epoch that the next pass belongs to."""
        return self._cursor.epoch

    def __len__(self) -> int:
        """The batches in this rank's next pass, which after a resume is the rest of the epoch."""
        return replace(self._share, start=self._cursor.start).steps

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. A position that was resumed is kept if it is in this epoch."""
        if self._share.world_size > 1 and called_from(_ACCELERATE_LOADERS):
            warn(
                "The stream gives each rank its share, and Accelerate is about to share that out "
                "again, so most samples would never be seen. Give accelerator.prepare a "
                "lazyds.torch.StreamLoader(stream) in place of the DataLoader."
            )
        if operator.index(epoch) != self.epoch:
            self._move(epoch, 0)
        self._cursor.renew()
        self._choices += 1

    def set_step(self, step: int) -> None:
        """Go to the place that is `step` batches after the start of epoch 0."""
        if step < 0:
            raise ValueError(f"step must not be negative, and is {step}.")
        # Rank 0 has the most batches, and all ranks must agree.
        epoch, within = divmod(step, max(1, replace(self._share, rank=0).steps))
        self._move(epoch, self._share.position_after(within))
        self._choices += 1

    def state_dict(self, *, batches_consumed: int | None = None) -> dict[str, Any]:
        """Where the stream is, counting the batches that were handed out. It is JSON-safe.

        Args:
            batches_consumed: How many batches the loop has taken in this pass. Under a stock
                `DataLoader`'s workers only the loop knows, so there it is required.
        """
        state = {"version": 1, **self._data_fields(), "order": dict(self._order)}
        epoch, start, steps = self._taken
        if worker := get_worker_info():
            own = [*self._worker_id(worker), steps]
            return state | {"epoch": epoch, "position": start, "worker": own}
        if batches_consumed is None and self._cursor.in_workers:
            raise DatasetError(
                "DataLoader workers read ahead, so the stream cannot know how many batches were "
                "consumed. Pass state_dict(batches_consumed=n), counting from the start of this "
                "pass, or use torchdata's StatefulDataLoader."
            )
        if batches_consumed is not None:
            epoch, start = self.epoch, self._cursor.last_start
            steps = operator.index(batches_consumed)
        share = replace(self._share, start=start)
        if not 0 <= steps <= replace(share, rank=0).steps:
            raise ValueError(
                f"batches_consumed is {steps}, but this pass has {share.steps} batches. Count "
                "from the start of the pass, not of the run."
            )
        return state | {"epoch": epoch, "position": share.position_after(steps)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start the next pass where a state was taken, with any workers, ranks or batch size."""
        released = self._sampling.released
        if (
            released
            and isinstance(state, Mapping)
            and state.get("order") == describe_order(released)
        ):
            # The first release shuffled long text in another order, in which its run must go on.
            self._sampling, self._order = released, describe_order(released)
        epoch, position = checked_place(state, self._data_fields(), self._order, self._share.size)
        worker = get_worker_info()
        if worker or "worker" in state:
            if not worker or state.get("worker", [])[:-1] != self._worker_id(worker):
                raise DatasetError(
                    "A StatefulDataLoader's state resumes only with the same workers, ranks and "
                    "batch size. To change those, save stream.state_dict(batches_consumed=n)."
                )
            self._taken, self._resumed_worker = (epoch, position, state["worker"][-1]), True
        # The end of one epoch is the start of the next. A stateful loader restores its state
        # only when the loop begins, which is after the user has chosen that next epoch.
        elif self.epoch == epoch + 1 and not replace(self._share, start=position, rank=0).steps:
            self._move(epoch + 1, 0)
        else:
            self._move(epoch, position)
        self._choices += 1

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker and self._device:
            raise DatasetError("device= cannot work in DataLoader workers. Use num_workers=0.")
        if self._alone:
            check_alone()
        if self._has_loader and called_from(_ACCELERATE_LOADERS):
            raise DatasetError(
                "Accelerate has put a loader of its own in place of the StreamLoader, as "
                "skip_first_batches does. Leave that out: load_state restores the position."
            )
        if self._cursor.spent and not (worker and worker.id) and not self._resumed_worker:
            self._warn_of_repeat()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        epoch, start, given = *self._cursor.begin(worker.id if worker else None), 0
        if self._resumed_worker:
            epoch, start, given = self._taken
        self._taken, self._resumed_worker = (epoch, start, given), False
        share = replace(self._share, start=start)
        steps = range(number, share.steps, workers)[given:]

        def ended() -> None:
            self._cursor.end(epoch, number, workers)
            if not worker:
                # With remainder="exact" this rank may have had a batch fewer than the first.
                self._taken = epoch, start, replace(share, rank=0).steps

        if not steps:
            ended()
            return iter(())
        threads = 1 if worker else usable_cores(_MOST_THREADS)
        threads = threads if self._threads is None else self._threads
        return self._run(epoch, share, steps, given, threads, ended)

    def _run(
        self,
        epoch: int,
        share: RankShare,
        steps: range,
        given: int,
        threads: int,
        ended: Callable[[], None],
    ) -> Iterator[Any]:
        transfer, worker = DeviceTransfer(self._device), get_worker_info()
        slow_reads = any(column.block_rows for _, column in self._table.columns())
        reader = EpochReader(
            self._table,
            EpochOrder(self._sampling, epoch),
            share,
            steps,
            functools.partial(self._finish, transfer),
            costly=slow_reads or self._items.works_per_sample or bool(self._batch_transform),
            windowed=self._sampling.blocks is not None and not self._in_memory,
        )
        count, last = given, given + len(steps)
        try:
            with contextlib.closing(reader.batches(threads)) as batches:
                # Each pass counts for itself, since a loop may take a look at another in its midst.
                for count, batch in enumerate(batches, given + 1):
                    self._taken = epoch, share.start, count
                    if count == last:
                        self._cursor.last_batch_given(epoch, worker.id if worker else None)
                    yield transfer.receive(batch)
        except GeneratorExit:
            if not worker and count == last:
                self._cursor.end_owner_pass()
            raise
        ended()

    def _finish(
        self, transfer: DeviceTransfer, raw: Batch, rows: Rows, seeds: Seeds, positions: Rows
    ) -> Any:
        with transfer.gpu_current():
            batch = collate(self._items.items(raw, rows, seeds), pad=self._pad)
            if self._mark_dicts if isinstance(batch, dict) else self._mark_padded:
                batch = _marked(batch, torch.from_numpy(positions >= self._share.size))
            if self._items.as_tuple and isinstance(batch, list):
                batch = tuple(batch)
            if self._batch_transform:
                batch = self._batch_transform(batch)
        return transfer.send(batch)

    def _warn_of_repeat(self) -> None:
        # Workers may have read to the end of a resumed pass that the loop has hardly begun.
        differs = self._sampling.shuffle or self._sampling.epoch_size
        if differs or (self._cursor.in_workers and self._cursor.last_start):
            warn(
                f"Epoch {self.epoch} was read to its end, and starts over in the same order. Call "
                "set_epoch before each pass, or use lazyds.torch.StreamLoader(stream), which goes "
                "on to the next epoch and counts only the batches that your loop takes."
            )

    def _take_share(self, share: RankShare) -> None:
        if share.size and not share.steps and share.remainder == "drop":
            warn(f"remainder='drop' leaves no full batch of {share.size} samples. Use 'pad'.")
        pads = share.remainder == "pad" and share.world_size > 1 and not self._items.as_tuple
        self._mark_dicts = pads if self._mark_padded is None else self._mark_padded
        if self._mark_dicts and PADDED in self._items.keys:
            raise DatasetError(f"Batches need the name {PADDED!r}. Rename that variable.")
        self._share = share

    def _join_group(self) -> None:
        """Take a rank's share, if the process group has come to be since the stream was made."""
        if self._alone and in_group():
            rank, world_size = rank_and_world_size(None, None)
            self._take_share(replace(self._share, rank=rank, world_size=world_size))
            # Ranks that were forked or spawned with the stream all have the one cursor.
            place, self._cursor, self._alone = (self.epoch, self._cursor.start), Cursor(), False
            self._move(*place)

    def _copy(self, share: RankShare) -> Self:
        """A stream of the same data, with a place of its own."""
        other = copy.copy(self)
        other._share, other._cursor, other._has_loader = share, Cursor(), False
        return other

    def _move(self, epoch: int, position: int) -> None:
        self._cursor.move(epoch, position)
        self._taken = self.epoch, self._cursor.start, 0

    def _worker_id(self, worker: Any) -> list[int]:
        return [worker.id, worker.num_workers, self._share.world_size, self._share.batch_size]

    def _data_fields(self) -> dict[str, Any]:
        self._data = self._data or describe_data(self._table)
        return self._data

    @cached_property
    def _order(self) -> dict[str, Any]:
        return describe_order(self._sampling)

    def __repr__(self) -> str:
        return f"StreamDataset({len(self)} batches of {self._items.keys}, epoch {self.epoch})"


def _marked(batch: Any, padded: torch.Tensor) -> Any:
    if isinstance(batch, dict):
        return batch | {PADDED: padded}
    if isinstance(batch, list):
        return [*batch, padded]
    raise DatasetError(
        f"mark_padded has no place in a batch of type {type(batch).__name__}. Have the transform "
        "return a dict or a plain tuple."
    )
