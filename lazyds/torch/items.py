"""From stored values to what the user is handed. Both adapters do this the same way."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
import xarray as xr

from lazyds.convert.dataset import from_dataset, item_table
from lazyds.errors import DatasetError, warn
from lazyds.imaging.fields import find_image, frame_of, layout_of, name_of
from lazyds.imaging.frame_files import frame_companions
from lazyds.imaging.mask_fields import Sizes, checked_masks, find_masks, marked_as_masks, pixel_dims
from lazyds.model.batches import Batch, check_companions
from lazyds.model.column import TEXT, Array
from lazyds.model.draws import Seeds
from lazyds.model.runs import Rows
from lazyds.model.table import Table
from lazyds.torch.augment.frames import FramePipeline
from lazyds.torch.augment.geometry import Describe
from lazyds.torch.augment.pairing import Steps, mask_pipelines, warn_of_unnamed_masks
from lazyds.torch.augment.pipeline import ImagePipeline, SizeList
from lazyds.torch.augment.steps import Augmentation, checked_steps
from lazyds.torch.by_value import ByValue
from lazyds.torch.collation import Items, TupleItem, make_item
from lazyds.views.windows import FRAME_SIZES

Decode: TypeAlias = Literal["tensor", "pil"] | None
Transform: TypeAlias = Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]] | None
Augment: TypeAlias = Sequence[Augmentation] | Mapping[str, Sequence[Augmentation]] | None

# Marks a variable that is read for another's sake, and that items do not have.
_HIDDEN = "lazyds_hidden"


def adapted_table(
    ds: xr.Dataset,
    keys: Sequence[str] | None,
    masks: Sequence[str] | None,
    *,
    as_tuple: bool,
    in_memory: bool,
) -> Table:
    """The variables that an adapter reads, with `masks` marked as such."""
    whole = from_dataset(ds)
    masks = checked_masks(whole, masks)
    if keys is None and as_tuple and "image" in whole.fields:
        labels = ["label"] if "label" in whole.fields else []
        if targets := [*labels, *masks, *find_masks(whole)]:
            keys = list(dict.fromkeys(["image", *targets]))
    table = marked_as_masks(item_table(ds, keys), masks)
    if any(FRAME_SIZES in each.attrs for each in table.fields.values()):
        needed = frame_companions(whole, list(table.fields))
        hidden = {name: replace(whole.fields[name], attrs={_HIDDEN: True}) for name in needed}
        table = replace(table, fields=table.fields | hidden)
    check_companions(table)
    slow = [name for name, each in table.fields.items() if each.column.uses_dask]
    if slow and not in_memory:
        warn(
            f"{slow} come as dask arrays from their source, or were edited, reordered or chunked "
            "outside lazyds, so each batch is computed through dask, which is slow. Open with "
            "lazyds.open and choose samples with lazyds.select, or store the result with "
            "lazyds.materialize."
        )
    return table


class ItemBuilder:
    """Decodes, augments, converts to tensors and transforms. It holds no data."""

    def __init__(
        self,
        ds: xr.Dataset,
        table: Table,
        decode: Decode,
        augment: Augment,
        transform: Transform,
        as_tuple: bool,
        *,
        masks_given: bool,
    ) -> None:
        if decode not in ("tensor", "pil", None):
            raise ValueError(f"decode must be 'tensor', 'pil' or None, not {decode!r}.")
        layouts = {name: layout_of(frame_of(each) or each) for name, each in table.fields.items()}
        steps = _steps(table, augment)
        self.masks = mask_pipelines(table, steps)
        forms = {name: each.reader.form for name, each in self.masks.items()}
        self.encoded = {name for name, layout in layouts.items() if layout == "encoded"}
        self.encoded |= {name for name, form in forms.items() if form in ("files", "frames")}
        # A sample's file, or the rows of its mask, are one value of its item.
        whole = self.encoded | {name for name, form in forms.items() if form == "rows"}
        self.ragged = set(filter(table.ragged_dim, table.fields)) - whole
        sizes = {table.fields[name].attrs.get(FRAME_SIZES) for name in self.encoded}
        self.as_tuple = as_tuple
        self.keys = [
            n for n, f in table.fields.items() if n not in sizes and _HIDDEN not in f.attrs
        ]
        steps_of_images = {name: each for name, each in steps.items() if name not in self.masks}
        self.pixels = _pixels(table, layouts, decode, steps_of_images)
        self.fixed_sizes = {
            name: tuple(dims.values())
            for name, each in table.fields.items()
            if self.masks and (dims := pixel_dims(each))
        }
        self.decode = decode
        if decode is None and any(steps.values()):
            raise ValueError('augment needs pixels, but decode is None. Pass decode="tensor".')
        if not masks_given:
            warn_of_unnamed_masks(table, steps)
        self.is_random = bool(augment)
        self.describe = name_of(from_dataset(ds))
        self.transform = _transform(table, transform)
        if as_tuple and self.ragged:
            raise DatasetError(
                f"A tuple has no place for the counts of the ragged {sorted(self.ragged)}. Leave "
                "as_tuple off, or leave them out of keys."
            )

    @property
    def works_per_sample(self) -> bool:
        """Whether making a batch's items costs much more than reading it."""
        return bool(self.pixels or self.transform or self.encoded & set(self.masks))

    def items(self, batch: Batch, rows: Rows, seeds: Seeds) -> Sequence[Any]:
        """The items of a batch that was read from `rows`."""
        if self.pixels or self.encoded or self.masks:
            values = self._values(batch, seeds, lambda at: self.describe(rows[at]))
        else:
            values = {name: _tensor(batch.values[name]) for name in self.keys}
        counts = batch.counts and {n: each for n, each in batch.counts.items() if n in self.ragged}
        if self.transform is None:
            return Items(values, counts, len(rows), self.as_tuple)
        return [
            self._finish(self.transform(item), counts) for item in Items(values, counts, len(rows))
        ]

    def _values(self, batch: Batch, seeds: Seeds, describe: Describe) -> dict[str, Any]:
        values: dict[str, Any] = dict.fromkeys(self.keys)
        sizes: dict[str, Sizes] = {
            name: np.tile(size, (len(seeds), 1, 1)) for name, size in self.fixed_sizes.items()
        }
        for name in (name for name in self.keys if name not in self.masks):
            stored, pipeline = batch.values[name], self.pixels.get(name)
            found: SizeList = []
            if isinstance(pipeline, FramePipeline):
                values[name] = pipeline(batch, seeds, describe, found)
            elif pipeline:
                images = batch.pieces(name) if name in self.encoded else stored
                values[name] = pipeline(images, seeds, describe, found)
            elif name in self.encoded:
                values[name] = [piece.tobytes() for piece in batch.pieces(name)]
            else:
                values[name] = _tensor(stored)
            if found and self.masks:
                sizes[name] = np.reshape(found, (len(seeds), -1, 2))
        for name, masks in self.masks.items():
            if self.decode is None and name in self.encoded:
                values[name] = masks.files(batch)
            else:
                values[name] = masks(batch, seeds, describe, sizes)
        return values

    def _finish(self, item: Any, ragged: Mapping[str, Rows]) -> Any:
        if not isinstance(item, dict):
            return item
        if self.as_tuple:
            kept = {name: item[name] for name in self.keys if name in item}
            return TupleItem((kept | item).values())
        return make_item(item, ragged)


