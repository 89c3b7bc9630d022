"""Making HDF5 files, and reading them with h5py alone."""

import h5py
import numpy as np
import psutil
import pytest

from lazyds.convert.dataset import from_dataset


def write(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def leaves(name, values):
    """Each field of an array under its variable's name."""
    if values.dtype.names is None:
        return {name: values}
    nested = (leaves(f"{name}.{field}", values[field]) for field in values.dtype.names)
    return {key: each for found in nested for key, each in found.items()}


def everything(group, prefix=""):
    """What h5py reads from each dataset, or `None` where it finds no values."""
    found = {}
    for name in group:
        obj = group.get(name)
        if isinstance(obj, h5py.Group):
            found |= everything(obj, f"{prefix}{name}.")
        elif obj is None or obj.shape is None:
            found[prefix + name] = None
        elif not obj.attrs.get("NAME", b"").startswith(b"This is a netCDF dimension"):
            found |= leaves(prefix + name, np.asarray(obj[()]))
    return found


def rows_of(ds, name):
    """A ragged variable's values for each sample."""
    (dim,), values = ds[name].dims, ds[name].values
    runs = zip(ds[f"{dim}_start"].values, ds[f"{dim}_count"].values, strict=True)
    return [values[start : start + count] for start, count in runs]


def assert_holds(ds, name, expected):
    first = expected.flat[0] if expected.size else b""
    if expected.dtype.kind in "OS" and isinstance(first, bytes):
        texts = np.array([each.decode() for each in expected.flat], object)
        assert ds[name].values.tolist() == texts.reshape(expected.shape).tolist()
    elif expected.dtype.kind == "O":
        assert ds[name].dtype == first.dtype.newbyteorder("=")
        assert [row.tolist() for row in rows_of(ds, name)] == [row.tolist() for row in expected]
    else:
        native = expected.astype(expected.dtype.newbyteorder("="))
        np.testing.assert_array_equal(ds[name].values, native, strict=True)


def column(ds, name):
    return from_dataset(ds).fields[name].column


def bytes_read():
    """How many bytes this process has asked the kernel for."""
    counters = getattr(psutil.Process(), "io_counters", lambda: None)()
    if not hasattr(counters, "read_chars"):
        pytest.skip("this system does not count the bytes read")
    return counters.read_chars
