"""Types, units, storage layouts, several files, and files that are not what they should be."""

import gzip
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import lazyds
from lazyds import LazydsWarning, Records, SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.sources.hdf5.records import columns, index
from tests.sources.hdf5.records.files import (
    Stored,
    assert_samples,
    conformers,
    load,
    molecule,
    molecules,
    write,
)


def one_key(path, *values, **options):
    return write(path, {f"r{i}": {"v": value} for i, value in enumerate(values)}, **options)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([np.array([1, 2]), np.array([0.5])], "f8"),
        ([np.array([0.1, 2], "f4"), np.array([0.1])], "f8"),
        ([np.array([200, 1], "u1"), np.array([-3], "i1")], "i2"),
        ([np.array([1.5, 2], ">f4"), np.array([3], "<f4")], "f4"),
        ([np.array([True, False]), np.array([True])], "?"),
        ([np.array([1.5, 2], "f2"), np.array([3j], "c8")], "c8"),
        ([np.array([2**60, 1]), np.array([0.5])], "f8"),
    ],
)
@pytest.mark.slow
def test_dtypes_are_promoted(tmp_path, values, dtype):
    ds = load(one_key(tmp_path / "a.h5", *values))
    assert ds.v.dtype == np.dtype(dtype)
    assert ds.v.values.tolist() == [each for array in values for each in array.tolist()]


@pytest.mark.parametrize("big", [2**53 + 1, 2**63 - 1])
def test_promotion_never_rounds(tmp_path, big):
    with pytest.raises(SourceError, match=r"/r0/v in .* cannot hold exactly"):
        load(one_key(tmp_path / "a.h5", [big, 1], [0.5]))


def test_text_and_numbers_do_not_mix(tmp_path):
    with pytest.raises(SourceError, match=r"record 'r0'.*record 'r1'.*no type holds both"):
        load(one_key(tmp_path / "a.h5", 1, "one"))


def test_text(tmp_path):
    ds = load(one_key(tmp_path / "a.h5", "größe", np.bytes_("größe".encode()), ""))
    assert ds.v.values.tolist() == ["größe", "größe", ""]
    with pytest.raises(SourceError, match=r"/r0/v in .* is not UTF-8"):
        load(one_key(tmp_path / "b.h5", np.bytes_(b"\xff")))


def test_compound_fields_become_variables(tmp_path):
    dtype = [("t", ">f4"), ("xy", "i2", (2,)), ("who", "S3")]
    rows = np.array([(1, (2, 3), b"a"), (4, (5, 6), b"bc"), (7, (8, 9), b"d")], dtype)
    ds = load(one_key(tmp_path / "a.h5", rows[:2], rows[2:]), kinds="per_system")
    assert ds["v.t"].values.tolist() == [1, 4, 7]
    assert ds["v.xy"].values.tolist() == [[2, 3], [5, 6], [8, 9]]
    assert ds["v.who"].values.tolist() == ["a", "bc", "d"]


@pytest.mark.parametrize("userblock", [None, 512])
def test_every_storage_layout(tmp_path, userblock):
    values = np.arange(12, dtype="i4").reshape(4, 3)
    zipped = Stored(values + 1, {}, {"chunks": (3, 2), "compression": "gzip"})
    unwritten = Stored(None, {}, {"shape": (2, 3), "dtype": "i4", "fillvalue": 7})
    path = one_key(tmp_path / "a.h5", values, zipped, unwritten, userblock_size=userblock)
    with h5py.File(path, "a") as file:
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("r3/v", data=values + 2, dcpl=compact)
        # Twelve bits in the middle of four bytes, which numpy cannot take as they are.
        odd = h5py.h5t.STD_I32LE.copy()
        odd.set_precision(12)
        odd.set_offset(4)
        h5py.h5d.create(file.create_group("r4").id, b"v", odd, h5py.h5s.create_simple((4, 3)))
        file["r4/v"][...] = -values
        file["r5"] = h5py.SoftLink("/r0")
    expected = [values, values + 1, np.full((2, 3), 7), values + 2, -values, values]
    assert_samples(load(path), "v", expected)
    column = Records(path).read(Workspace()).fields["v"].column
    rows = np.random.default_rng(0).integers(0, len(column), 60)
    np.testing.assert_array_equal(column.take(rows), np.concatenate(expected)[rows])


