"""modelforge's own files, against plain h5py."""

import h5py
import numpy as np
import pytest

import lazyds
from tests.sources.hdf5.records.files import assert_samples, load


def plain(dataset):
    return dataset.asstr()[()] if h5py.check_string_dtype(dataset.dtype) else dataset[()]


@pytest.mark.parametrize("name", ["qm9_ntc_10", "test_dataset"])
def test_schema_2(shared_data, name):
    path = shared_data / "hdf5" / f"modelforge_{name}.hdf5"
    ds = load(path)
    with h5py.File(path) as file:
        samples = [(g, c) for g in file.values() for c in range(g["n_configs"][()])]
        first = samples[0][0]
        assert set(ds.data_vars) == {*first, "record"} - {"n_configs"}
        assert_samples(ds, "record", [group.name[1:] for group, _ in samples])
        for key in set(first) - {"n_configs"}:
            by_conformer = first[key].attrs["format"] in ("per_atom", "per_system")
            values = [plain(g[key])[c] if by_conformer else plain(g[key]) for g, c in samples]
            assert_samples(ds, key, values)
            assert ds[key].attrs.get("units") == first[key].attrs.get("u")
        assert ds.sizes["record_atom"] == sum(len(g["atomic_numbers"]) for g in file.values())
    assert ds.positions.dims[0] == "atom"
    np.testing.assert_array_equal(ds.atom_count, ds.record_atom_count)


def test_grouped(shared_data):
    path = shared_data / "hdf5" / "modelforge_test_dataset_grouped.hdf5"
    ds = load(path)
    with h5py.File(path) as file:
        samples = [(g, c, s) for g in file.values() for c, s in enumerate(g["grouped_indices"])]
        assert_samples(ds, "record", [plain(g["grouped_names"])[s] for g, _, s in samples])
        for key in ("energies", "positions"):
            assert_samples(ds, key, [g[key][c] for g, c, _ in samples])
        for key in ("atomic_numbers", "smiles", "temperature", "vector_property"):
            assert_samples(ds, key, [plain(g[key])[s] for g, _, s in samples])
    assert len(ds.data_vars) == 7
    # One group was written without the unit, so the variable does not claim it for all.
    assert ds.temperature.attrs == {"units_where_stated": "kelvin", "property_type": "meta_data"}


@pytest.mark.slow
def test_raw_spice(shared_data):
    path = shared_data / "hdf5" / "modelforge_spice_n2.hdf5"
    with pytest.raises(lazyds.SourceError, match=r"'mbis_charges' is missing from 1 of 2"):
        load(path)
    with pytest.warns(lazyds.LazydsWarning, match="mbis_charges"):
        common = load(path, on_missing="drop_key")
    with pytest.warns(lazyds.LazydsWarning, match="1 record lacking a key"):
        complete = load(path, on_missing="skip")
    with h5py.File(path) as file:
        for ds, groups in ((common, list(file.values())), (complete, [file["103147721"]])):
            samples = [(g, c) for g in groups for c in range(len(g["conformations"]))]
            assert set(ds.data_vars) == {*groups[-1], "record"}
            assert_samples(ds, "atomic_numbers", [g["atomic_numbers"][()] for g, _ in samples])
            for key in set(groups[-1]) - {"atomic_numbers"}:
                if key in ("smiles", "subset"):
                    assert_samples(ds, key, [plain(g[key])[0] for g, _ in samples])
                elif key.endswith("_indices"):
                    assert_samples(ds, key, [g[key][c].ravel() for g, c in samples])
                    assert ds[key].dims == ("atom_pair",)
                else:
                    assert_samples(ds, key, [g[key][c] for g, c in samples])
                    assert ds[key].dtype == groups[0][key].dtype
                    assert ds[key].attrs["units"] == groups[0][key].attrs["units"]
    assert complete.mbis_octupoles.dims[0] == complete.conformations.dims[0] == "atom"
    assert complete.scf_quadrupole.dims[0] == "sample"


def test_raw_ani(shared_data):
    path = shared_data / "hdf5" / "modelforge_ani1x_n5.hdf5"
    ds = load(path)
    with h5py.File(path) as file:
        samples = [(g, c) for g in file.values() for c in range(len(g["coordinates"]))]
        assert_samples(ds, "atomic_numbers", [g["atomic_numbers"][()] for g, _ in samples])
        for key in set(samples[0][0]) - {"atomic_numbers"}:
            assert_samples(ds, key, [g[key][c] for g, c in samples])
        sound = [(g, c) for g, c in samples if not np.isnan(g["wb97x_dz.dipole"][c]).any()]
        with pytest.warns(lazyds.LazydsWarning):
            kept = load(path, keys=["coordinates", "wb97x_dz.dipole"], on_nan="skip")
        assert_samples(kept, "coordinates", [g["coordinates"][c] for g, c in sound])
    assert kept.attrs["dropped_conformers"] == {"nan": len(samples) - len(sound)}
    assert ds["wb97x_dz.cm5_charges"].dims == ("atom",)
    assert ds["wb97x_dz.quadrupole"].dims[0] == "sample"
