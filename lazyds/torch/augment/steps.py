"""Descriptions of the built-in augmentations, which the adapters fuse with decoding."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

# torchvision's number of tries at a crop that fits.
_ATTEMPTS = 10
# How many uniform numbers a crop may use.
CROP_DRAWS = 2 + 2 * _ATTEMPTS


class Box(NamedTuple):
    """A region of an image, in pixels.

    Attributes:
        grid: Divides the other four, and the region may be decoded that many times smaller.
    """

    top: int
    left: int
    height: int
    width: int
    grid: int = 1


@dataclass(frozen=True)
class RandomResizedCrop:
    """A random region resized to `size` by `size`, drawn as torchvision draws it.

    Args:
        size: The side of the result.
        scale: The least and greatest share of the image's area.
        ratio: The least and greatest width over height.

    Examples:
        >>> import numpy as np, xarray as xr
        >>> from lazyds.torch import MapDataset, RandomResizedCrop
        >>> pixels = np.ones((1, 3, 48, 64), "uint8")
        >>> ds = xr.Dataset({"image": (("sample", "channel", "y", "x"), pixels)})
        >>> MapDataset(ds, augment=[RandomResizedCrop(32, scale=(0.5, 1))])[0]["image"].shape
        torch.Size([3, 32, 32])
    """

    size: int
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        _whole(self, "size", least=1)
        scale, ratio = _numbers(self, "scale"), _numbers(self, "ratio")
        ordered = len(scale) == 2 and 0 < scale[0] <= scale[1] <= 1
        _require(self, "scale", ordered, "a pair with 0 < least <= greatest <= 1")
        ordered = len(ratio) == 2 and 0 < ratio[0] <= ratio[1]
        _require(self, "ratio", ordered, "a pair with 0 < least <= greatest")

    def box(self, height: int, width: int, draws: Sequence[float]) -> Box:
        """The region of an image of this size, given `CROP_DRAWS` numbers in [0, 1)."""
        (small, large), (narrow, wide) = self.scale, self.ratio
        for at in range(2, CROP_DRAWS, 2):
            area = height * width * (small + (large - small) * draws[at])
            ratio = narrow * (wide / narrow) ** draws[at + 1]
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < h <= height and 0 < w <= width:
                top, left = int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1))
                break
        else:
            h = max(1, min(height, round(width / narrow)))
            w = max(1, min(width, round(height * wide)))
            top, left = (height - h) // 2, (width - w) // 2
        # A JPEG decodes at 1/2, 1/4 or 1/8 scale. Edges move by under two pixels of the result
        # to lie on that grid, whatever the format, so that the format never changes the region.
        grid = next((n for n in (8, 4, 2) if min(h, w) >= n * self.size), 1)
        return Box(top - top % grid, left - left % grid, h - h % grid, w - w % grid, grid)


@dataclass(frozen=True)
class CenterCrop:
    """The central square, resized to `size` by `size`.

    Args:
        size: The side of the result.
        fraction: The square's side as a share of the image's shorter side. With 1 this is
            BigGAN's crop, and 0.875 is usual for evaluation on ImageNet.

    Examples:
        >>> import numpy as np, xarray as xr
        >>> from lazyds.torch import CenterCrop, MapDataset
        >>> pixels = np.ones((1, 3, 48, 64), "uint8")
        >>> ds = xr.Dataset({"image": (("sample", "channel", "y", "x"), pixels)})
        >>> MapDataset(ds, augment=[CenterCrop(32, fraction=0.875)])[0]["image"].shape
        torch.Size([3, 32, 32])
    """

    size: int
    fraction: float = 1.0

    def __post_init__(self) -> None:
        _whole(self, "size", least=1)
        fits = isinstance(self.fraction, Real) and 0 < self.fraction <= 1
        _require(self, "fraction", fits, "above 0 and at most 1")

    def box(self, height: int, width: int, draws: Sequence[float]) -> Box:
        """The region of an image of this size."""
        side = max(1, round(min(height, width) * self.fraction))
        return Box(round((height - side) / 2), round((width - side) / 2), side, side)


@dataclass(frozen=True)
class RandomSquareCrop:
    """The largest square, anywhere along the longer side, resized to `size` by `size`.

    Examples:
        >>> import numpy as np, xarray as xr
        >>> from lazyds.torch import MapDataset, RandomSquareCrop
        >>> pixels = np.ones((1, 3, 48, 64), "uint8")
        >>> ds = xr.Dataset({"image": (("sample", "channel", "y", "x"), pixels)})
        >>> MapDataset(ds, augment=[RandomSquareCrop(32)])[0]["image"].shape
        torch.Size([3, 32, 32])
    """

    size: int

    def __post_init__(self) -> None:
        _whole(self, "size", least=1)

    def box(self, height: int, width: int, draws: Sequence[float]) -> Box:
        """The region of an image of this size, given two numbers in [0, 1)."""
        side = min(height, width)
        top, left = int(draws[0] * (height - side + 1)), int(draws[1] * (width - side + 1))
        return Box(top, left, side, side)


@dataclass(frozen=True)
class PadCrop:
    """A random `size` by `size` window on the image with `padding` zeros on each side.

    Examples:
        >>> import numpy as np, xarray as xr
        >>> from lazyds.torch import MapDataset, PadCrop
        >>> pixels = np.ones((1, 3, 32, 32), "uint8")
        >>> ds = xr.Dataset({"image": (("sample", "channel", "y", "x"), pixels)})
        >>> MapDataset(ds, augment=[PadCrop(32, padding=4)])[0]["image"].shape
        torch.Size([3, 32, 32])
    """

    size: int
    padding: int = 4

    def __post_init__(self) -> None:
        _whole(self, "size", least=1)
        _whole(self, "padding", least=0)


@dataclass(frozen=True)
class Flip:
    """Swaps left and right, with probability `p`.

    Examples:
        >>> import numpy as np, xarray as xr
        >>> from lazyds.torch import Flip, MapDataset
        >>> ds = xr.Dataset({"image": (("sample", "channel", "y", "x"), np.uint8([[[[1, 2, 3]]]]))})
        >>> MapDataset(ds, augment=[Flip(p=1)])[0]["image"].tolist()
        [[[3, 2, 1]]]
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        _require(self, "p", isinstance(self.p, Real) and 0 <= self.p <= 1, "from 0 to 1")


