"""The layout options together, and ordinary files that must draw no warning."""

import io
import warnings

import h5py
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from lazyds import HDF5, NumPy, SourceError, Zarr
from tests.making import write_h5

VALUES = np.arange(12.0).reshape(3, 4)
MATRIX = {"data": [5, 1, 2], "indices": [0, 2, 1], "indptr": [0, 2, 3]}


def test_a_csc_matrix_is_refused_when_keys_name_its_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", format=b"csc", shape=[3, 2], **MATRIX)
    path = write_h5(tmp_path / "a.h5", **{f"X/{name}": each for name, each in MATRIX.items()})
    with h5py.File(path, "a") as file:
        file["X"].attrs["encoding-type"] = "csc_matrix"
    keys = [f"X/{name}" for name in MATRIX]
    for source in (NumPy(tmp_path / "a.npz", keys=list(MATRIX)), HDF5(path, keys=keys)):
        with pytest.raises(SourceError, match="stored by column"):
            lazyds.open(source)


@pytest.mark.parametrize("layout", ["coo", "bsr", "dia"])
def test_other_sparse_layouts_are_refused(tmp_path, layout):
    sparse = pytest.importorskip("scipy.sparse")
    sparse.save_npz(tmp_path / "a.npz", sparse.csr_matrix(VALUES).asformat(layout))
    with pytest.raises(SourceError, match="tocsr"):
        lazyds.open(tmp_path / "a.npz")


@pytest.mark.parametrize("option", [{"sample_dim": -1}, {"dims": {"png": ("byte", "sample")}}])
def test_padded_images_in_columns(tmp_path, option):
    files = [io.BytesIO() for _ in range(3)]
    for n, file in enumerate(files):
        Image.new("RGB", (4, 4), (n, 0, 0)).save(file, "PNG")
    rows = np.array([file.getvalue() for file in files], "S100").view(np.uint8).reshape(3, 100)
    path = write_h5(tmp_path / "a.h5", png=rows.T, y=np.arange(3))
    ds = lazyds.open(HDF5(path, images=["png"], **option))
    assert ds.y.dims == ("sample",) and np.array_equal(ds.png, rows.ravel())


@pytest.fixture(params=[HDF5, Zarr])
def field(request, tmp_path):
    """Opens a file whose dimensions have names and coordinates."""
    data = {"t": (("x", "time"), VALUES), "q": ("time", np.arange(4.0))}
    ds = xr.Dataset(data, {"time": np.arange(4), "x": np.arange(3)})
    if request.param is HDF5:
        ds.to_netcdf(tmp_path / "a", engine=pytest.importorskip("h5netcdf").__name__)
    else:
        ds.to_zarr(tmp_path / "a", consolidated=False)
    return lambda **options: lazyds.open(request.param(tmp_path / "a", **options))


def test_a_dimension_that_dims_calls_sample_takes_its_other_arrays_along(field):
    ds = field(dims={"t": ("x", "sample")})
    assert ds.q.dims == ds.coords["time"].dims == ("sample",) and np.array_equal(ds.t, VALUES.T)


def test_a_file_as_one_sample_keeps_its_coordinates(field):
    ds = field(sample_dim="file")
    assert ds.t.dims == ("sample", "x", "time") and set(ds.coords) == {"x", "time"}


def test_labels_follow_a_sample_dim_that_dims_names(tmp_path):
    np.savez(tmp_path / "a.npz", a=VALUES, y=np.arange(4), means=np.arange(3))
    ds = lazyds.open(NumPy(tmp_path / "a.npz", dims={"a": ("x", "n")}, sample_dim="n"))
    assert ds.y.dims == ("sample",) and "sample" not in ds.means.dims


@pytest.mark.parametrize("plain", ["int16", "float32"])
def test_a_packed_file_is_joined_to_a_plain_one(tmp_path, plain):
    write_h5(tmp_path / "1.h5", x=np.arange(2, dtype=plain))
    with h5py.File(write_h5(tmp_path / "2.h5", x=np.arange(2, dtype="int16")), "a") as file:
        file["x"].attrs["scale_factor"] = 0.1
    ds = lazyds.materialize(HDF5(tmp_path / "?.h5", decode_cf=True))
    assert ds.x.values.tolist() == [0, 1, 0, 0.1]


def test_keys_bring_no_scale_that_does_not_fit_its_axis(tmp_path):
    path = write_h5(tmp_path / "a.h5", x=VALUES, energy=np.arange(5), shapes=np.ones((3, 2)))
    with h5py.File(path, "a") as file:
        for axis, name in enumerate(["shapes", "energy"]):
            file[name].make_scale()
            file["x"].dims[axis].attach_scale(file[name])
    ds = lazyds.open(HDF5(path, keys=["x"]))
    assert list(ds.variables) == ["x"] and ds.x.dims == ("sample", "energy")


@pytest.mark.parametrize(
    "beside",
    [{"train_mask": np.ones(10, bool), "val_mask": np.ones(10, bool)}, {"mean": np.ones((1, 4))}],
)
def test_masks_and_means_draw_no_warning(tmp_path, beside):
    path = write_h5(tmp_path / "a.h5", x=np.ones((10, 4)), **beside)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert lazyds.open(path).sizes["sample"] == 10


def test_npy_fields_with_names_beyond_latin_1(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, np.ones(2, [("é", "i4"), ("温度", "f4")]), (3, 0))
    ds = lazyds.open(tmp_path / "a.npy")
    assert set(ds) == {"data.é", "data.温度"} and ds["data.温度"].values.tolist() == [1, 1]


def test_decoded_durations_reach_torch_without_a_warning(tmp_path):
    adapters = pytest.importorskip("lazyds.torch", exc_type=ImportError)
    hours = np.arange(4).astype("m8[h]").astype("m8[ns]")
    xr.Dataset({"lead": ("sample", hours)}).to_zarr(tmp_path / "a.zarr", consolidated=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert adapters.MapDataset(lazyds.open(tmp_path / "a.zarr"))[1]["lead"] == 3600 * 10**9
