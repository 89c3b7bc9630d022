"""What the axes mean: by tags, by shapes, and as the user says."""

import h5py
import numpy as np
import pytest

import lazyds
from lazyds import SourceError
from tests.sources.hdf5.records.files import (
    assert_samples,
    conformers,
    in_old_schema,
    load,
    molecule,
    molecules,
    tagged,
    write,
)

rng = np.random.default_rng(0)


def raw(conformers, atoms, **shapes):
    keys = {"atomic_numbers": rng.integers(1, 9, atoms), "xyz": rng.random((conformers, atoms, 3))}
    return keys | {key: rng.random(shape) for key, shape in shapes.items()}


def episodes(*lengths):
    return {
        f"episode_{i}": {
            "obs/state": rng.random((steps, 4)),
            "reward": rng.random(steps),
            "goal": rng.random(3),
            "start": rng.random(3),
            "task": f"task {i}",
        }
        for i, steps in enumerate(lengths)
    }


@pytest.mark.parametrize("schema", [dict, in_old_schema])
def test_tags(tmp_path, schema):
    records = molecules()
    ds = load(write(tmp_path / "a.h5", schema(records)))
    owners = [name for name, keys in records.items() for _ in range(keys["n_configs"])]
    assert_samples(ds, "record", owners)
    for key in ("atomic_numbers", "smiles"):
        assert_samples(ds, key, [records[name][key].values for name in owners])
    for key in ("positions", "energy"):
        assert_samples(ds, key, conformers(records, key))
    assert ds.sizes["record_atom"] == 4 + 5 + 5 + 3
    assert ds.positions.attrs["units"] == "nanometer"


def test_tags_settle_what_shapes_cannot(tmp_path):
    water = molecule([8, 1, 1], 3) | {"dipole": tagged(rng.random((3, 3)), "per_system")}
    ds = load(write(tmp_path / "a.h5", {"water": water}))
    assert (ds.dipole.dims[0], ds.positions.dims[0]) == ("sample", "atom")


def test_metadata_alone_is_still_repeated_for_each_conformer(tmp_path):
    path = write(tmp_path / "a.h5", molecules())
    assert load(path, keys=["smiles"]).sizes["sample"] == 11
    assert load(path, keys=["smiles"], kinds="per_record").sizes["sample"] == 4


def test_varying_lengths_and_matrices(tmp_path):
    records = molecules()
    for keys in records.values():
        count, atoms = keys["positions"].values.shape[:2]
        keys["modes"] = tagged(rng.random((count, 3 * atoms - 6)), "per_system")
        keys["orders"] = tagged(rng.random((count, atoms, atoms)), "per_atom")
        keys["bonds"] = tagged(rng.integers(0, atoms, (atoms - 1, 2)), "meta_data")
    ds = load(write(tmp_path / "a.h5", records))
    assert_samples(ds, "modes", conformers(records, "modes"))
    assert_samples(ds, "orders", [each.ravel() for each in conformers(records, "orders")])
    assert_samples(ds, "bonds", [records[name]["bonds"].values for name in ds.record.values])
    assert (ds.modes.dims, ds.orders.dims) == (("modes_value",), ("atom_pair",))
    assert ds.sizes["bonds_value"] == 3 + 4 + 4 + 2


def test_shapes_are_weighed_over_all_records(tmp_path):
    def record(c, a):
        return raw(c, a, energy=c, charges=(c, a), masses=a, dipole=(c, 3), orders=(c, a, a))

    records = {"a": record(3, 3), "b": record(2, 5)}
    ds = load(write(tmp_path / "a.h5", records))
    dims = {"energy": "sample", "dipole": "sample", "charges": "atom", "xyz": "atom"}
    for key, dim in dims.items():
        assert ds[key].dims[0] == dim
        assert_samples(ds, key, conformers(records, key))
    assert (ds.masses.dims, ds.orders.dims) == (("record_atom",), ("atom_pair",))


