"""PyTorch adapters. `import lazyds` does not import this package, or torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "lazyds.torch needs PyTorch. Install lazyds with its `torch` extra, as "
        "`pip install '.[torch]'` does in a clone.",
        name=error.name,
    ) from error

from lazyds.torch.augment.steps import (
    CenterCrop,
    Flip,
    Normalize,
    PadCrop,
    RandomResizedCrop,
    RandomSquareCrop,
)
from lazyds.torch.collation import collate
from lazyds.torch.map_dataset import MapDataset
from lazyds.torch.stream.dataset import StreamDataset
from lazyds.torch.stream.loader import StreamLoader
from lazyds.torch.stream.weights import balanced_weights, mix_weights

__all__ = [
    "CenterCrop",
    "Flip",
    "MapDataset",
    "Normalize",
    "PadCrop",
    "RandomResizedCrop",
    "RandomSquareCrop",
    "StreamDataset",
    "StreamLoader",
    "balanced_weights",
    "collate",
    "mix_weights",
]
