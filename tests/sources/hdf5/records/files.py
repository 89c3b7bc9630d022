"""Writing record files, and reading them back with nothing but h5py and xarray."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import h5py
import numpy as np

import lazyds

OLD_TAGS = {
    "atomic_numbers": "single_atom",
    "per_atom": "series_atom",
    "per_system": "series_mol",
    "meta_data": "single_rec",
}


class Stored(NamedTuple):
    """An array with its attrs, and the arguments of `create_dataset`."""

    values: object
    attrs: dict
    storage: dict | None = None


def write(path, records, **options):
    with h5py.File(path, "w", **options) as file:
        for name, keys in records.items():
            group = file.create_group(name)
            for key, value in keys.items():
                value = value if isinstance(value, Stored) else Stored(value, {})
                dataset = group.create_dataset(key, data=value.values, **(value.storage or {}))
                dataset.attrs.update(value.attrs)
    return path


def tagged(values, tag, units=None, about=None):
    attrs = {"format": tag, "u": units, "property_type": about}
    return Stored(values, {name: value for name, value in attrs.items() if value})


def molecule(numbers, conformers, seed=0):
    """A record in modelforge's schema 2."""
    rng, atoms = np.random.default_rng([seed, conformers, *numbers]), len(numbers)
    return {
        "n_configs": conformers,
        "atomic_numbers": tagged(np.c_[numbers], "atomic_numbers", None, "atomic_numbers"),
        "positions": tagged(rng.random((conformers, atoms, 3)), "per_atom", "nanometer", "length"),
        "energy": tagged(rng.random((conformers, 1)), "per_system", "kilojoule_per_mole", "energy"),
        "smiles": tagged(f"é{atoms}", "meta_data", "dimensionless", "meta_data"),
    }


def molecules():
    return {
        "ammonia": molecule([7, 1, 1, 1], 2),
        "fluoromethane": molecule([6, 9, 1, 1, 1], 1),
        "methane": molecule([6, 1, 1, 1, 1], 5),
        "water": molecule([8, 1, 1], 3),
    }


def in_old_schema(records):
    def old(value):
        if not isinstance(value, Stored):
            return value
        return tagged(value.values, OLD_TAGS[value.attrs["format"]], value.attrs.get("u"))

    return {name: {key: old(v) for key, v in keys.items()} for name, keys in records.items()}


def load(path, **options):
    # dask raises while its other tasks still read. This pool waits, so a test can rewrite the file.
    with lazyds.open(lazyds.Records(path, **options)) as ds, ThreadPoolExecutor(2) as pool:
        return ds.compute(pool=pool)


def per_sample(ds, name):
    """Each sample's value of a variable, ragged or not."""
    values, dim = ds[name].values, ds[name].dims[0]
    if dim == "sample":
        return list(values)
    runs = zip(ds[f"{dim}_start"].values, ds[f"{dim}_count"].values, strict=True)
    return [values[start : start + count] for start, count in runs]


def assert_samples(ds, name, expected):
    found = per_sample(ds, name)
    assert len(found) == len(expected), name
    for value, wanted in zip(found, expected, strict=True):
        assert np.shape(value) == np.shape(wanted), name
        np.testing.assert_array_equal(value, wanted, err_msg=name)


def conformers(records, key):
    """Each conformer's value of a key, from the dict that a file was written from."""
    arrays = [keys[key] for keys in records.values()]
    return [row for each in arrays for row in (each.values if isinstance(each, Stored) else each)]
