"""Stores that zarr-python and xarray write."""

import warnings
import zipfile

import numpy as np
import xarray as xr
import zarr
from zarr.dtype import VariableLengthBytes


def weather(days=40):
    """Every kind of variable that xarray encodes."""
    rng = np.random.default_rng(0)
    heat = rng.normal(280, 5, (days, 3, 5))
    heat[2, 1] = np.nan
    variables = {
        "heat": (("time", "lat", "lon"), heat, {"units": "K"}),
        "rain": (("time", "lat", "lon"), np.where(heat > 280, heat, -9).astype("f4")),
        "turned": (("lat", "time"), rng.integers(0, 9, (3, days))),
        "wet": ("time", rng.random(days) > 0.5),
        "wave": ("time", rng.random(days) + 1j),
        "note": ("time", [f"día {n}" for n in range(days)]),
        "land": (("lat", "lon"), rng.random((3, 5))),
        "height": ((), 2.5),
    }
    coords = {
        "time": np.datetime64("2001-01-01", "ns") + np.arange(days) * np.timedelta64(1, "D"),
        "lat": [10.0, 20.0, 30.0],
        "area": (("lat", "lon"), rng.random((3, 5))),
    }
    ds = xr.Dataset(variables, coords, {"title": "weather"})
    ds.heat.encoding = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -999}
    ds.heat.encoding["chunks"] = (4, 2, 5)
    ds.rain.encoding = {"_FillValue": -9, "chunks": (4, 3, 2)}
    return ds


def write(ds, path, **options):
    with warnings.catch_warnings():
        # About what is not in Zarr's specification yet.
        warnings.simplefilter("ignore")
        ds.to_zarr(path, **options)
    return path


def counting(path, rows=24, chunk=2, names=("x",), width=3, **options):
    """A group whose row i holds i + 1."""
    group = zarr.create_group(path, overwrite=True)
    values = np.repeat(np.arange(1, rows + 1, dtype="f4")[:, None], width, 1)
    for name in names:
        group.create_array(
            name, data=values, chunks=(chunk, width), dimension_names=("time", "k"), **options
        )
    return group


def write_frames(path, files, version=2):
    group = zarr.create_group(path, zarr_format=version)
    shape, dtype = (len(files),), VariableLengthBytes()
    frames = group.create_array("frames", shape=shape, dtype=dtype, chunks=(3,))
    frames[:] = np.array(files, object)
    return path


def zipped(folder, path, top="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, top + file.relative_to(folder).as_posix())
    return path
