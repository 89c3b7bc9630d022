"""How often each sample is drawn: weights for classes and mixtures, and the size of an epoch."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from lazyds.convert.dataset import from_dataset
from lazyds.errors import DatasetError
from lazyds.views.selection import codes_of

# A shuffle's tables grow with the square root of this, and take 50 MB here.
_MOST_DRAWS = 1 << 40


def balanced_weights(ds: xr.Dataset, key: str = "label") -> NDArray[np.float64]:
    """A weight for each sample, such that every value of `key` is drawn equally often.

    Args:
        ds: Any dataset with a `sample` dimension.
        key: The variable that has each sample's class.

    Examples:
        >>> import xarray as xr
        >>> from lazyds.torch import StreamDataset, balanced_weights
        >>> ds = xr.Dataset({"label": ("sample", [0, 0, 0, 1])})
        >>> (batch,) = StreamDataset(ds, 600, weights=balanced_weights(ds), epoch_size=600)
        >>> batch["label"].bincount().tolist()
        [300, 300]
    """
    classes = codes_of(from_dataset(ds), key)
    return np.asarray(1.0 / np.bincount(classes)[classes])


def mix_weights(datasets: Iterable[xr.Dataset], shares: Sequence[float]) -> NDArray[np.float64]:
    """A weight for each sample of `concat(datasets)`, such that each dataset gets its share.

    Args:
        datasets: In the order in which they are joined. No sample is read.
        shares: A number for each dataset. Only their ratios count, and 0 leaves a dataset out.

    Examples:
        >>> import lazyds, xarray as xr
        >>> from lazyds.torch import StreamDataset, mix_weights
        >>> parts = [xr.Dataset({"part": ("sample", values)}) for values in ([0] * 90, [1])]
        >>> weights = mix_weights(parts, [0.75, 0.25])
        >>> (batch,) = StreamDataset(lazyds.concat(parts), 360, weights=weights, epoch_size=360)
        >>> batch["part"].bincount().tolist()
        [270, 90]
    """
    if isinstance(datasets, xr.Dataset):
        raise TypeError("Give the datasets in a list, as they were before lazyds.concat.")
    sizes = np.array([len(from_dataset(ds)) for ds in datasets], np.int64)
    if not len(sizes):
        raise DatasetError("There is nothing to mix. Give at least one dataset.")
    try:
        values = np.asarray(shares, np.float64)
    except (TypeError, ValueError):
        raise DatasetError(f"shares must be a list of numbers, not {shares!r}.") from None
    if values.shape != sizes.shape:
        raise DatasetError(
            f"shares must have one number for each of the {len(sizes)} datasets, but is {shares!r}."
        )
    for number, (share, size) in enumerate(zip(values.tolist(), sizes, strict=True)):
        if not 0 <= share < np.inf:
            raise DatasetError(
                f"shares must be finite and not negative, but that of dataset {number} is {share}."
            )
        if share and not size:
            raise DatasetError(
                f"Dataset {number} is empty, so it cannot be drawn in its share of {share:g}. "
                "Give it 0 in shares, or leave it out."
            )
    if not values.any():
        raise DatasetError("shares are all zero, so nothing could be drawn. Make one positive.")
    return np.repeat(values / values.sum() / np.maximum(sizes, 1), sizes)


def checked_weights(weights: Any, size: int) -> NDArray[np.float64] | None:
    if weights is None:
        return None
    values = np.asarray(weights, np.float64)
    sound = np.isfinite(values).all() and (values >= 0).all() and 0 < values.sum() < np.inf
    if values.shape != (size,) or not sound:
        raise DatasetError(
            f"weights must be {size} finite numbers, none negative and not all zero; "
            f"these have shape {values.shape} and a sum of {values.sum()}."
        )
    return values


def checked_epoch_size(epoch_size: Any, size: int) -> int | None:
    """The draws in an epoch, or `None` where that is `size`, as it is by default."""
    if epoch_size is None:
        return None
    try:
        draws = 0 if isinstance(epoch_size, bool) else operator.index(epoch_size)
    except TypeError:
        draws = 0
    if not 0 < draws <= _MOST_DRAWS:
        raise DatasetError(
            f"epoch_size must be an integer from 1 to 2**40, not {epoch_size!r}. It counts the "
            "samples that all ranks together draw in an epoch."
        )
    if not size:
        raise DatasetError(f"The dataset is empty, so an epoch_size of {draws} cannot be drawn.")
    return None if draws == size else draws
