"""Small made-up datasets, so that the notebooks need no download."""

import io
import tarfile

import h5py
import numpy as np
from PIL import Image, ImageColor, ImageDraw

# Each class's share of the images, and its corners' distances from its centre.
SHAPES = {
    "circle": (0.32, [0.8] * 40),
    "square": (0.24, [1] * 4),
    "triangle": (0.2, [1] * 3),
    "star": (0.16, [1, 0.42] * 5),
    "sun": (0.08, [1, 0.65] * 12),
}


def write_shapes(path, count):
    """A tar of JPEGs in class folders. They differ in size, and some are much darker."""
    rng = np.random.default_rng(0)
    names = rng.choice(list(SHAPES), count, p=[share for share, _ in SHAPES.values()])
    with tarfile.open(path, "w") as tar:
        for number, name in enumerate(names):
            content = io.BytesIO()
            _draw(SHAPES[name][1], rng).save(content, "JPEG", quality=92)
            member = tarfile.TarInfo(f"{name}/{number:04}.jpg")
            member.size = content.tell()
            content.seek(0)
            tar.addfile(member, content)


def _draw(radii, rng):
    size, hue = rng.integers(96, 144, 2), rng.integers(360)
    light = 0.35 if rng.random() < 0.25 else 1
    back = ImageColor.getrgb(f"hsv({hue}, 60%, {30 * light:.0f}%)")
    front = ImageColor.getrgb(f"hsv({(hue + 150) % 360}, 45%, {100 * light:.0f}%)")
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False) + rng.uniform(0, 2 * np.pi)
    outline = np.stack([np.cos(angles), np.sin(angles)], 1) * np.array(radii)[:, None]
    corners = size / 2 + rng.uniform(-4, 4, 2) + outline * size.min() * rng.uniform(0.38, 0.45)
    image = Image.new("RGB", tuple(2 * size), back)
    ImageDraw.Draw(image).polygon((2 * corners).ravel().tolist(), front)
    return image.reduce(2)


def write_rings(path):
    """An HDF5 file with a group for each ring molecule, and four jittered conformers of each."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for carbons in range(3, 9):
            angles = np.linspace(0, 2 * np.pi, carbons, endpoint=False)
            outward = np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
            radius = 0.7 / np.sin(np.pi / carbons)
            atoms = np.concatenate([outward * radius, outward * (radius + 1.1)])
            jitter = rng.normal(0, 0.05, (4, *atoms.shape))
            group = file.create_group(f"C{carbons}H{carbons}")
            group["atomic_numbers"] = [6] * carbons + [1] * carbons
            group["positions"] = atoms + jitter
            group["positions"].attrs["units"] = "angstrom"
            group["energy"] = (jitter**2).sum((1, 2))
