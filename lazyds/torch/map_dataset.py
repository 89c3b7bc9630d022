"""`MapDataset`: any dataset behind PyTorch's map-style protocol."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch.utils.data import Dataset

from lazyds.model.batches import read_batch
from lazyds.torch.collation import collate
from lazyds.torch.items import Augment, Decode, ItemBuilder, Transform, adapted_table
from lazyds.torch.memory import held_in_memory, keep_freed_memory
from lazyds.views.selection import as_rows


class MapDataset(Dataset[Any]):
    """A map-style dataset whose items are dicts of tensors, and which reads whole batches at once.

    Args:
        ds: Any dataset with a `sample` dimension: a source, a cache or a view.
        keys: The variables that items have. The default is all that lie along the samples.
        in_memory: Read everything now, and hold it once for all workers.
        transform: A function from an item to an item, or a mapping from each key to a function of
            its value.
        decode: How items hold encoded images: `"tensor"` gives CHW uint8 tensors, `"pil"` PIL
            images, and `None` bytes.
        augment: Built-in augmentations for the image variable, or a mapping from key to them.
            They run before `transform`, and draw from torch's generator.
        masks: Variables to treat as masks, besides those that `lazyds.Samples` marks. A mask is
            cropped and flipped with its image, and its values are never blended or normalised.
        as_tuple: Give tuples in the order of `keys`. For images, `keys` then defaults to `image`,
            `label` and any masks.

    Examples:
        >>> import xarray as xr
        >>> from lazyds.torch import MapDataset
        >>> from torch.utils.data import DataLoader
        >>> ds = xr.Dataset({"x": ("sample", [1, 2, 3])})
        >>> list(DataLoader(MapDataset(ds), batch_size=2))
        [{'x': tensor([1, 2])}, {'x': tensor([3])}]
    """

    def __init__(
        self,
        ds: xr.Dataset,
        *,
        keys: Sequence[str] | None = None,
        in_memory: bool = False,
        transform: Transform = None,
        decode: Decode = "tensor",
        augment: Augment = None,
        masks: Sequence[str] | None = None,
        as_tuple: bool = False,
    ) -> None:
        table = adapted_table(ds, keys, masks, as_tuple=as_tuple, in_memory=in_memory)
        self._items = ItemBuilder(
            ds, table, decode, augment, transform, as_tuple, masks_given=masks is not None
        )
        self._table = held_in_memory(table) if in_memory else table
        self._length = len(table)
        keep_freed_memory()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | Sequence[int]) -> Any:
        """One item, or a batch for a list of indices, as from `sampler=BatchSampler(...)`."""
        try:
            row = operator.index(index)  # type: ignore[arg-type]
        except TypeError:
            if np.ndim(index) != 1:
                raise
        else:
            return self.__getitems__([row])[0]
        return collate(self.__getitems__(index))  # type: ignore[arg-type]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        rows = as_rows(indices, self._length)
        if self._items.is_random:
            seeds = torch.randint(2**62, (len(rows),), device="cpu").numpy().view(np.uint64)
        else:
            seeds = np.zeros(len(rows), np.uint64)
        return self._items.items(read_batch(self._table, rows), rows, seeds)

    def __repr__(self) -> str:
        return f"MapDataset({self._length} samples of {self._items.keys})"
