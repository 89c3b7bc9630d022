"""Small made-up datasets, so that the notebooks need no download."""

import io
import tarfile

import h5py
import numpy as np
import xarray as xr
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


def write_weather(path):
    """A Zarr store of six years of daily maps, on which highs and lows drift east.

    The air warms where it flows from the south. Ten days of March 2016 are missing.
    """
    rng = np.random.default_rng(0)
    days = np.arange("2015", "2021", dtype="datetime64[D]")
    lat, lon = np.linspace(70, 25, 16), np.arange(32) * 11.25
    ky, kx = np.fft.fftfreq(len(lat))[:, None], np.fft.fftfreq(len(lon))
    smooth, drift = np.exp(-60 * (ky**2 + kx**2)), np.exp(-2j * np.pi * 1.5 * kx)
    highs, warmth, maps = 0, 0, []
    for _ in days:
        chance = smooth * np.fft.fft2(rng.normal(size=(2, len(lat), len(lon))))
        warmth = 0.8 * drift * warmth + 2j * kx * highs + 0.6 * chance[0]
        highs = 0.93 * drift * highs + chance[1]
        maps.append(np.fft.ifft2([highs, warmth]).real)
    highs, warmth = np.swapaxes(maps, 0, 1)
    season = -8 * np.cos(2 * np.pi * np.arange(len(days)) / 365.25)[:, None, None]
    fields = {
        "pressure": (1013 + 25 * highs, "hPa"),
        "temperature": (305 - 0.45 * lat[:, None] + season + 18 * warmth, "K"),
    }
    dims = ("time", "lat", "lon")
    ds = xr.Dataset(
        {name: (dims, each.astype("f4"), {"units": unit}) for name, (each, unit) in fields.items()},
        {"time": days.astype("datetime64[ns]"), "lat": lat, "lon": lon},
    )
    ds = ds.drop_sel(time=np.arange("2016-03-10", "2016-03-20", dtype="datetime64[D]"))
    ds.chunk(time=128).to_zarr(path, consolidated=False)
