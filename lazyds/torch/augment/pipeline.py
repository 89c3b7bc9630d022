"""From stored images to the tensors that a model gets: decoding and augmentation in one pass."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from lazyds.errors import DatasetError
from lazyds.imaging.decode import CHANNELS, ImageDecoder
from lazyds.imaging.fields import layout_of
from lazyds.model.draws import Seeds, uniform
from lazyds.model.table import Field
from lazyds.torch.augment import jpeg, kernels
from lazyds.torch.augment.kernels import Bytes
from lazyds.torch.augment.steps import (
    CROP_DRAWS,
    Augmentation,
    Box,
    Flip,
    Normalize,
    PadCrop,
    Resizing,
    checked,
)

Describe: TypeAlias = Callable[[int], str]


class ImagePipeline:
    """Decodes and augments the images of one variable. It never changes, so threads can share it.

    Args:
        field: The variable. Only its layout and attrs are kept.
        decode: `"tensor"`, `"pil"`, or `None` for the values as they are stored.
        augment: The built-in augmentations, in order.
    """

    def __init__(
        self,
        field: Field,
        decode: Literal["tensor", "pil"] | None,
        augment: Sequence[Augmentation] = (),
    ) -> None:
        if decode not in ("tensor", "pil", None):
            raise ValueError(f'decode must be "tensor", "pil" or None, not {decode!r}.')
        self.layout, self.decode = layout_of(field), decode
        if self.layout is None:
            raise DatasetError(
                f"A variable of {field.column.dtype} on {field.dims} holds no images: that takes "
                "encoded files or uint8 pixels."
            )
        self.decoder = ImageDecoder.from_attrs(field.attrs)
        if self.layout == "encoded":
            self.channels = CHANNELS[self.decoder.mode]
        else:
            axis = {"chw": 1, "hwc": 3}.get(self.layout)
            self.channels = field.column.shape[axis] if axis else 1

        steps = checked(augment)
        self.crop = next((step for step in steps if isinstance(step, Resizing)), None)
        self.normalize = next((step for step in steps if isinstance(step, Normalize)), None)
        moves = [step for step in steps if isinstance(step, Flip | PadCrop)]
        ahead = steps.index(self.crop) if self.crop else 0
        # Each step has draws of its own, so adding one at the end changes none of the others.
        self.moves = [(step, CROP_DRAWS + 2 * at) for at, step in enumerate(moves)]
        self.flips_ahead = self.moves[:ahead]
        self.draws = CROP_DRAWS + 2 * len(moves) if self.crop or moves else 0
        self._check(steps)

    def _check(self, steps: Sequence[Augmentation]) -> None:
        if steps and self.decode is None:
            raise ValueError('augment needs pixels, but decode is None. Pass decode="tensor".')
        if self.decode == "pil" and self.channels not in CHANNELS.values():
            raise DatasetError(
                f'A PIL image cannot have {self.channels} channels. Pass decode="tensor".'
            )
        if self.normalize and self.decode == "pil":
            raise ValueError(
                'A PIL image cannot hold the floats of Normalize. Pass decode="tensor", or '
                "normalize in transform=."
            )
        if self.normalize:
            given = max(np.size(self.normalize.mean), np.size(self.normalize.std))
            if given not in (1, self.channels):
                raise DatasetError(
                    f"{self.normalize} has values for {given} channels, but the images have "
                    f"{self.channels}. Give one value, or one for each channel."
                )

    def __call__(
        self, images: Bytes | Sequence[Bytes], seeds: Seeds, describe: Describe
    ) -> torch.Tensor | list[torch.Tensor] | list[Image.Image]:
        """One (batch, channel, y, x) tensor, or a list if sizes differ or PIL was asked for.

        Args:
            images: A batch that may be overwritten and handed on, or each encoded file's bytes.
            seeds: One for each image. With the image, it decides the result.
            describe: Names the image at a position, for errors.
        """
        if self.decode is None:
            if isinstance(images, np.ndarray):
                return torch.from_numpy(images)
            return [torch.from_numpy(np.array(file)) for file in images]
        draws = np.empty((len(images), 0))
        if self.draws:
            draws = uniform(seeds[:, None], np.arange(self.draws))

        if self.crop:
            batches = [self._cropped(self.crop, images, draws, describe)]
        elif self.layout == "encoded":
            batches = self._decoded(images, describe)
        else:
            batches = [np.ascontiguousarray(self._channels_first(np.asarray(images)))]
        # There is one batch of all the images, or one of each.
        batches = [
            self._finish(batch, draws[at : at + len(batch)], at, describe)
            for at, batch in enumerate(batches)
        ]

        if self.decode == "pil":
            return [_to_pil(image) for batch in batches for image in batch]
        if len({batch.shape[1:] for batch in batches}) != 1:
            return [torch.from_numpy(batch[0]) for batch in batches]
        return torch.from_numpy(batches[0] if len(batches) == 1 else np.concatenate(batches))

    def _channels_first(self, batch: Bytes) -> Bytes:
        if self.layout == "hw":
            return batch[:, None]
        return batch if self.layout == "chw" else batch.transpose(0, 3, 1, 2)

    def _header(self, file: Bytes) -> jpeg.Header | None:
        header = jpeg.read_header(file) if self.decoder.mode == "RGB" else None
        return None if header and header.may_turn and self.decoder.exif_orientation else header

    def _by_pillow(self, file: Bytes, describe: Describe, at: int) -> Bytes:
        """Any image file as (y, x, channel). It is Pillow that decides which ones are damaged."""
        return np.atleast_3d(np.asarray(self.decoder.decode(file, describe, at)))

    def _decoded(self, files: Bytes | Sequence[Bytes], describe: Describe) -> list[Bytes]:
        batches = []
        for at, file in enumerate(files):
            file = np.ascontiguousarray(file)
            header = self._header(file)
            image = jpeg.decode_rows(file, header, header.height) if header else None
            if image is None:
                image = self._by_pillow(file, describe, at)
            batches.append(np.empty((1, self.channels, *image.shape[:2]), np.uint8))
            kernels.split(image, batches[-1][0])
        return batches

    def _cropped(
        self,
        crop: Resizing,
        images: Bytes | Sequence[Bytes],
        draws: NDArray[np.float64],
        describe: Describe,
    ) -> Bytes:
        out = np.empty((len(images), self.channels, crop.size, crop.size), np.uint8)
        if self.layout != "encoded":
            images = self._channels_first(np.asarray(images)).transpose(0, 2, 3, 1)
        for at, (image, numbers) in enumerate(zip(images, draws.tolist(), strict=True)):
            region = None
            if self.layout == "encoded":
                image = np.ascontiguousarray(image)
                if header := self._header(image):
                    box = self._box(crop, header.height, header.width, numbers)
                    rows = jpeg.decode_rows(image, header, box.top + box.height, box.grid)
                    region = None if rows is None else _cut(rows, box, box.grid)
                if region is None:
                    image = self._by_pillow(image, describe, at)
            if region is None:
                region = _cut(image, self._box(crop, image.shape[0], image.shape[1], numbers))
            kernels.split(kernels.resize(region, crop.size), out[at])
        return out

    def _box(self, crop: Resizing, height: int, width: int, draws: list[float]) -> Box:
        box = crop.box(height, width, draws)
        # Cropping a flipped image is flipping a crop from the other side.
        if sum(isinstance(step, Flip) and draws[at] < step.p for step, at in self.flips_ahead) % 2:
            left = width - box.left - box.width
            return box._replace(left=left - left % box.grid)
        return box

    def _finish(
        self, batch: Bytes, draws: NDArray[np.float64], first: int, describe: Describe
    ) -> NDArray[Any]:
        for step, at in self.moves:
            if isinstance(step, Flip):
                kernels.flip(batch, draws[:, at] < step.p)
            elif min(batch.shape[2:]) + 2 * step.padding >= step.size:
                batch = kernels.pad_crop(batch, step, draws[:, at : at + 2])
            elif len(batch):
                raise DatasetError(
                    f"{step} does not fit in {describe(first)}, which is {batch.shape[3]} wide and "
                    f"{batch.shape[2]} high. Use a smaller size, or put a CenterCrop first."
                )
        return kernels.normalize(batch, self.normalize) if self.normalize else batch


def _cut(image: Bytes, box: Box, shrink: int = 1) -> Bytes:
    top, left = box.top // shrink, box.left // shrink
    return image[top : top + box.height // shrink, left : left + box.width // shrink]


def _to_pil(planes: Bytes) -> Image.Image:
    bands = [Image.fromarray(plane) for plane in planes]
    return Image.merge({count: mode for mode, count in CHANNELS.items()}[len(bands)], bands)