@dataclass(frozen=True)
class Normalize:
    """`(pixel / 255 - mean) / std` in float32. Each is one number, or one for each channel.

    Examples:
        >>> import numpy as np, xarray as xr
        >>> from lazyds.torch import MapDataset, Normalize
        >>> ds = xr.Dataset({"image": (("sample", "channel", "y", "x"), np.uint8([[[[0, 255]]]]))})
        >>> MapDataset(ds, augment=[Normalize(0.5, 0.5)])[0]["image"].tolist()
        [[[-1.0, 1.0]]]
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        mean, std = _numbers(self, "mean"), _numbers(self, "std")
        _require(self, "std", min(std) > 0, "above 0")
        fits = len(mean) == len(std) or 1 in (len(mean), len(std))
        _require(self, "std", fits, f"one number, or {len(mean)} like mean")
        _require(self, "mean", max(mean) <= 1, "at most 1, since pixels are first divided by 255")


Resizing: TypeAlias = RandomResizedCrop | CenterCrop | RandomSquareCrop
Augmentation: TypeAlias = Resizing | PadCrop | Flip | Normalize


def checked_steps(augment: Iterable[Augmentation]) -> tuple[Augmentation, ...]:
    """The steps as a tuple, if they are built-in ones in an order that can be fused."""
    if not isinstance(augment, Iterable):
        raise TypeError(
            f"augment takes a list of lazyds's augmentations, not {augment!r}. "
            "A function of your own goes in transform=."
        )
    steps = tuple(augment)
    for at, step in enumerate(steps):
        if not isinstance(step, Augmentation):
            raise TypeError(
                f"augment takes instances of the augmentations in lazyds.torch, not {step!r}. "
                "Transforms from torchvision, timm or your own code go in transform=."
            )
        for before in steps[:at]:
            if isinstance(before, Normalize):
                raise ValueError(f"{step} comes after {before}. Put one Normalize last.")
            if isinstance(step, Resizing) and not isinstance(before, Flip):
                raise ValueError(
                    f"{step} comes after {before}, but it is part of decoding. Use one crop that "
                    "resizes, and put nothing but Flip before it."
                )
    return steps


def _require(step: object, name: str, holds: Any, expected: str) -> None:
    if not holds:
        found = getattr(step, name)
        raise ValueError(f"{type(step).__name__}'s {name} must be {expected}, not {found!r}.")


def _whole(step: object, name: str, *, least: int) -> None:
    value = getattr(step, name)
    fits = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
    _require(step, name, fits, f"one whole number, at least {least}")
    object.__setattr__(step, name, int(value))


def _numbers(step: object, name: str) -> tuple[float, ...]:
    """Store an argument as a tuple of floats, which unlike a list or an array cannot change."""
    value = getattr(step, name)
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, Iterable) else [value]
    fits = values and all(isinstance(each, Real) and math.isfinite(each) for each in values)
    _require(step, name, fits, "made of finite numbers")
    numbers = tuple(map(float, values))
    object.__setattr__(step, name, numbers)
    return numbers
