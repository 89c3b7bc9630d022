"""Windows of images. All the frames of one get the same draws, and so one crop and flip."""

import functools
import io
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from lazyds.errors import DatasetError
from lazyds.imaging.fields import frame_of
from lazyds.model.batches import Batch
from lazyds.model.draws import Seeds
from lazyds.model.runs import offsets_of
from lazyds.model.table import Field, Table
from lazyds.torch.augment.kernels import Bytes
from lazyds.torch.augment.pipeline import Describe, ImagePipeline
from lazyds.torch.augment.steps import Augmentation
from lazyds.torch.collation import FrameList
from lazyds.views.windows import ENCODED_FRAMES, FRAME_PAD, FRAME_SIZES, FRAME_VALID


def frame_companions(table: Table, names: Sequence[str]) -> list[str]:
    """The other variables without which those of `names` that are encoded frames cannot be read."""
    needed = []
    for name in names:
        attrs = table.fields[name].attrs
        if str(attrs.get("encoded")) == ENCODED_FRAMES:
            own = [attrs.get(FRAME_SIZES), *([attrs[FRAME_VALID]] if FRAME_VALID in attrs else [])]
            if lost := [each for each in own if each not in table.fields]:
                raise DatasetError(
                    f"The frames in {name!r} cannot be told apart without {lost}, which the "
                    "dataset has lost. Keep those under their names, and choose with keys=."
                )
            needed += [str(each) for each in own if each not in names]
    return needed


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

    def __call__(self, batch: Batch, seeds: Seeds, describe: Describe) -> Any:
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
            frames = self.images(frames, np.repeat(seeds, steps), describe_frame)
        if isinstance(frames, torch.Tensor):
            return frames.reshape(len(seeds), steps, *frames.shape[1:])
        return [_stacked(frames[at : at + steps]) for at in range(0, len(frames), steps)]

    def _files(self, batch: Batch, describe: Describe) -> list[Bytes]:
        sizes = batch.values[self.attrs[FRAME_SIZES]]
        if sizes.ndim != 2 or (sizes.sum(1) != batch.counts[self.name]).any():
            raise DatasetError(
                f"{self.attrs[FRAME_SIZES]!r} no longer gives the sizes of the frames in "
                f"{self.name!r}. Choose steps by the offsets of lazyds.windows, and not with isel."
            )
        files = np.split(batch.values[self.name], offsets_of(sizes.ravel())[1:])[:-1]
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


def _stacked(frames: list[Any]) -> Any:
    is_even = isinstance(frames[0], torch.Tensor) and len({each.shape for each in frames}) == 1
    return torch.stack(frames) if is_even else FrameList(frames)
