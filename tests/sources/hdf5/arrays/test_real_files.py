import ast
import contextlib
import re

import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from tests.sources.hdf5.arrays.oracle import assert_holds, everything

# For each file, how many samples it has.
WHOLE = {
    "h5ex_d_zstd.h5": 2,
    "h5py_vlen_string_dset_utc.h5": 2293,
    "hdf5plugin_blosc.h5": 100,
    "jhdf_gzip_lzf.hdf5": 7,
    "jhdf_vlen.hdf5": 3,
    "modelforge_spice_n2.hdf5": 50,
    "modelforge_test_dataset.hdf5": 2,
    "netcdf4_cloud_top_height.nc": 300,
    "pytables_python3.h5": 7,
    "pytables_slink.h5": 2,
    "pytables_smpl_compound_chunked.h5": 6,
    "pytables_smpl_f64be.h5": 6,
    "test_catvnoncat.h5": 50,
    "test_file_ext.hdf5": 21,
}
WARNED = {
    "elink.h5": "holds no datasets",
    "elink2.h5": "holds no datasets",
    "jhdf_scalar_empty.hdf5": "Left 11 out.*null dataspace",
}
AMBIGUOUS = [
    "jhdf_compound.hdf5",
    "modelforge_ani1x_n5.hdf5",
    "modelforge_qm9_ntc_10.hdf5",
    "modelforge_test_dataset_grouped.hdf5",
]


@pytest.fixture
def folder(shared_data):
    pytest.importorskip("hdf5plugin")
    return shared_data / "hdf5"


def expected_of(path, group="/"):
    with h5py.File(path) as file:
        return everything(file[group])


def without_origin(variable):
    return {name: value for name, value in variable.attrs.items() if name != "ragged_origin"}


def test_each_file_is_tested(folder):
    assert {path.name for path in folder.iterdir()} == {
        *WHOLE,
        *WARNED,
        *AMBIGUOUS,
        "jhdf_links.hdf5",
        "10x_v3_filtered_feature_bc_matrix.h5",
    }


@pytest.mark.parametrize("name", [*WHOLE, *WARNED])
@pytest.mark.slow
def test_opens_and_materializes_with_h5pys_values(folder, name):
    source, expected = lazyds.HDF5(folder / name), expected_of(folder / name)
    routes = []
    for route in (lazyds.open, lazyds.materialize):
        warns = pytest.warns(lazyds.LazydsWarning, match=WARNED.get(name))
        with warns if name in WARNED else contextlib.nullcontext():
            routes.append(route(source).load())
    for ds in routes:
        assert ds.sizes.get("sample") == WHOLE.get(name)
        assert set(ds.attrs.get("left_out", ())) == {k for k, v in expected.items() if v is None}
        for key, values in expected.items():
            if values is not None:
                assert_holds(ds, key, values)
                np.testing.assert_equal(without_origin(ds[key]), without_origin(routes[0][key]))


@pytest.mark.parametrize("name", AMBIGUOUS)
@pytest.mark.slow
def test_an_ambiguous_file_suggests_keys_that_work(folder, name):
    with pytest.raises(lazyds.SourceError, match="unequal lengths") as caught:
        lazyds.open(lazyds.HDF5(folder / name))
    assert "lazyds.Records" in str(caught.value) or not name.startswith("modelforge")
    keys = ast.literal_eval(re.search(r"keys=(\[.*?\])", str(caught.value))[1])
    ds, expected = (
        lazyds.materialize(lazyds.HDF5(folder / name, keys=keys)),
        expected_of(folder / name),
    )
    assert set(ds) == set(keys)
    for key in keys:
        assert_holds(ds, key, expected[key])


def test_every_compound_dataset(folder):
    path = folder / "jhdf_compound.hdf5"
    expected, seen = expected_of(path), set()
    for length in (1, 3, 4):
        keys = {key.split(".")[0] for key, values in expected.items() if len(values) == length}
        ds = lazyds.materialize(lazyds.HDF5(path, keys=sorted(keys))).load()
        for key in ds:
            assert_holds(ds, key, expected[key])
        seen |= set(ds)
    assert seen == set(expected)
    assert ds["chunked_compound.gender"].attrs["enum"] == {"MALE": 0, "FEMALE": 1}


def test_links(folder):
    path = folder / "jhdf_links.hdf5"
    with pytest.raises(lazyds.MissingFileError, match=r"missing_file\.hdf5.*keys= or group="):
        lazyds.open(lazyds.HDF5(path))
    names = ["external_link", "hard_link_to_int8", "soft_link_to_group", "soft_link_to_int8"]
    ds = lazyds.materialize(lazyds.HDF5(path, group="links_group", keys=names))
    assert [each["name"] for each in ds.attrs["sources"]] == [path.name, "test_file_ext.hdf5"]
    expected = expected_of(path, "links_group")
    assert set(ds) == {key for key, values in expected.items() if values is not None}
    for key in ds:
        assert_holds(ds, key, expected[key])


def test_class_names_ride_along(folder):
    ds = lazyds.open(lazyds.HDF5(folder / "test_catvnoncat.h5"))
    assert ds.test_set_x.dims[0] == ds.test_set_y.dims[0] == "sample"
    assert ds.list_classes.values.tolist() == ["non-cat", "cat"]
    assert "sample" not in ds.list_classes.dims


def test_netcdf_names_dimensions_and_is_not_decoded(folder):
    source = lazyds.HDF5(folder / "netcdf4_cloud_top_height.nc")
    cached = lazyds.materialize(source)
    for ds in (lazyds.open(source), cached):
        assert ds.HT.dims == ds.DQF.dims == ("sample", "x")
        assert (ds.y.dims, ds.x.dims) == (("sample",), ("x",))
        assert set(ds.coords) == {"x", "y"}
        assert ds.time_bounds.dims == ("number_of_time_bounds",)
        assert ds.HT.attrs["units"] == "m"
        assert ds.HT.attrs["scale_factor"].dtype == np.float32
        assert "DIMENSION_LIST" not in ds.HT.attrs
    stock = xr.open_zarr(cached.encoding["source"])
    np.testing.assert_array_equal(stock.HT.values, cached.HT.values, strict=True)
