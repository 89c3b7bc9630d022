"""Files for stock xarray to open."""

import numpy as np
import pytest
import xarray as xr

PACKAGES = {"netcdf4": "netCDF4", "h5netcdf": "h5netcdf", "scipy": "scipy", "zarr": "zarr"}


def weather(middle=0.0, first_day=0):
    """Twelve days of `t`, packed, and `u`. Only one value in the middle depends on `middle`."""
    values = np.arange(36.0).reshape(12, 3)
    values[5, 1] = middle
    days = np.arange(first_day, first_day + 12).astype("M8[D]").astype("M8[ns]")
    ds = xr.Dataset({"t": (("time", "x"), values), "u": (("time", "x"), -values)}, {"time": days})
    ds.t.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    return ds


def write(path, engine, ds=None, **options):
    pytest.importorskip(PACKAGES[engine])
    ds = weather() if ds is None else ds
    if engine == "zarr":
        chunks = {name: each.encoding | {"chunks": (2, 3)} for name, each in ds.data_vars.items()}
        ds.to_zarr(path, encoding=chunks, **{"mode": "w", "zarr_format": 2} | options)
    else:
        ds.to_netcdf(path, engine=engine, **options)
    return path


def write_grib(path, values):
    """One message for each value, six hours apart."""
    try:
        eccodes = pytest.importorskip("eccodes")
    except RuntimeError:
        pytest.skip("the ecCodes library is missing")
    pytest.importorskip("cfgrib")
    with open(path, "wb") as file:
        for number, value in enumerate(values):
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            eccodes.codes_set(message, "step", 6 * number)
            size = eccodes.codes_get_size(message, "values")
            eccodes.codes_set_values(message, np.full(size, float(value)))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    return path


def names_of(cached):
    return [each["name"] for each in cached.attrs["sources"]]
