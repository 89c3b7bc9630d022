"""HDF5 files as other programs lay them out, and the advice for those that are misread."""

import io
import re

import h5py
import numpy as np
import pytest
from PIL import Image

import lazyds
from lazyds import HDF5, LazydsWarning, SourceError
from tests.making import run_python, write_h5
from tests.sources.hdf5.arrays.oracle import rows_of
from tests.sources.images.making import picture

VALUES = np.arange(7 * 300 * 5).reshape(7, 300, 5)


def advised(source, pattern):
    """The option or call that a warning names, on opening, on building and on a hit alike."""
    for route in (lazyds.open, lazyds.materialize, lazyds.materialize):
        with pytest.warns(LazydsWarning, match=pattern) as caught:
            route(source)
    return re.search(pattern, str(caught[-1].message))[0]


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    "storage", [{}, {"chunks": (2, 64, 2)}, {"compression": "gzip"}, "virtual"]
)
def test_a_later_axis_counts_the_samples(tmp_path, axis, storage):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if storage == "virtual":
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            for n, row in enumerate(VALUES):
                layout[n] = h5py.VirtualSource(
                    write_h5(tmp_path / f"{n}.h5", x=row), "x", row.shape
                )
            file.create_virtual_dataset("x", layout)
        else:
            file.create_dataset("x", data=VALUES.astype(">i4"), **storage)
    source, expected = HDF5(tmp_path / "a.h5", sample_dim=axis), np.moveaxis(VALUES, axis, 0)
    rows = np.random.default_rng(0).integers(len(expected), size=40)
    np.testing.assert_array_equal(lazyds.select(lazyds.open(source), rows).x, expected[rows])
    np.testing.assert_array_equal(lazyds.materialize(source).x, expected)


def test_a_dimension_label_names_the_samples(tmp_path):
    with h5py.File(write_h5(tmp_path / "a.h5", x=VALUES), "a") as file:
        file["x"].dims[2].label = "shot"
    assert lazyds.open(HDF5(tmp_path / "a.h5", sample_dim="shot")).x.shape == (5, 7, 300)


def test_a_matlab_matrix_with_its_labels(tmp_path):
    matrix, labels = np.arange(200.0).reshape(50, 4), np.arange(50.0)[:, None]
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["X"], file["y"], file["#refs#/a"] = matrix.T, labels.T, np.zeros((3, 900))
        file["X"].attrs["MATLAB_class"] = file["y"].attrs["MATLAB_class"] = np.bytes_("double")
    assert advised(path, "sample_dim=-1")
    ds = lazyds.materialize(HDF5(path, sample_dim=-1))
    assert set(ds) == {"X", "y"} and np.array_equal(ds.X, matrix) and (ds.y == labels).all()


def test_one_file_for_each_sample(tmp_path):
    for n in (1, 2, 10):
        write_h5(tmp_path / f"{n}.h5", img=np.full((16, 16, 14), n), mask=np.full((16, 16), -n))
    assert advised(tmp_path / "*.h5", "sample_dim='file'")
    ds = lazyds.materialize(HDF5(tmp_path / "*.h5", sample_dim="file"))
    assert ds.img.shape == (3, 16, 16, 14) and ds["mask"].values[:, 3, 3].tolist() == [-1, -2, -10]
    assert lazyds.open(HDF5(tmp_path / "*.h5", sample_dim=0)).sizes["sample"] == 48


def test_splits_side_by_side(tmp_path):
    path = write_h5(tmp_path / "a.h5", **{"train/x": VALUES, "test/x": VALUES})
    assert advised(path, "separate splits. Choose one with group=")
    assert list(lazyds.open(HDF5(path, group="train"))) == ["x"]


def test_robomimic_gets_advice_that_works(tmp_path):
    lengths, arrays = [5, 9, 7, 12], {"mask/train": [b"demo_0"]}
    for n, length in enumerate(lengths):
        arrays[f"data/demo_{n}/actions"] = np.full((length, 7), n)
        arrays[f"data/demo_{n}/obs/image"] = np.zeros((length, 8, 8, 3), "u1")
    with pytest.raises(SourceError) as caught:
        lazyds.open(path := write_h5(tmp_path / "a.hdf5", **arrays))
    assert "lazyds.Records(path, group='data')" in str(caught.value)
    actions = lazyds.open(lazyds.Records(path, group="data")).actions
    assert actions.values[:, 0].tolist() == np.repeat(range(4), lengths).tolist()