@pytest.mark.parametrize(
    ("record", "dims"),
    [
        (raw(5, 5, v=5), {"per_system": "sample", "per_record_atom": "record_atom"}),
        (raw(7, 3, v=(7, 3)), {"per_system": "sample", "per_atom": "atom"}),
    ],
)
def test_ambiguous_shapes_need_an_answer(tmp_path, record, dims):
    path = write(tmp_path / "a.h5", {"only": record})
    with pytest.raises(SourceError, match=r"'v' is ambiguous.*record 'only' of .*a\.h5.*kinds="):
        load(path, keys=["v"])
    for kind, dim in dims.items():
        ds = load(path, keys=["v", "xyz"], kinds={"v": kind, "xyz": "per_atom"})
        assert ds.v.dims[0] == dim
        np.testing.assert_array_equal(ds.v.values.ravel(), record["v"].ravel())


def test_one_molecule_of_a_telling_size(tmp_path):
    ds = load(write(tmp_path / "a.h5", {"ethanol": raw(20, 9, energy=20)}))
    assert (ds.xyz.shape, ds.energy.shape) == ((180, 3), (20,))


def test_molecules_without_a_conformer_axis(tmp_path):
    records = {
        f"m{atoms}": {
            "atomic_numbers": np.ones(atoms, int),
            "xyz": rng.random((atoms, 3)),
            "e": 1.5,
        }
        | {"dipole": rng.random(3), "rotation": rng.random(3)}
        for atoms in (2, 3, 7)
    }
    ds = load(write(tmp_path / "a.h5", records))
    assert ds.xyz.dims[0] == ds.atomic_numbers.dims[0] == "atom"
    for key in ("xyz", "dipole"):
        assert_samples(ds, key, [keys[key] for keys in records.values()])


def test_groups_by_size_with_elements_for_each_conformer(tmp_path):
    records = {
        "002": {"species": [[1, 1], [8, 1], [6, 8]], "xyz": rng.random((3, 2, 3)), "e": [1, 2, 3]},
        "003": {"species": [[8, 1, 1], [7, 7, 7]], "xyz": rng.random((2, 3, 3)), "e": [4, 5]},
    }
    with pytest.warns(lazyds.LazydsWarning, match="2 conformers by the element filter"):
        ds = load(write(tmp_path / "a.h5", records), elements=[(8,)])
    assert ds.species.dims[0] == ds.xyz.dims[0] == "atom"
    assert_samples(ds, "species", [[8, 1], [6, 8], [8, 1, 1]])
    assert_samples(ds, "e", [2, 3, 4])


def test_episodes(tmp_path):
    records = episodes(5, 3, 8)
    path = write(tmp_path / "a.h5", {f"data/{name}": keys for name, keys in records.items()})
    with h5py.File(path, "a") as file:
        file["data"].attrs["env"] = "lift"
        for seed, group in enumerate(file["data"].values()):
            group.attrs.update(seed=seed, policy=f"π{seed}")
    with pytest.raises(SourceError, match="group='/data'"):
        load(path)
    ds = load(path, group="data")
    assert_samples(ds, "obs.state", conformers(records, "obs/state"))
    assert_samples(ds, "goal", [records[name]["goal"] for name in ds.record.values])
    assert_samples(ds, "seed", [0] * 5 + [1] * 3 + [2] * 8)
    assert_samples(ds, "policy", ["π0"] * 5 + ["π1"] * 3 + ["π2"] * 8)
    assert ds.attrs == {"env": "lift"}
    # The keys that were not asked for still say that the first axis counts steps.
    assert load(path, group="/data/", keys={"x": "obs/state"}).x.shape == (16, 4)
    whole = load(path, group="data", kinds="per_record")
    assert_samples(whole, "reward", [keys["reward"] for keys in records.values()])


def test_episodes_of_one_length_need_an_answer(tmp_path):
    path = write(tmp_path / "a.h5", episodes(5, 5))
    with pytest.raises(SourceError, match=r"do not say.*per_system.*per_record"):
        load(path)
    assert load(path, kinds={"reward": "per_system"})["obs.state"].shape == (10, 4)
    assert load(path, kinds="per_record")["obs.state"].shape == (2, 5, 4)


def test_two_rival_axes_need_an_answer(tmp_path):
    graphs = {
        f"g{n}": {"x": np.ones(n), "y": np.ones(n), "i": np.ones(2 * n), "j": np.ones(2 * n)}
        for n in (2, 3)
    }
    with pytest.raises(SourceError, match=r"\['i', 'j'\] or of \['x', 'y'\]"):
        load(write(tmp_path / "a.h5", graphs))


