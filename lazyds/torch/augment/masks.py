"""From stored masks to tensors of ids, moved as their images are and changed in no other way."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lazyds.imaging.frame_files import split_frames
from lazyds.imaging.mask_fields import MaskReader, Sizes, check_sizes, sizes_of
from lazyds.imaging.masks import resample_mask
from lazyds.model.batches import Batch
from lazyds.model.column import Array
from lazyds.model.draws import Seeds
from lazyds.torch.augment.frames import stacked
from lazyds.torch.augment.geometry import Describe, Geometry
from lazyds.torch.collation import FrameList
from lazyds.views.windows import FRAME_VALID


class MaskPipeline:
    """Decodes and moves the masks of one variable. It never changes, so threads can share it.

    Args:
        images: The variables that the masks may belong to. One of them must have their size.
    """

    def __init__(self, reader: MaskReader, geometry: Geometry, images: Sequence[str]) -> None:
        self.reader, self.geometry, self.images = reader, geometry, images

    def __call__(
        self, batch: Batch, seeds: Seeds, describe: Describe, sizes: dict[str, Sizes]
    ) -> Any:
        """One tensor with the dimensions that are stored, or a list if sizes differ.

        Args:
            sizes: Those of the batch's images by variable, before they were cropped. It gets
                those of these masks.
        """
        name, masks = self.reader.name, self.reader.read(batch, describe)
        images = {image: sizes[image] for image in self.images if image in sizes}
        sizes[name] = sizes_of(masks, len(seeds))
        check_sizes(name, sizes[name], images, describe)
        draws = self.geometry.draws(seeds)
        if isinstance(masks, np.ndarray):
            # A ragged variable has any number of masks for a sample, as of its objects.
            owners = np.repeat(np.arange(len(seeds)), batch.counts.get(name, 1))
            moved = self._moved(masks, draws[owners], lambda at: describe(owners[at]))
            return torch.from_numpy(
                np.ascontiguousarray(np.moveaxis(moved, (-2, -1), self.reader.axes))
            )
        steps = len(masks[0]) if masks else 1
        flat = [mask for own in masks for mask in own]
        result = self._moved_each(flat, draws.repeat(steps, 0), lambda at: describe(at // steps))
        if self.reader.form != "frames":
            return result
        if isinstance(result, torch.Tensor):
            return result.reshape(len(seeds), steps, *result.shape[1:])
        return [stacked(result[at : at + steps]) for at in range(0, len(result), steps)]

    def files(self, batch: Batch) -> list[Any]:
        """Encoded masks as they are stored. A padded step of a window has no bytes."""
        name, attrs = self.reader.name, self.reader.attrs
        if self.reader.form == "files":
            return [piece.tobytes() for piece in batch.pieces(name)]
        windows = [FrameList(f.tobytes() for f in own) for own in split_frames(batch, name, attrs)]
        if FRAME_VALID in attrs:
            for at, step in np.argwhere(~batch.values[attrs[FRAME_VALID]]).tolist():
                windows[at][step] = b""
        return windows

    def _moved(self, masks: Array, draws: NDArray[np.float64], describe: Describe) -> Array:
        if self.geometry.crop:
            masks = self._cropped(masks, masks.shape[1:-2], masks.dtype, draws)
        return self._finish(masks, draws, 0, describe)

    def _moved_each(
        self, masks: list[Array], draws: NDArray[np.float64], describe: Describe
    ) -> torch.Tensor | list[torch.Tensor]:
        if masks and self.geometry.crop:
            batches = [self._cropped(masks, (), masks[0].dtype, draws)]
        elif len({mask.shape for mask in masks}) == 1:
            batches = [np.stack(masks)]
        else:
            batches = [mask[None].copy() for mask in masks]
        # There is one batch of all the masks, or one of each.
        batches = [
            self._finish(batch, draws[at : at + len(batch)], at, describe)
            for at, batch in enumerate(batches)
        ]
        if len({batch.shape[1:] for batch in batches}) != 1:
            return [torch.from_numpy(batch[0]) for batch in batches]
        return torch.from_numpy(batches[0] if len(batches) == 1 else np.concatenate(batches))

    def _cropped(
        self,
        masks: Array | list[Array],
        planes: tuple[int, ...],
        dtype: np.dtype[Any],
        draws: NDArray[np.float64],
    ) -> Array:
        assert self.geometry.crop
        size = self.geometry.crop.size
        out = np.empty((len(masks), *planes, size, size), dtype)
        for at, (mask, numbers) in enumerate(zip(masks, draws.tolist(), strict=True)):
            box = self.geometry.box(mask.shape[-2], mask.shape[-1], numbers)
            out[at] = resample_mask(mask, box[:4], size)
        return out

    def _finish(
        self, masks: Array, draws: NDArray[np.float64], first: int, describe: Describe
    ) -> Array:
        shape = len(masks), math.prod(masks.shape[1:-2]), *masks.shape[-2:]
        planes = np.ascontiguousarray(masks).reshape(shape)
        moved = self.geometry.move(planes, draws, first, describe)
        return moved.reshape(*masks.shape[:-2], *moved.shape[2:])
