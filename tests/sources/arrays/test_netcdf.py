"""netCDF-4 files with `decode_cf`, against xarray's own reader."""

import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds import HDF5, LazydsWarning, SourceError

netCDF4 = pytest.importorskip("netCDF4")


def month(path, number, *, scale=None, latitudes=(10, 20, 30), calendar="gregorian"):
    """A file as ERA5's are: with its own packing, and its own time origin."""
    kelvin = np.random.default_rng(number).normal(270 + 10 * number, 5, (4, 3, 2))
    with netCDF4.Dataset(path, "w") as file:
        for name, size in {"time": None, "lat": 3, "lon": 2, "nv": 2, "letter": 3}.items():
            file.createDimension(name, size)
        time = file.createVariable("time", "i4", ("time",))
        time.setncatts({"units": f"hours since 2020-0{number}-01", "calendar": calendar})
        time.bounds, time[:] = "time_bounds", np.arange(4)
        file.createVariable("time_bounds", "i4", ("time", "nv"))[:] = np.arange(4)[:, None] + [0, 1]
        file.createVariable("lat", "f4", ("lat",))[:] = latitudes
        file.createVariable("height", "f4", ())[...] = 2
        file.createVariable("land", "f4", ("lat", "lon"))[:] = 1
        file.createVariable("code", "S1", ("time", "letter"))[:] = [list("ab ")] * 4
        t2m = file.createVariable("t2m", "i2", ("time", "lat", "lon"), fill_value=-32767, zlib=True)
        t2m.setncatts({"scale_factor": scale or 0.001 * number, "units": "K"})
        t2m.setncatts({"add_offset": 280.0 if scale else kelvin.mean(), "coordinates": "height"})
        t2m[:] = np.ma.masked_where(kelvin == kelvin[0, 0, 0], kelvin)
    return path


@pytest.fixture
def months(tmp_path):
    return [month(tmp_path / f"{number}.nc", number) for number in (1, 2, 3)]


def stock(paths):
    parts = [xr.load_dataset(path, engine="netcdf4") for path in paths]
    return xr.concat(parts, "time", data_vars="minimal", coords="minimal", compat="equals")


def assert_same(ours, theirs, sample_dim):
    assert set(ours.variables) == set(theirs.variables) and set(ours.coords) == set(theirs.coords)
    for name, expected in theirs.variables.items():
        expected = expected.transpose(sample_dim, ..., missing_dims="ignore")
        found = ours[name]
        assert found.dims == tuple("sample" if d == sample_dim else d for d in expected.dims)
        if expected.dtype.kind in "SOU":
            assert found.values.tolist() == expected.values.astype(str).tolist()
        else:
            np.testing.assert_array_equal(found.values, expected.values, strict=True)
        assert set(found.attrs) == set(expected.attrs)


def test_packed_months_are_decoded_normalised_and_cached(months, tmp_path):
    with pytest.raises(SourceError, match=r"has another .*decode_cf=True"):
        lazyds.open(tmp_path / "*.nc")
    expected, source = stock(months), HDF5(tmp_path / "*.nc", decode_cf=True)
    assert_same(lazyds.open(source), expected, "time")
    assert_same(lazyds.materialize(source), expected, "time")

    def normalised():
        t2m = lazyds.open(source).t2m
        return lazyds.materialize(((t2m - t2m.mean("sample")) / t2m.std("sample")).to_dataset())

    cached, t2m = normalised(), expected.t2m
    np.testing.assert_allclose(cached.t2m, (t2m - t2m.mean("time")) / t2m.std("time"))
    assert normalised().encoding["source"] == cached.encoding["source"]
    month(months[1], 4)
    assert normalised().encoding["source"] != cached.encoding["source"]


@pytest.mark.parametrize("sample_dim", ["lat", "lon", "time"])
def test_any_named_dimension_counts_the_samples(months, sample_dim):
    source = HDF5(months[0], sample_dim=sample_dim, decode_cf=True)
    assert_same(lazyds.materialize(source), stock(months[:1]), sample_dim)


def test_an_unknown_dimension_lists_the_known(months):
    with pytest.raises(SourceError, match=r"1\.nc has a dimension 'level'.*'lat'.*sample_dim"):
        lazyds.open(HDF5(months[0], sample_dim="level"))