def test_dims_make_equal_axes_one(tmp_path):
    path = write_h5(tmp_path / "a.h5", **{"f/u": VALUES, "f/v": VALUES * 3, "z": np.arange(5.0)})
    ds = lazyds.open(HDF5(path, dims={"f/*": ("sample", "t", "z")}))
    assert (
        ((ds["f.v"] - ds["f.u"]) == VALUES * 2).all() and ds.z.dims == ("z",) and "z" in ds.coords
    )
    with pytest.raises(SourceError, match=r"2 names .* '/f/u' in .*a\.h5.*one for each axis"):
        lazyds.open(HDF5(path, dims={"f/*": ("sample", "t")}))


def test_bin_edges_ride_along(tmp_path):
    ds = lazyds.open(write_h5(tmp_path / "a.h5", counts=np.ones((100, 201)), edges=np.arange(202)))
    assert ds.sizes["sample"] == 100 and ds.edges.shape == (202,)


def test_a_scalar_that_differs_by_file_goes_to_its_samples(tmp_path):
    paths = [write_h5(tmp_path / f"{n}.h5", x=np.ones((n, 9)), nu=n / 2, g=9.8) for n in (2, 3)]
    ds = lazyds.materialize(paths)
    assert ds.nu.values.tolist() == [1, 1, 1.5, 1.5, 1.5] and ds.g.shape == ()


def test_files_whose_label_numbers_mean_different_things_are_not_joined(tmp_path):
    paths = [
        write_h5(tmp_path / f"{n}.h5", y=np.zeros(3, h5py.enum_dtype({"cat": n, "dog": 1 - n})))
        for n in (0, 1)
    ]
    with pytest.raises(SourceError, match=r"0\.h5 and .*1\.h5 differ .* 'enum' of 'y'"):
        lazyds.open(paths)


