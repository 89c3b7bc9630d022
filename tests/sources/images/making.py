"""Small images, tars and folders to test with."""

import io
import tarfile
import zipfile

import numpy as np
from PIL import Image

import lazyds


def picture(seed=0, size=(12, 9), format="PNG", **options):
    """An image file of noise, which differs with `seed`."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return saved(Image.fromarray(pixels), format, **options)


def saved(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def pictures(names):
    """A different image for each name."""
    return {name: picture(seed) for seed, name in enumerate(names)}


def tar_bytes(members, mode="w", **options):
    """A tar of (name, content) pairs or a dict of them. Content may be a `TarInfo`'s fields."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode, **options) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for field, value in content.items():
                    setattr(member, field, value)
                tar.addfile(member)
            else:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def write_tar(path, members, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, **options))
    return path


def zip_bytes(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(zip_bytes(members, compression))
    return path


def write_folder(path, members):
    for name, content in members.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def opened(path, **options):
    return lazyds.open(lazyds.Images(path, **options))


def names_of(ds):
    return ds["name"].values.tolist()


def labels_of(ds):
    return ds["label"].values.tolist()


def files_of(ds):
    """Each sample's bytes."""
    values = ds["image"].values
    spans = zip(ds["image_byte_start"].values, ds["image_byte_count"].values, strict=True)
    return [values[start : start + count].tobytes() for start, count in spans]


def contents_of(ds):
    return dict(zip(names_of(ds), files_of(ds), strict=True))


def caches_in(cache_dir):
    """The builds that any Zarr reader would open."""
    return [path.parent for path in cache_dir.glob("*/*/zarr.json")]