def test_keys_keep_coordinates_and_may_name_fixed_fields(months):
    ds = lazyds.open(HDF5(months, keys={"t": "t2m", "land": "land"}, decode_cf=True))
    assert set(ds.coords) == {"time", "lat", "height"} and set(ds) == {"t", "land"}
    assert ds.land.dims == ds.t.dims[1:] == ("lat", "lon")
    assert set(lazyds.open(HDF5(months[0], keys={"t": "t2m", "when": "time"})).coords) == {
        "when",
        "lat",
    }


def test_coordinates_that_came_unasked_do_not_stop_a_join(tmp_path):
    paths = [month(tmp_path / f"{n}.nc", n, scale=0.01, latitudes=(n, 5, 6)) for n in (1, 2)]
    with pytest.warns(LazydsWarning, match="Left 2 out.*'lat'.*'time'.*decode_cf=True"):
        ds = lazyds.open(HDF5(paths, keys=["t2m"]))
    assert set(ds.variables) == {"t2m"} and ds.t2m.shape == (8, 3, 2)
    with pytest.raises(SourceError, match="'lat' is not along 'sample'"):
        lazyds.open(HDF5(paths, keys=["t2m", "lat"]))


def test_a_calendar_that_datetime64_lacks_stays_numbers(tmp_path):
    paths = [month(tmp_path / f"{n}.nc", n, calendar="360_day") for n in (1, 2)]
    with pytest.warns(LazydsWarning, match="360_day"):
        assert lazyds.open(HDF5(paths[0], decode_cf=True)).time.values.tolist() == [0, 1, 2, 3]
        with pytest.raises(SourceError, match="another units"):
            lazyds.open(HDF5(paths, decode_cf=True))


def test_the_backend_honours_decode_cf(months):
    def dtype(source, **options):
        return xr.open_dataset(source, engine="lazyds", **options).t2m.dtype

    assert dtype(months[0]) == dtype(HDF5(months[0], decode_cf=True), decode_cf=False) == "i2"
    assert dtype(months[0], decode_cf=True) == dtype(HDF5(months[0], decode_cf=True)) == "f8"
    assert dtype(months[0], backend_kwargs={"decode_cf": True}) == "f8"


def test_latitudes_beside_one_time_step(tmp_path):
    for n in range(2):
        coords = {"lat": [1.0, 2, 3], "lon": [5.0, 6], "time": np.datetime64("2020-01-01") + n}
        xr.Dataset({"t": (("lat", "lon"), np.full((3, 2), n))}, coords).to_netcdf(
            tmp_path / f"{n}.nc"
        )
    with pytest.warns(LazydsWarning, match="run along 'lat'.*sample_dim='file'"):
        lazyds.open(tmp_path / "0.nc")
    ds = lazyds.open(HDF5(tmp_path / "*.nc", sample_dim="file", decode_cf=True))
    assert ds.t.dims == ("sample", "lat", "lon") and ds.t.values[:, 0, 0].tolist() == [0, 1]
    assert ds.time.dt.day.values.tolist() == [1, 2] and ds.lat.dims == ("lat",)


@pytest.mark.parametrize(
    ("name", "dim"), [("hdf5/netcdf4_cloud_top_height.nc", "y"), ("netcdf/basin_mask.nc", "Z")]
)
def test_real_files(shared_data, name, dim):
    expected = xr.load_dataset(shared_data / name, engine="netcdf4")
    assert_same(lazyds.materialize(HDF5(shared_data / name, decode_cf=True)), expected, dim)


def test_netcdf_3_is_named_with_a_way_in(shared_data):
    path = shared_data / "netcdf/netcdf3_tiny.nc"
    for source in (path, HDF5(path), lazyds.Records(path)):
        with pytest.raises(SourceError, match=r"is a netCDF-3 file.*xarray\.open_dataset"):
            lazyds.open(source)
    with xr.open_dataset(path, chunks={}) as ds:
        cached = lazyds.materialize(ds.rename({next(iter(ds.dims)): "sample"}))
        assert cached.tiny.values.tolist() == ds.tiny.values.tolist()