@pytest.mark.parametrize("form", ["vlen", "padded", "strings", "opaque"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_encoded_images(tmp_path, form, compression):
    files = [picture(n, (12 + n, 9), "JPEG" if n % 2 else "PNG") for n in range(4)]
    strings = np.array(files)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        if form == "vlen":
            rgb = file.create_dataset("o/rgb", (4,), h5py.vlen_dtype("u1"), compression=compression)
            for n, each in enumerate(files):
                rgb[n] = np.frombuffer(each, "u1")
        else:
            kind = {"padded": ("u1", strings.itemsize), "opaque": f"V{strings.itemsize}"}
            values = strings.view(kind.get(form, strings.dtype))
            file.create_dataset("o/rgb", data=values, compression=compression)
        file["label"] = np.arange(4)
    adapters = pytest.importorskip("lazyds.torch")
    for route in (lazyds.open, lazyds.materialize):
        items = adapters.MapDataset(route(HDF5([path, path], images=["o/rgb"])))
        for n in (1, 6):
            expected = np.asarray(Image.open(io.BytesIO(files[n % 4])))
            np.testing.assert_array_equal(items[n]["o.rgb"].permute(1, 2, 0), expected)


def test_images_that_were_not_named_or_are_none(tmp_path):
    path = write_h5(tmp_path / "a.h5", rgb=np.array([picture()] * 2), x=np.ones((2, 3)))
    with pytest.raises(SourceError, match="name it in images="):
        lazyds.open(path).load()
    with pytest.raises(SourceError, match=r"'/x' in .* does not hold one image file"):
        lazyds.open(HDF5(path, images=["x"]))


def anndata(path, dense, encoding="csr_matrix"):
    counts = np.count_nonzero(dense, axis=1)
    parts = {
        "data": dense[dense > 0],
        "indices": dense.nonzero()[1],
        "indptr": [0, *counts.cumsum()],
    }
    arrays = {f"X/{name}": each for name, each in parts.items()}
    write_h5(path, **arrays, **{"obs/kind": counts, "var/mean": np.ones(dense.shape[1])})
    with h5py.File(path, "a") as file:
        file["X"].attrs.update({"encoding-type": encoding, "shape": dense.shape})
    return path


def densified(ds, prefix):
    dense = np.zeros((ds.sizes["sample"], ds[f"{prefix}.data"].attrs["width"]), int)
    pairs = zip(rows_of(ds, f"{prefix}.indices"), rows_of(ds, f"{prefix}.data"), strict=True)
    for row, (indices, values) in zip(dense, pairs, strict=True):
        row[indices] = values
    return dense


def test_sparse_matrices_have_a_sample_for_each_row(tmp_path):
    dense = np.random.default_rng(0).poisson(0.3, (30, 8))
    paths = [anndata(tmp_path / "a.h5ad", dense[:12]), anndata(tmp_path / "b.h5ad", dense[12:])]
    for route in (lazyds.open, lazyds.materialize):
        ds = route(paths)
        np.testing.assert_array_equal(densified(ds, "X"), dense)
        assert ds["obs.kind"].dims == ("sample",) and ds["var.mean"].shape == (8,)
    with pytest.raises(SourceError, match=r"stored by column.*\.tocsr\(\)"):
        lazyds.open(anndata(tmp_path / "c.h5ad", dense, "csc_matrix"))


def test_the_10x_file_has_a_sample_for_each_cell(shared_data):
    path = shared_data / "hdf5/10x_v3_filtered_feature_bc_matrix.h5"
    with h5py.File(path) as file:
        matrix = {name: file["matrix"][name][()] for name in file["matrix"] if name != "features"}
    expected = np.zeros(matrix["shape"][::-1], int)
    cells = np.repeat(np.arange(len(expected)), np.diff(matrix["indptr"]))
    expected[cells, matrix["indices"]] = matrix["data"]
    ds = lazyds.materialize(path)
    np.testing.assert_array_equal(densified(ds, "matrix"), expected)
    assert lazyds.sample(ds, 5)["matrix.barcodes"] == matrix["barcodes"][5].decode()


@pytest.mark.parametrize(
    ("head", "advice"),
    [(b"MATLAB 5.0 MAT-file", "MATLAB 5.*-v7.3"), (b"GRIB", "cfgrib"), (b"CDF\x02", "netCDF-3")],
)
def test_other_formats_are_named(tmp_path, head, advice):
    (path := tmp_path / "data").write_bytes(head + bytes(600))
    for source in (path, HDF5(path)):
        with pytest.raises(SourceError, match=advice):
            lazyds.open(source)


def test_a_pandas_store_is_named(tmp_path):
    arrays = {"axis0": [b"a", b"b"], "axis1": np.arange(9), "block0_values": np.ones((9, 2))}
    path = write_h5(tmp_path / "a.h5", **{f"df/{name}": each for name, each in arrays.items()})
    with h5py.File(path, "a") as file:
        file["df"].attrs["pandas_type"] = np.bytes_("frame")
    for source in (path, HDF5(path, group="df")):
        with pytest.raises(SourceError, match=r"pandas store.*pandas\.read_hdf"):
            lazyds.open(source)
    assert lazyds.open(HDF5(path, keys=["df/block0_values"])).sizes["sample"] == 9


@pytest.mark.slow
def test_what_a_swmr_writer_left_is_named(tmp_path):
    run_python(
        "import h5py, os, sys\n"
        "file = h5py.File(sys.argv[1], 'w', libver='latest')\n"
        "file['x'] = [1, 2]\n"
        "file.swmr_mode = True\n"
        "file.flush()\n"
        "os._exit(0)",
        path := tmp_path / "a.h5",
    )
    with pytest.raises(SourceError, match=r"SWMR.*h5clear -s.*swmr=True"):
        lazyds.open(path)
    with h5py.File(path, swmr=True) as file:
        assert lazyds.open(write_h5(tmp_path / "b.h5", x=file["x"][()])).x.values.tolist() == [1, 2]
