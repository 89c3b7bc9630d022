"""Items, and how they become batches."""

import itertools
from collections import UserList
from collections.abc import Collection, Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

# The documentation of `default_collate` gives this mapping as the way to extend it.
from torch.utils.data._utils.collate import default_collate_fn_map

from lazyds.errors import DatasetError
from lazyds.model.batches import companion_names
from lazyds.model.column import Array
from lazyds.model.runs import Rows, offsets_of
from lazyds.threads import cached_property


class Item(dict[str, Any]):
    """One sample by variable name. It knows which of its values are ragged."""

    ragged: Collection[str] = ()

    def copy(self) -> "Item":
        return make_item(self, self.ragged)

    def __or__(self, other: Any) -> Any:
        return make_item(dict(self) | other, self.ragged)


class TupleItem(tuple[Any, ...]):
    """One sample as a tuple."""


class FrameList(list[Any]):
    """The frames of a window that are not one tensor. A batch keeps them by sample."""


class Items(UserList[Any]):
    """The items of one batched read, which are only made if someone looks at them.

    Collating them untouched returns the batch that they came from. Stacking them would copy every
    byte a second time, and take longer than the read did.
    """

    def __init__(
        self, values: dict[str, Any], counts: dict[str, Rows], length: int, as_tuple: bool = False
    ) -> None:
        self.values, self.counts, self.length, self.as_tuple = values, counts, length, as_tuple
        # The first item, and its values as they were.
        self._first: tuple[Any, dict[str, Any]] | None = None

    def _first_item(self) -> Any:
        """`default_collate` looks at its type, so it is made without the others."""
        if self._first is None:
            values = {
                name: each[: self.counts[name][0]] if name in self.counts else each[0]
                for name, each in self.values.items()
            }
            self._first = self._item(values), values
        return self._first[0]

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        columns = [self._by_sample(name) for name in self.values]
        items = [
            self._item(dict(zip(self.values, row, strict=True)))
            for row in zip(*columns, strict=True)
        ]
        return [self._first_item(), *items[1:]] if items else []

    def __len__(self) -> int:
        return len(self.data) if "data" in self.__dict__ else self.length

    def __getitem__(self, index: Any) -> Any:
        if "data" not in self.__dict__ and self.length and index == 0:
            return self._first_item()
        return self.data[index]

    def __add__(self, other: Any) -> Any:
        return self.data + list(other)

    def __radd__(self, other: Any) -> Any:
        return list(other) + self.data

    def __mul__(self, times: Any) -> Any:
        return self.data * times

    def copy(self) -> Any:
        return list(self.data)

    # `UserList` would make another of this class, from a list. torch copies to pin and to convert.
    __rmul__, __copy__ = __mul__, copy

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)

    def untouched(self) -> bool:
        """Whether no item can have been replaced, moved or edited."""
        if "data" in self.__dict__ or self._first is None:
            return "data" not in self.__dict__
        item, original = self._first
        return self.as_tuple or (
            list(item) == list(original) and all(map(is_, item.values(), original.values()))
        )

    def batch(self, pad: bool = False) -> Any:
        """The items, collated."""
        if self.as_tuple:
            return list(self.values.values())
        batch = dict(self.values)
        for name, counts in self.counts.items():
            batch.update(_padded(name, batch[name], counts) if pad else _companions(name, counts))
        return batch

    def _by_sample(self, name: str) -> Sequence[Any]:
        values = self.values[name]
        if name in self.counts:
            edges = offsets_of(self.counts[name]).tolist()
            return [values[begin:end] for begin, end in itertools.pairwise(edges)]
        return values.unbind() if isinstance(values, torch.Tensor) else values

    def _item(self, values: dict[str, Any]) -> Any:
        return TupleItem(values.values()) if self.as_tuple else make_item(values, self.counts)


def make_item(values: Mapping[str, Any], ragged: Collection[str]) -> Item:
    item = Item(values)
    item.ragged = tuple(ragged)
    return item


