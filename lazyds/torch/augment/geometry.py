"""Where augmentations move pixels. An image and its masks get the same moves from one seed."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyds.errors import DatasetError
from lazyds.model.column import Array
from lazyds.model.draws import Seeds, uniform
from lazyds.torch.augment import kernels
from lazyds.torch.augment.steps import (
    CROP_DRAWS,
    Augmentation,
    Box,
    Flip,
    Normalize,
    PadCrop,
    Resizing,
)

Describe: TypeAlias = Callable[[int], str]


class Geometry:
    """The crops and flips among some checked steps.

    Attributes:
        steps: Those steps. Equal ones move images of one size alike.
        crop: The one that resizes, which comes before the others are applied.
    """

    def __init__(self, steps: Sequence[Augmentation]) -> None:
        self.steps = tuple(step for step in steps if not isinstance(step, Normalize))
        self.crop = next((step for step in steps if isinstance(step, Resizing)), None)
        moves = [step for step in steps if isinstance(step, Flip | PadCrop)]
        # Each step has draws of its own, so adding one at the end changes none of the others.
        self._moves = [(step, CROP_DRAWS + 2 * at) for at, step in enumerate(moves)]
        self._flips_ahead = self._moves[: steps.index(self.crop) if self.crop else 0]

    def draws(self, seeds: Seeds) -> NDArray[np.float64]:
        """The numbers that decide each image's moves."""
        if not self.steps:
            return np.empty((len(seeds), 0))
        return uniform(seeds[:, None], np.arange(CROP_DRAWS + 2 * len(self._moves)))

    def box(self, height: int, width: int, draws: list[float]) -> Box:
        """The region that `crop` resizes."""
        assert self.crop
        box = self.crop.box(height, width, draws)
        # Cropping a flipped image is flipping a crop from the other side.
        if sum(isinstance(step, Flip) and draws[at] < step.p for step, at in self._flips_ahead) % 2:
            left = width - box.left - box.width
            return box._replace(left=left - left % box.grid)
        return box

    def move(
        self, batch: Array, draws: NDArray[np.float64], first: int, describe: Describe
    ) -> Array:
        """Apply all but `crop` to a contiguous (batch, channel, y, x), which may be overwritten."""
        for step, at in self._moves:
            if isinstance(step, Flip):
                kernels.flip(batch, draws[:, at] < step.p)
            elif min(batch.shape[2:]) + 2 * step.padding >= step.size:
                batch = kernels.pad_crop(batch, step, draws[:, at : at + 2])
            elif len(batch):
                raise DatasetError(
                    f"{step} does not fit in {describe(first)}, which is {batch.shape[3]} wide and "
                    f"{batch.shape[2]} high. Use a smaller size, or put a CenterCrop first."
                )
        return batch
