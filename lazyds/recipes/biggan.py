"""BigGAN-PyTorch's datasets, by its names for them and with its values."""

import os
from typing import TYPE_CHECKING, Literal, NamedTuple

import xarray as xr

from lazyds.api.materialize import materialize
from lazyds.api.open import open as open_source
from lazyds.errors import DatasetError, MissingFileError, SourceError
from lazyds.sources.cifar import CIFAR
from lazyds.sources.hdf5.arrays.source import HDF5
from lazyds.sources.images.source import Images
from lazyds.storage.urls import PathLike, as_location

if TYPE_CHECKING:
    from lazyds.torch import MapDataset
    from lazyds.torch.augment.steps import Augmentation

__all__ = ["PRESETS", "Preset", "dataset", "open", "source"]

_SUFFIXES = ("jpg", "jpeg", "png", "ppm", "bmp", "pgm")
_CIFAR = {
    "C10": ("cifar-10-batches-py", "cifar-10-python.tar.gz"),
    "C100": ("cifar-100-python", "cifar-100-python.tar.gz"),
}


class Preset(NamedTuple):
    """What one of BigGAN's names stands for. `location` is under the data root.

    Examples:
        >>> from lazyds.recipes import biggan
        >>> biggan.PRESETS["I128"].resolution, biggan.PRESETS["I128"].classes
        (128, 1000)
    """

    kind: Literal["folder", "hdf5", "cifar"]
    location: str
    resolution: int
    classes: int
    classes_per_sheet: int


_SHEETS = {32: 50, 64: 50, 128: 20, 256: 20}
PRESETS: dict[str, Preset] = {
    **{f"I{s}": Preset("folder", "ImageNet", s, 1000, n) for s, n in _SHEETS.items()},
    **{f"I{s}_hdf5": Preset("hdf5", f"ILSVRC{s}.hdf5", s, 1000, n) for s, n in _SHEETS.items()},
    "C10": Preset("cifar", "cifar", 32, 10, 10),
    "C100": Preset("cifar", "cifar", 32, 100, 100),
}


def source(
    name: str, data_root: PathLike = "data", *, encoded: bool = False
) -> Images | HDF5 | CIFAR:
    """The source of a name such as `"I128_hdf5"`. Its files must be there: none is downloaded.

    Args:
        encoded: For a folder, give each image's file rather than its resized centre.

    Examples:
        >>> import os
        >>> from lazyds.recipes import biggan
        >>> os.makedirs("data/ImageNet", exist_ok=True)
        >>> biggan.source("I128", "data").size
        128
    """
    if name not in PRESETS:
        raise SourceError(f"BigGAN has no dataset {name!r}. Choose from {list(PRESETS)}.")
    preset = PRESETS[name]
    path = os.path.join(as_location(data_root), preset.location)
    places = [os.path.join(path, each) for each in _CIFAR[name]] if name in _CIFAR else [path]
    found = next((place for place in places if os.path.exists(place)), None)
    if found is None:
        remedy = {
            "folder": "Put the class folders there",
            "hdf5": f"Make it with lazyds.to_hdf5(biggan.open('I{preset.resolution}', ...), ...)",
            "cifar": "lazyds downloads nothing unasked: put CIFAR's Python archive there",
        }[preset.kind]
        raise MissingFileError(
            f"{name} needs {' or '.join(places)}, which does not exist. {remedy}, or pass another "
            "data_root."
        )
    if preset.kind == "hdf5":
        return HDF5(found, keys={"image": "imgs", "label": "labels"})
    if preset.kind == "cifar":
        return CIFAR(found)
    size = None if encoded else preset.resolution
    return Images(found, size=size, labelling="torchvision", suffixes=_SUFFIXES, sidecars=False)


def open(
    name: str,
    data_root: PathLike = "data",
    *,
    encoded: bool = False,
    cache: bool = False,
    cache_dir: PathLike | None = None,
) -> xr.Dataset:
    """A name's `image` and `label`, as a lazy dataset.

    Args:
        encoded: For a folder, give each image's file rather than its resized centre.
        cache: Materialize it, which is worth it for a folder or a compressed file.

    Examples:
        >>> import h5py, numpy as np
        >>> from lazyds.recipes import biggan
        >>> with h5py.File("ILSVRC32.hdf5", "x") as file:
        ...     file["imgs"], file["labels"] = np.zeros((4, 3, 32, 32), "uint8"), np.arange(4)
        >>> biggan.open("I32_hdf5", ".").image.shape
        (4, 3, 32, 32)
    """
    found = source(name, data_root, encoded=encoded)
    if isinstance(found, HDF5):
        size, image = PRESETS[name].resolution, open_source(found, cache_dir=cache_dir)["image"]
        if image.shape[1:] != (3, size, size) or image.dtype != "uint8":
            raise DatasetError(
                f"{name} needs uint8 images of shape (3, {size}, {size}), but those in "
                f"{found.path} are {image.dtype} of shape {image.shape[1:]}. Export it again."
            )
    if cache:
        return materialize(found, cache_dir=cache_dir)
    return open_source(found, cache_dir=cache_dir)


def dataset(
    name: str,
    data_root: PathLike = "data",
    *,
    augment: bool = False,
    load_in_mem: bool = False,
    cache: bool = False,
    cache_dir: PathLike | None = None,
) -> "MapDataset":
    """A map-style dataset of `(float32 CHW in [-1, 1], label)`.

    Args:
        augment: Crop and flip at random, afresh on each read. A folder gets a random square,
            CIFAR a padded crop, and an HDF5 file, whose images are square already, just the flip.
        load_in_mem: Hold the stored bytes in memory, once for all workers.
        cache: Read from a cache, built on the first call.

    Examples:
        >>> import h5py, numpy as np
        >>> from lazyds.recipes import biggan
        >>> with h5py.File("ILSVRC32.hdf5", "x") as file:
        ...     file["imgs"], file["labels"] = np.zeros((4, 3, 32, 32), "uint8"), np.arange(4)
        >>> image, label = biggan.dataset("I32_hdf5", ".")[2]
        >>> image.shape, image.min().item(), int(label)
        (torch.Size([3, 32, 32]), -1.0, 2)
    """
    from lazyds.torch import MapDataset
    from lazyds.torch.augment.steps import Flip, Normalize, PadCrop, RandomSquareCrop

    # A random crop needs the whole image. Without one, pixels are resized exactly as by Pillow.
    ds = open(name, data_root, encoded=augment, cache=cache, cache_dir=cache_dir)
    preset = PRESETS[name]
    crops: dict[str, list[Augmentation]] = {
        "folder": [RandomSquareCrop(preset.resolution)],
        "cifar": [PadCrop(preset.resolution, 4)],
        "hdf5": [],
    }
    steps = [*crops[preset.kind], Flip()] if augment else []
    return MapDataset(
        ds,
        keys=["image", "label"],
        in_memory=load_in_mem,
        augment=[*steps, Normalize(0.5, 0.5)],
        as_tuple=True,
    )
