"""The arithmetic of the built-in augmentations.

This runs on the adapters' threads and in forked workers. NumPy makes every copy, since torch would
start a team of OpenMP threads for each caller. torch only resizes, which its uint8 kernel does on
the calling thread.
"""

import math
from typing import TypeAlias

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lazyds.model.column import Array
from lazyds.torch.augment.steps import Normalize, PadCrop

Bytes: TypeAlias = NDArray[np.uint8]
# Work in several passes goes by blocks of this many values, which stay in the processor's cache.
_BLOCK = 1 << 18


def resize(image: Bytes, size: int) -> Bytes:
    """(y, x, channel) to `size` by `size`, antialiased like Pillow's bilinear filter."""
    if image.shape[:2] == (size, size):
        return image
    # torch takes a result of one pixel for interleaved, and then fails on separate planes.
    if image.strides[1] == 1 and size > 1:
        batch = image[None].transpose(0, 3, 1, 2).copy()
    else:
        # torch keeps pixels interleaved, which is its fast case, only if the strides say so on
        # every axis. Those of a plain `image[None]` do not.
        batch = image[None].copy().transpose(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(
        torch.from_numpy(batch), (size, size), mode="bilinear", antialias=True
    )
    return resized.numpy().squeeze(0).transpose(1, 2, 0)


def to_planes(image: Bytes, planes: Bytes) -> None:
    """Copy (y, x, channel) to a contiguous (channel, y, x), without the filler of RGBX."""
    if (image.shape[2], len(planes)) == (4, 3):
        pixels, flat = np.ascontiguousarray(image).reshape(-1, 4), planes.reshape(3, -1, copy=False)
        # A channel is the low byte of the words that start at it. Words narrow in vector registers,
        # where single bytes would go one at a time. The last pixel's would pass the end.
        words: Array = np.ndarray((3, len(pixels) - 1), "<u4", pixels, strides=(1, 4))
        np.copyto(flat[:, :-1], words, casting="unsafe")
        flat[:, -1] = pixels[-1, :3]
    else:
        planes[...] = image.transpose(2, 0, 1)[: len(planes)]


def flip(batch: Array, chosen: NDArray[np.bool_]) -> None:
    """Mirror the chosen images of a contiguous batch, in place."""
    if batch.itemsize > 1:
        batch[chosen] = batch[chosen][..., ::-1]
        return
    # Reversing the words of a row and the bytes of each word reverses the row, in fewer steps.
    word = math.gcd(batch.shape[3], 8)
    little, big = batch.view(f"<u{word}"), batch.view(f">u{word}")
    rows, step = np.flatnonzero(chosen), _images_per_block(batch)
    for at in range(0, len(rows), step):
        # One row as a number gives a view, where an array of rows would give a copy.
        some = rows[at : at + step] if step > 1 else rows[at]
        little[some] = big[some][..., ::-1].astype(little.dtype, order="C")


def pad_crop(batch: Array, step: PadCrop, draws: NDArray[np.float64]) -> Array:
    """A window on each padded image, placed by its two draws."""
    count, channels, height, width = batch.shape
    pad = step.padding
    padded = np.zeros((count, channels, height + 2 * pad, width + 2 * pad), batch.dtype)
    padded[:, :, pad : pad + height, pad : pad + width] = batch
    windows = sliding_window_view(padded, (step.size, step.size), axis=(2, 3))
    top, left = (draws * windows.shape[2:4]).astype(np.intp).T
    return np.ascontiguousarray(windows[np.arange(count), :, top, left])


def normalize(batch: Bytes, step: Normalize, out: NDArray[np.float32]) -> NDArray[np.float32]:
    """The same three roundings as torchvision's. One multiply-add would differ in the last bit."""
    mean, std = (np.array(each, np.float32).reshape(-1, 1, 1) for each in (step.mean, step.std))
    count = _images_per_block(batch)
    for at in range(0, len(batch), count):
        block = np.divide(batch[at : at + count], np.float32(255), out=out[at : at + count])
        block -= mean
        block /= std
    return out


def _images_per_block(batch: Bytes) -> int:
    return max(1, _BLOCK // max(1, math.prod(batch.shape[1:])))