def _steps(table: Table, augment: Augment) -> Steps:
    """The checked steps by variable."""
    find, masks = functools.partial(find_image, table, or_frames=True), find_masks(table)
    if not isinstance(augment, Mapping):
        augment = {find(): augment} if augment else {}
    return {
        name if name in masks else find(name): checked_steps(each) for name, each in augment.items()
    }


def _pixels(
    table: Table, layouts: Mapping[str, str | None], decode: Decode, steps: Steps
) -> dict[str, ImagePipeline | FramePipeline]:
    framed = [name for name, each in table.fields.items() if frame_of(each)]
    wanted = [n for n, layout in layouts.items() if layout == "encoded" and (decode or n in framed)]
    if decode == "pil":
        colour = [name for name, layout in layouts.items() if layout in ("chw", "hwc")]
        wanted = wanted + colour or [find_image(table, or_frames=True)]
    return {
        name: FramePipeline(name, table.fields[name], decode, steps.get(name, ()))
        if name in framed
        else ImagePipeline(table.fields[name], decode, steps.get(name, ()))
        for name in {*wanted, *steps}
    }


def _transform(table: Table, transform: Transform) -> Callable[[Any], Any] | None:
    if not isinstance(transform, Mapping):
        return None if transform is None else ByValue(transform)
    table.only(transform)
    return functools.partial(_per_key, {name: ByValue(each) for name, each in transform.items()})


def _per_key(functions: Mapping[str, ByValue], item: dict[str, Any]) -> dict[str, Any]:
    return item | {name: function(item[name]) for name, function in functions.items()}


def _tensor(values: Array) -> Any:
    if (kind := values.dtype.kind) == TEXT.kind:
        return values.tolist()
    return torch.from_numpy(values.view(np.int64) if kind in "mM" else values)