def test_contiguous_numbers_are_read_without_h5py(tmp_path, monkeypatch):
    ds = lazyds.open(Records(write(tmp_path / "a.h5", molecules()), keys=["positions", "energy"]))
    monkeypatch.setattr(columns, "opened", None)
    assert_samples(ds.compute(), "positions", conformers(molecules(), "positions"))


@pytest.mark.parametrize("other", [{"u": "angstrom"}, {}, {"units": np.bytes_("bohr")}])
def test_units_that_disagree(tmp_path, other):
    path = one_key(tmp_path / "a.h5", *[Stored(1.0, {"u": "nm"})] * 2, Stored(1.0, other))
    with pytest.raises(SourceError, match=r"units of 'v' are 'nm' in record 'r0'.*record 'r2'"):
        load(path)


def test_units_however_they_are_stored(tmp_path):
    ways = [{"u": "e * nm**2"}, {"units": np.bytes_("e*nm^2")}, {"unit": ["e*nm**2"]}]
    ds = load(one_key(tmp_path / "a.h5", *(Stored(1.0, attrs) for attrs in ways)))
    assert ds.v.attrs == {"units": "e * nm**2"}


def test_several_files_are_joined(tmp_path):
    records = molecules()
    extra = {"neon": molecule([10], 2)}
    extra["neon"]["energy"] = extra["neon"]["energy"]._replace(values=np.array([[1], [2]]))
    write(tmp_path / "part2.h5", extra)
    write(tmp_path / "part10.h5", records)
    with lazyds.open(Records(tmp_path / "part*.h5"), chunks=3) as lazy:
        ds = lazy.compute()
    for key in ("positions", "energy"):
        assert_samples(ds, key, conformers(extra | records, key))
    assert ds.smiles.values.tolist() == ["é1"] * 2 + ["é4"] * 2 + ["é5"] * 6 + ["é3"] * 3
    extra["neon"]["energy"].attrs["u"] = "hartree"
    write(tmp_path / "part2.h5", extra)
    with pytest.raises(SourceError, match=r"'hartree' in .*part2\.h5.*part10\.h5"):
        load(tmp_path / "part*.h5")


def test_a_gzipped_file(tmp_path):
    path = write(tmp_path / "a.h5", molecules())
    (tmp_path / "a.h5.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert_samples(load(tmp_path / "a.h5.gz"), "energy", conformers(molecules(), "energy"))


def test_the_index_is_made_once_for_a_file(tmp_path, monkeypatch):
    path, builds, build = one_key(tmp_path / "a.h5", 1, 2), [], index.save_index
    monkeypatch.setattr(index, "save_index", lambda *args: builds.append(build(*args)))
    load(path)
    stale = lazyds.open(Records(path))
    assert len(builds) == 1
    before = path.stat()
    with h5py.File(path, "a") as file:
        file["r1/v"][()] = 5
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(SourceError, match="has changed"):
        stale.compute()
    assert load(path).v.values.tolist() == [1, 5]


@pytest.mark.slow
def test_columns_pickle_small_and_serve_threads(tmp_path):
    values = [np.full(i % 5, i) for i in range(600)]
    path = write(tmp_path / "a.h5", {f"{i:03}": {"v": v} for i, v in enumerate(values)})
    table = Records(path).read(Workspace())
    for _, column in table.columns():
        pickled = pickle.dumps(column.part(100, 500))
        assert len(pickled) < 2000
        np.testing.assert_array_equal(pickle.loads(pickled).load(), column.read(100, 500))
    column, flat = table.fields["v"].column, np.concatenate(values)
    batches = np.random.default_rng(0).integers(0, len(flat), (16, 200))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(column.take, batches)), flat[batches])