@pytest.mark.parametrize("empty", [np.zeros((0, 3), "f4"), []])
def test_a_lone_array_is_one_ragged_sample(tmp_path, empty):
    arrays = [rng.random((3, 3), "f4"), np.zeros((0, 3), "f4"), rng.random((17, 3), "f4")]
    records = {"a": {"points": arrays[0]}, "b": {"points": empty}, "c": {"points": arrays[2]}}
    ds = load(write(tmp_path / "a.h5", records))
    assert_samples(ds, "points", arrays)
    assert ds.points.dtype == np.float32


@pytest.mark.parametrize("schema", ["tagged", "untagged"])
@pytest.mark.parametrize(("shape", "has"), [((4, 5, 3), "5 conformers"), ((5, 4, 3), "5 atoms")])
def test_unequal_counts_raise(tmp_path, schema, shape, has):
    records = molecules()
    for keys in records.values():
        keys["zforces"] = keys["positions"]
    records["methane"]["zforces"] = records["methane"]["positions"]._replace(values=np.ones(shape))
    if schema == "untagged":
        records = {
            name: {key: value.values for key, value in keys.items() if key != "n_configs"}
            for name, keys in records.items()
        }
    with pytest.raises(SourceError, match=f"'zforces' has shape .* record 'methane'.* has {has}"):
        load(write(tmp_path / "a.h5", records))


def test_an_extra_last_observation_is_not_repeated_silently(tmp_path):
    records = episodes(5, 3)
    for keys in records.values():
        keys["seen"] = rng.random(len(keys["reward"]) + 1)
    path = write(tmp_path / "a.h5", records)
    with pytest.raises(SourceError, match=r"'seen' has shape \(6,\).*5 conformers or steps"):
        load(path)
    assert load(path, kinds={"seen": "per_record"}).seen_value_count.values.tolist() == [
        *[6] * 5,
        *[4] * 3,
    ]


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (np.ones((2, 5)), {}, r"shape \(2, 5\) in record 'b'.*Only the first axis"),
        (np.ones(2), {}, "different numbers of axes"),
        (np.ones((2, 4)), {"kinds": {"v": "per_pair"}}, "too few axes for per_pair"),
        (np.ones((2, 4)), {"kinds": {"w": "per_atom"}}, "kinds= names 'w'"),
    ],
)
def test_shapes_that_fit_no_kind(tmp_path, other, options, message):
    path = write(tmp_path / "a.h5", {"a": {"v": np.ones((2, 4))}, "b": {"v": other}})
    with pytest.raises(SourceError, match=message):
        load(path, **{"kinds": "per_record", **options})


def packed(**changes):
    keys = {
        "n_configs": 3,
        "grouped_n_configs": [1, 2],
        "grouped_names": ["HF", "CO"],
        "grouped_indices": [0, 1, 1],
        "atomic_numbers": tagged([[[1], [9]], [[6], [8]]], "atomic_numbers_grouped"),
        "positions": tagged(np.arange(18.0).reshape(3, 2, 3), "per_atom"),
        "smiles": tagged(["F", "[C-]#[O+]"], "meta_data"),
    }
    return {"group_2": keys | changes}


def test_grouped_beside_ungrouped(tmp_path):
    water = molecule([8, 1, 1], 1)
    water["positions"] = tagged(water["positions"].values, "per_atom")
    water["smiles"] = tagged("O", "meta_data")
    path = write(tmp_path / "a.h5", packed() | {"water": water})
    ds = load(path, keys=["atomic_numbers", "positions", "smiles"])
    assert_samples(ds, "record", ["HF", "CO", "CO", "water"])
    assert_samples(ds, "smiles", ["F", "[C-]#[O+]", "[C-]#[O+]", "O"])
    assert_samples(ds, "positions", [*np.arange(18).reshape(3, 2, 3), water["positions"].values[0]])
    assert ds.atomic_numbers.values.ravel().tolist() == [1, 9, 6, 8, 8, 1, 1]


@pytest.mark.parametrize(
    "change",
    [
        {"grouped_indices": [1, 0, 1]},
        {"grouped_names": ["HF"]},
        {"grouped_n_configs": [4, -1]},
        {"smiles": tagged("F", "meta_data")},
    ],
)
def test_a_group_that_cannot_be_unpacked(tmp_path, change):
    with pytest.raises(SourceError, match="does not fit grouped_n_configs"):
        load(write(tmp_path / "a.h5", packed(**change)))
