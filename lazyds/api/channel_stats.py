"""`channel_stats`: the mean and deviation that `Normalize` takes."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from lazyds.convert.dataset import from_dataset
from lazyds.errors import DatasetError
from lazyds.imaging.pictures import PictureReader
from lazyds.progress import progress as reporting
from lazyds.progress import showing
from lazyds.statistics.sums import Scatter

# Pixels in one update, which bounds their float64 copy however large an image is.
_PIXELS = 1 << 16


class ChannelStats(NamedTuple):
    """Each channel's mean and standard deviation over all pixels, on a scale from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def channel_stats(
    ds: xr.Dataset,
    *,
    key: str | None = None,
    size: int | None = None,
    progress: bool | None = None,
) -> ChannelStats:
    """Each channel's mean and standard deviation over all pixels, on a scale from 0 to 1.

    Every pixel has the same weight. The result is `(mean, std)`, as `Normalize` takes them.

    Args:
        ds: A dataset with encoded or uint8 images.
        key: The variable with the images, if it is not `image` or the only one.
        size: First crop each image to its central square and resize it, as `Images` does.
        progress: Whether to report on long work. The default is yes, unless `LAZYDS_PROGRESS=0`.

    Examples:
        >>> import lazyds, numpy as np, xarray as xr
        >>> grey = np.full((4, 3, 8, 8), 51, "uint8")
        >>> ds = xr.Dataset({"image": (("sample", "channel", "y", "x"), grey)})
        >>> mean, std = lazyds.channel_stats(ds)
        >>> mean
        (0.2, 0.2, 0.2)
    """
    pictures, total = PictureReader(from_dataset(ds), key, size), None
    with (
        showing(progress),
        reporting("Channel statistics", len(pictures), unit=" images") as advance,
    ):
        for picture in pictures.every():
            planes = np.ascontiguousarray(picture.transpose(2, 0, 1)).reshape(picture.shape[2], -1)
            for at in range(0, planes.shape[1], _PIXELS):
                some = Scatter.of(planes[:, at : at + _PIXELS].T)
                total = total + some if total else some
            advance(1)
    if total is None:
        raise DatasetError("The dataset has no pixels to take a mean of. Choose some samples.")
    std = np.sqrt(total.products.diagonal() / total.count)
    return ChannelStats(tuple((total.mean / 255).tolist()), tuple((std / 255).tolist()))
