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
from lazyds.model.draws import Seeds
from lazyds.model.table import Field
from lazyds.threads import map_with_idle_threads
from lazyds.torch.augment import jpeg, kernels
from lazyds.torch.augment.geometry import Describe, Geometry
from lazyds.torch.augment.kernels import Bytes
from lazyds.torch.augment.steps import Augmentation, Box, Normalize, Resizing, checked_steps
from lazyds.torch.recycling import Recycler

Images: TypeAlias = torch.Tensor | list[torch.Tensor] | list[Image.Image]
# Each image's height and width.
SizeList: TypeAlias = list[tuple[int, ...]]


class ImagePipeline:
    """Decodes and augments the images of one variable. Threads can share it.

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

        steps = checked_steps(augment)
        self.geometry = Geometry(steps)
        self.normalize = next((step for step in steps if isinstance(step, Normalize)), None)
        self._check(steps)
        self._crops, self._floats = Recycler(), Recycler()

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
        self,
        images: Bytes | Sequence[Bytes],
        seeds: Seeds,
        describe: Describe,
        sizes: SizeList | None = None,
    ) -> Images:
        """One (batch, channel, y, x) tensor, or a list if sizes differ or PIL was asked for.

        Args:
            images: A batch that may be overwritten and handed on, or each encoded file's bytes.
            seeds: One for each image. With the image, it decides the result.
            describe: Names the image at a position, for errors.
            sizes: Gets the size of each file that is decoded, before any crop.
        """
        if self.decode is None:
            if isinstance(images, np.ndarray):
                return torch.from_numpy(images)
            return [torch.from_numpy(np.array(file)) for file in images]
        draws, sizes = self.geometry.draws(seeds), [] if sizes is None else sizes

        if crop := self.geometry.crop:
            batches = [self._cropped(crop, images, draws, describe, sizes)]
        elif self.layout == "encoded":
            batches = self._decoded(images, describe)
            sizes += [batch.shape[2:] for batch in batches]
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
        def decode(at: int) -> Bytes:
            file = np.ascontiguousarray(files[at])
            header = self._header(file)
            image = jpeg.decode_rows(file, header, header.height) if header else None
            if image is None:
                image = self._by_pillow(file, describe, at)
            batch = np.empty((1, self.channels, *image.shape[:2]), np.uint8)
            kernels.to_planes(image, batch[0])
            return batch

        return map_with_idle_threads(decode, len(files))

    def _cropped(
        self,
        crop: Resizing,
        images: Bytes | Sequence[Bytes],
        draws: NDArray[np.float64],
        describe: Describe,
        sizes: SizeList,
    ) -> Bytes:
        out = self._crops.empty((len(images), self.channels, crop.size, crop.size), np.uint8)
        if self.layout != "encoded":
            images = self._channels_first(np.asarray(images)).transpose(0, 2, 3, 1)
            for region, planes in zip(map(self._region, images, draws.tolist()), out, strict=True):
                kernels.to_planes(kernels.resize(region, crop.size), planes)
            return out
        decode_region = self._region_decoder(images, draws.tolist(), describe)

        def fill(at: int) -> tuple[int, ...]:
            region, size = decode_region(at)
            kernels.to_planes(kernels.resize(region, crop.size), out[at])
            return size

        sizes += map_with_idle_threads(fill, len(out))
        return out

    def _region(self, image: Bytes, draws: list[float]) -> Bytes:
        return _cut(image, self.geometry.box(image.shape[0], image.shape[1], draws))

    def _region_decoder(
        self, files: Bytes | Sequence[Bytes], draws: list[list[float]], describe: Describe
    ) -> Callable[[int], tuple[Bytes, tuple[int, ...]]]:
        """What gives the region of the file at a position, and the size of its whole image."""
        files = [np.ascontiguousarray(file) for file in files]
        # This holds the GIL, and is slower between two decodes, which empty the processor's cache.
        headers = [self._header(file) for file in files]
        boxes = [
            self.geometry.box(header.height, header.width, numbers) if header else None
            for header, numbers in zip(headers, draws, strict=True)
        ]

        def decode(at: int) -> tuple[Bytes, tuple[int, ...]]:
            file, header, box = files[at], headers[at], boxes[at]
            if header and box:
                rows = jpeg.decode_rows(file, header, box.top + box.height, box.grid)
                if rows is not None:
                    return _cut(rows, box, box.grid), (header.height, header.width)
            image = self._by_pillow(file, describe, at)
            return self._region(image, draws[at]), image.shape[:2]

        return decode

    def _finish(
        self, batch: Bytes, draws: NDArray[np.float64], first: int, describe: Describe
    ) -> NDArray[Any]:
        batch = self.geometry.move(batch, draws, first, describe)
        if not self.normalize:
            return batch
        return kernels.normalize(batch, self.normalize, self._floats.empty(batch.shape, np.float32))


def _cut(image: Bytes, box: Box, shrink: int = 1) -> Bytes:
    top, left = box.top // shrink, box.left // shrink
    return image[top : top + box.height // shrink, left : left + box.width // shrink]


def _to_pil(planes: Bytes) -> Image.Image:
    bands = [Image.fromarray(plane) for plane in planes]
    return Image.merge({count: mode for mode, count in CHANNELS.items()}[len(bands)], bands)
