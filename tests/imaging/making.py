"""Masks, images that show them, and datasets of their files."""

import io

import numpy as np
from PIL import Image

from lazyds.convert.dataset import to_dataset
from lazyds.imaging.decode import ImageDecoder
from lazyds.imaging.masks import ENCODED_MASK_ATTRS
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import TEXT
from lazyds.model.table import Field, Ragged, Table, make_origin

_COLOURS = np.zeros((256, 3), np.uint8)
_COLOURS[[1, 2, 255]] = [[90, 90, 90], [170, 170, 170], [250, 250, 250]]


def blocks(height, width, seed=0):
    """Squares of 16 pixels with the ids 0, 1, 2 and 255."""
    ids = np.random.default_rng(seed).choice([0, 1, 2, 255], (height // 16, width // 16))
    return ids.astype(np.uint8).repeat(16, 0).repeat(16, 1)


def painted(ids):
    return _COLOURS[ids]


def mask_file(ids):
    """A palette PNG, whose colours are nothing like its ids."""
    image = Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def files_dataset(image, mask):
    """Lists of files as the variables that `Samples` gives."""
    files = {"image": image, "mask": mask}
    arrays = {name: [np.frombuffer(file, np.uint8) for file in own] for name, own in files.items()}
    return ragged_dataset(arrays, image=ImageDecoder("RGB", False).attrs(), mask=ENCODED_MASK_ATTRS)


def ragged_dataset(variables, **attrs):
    """Lists of arrays as ragged variables, of samples with the names 0.x, 1.x and so on."""
    fields, ragged = {}, {}
    for name, arrays in variables.items():
        data, counts = np.concatenate(arrays), np.array([*map(len, arrays)])
        dims = tuple(f"{name}_{axis}" for axis in range(data.ndim))
        fields[name] = Field(dims, MemoryColumn(data), dict(attrs.get(name, {})))
        starts, origin = MemoryColumn(counts.cumsum() - counts), make_origin(name, len(data))
        ragged[dims[0]] = Ragged(starts, MemoryColumn(counts), origin)
    names = np.array([f"{n}.x" for n in range(len(counts))], TEXT)
    fields["name"] = Field(("sample",), MemoryColumn(names))
    return to_dataset(Table(fields, ragged))