def test_what_is_no_record_or_no_value_is_reported(tmp_path):
    path = one_key(tmp_path / "a.h5", 1, 2)
    with h5py.File(path, "a") as file:
        file["mean"] = [1.5]
        file["r0/loop"] = file["r0"]
        for name in ("r0", "r1"):
            file[name]["link"] = file.ref
            file[name]["nothing"] = h5py.Empty("f4")
    with pytest.warns(LazydsWarning) as caught:
        ds = load(path)
    assert len(caught) == 1
    assert set(ds.attrs["dropped_keys"]) == {"/mean", "link", "nothing"}
    with pytest.raises(SourceError, match=r"'link' in .* cannot be read"):
        load(path, keys=["link"])


@pytest.mark.parametrize("way", ["record", "key", "through", "virtual", "raw"])
def test_values_in_other_files_are_refused(tmp_path, way):
    other, path = one_key(tmp_path / "other.h5", [1, 2]), one_key(tmp_path / "a.h5", [3])
    with h5py.File(path, "a") as file:
        if way == "record":
            file["r1"] = h5py.ExternalLink(other, "/r0")
        elif way == "key":
            file["r1/v"] = h5py.ExternalLink(other, "/r0/v")
        elif way == "through":
            file["z"] = h5py.ExternalLink(other, "/r0")
            file["r1/v"] = h5py.SoftLink("/z/v")
        elif way == "virtual":
            layout = h5py.VirtualLayout((2,), "i8")
            layout[:] = h5py.VirtualSource(other, "r0/v", (2,))
            file.create_group("r1").create_virtual_dataset("v", layout)
        else:
            file.create_dataset("r1/v", (2,), "i8", external=[(str(other), 0, 16)])
    with pytest.raises(SourceError, match=r"/r1.* takes its values from another file"):
        load(path)


def test_files_that_hold_no_records(tmp_path):
    path = tmp_path / "a.h5"
    with pytest.raises(lazyds.MissingFileError):
        load(path)
    path.write_text("name,energy\n")
    with pytest.raises(SourceError, match="not an HDF5 file"):
        load(path)
    with h5py.File(path, "w") as file:
        file["images"] = np.ones((4, 2))
    with pytest.raises(SourceError, match=r"no groups.*lazyds\.HDF5"):
        load(path)
    with pytest.raises(SourceError, match=r"no group 'data'.*\['images'\]"):
        load(path, group="data")
    with h5py.File(one_key(path, 1), "a") as file:
        file["r1/v"] = h5py.SoftLink("/gone")
    with pytest.raises(SourceError, match=r"/r1/v in .*a\.h5 cannot be opened"):
        load(path, on_missing="skip")
    path.write_bytes(write(path, molecules()).read_bytes()[:-100])
    with pytest.raises(SourceError, match="cut short"):
        load(path)


@pytest.mark.parametrize("keys", [{"record": 1}, {"sample": 1}, {"a.b": 1, "a/b": 2}])
def test_names_that_collide(tmp_path, keys):
    path = write(tmp_path / "a.h5", {"r0": keys, "r1": keys})
    with pytest.raises(SourceError, match="would be named"):
        load(path)
    assert load(path, keys={"x": next(iter(keys))}).x.values.tolist() == [1, 1]


@pytest.mark.parametrize(
    "options", [{"on_nan": "drop"}, {"on_missing": None}, {"kinds": {"v": "atom"}}, {"keys": []}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(SourceError, match="must be one"):
        Records("a.h5", **options)


def test_a_source_is_a_plain_description():
    source = Records("https://me:secret@127.0.0.1/a.h5?token=secret", keys=["a"], elements=[[6]])
    assert "secret" not in repr(source)
    assert {pickle.loads(pickle.dumps(source))} == {source}


def test_the_identity_covers_every_option_and_no_order(tmp_path):
    path = write(tmp_path / "a.h5", molecules())

    def identity(**options):
        return Records(path, **options).identify(Workspace())

    assert identity(keys=["a", "b"]) == identity(keys=["b", "a"])
    assert identity(elements=[(6, 1), (7,)]) == identity(elements=[[7], [1, 6]])
    changes = {"keys": ["a"], "group": "g", "kinds": "per_record", "elements": [(6,)]}
    for name, value in {**changes, "on_missing": "skip", "on_nan": "skip"}.items():
        assert identity(**{name: value}) != identity()
