"""Small samples of several files to test with."""

import io

import numpy as np
from PIL import Image

import lazyds
from tests.sources.images.making import picture, saved, write_tar

MASK = {"mask": "mask"}
FIELDS = {
    "image": "*.jpg",
    "mask": "*.seg.png",
    "depth": "*.npy",
    "boxes": "*.boxes.npy",
    "label": "*.cls",
    "caption": "*.txt",
}


def npy(values, **options):
    stream = io.BytesIO()
    np.save(stream, values, **options)
    return stream.getvalue()


def palette_png(ids):
    """Its colours are nothing like its indices."""
    image = Image.fromarray(ids).convert("P")
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return saved(image)


def parts_of(number, size=(12, 9)):
    """What the files of one sample hold, but for its image."""
    rng = np.random.default_rng(number)
    return {
        "mask": rng.choice(np.array([0, 1, 15, 255], "u1"), size[::-1]),
        "depth": rng.random((3, 4), "f4"),
        "boxes": rng.integers(0, 99, (number % 4, 4), "i2"),
        "label": number % 3,
        "caption": f"légende {number}",
    }


def members_of(number, size=(12, 9)):
    parts = parts_of(number, size)
    return {
        f"{number}.jpg": picture(number, size, "JPEG"),
        f"{number}.seg.png": palette_png(parts["mask"]),
        f"{number}.npy": npy(parts["depth"]),
        f"{number}.boxes.npy": npy(parts["boxes"]),
        f"{number}.cls": b"%d" % parts["label"],
        f"{number}.txt": parts["caption"].encode(),
    }


def members_in(numbers):
    return {name: content for number in numbers for name, content in members_of(number).items()}


def write_shard(folder, numbers=range(9), name="shard.tar"):
    return write_tar(folder / name, members_in(numbers))


def opened(path, fields=FIELDS, **options):
    options.setdefault("kinds", MASK if "mask" in fields else None)
    return lazyds.open(lazyds.Samples(path, fields, **options))


def values_of(ds, name):
    return [lazyds.sample(ds, row)[name] for row in range(ds.sizes["sample"])]
