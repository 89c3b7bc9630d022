"""Images to test with, and a short way to run them through `ImagePipeline`."""

import io

import numpy as np
from PIL import Image

from lazyds.imaging.decode import ImageDecoder
from lazyds.model.draws import draw, seed_of, uniform
from lazyds.model.table import Field
from lazyds.torch.augment.pipeline import ImagePipeline

DIMS = {
    "chw": ("sample", "channel", "y", "x"),
    "hwc": ("sample", "y", "x", "channel"),
    "hw": ("sample", "y", "x"),
}


def seeds(count, seed=0):
    return draw(seed_of(seed), np.arange(count))


def boxes(crop, sizes, seed=0):
    """Where `run` crops images of these heights and widths."""
    draws = uniform(seeds(len(sizes), seed)[:, None], np.arange(22)).tolist()
    return [crop.box(*size, numbers) for size, numbers in zip(sizes, draws, strict=True)]


def for_files(*augment, decode="tensor", mode="RGB", exif_orientation=False):
    field = Field(("byte",), np.zeros(1, np.uint8), ImageDecoder(mode, exif_orientation).attrs())
    return ImagePipeline(field, decode, augment)


def run(images, *augment, layout="chw", decode="tensor", seed=0, **options):
    """Augment a list of files' bytes, or an array."""
    if isinstance(images, list):
        pixels = for_files(*augment, decode=decode, **options)
        images = [np.frombuffer(file, np.uint8) for file in images]
    else:
        pixels, images = ImagePipeline(Field(DIMS[layout], images), decode, augment), images.copy()
    return pixels(images, seeds(len(images), seed), "photo-{}.jpg".format)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def scene(height, width, seed=0):
    """Patches of colour with soft edges."""
    small = Image.fromarray(noise(height // 12 + 2, width // 12 + 2, 3, seed=seed))
    return small.resize((width, height), Image.Resampling.BICUBIC)


def encode(image, format="JPEG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def by_pillow(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def resized(image, box, size):
    region = image.crop((box.left, box.top, box.left + box.width, box.top + box.height))
    return chw(region.resize((size, size), Image.Resampling.BILINEAR))


def chw(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def distance(tensor, array):
    assert tuple(tensor.shape) == array.shape
    return np.abs(tensor.numpy().astype(int) - array)
