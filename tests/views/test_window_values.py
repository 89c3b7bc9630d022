"""Windows against plain loops over NumPy arrays, for random arguments and every kind of reader."""

import itertools
import warnings

import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.convert.blocks import computation_of
from lazyds.convert.dataset import from_dataset

SIZES = {"sample": 14, "y": 6, "x": 21}
VALUES = np.arange(14 * 6 * 21, dtype="i4").reshape(14, 6, 21)
LAND = -np.arange(6 * 21, dtype="f4").reshape(6, 21)
KINDS = ["memory", "cache", "zstd", "zarr", "hdf5", "gzip", "lzf", "npy", "dask", "concat"]


def plain():
    variables = {"v": (tuple(SIZES), VALUES), "id": ("sample", np.arange(14))}
    return xr.Dataset(variables | {"land": (("y", "x"), LAND)}, {"x": np.arange(21) / 2})


def opened(kind, folder):
    ds, dims = plain(), {"*": tuple(SIZES)}
    if kind in ("cache", "zstd"):
        compression = "zstd" if kind == "zstd" else None
        return lazyds.materialize(ds, compression=compression, shard_bytes=2000)
    if kind == "zarr":
        ds.to_zarr(folder / "a.zarr", encoding={"v": {"chunks": (3, 4, 5)}}, consolidated=False)
        return lazyds.open(lazyds.Zarr(folder / "a.zarr", sample_dim="sample"))
    if kind in ("hdf5", "gzip", "lzf"):
        options = {} if kind == "hdf5" else {"compression": kind, "chunks": (3, 4, 5)}
        with h5py.File(folder / "a.h5", "w") as file:
            file.create_dataset("v", data=VALUES.astype(">i4"), **options)
        return ds.assign(v=lazyds.open(lazyds.HDF5(folder / "a.h5", dims=dims)).v)
    if kind == "npy":
        np.save(folder / "a.npy", VALUES)
        return ds.assign(v=lazyds.open(lazyds.NumPy(folder / "a.npy", dims=dims))["data"])
    if kind == "concat":
        return lazyds.concat([ds.isel(sample=slice(5)), ds.isel(sample=slice(5, None))])
    return ds.chunk(sample=4) + 0 if kind == "dask" else ds


def anchors_along(edges, offsets, stride, pad):
    return [
        (at, start, stop)
        for start, stop in itertools.pairwise(edges)
        for at in range(start, stop, stride)
        if pad is not None or all(start <= at + each < stop for each in offsets)
    ]


def window_of(array, dims, anchor, offsets, pad):
    """One window, and which of its places are not padding."""
    valid = np.ones(array.shape, bool)
    for axis, dim in reversed(list(enumerate(dims))):
        if dim in anchor:
            at, start, stop = anchor[dim]
            places = at + np.array(offsets.get(dim, 0))
            held = places.clip(start, stop - 1)
            array, valid = array.take(held, axis), np.array(valid.take(held, axis))
            valid[(slice(None),) * axis + (places != held,)] = False
    return (array if pad in (None, "edge") else np.where(valid, array, pad)), valid


def random_offsets(rng):
    if rng.random() < 0.15:
        return [0, 17]
    if rng.random() < 0.5:
        return list(range(low := int(rng.integers(-2, 2)), low + int(rng.integers(1, 4))))
    return rng.integers(-3, 4, rng.integers(1, 4)).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_windows_are_what_slicing_gives(kind, tmp_path):
    ds, rng = opened(kind, tmp_path), np.random.default_rng(KINDS.index(kind))
    warnings.simplefilter("ignore", lazyds.LazydsWarning)
    for _ in range(12):
        offsets = {
            str(d): random_offsets(rng) for d in rng.permutation(list(SIZES))[rng.integers(3) :]
        }
        dims = list(dict.fromkeys(["sample", *offsets]))
        stride = {dim: int(rng.integers(1, 4)) for dim in dims}
        pad = [None, "edge", 7][rng.integers(3)]
        by = np.cumsum(rng.random(14) < 0.15)
        edges = {dim: [0, size] for dim, size in SIZES.items()}
        edges["sample"] = [0, *(np.flatnonzero(np.diff(by)) + 1), 14]
        along = [anchors_along(edges[d], offsets.get(d, [0]), stride[d], pad) for d in dims]
        anchors = [dict(zip(dims, each, strict=True)) for each in itertools.product(*along)]
        if not anchors:
            with pytest.raises(lazyds.DatasetError, match="needs a run of"):
                lazyds.windows(ds, offsets, by=by, stride=stride, pad=pad)
            continue
        view = lazyds.windows(ds, offsets, by=by, stride=stride, pad=pad)
        table, rows = from_dataset(view), rng.integers(len(anchors), size=9)
        assert len(table) == len(anchors)
        for dim in dims[1:]:
            assert view[f"{dim}_anchor"].values.tolist() == [each[dim][0] for each in anchors]
        for name, source in plain().variables.items():
            if not set(source.dims) & set(dims):
                assert view[name].dims == source.dims
                continue
            own = pad if name != "x" else pad and "edge"
            pairs = [window_of(source.values, source.dims, each, offsets, own) for each in anchors]
            expected, valid = (np.stack(each) for each in zip(*pairs, strict=True))
            column = table.fields[name].column
            assert column.dtype == source.dtype
            np.testing.assert_array_equal(column.take(rows), expected[rows])
            np.testing.assert_array_equal(view.variables[name].values, expected)
            np.testing.assert_array_equal(
                column.part(rows[0], len(table)).load(), expected[rows[0] :]
            )
            if column.uses_dask:
                np.testing.assert_array_equal(computation_of(column).compute(), expected)
            if pad is not None and name != "x" and set(source.dims) & set(offsets):
                found = view.variables[f"{name}_valid"].set_dims(view.variables[name].sizes)
                np.testing.assert_array_equal(found.values, valid)
