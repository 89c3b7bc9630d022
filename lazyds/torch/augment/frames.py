"""Windows of images. All the frames of one get the same draws, and so one crop and flip."""

import functools
import io
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from lazyds.imaging.fields import frame_of
from lazyds.imaging.frame_files import split_frames
from lazyds.model.batches import Batch
from lazyds.model.draws import Seeds
from lazyds.model.table import Field
from lazyds.torch.augment.geometry import Describe
from lazyds.torch.augment.kernels import Bytes
from lazyds.torch.augment.pipeline import ImagePipeline, SizeList
from lazyds.torch.augment.steps import Augmentation
from lazyds.torch.collation import FrameList
from lazyds.views.windows import FRAME_PAD, FRAME_SIZES, FRAME_VALID


class FramePipeline:
    """`ImagePipeline` for a variable whose samples are each several frames."""

    def __init__(
        self,
        name: str,
        field: Field,
        decode: Literal["tensor", "pil"] | None,
        augment: Sequence[Augmentation] = (),
    ) -> None:
        self.name, self.attrs = name, field.attrs
        self.images = ImagePipeline(frame_of(field) or field, decode, augment)

    def __call__(self, batch: Batch, seeds: Seeds, describe: Describe, sizes: SizeList) -> Any:
        """One (batch, step, channel, y, x) tensor, or lists for bytes, PIL and unequal sizes."""
        values = batch.values[self.name]
        is_encoded = self.images.layout == "encoded"
        steps = (batch.values[self.attrs[FRAME_SIZES]] if is_encoded else values).shape[1]

        def describe_frame(at: int) -> str:
            return f"frame {at % steps} of {describe(at // steps)}"

        frames: Any
        if is_encoded:
            frames = self._files(batch, describe_frame)
        else:
            frames = values.reshape(len(values) * steps, *values.shape[2:])
        if is_encoded and self.images.decode is None:
            frames = [each.tobytes() for each in frames]
        else:
            frames = self.images(frames, np.repeat(seeds, steps), describe_frame, sizes)
        if isinstance(frames, torch.Tensor):
            return frames.reshape(len(seeds), steps, *frames.shape[1:])
        return [stacked(frames[at : at + steps]) for at in range(0, len(frames), steps)]

    def _files(self, batch: Batch, describe: Describe) -> list[Bytes]:
        files = [file for own in split_frames(batch, self.name, self.attrs) for file in own]
        if FRAME_VALID in self.attrs:
            for at in np.flatnonzero(~batch.values[self.attrs[FRAME_VALID]]).tolist():
                if self.images.decode is None:
                    files[at] = files[at][:0]
                else:
                    edge = self.images.decoder.decode(files[at], describe, at)
                    files[at] = _plain_file(edge.mode, edge.size, int(self.attrs[FRAME_PAD]))
        return files


@functools.lru_cache(8)
def _plain_file(mode: str, size: tuple[int, int], value: int) -> Bytes:
    """An image of one value, as a file, so that it is augmented as its neighbours are."""
    file = io.BytesIO()
    Image.new(mode, size, (value,) * Image.getmodebands(mode)).save(file, "TIFF")
    return np.frombuffer(file.getvalue(), np.uint8)


def stacked(frames: list[Any]) -> Any:
    """The frames of one window as a tensor, if they are tensors of one size."""
    is_even = isinstance(frames[0], torch.Tensor) and len({each.shape for each in frames}) == 1
    return torch.stack(frames) if is_even else FrameList(frames)
