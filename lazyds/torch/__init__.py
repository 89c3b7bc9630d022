"""PyTorch adapters. `import lazyds` does not import this package, or torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "lazyds.torch needs PyTorch. Install lazyds with its `torch` extra, as "
        "`pip install '.[torch]'` does in a clone.",
        name=error.name,
    ) from error

from lazyds.torch.augment import (
    CenterCrop,
    Flip,
    Normalize,
    PadCrop,
    RandomResizedCrop,
    RandomSquareCrop,
)
from lazyds.torch.collation import collate
from lazyds.torch.mapstyle import MapDataset
from lazyds.torch.sampling import balanced_weights
from lazyds.torch.stream import StreamDataset

__all__ = [
    "CenterCrop",
    "Flip",
    "MapDataset",
    "Normalize",
    "PadCrop",
    "RandomResizedCrop",
    "RandomSquareCrop",
    "StreamDataset",
    "balanced_weights",
    "collate",
]