def collate(items: Sequence[Any], *, ragged: Collection[str] = (), pad: bool = False) -> Any:
    """Make a batch of items. It is the `collate_fn` for ragged items.

    A ragged variable `v` is concatenated, and comes with `v_count`, each sample's number of rows,
    and `v_index`, each row's sample within the batch. Other values are stacked. Those that cannot
    be, such as text and images of different sizes, stay lists.

    Args:
        items: What an adapter gave.
        ragged: More keys to treat as ragged, such as ones that a transform adds.
        pad: Give each ragged `v` as `(batch, longest, ...)`, filled up with zeros or empty text.
            It comes with `v_count`, and with `v_mask`, which is true for the real rows. A
            `DataLoader` takes `collate_fn=functools.partial(collate, pad=True)`.

    Examples:
        >>> from lazyds.torch import collate
        >>> items = [{"tokens": [7, 8, 9]}, {"tokens": [5]}]
        >>> collate(items, ragged=["tokens"])["tokens_index"].tolist()
        [0, 0, 0, 1]
        >>> collate(items, ragged=["tokens"], pad=True)["tokens"].tolist()
        [[7, 8, 9], [5, 0, 0]]
    """
    if isinstance(items, Items) and items.untouched() and not ragged:
        check_padding(pad, items.counts, items.values)
        return items.batch(pad)
    first = items[0]
    names = first if isinstance(first, Mapping) else {}
    varying = [name for name in names if name in ragged or name in getattr(first, "ragged", ())]
    check_padding(pad, varying, names)
    if isinstance(first, TupleItem):
        return [_stack(list(values)) for values in zip(*items, strict=True)]
    if not isinstance(first, Mapping):
        return default_collate(list(items))
    batch: dict[str, Any] = {}
    extras: dict[str, Any] = {}
    for name in first:
        values = [item[name] for item in items]
        if name in varying:
            if not isinstance(values[0], list) and not np.ndim(values[0]):
                raise DatasetError(
                    f"{name!r} is ragged, but a transform has made it a single value. Give that "
                    "result a key of its own."
                )
            batch[name] = _concatenate(values)
            counts = np.array([len(each) for each in values], np.int64)
            extras.update(_padded(name, batch[name], counts) if pad else _companions(name, counts))
        else:
            batch[name] = _stack(values)
    return batch | extras


def check_padding(pad: object, ragged: Collection[str], names: Collection[str]) -> None:
    """Refuse a `pad` that is no boolean, and a key that a ragged one's mask would overwrite."""
    if not isinstance(pad, (bool, np.bool_)):
        raise DatasetError(
            f"pad must be True or False, not {pad!r}. Padding is zeros: for another value, use "
            "masked_fill with the batch's mask."
        )
    for name in ragged if pad else ():
        if (mask := _mask_name(name)) in names:
            raise DatasetError(
                f"With pad=True, batches need the name {mask!r} for the mask of the ragged "
                f"variable {name!r}. Rename {mask!r}, or leave it out of keys."
            )


def _stack(values: list[Any]) -> Any:
    if FrameList in map(type, values):
        return values
    if isinstance(values[0], torch.Tensor | np.ndarray):
        stackable = all(each.shape == values[0].shape for each in values)
    else:
        # `default_collate` would transpose rows of text.
        inner = values[0]
        while isinstance(inner, list) and inner:
            inner = inner[0]
        stackable = not isinstance(inner, str | Image.Image)
    return default_collate(values) if stackable else values


def _concatenate(values: list[Any]) -> Any:
    if all(isinstance(each, list) for each in values):
        return [row for each in values for row in each]
    return torch.cat([torch.as_tensor(each) for each in values])


def _companions(name: str, counts: Rows) -> dict[str, torch.Tensor]:
    arrays = counts.copy(), np.repeat(np.arange(len(counts)), counts)
    return dict(zip(companion_names(name), map(torch.from_numpy, arrays), strict=True))


def _mask_name(name: str) -> str:
    return f"{name}_mask"


def _padded(name: str, values: Any, counts: Rows) -> dict[str, Any]:
    """A ragged variable whose rows are end to end, as a row for each sample, with its mask."""
    longest = int(counts.max(initial=0))
    mask = np.arange(longest) < counts[:, None]
    if isinstance(values, list) and _is_text(values):
        blank = np.full(np.shape(values[:1])[1:], "")
        padded: Any = [
            values[begin:end] + [blank.tolist() for _ in range(longest - (end - begin))]
            for begin, end in itertools.pairwise(offsets_of(counts).tolist())
        ]
    else:
        padded = _scattered(torch.as_tensor(values), counts, mask)
    return {
        name: padded,
        companion_names(name)[0]: torch.from_numpy(counts.copy()),
        _mask_name(name): torch.from_numpy(mask),
    }


def _is_text(values: Any) -> bool:
    while isinstance(values, list) and values:
        values = values[0]
    return isinstance(values, str | list)


def _scattered(values: torch.Tensor, counts: Rows, mask: Array) -> torch.Tensor:
    try:
        array = values.numpy()
    except (TypeError, RuntimeError):
        # A transform's result may be one that NumPy cannot hold, as bfloat16 is.
        return pad_sequence(list(values.split(counts.tolist())), batch_first=True)
    # One assignment for the batch, where `pad_sequence` makes one for each sample.
    filled = np.zeros((*mask.shape, *array.shape[1:]), array.dtype)
    filled[mask] = array
    return torch.from_numpy(filled)


def _hook(items: Sequence[Any], *, collate_fn_map: object = None) -> Any:
    return collate(items)


default_collate_fn_map.update({Item: _hook, TupleItem: _hook})
