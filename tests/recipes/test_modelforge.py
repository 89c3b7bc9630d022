"""From a YAML file to a cache, through a real server."""

import gzip
import hashlib
import sys

import h5py
import numpy as np
import pytest

import lazyds
from lazyds import LazydsWarning, SourceError
from lazyds.recipes import modelforge
from lazyds.recipes.modelforge import units
from tests.http_server import serve
from tests.sources.hdf5.records.files import (
    assert_samples,
    conformers,
    in_old_schema,
    molecules,
    tagged,
    write,
)

PROPERTIES = ["atomic_numbers", "positions", "energy"]
# CODATA 2018, which later editions match to these digits.
KJ_PER_MOL_IN_HARTREE, NM_IN_BOHR = 2625.4996395, 0.0529177211

REMOTE = """\
dataset: toy
latest: full_v1.1
latest_test: small_v1.1
description: "Ethanol, à 298 K"
atomic_self_energies:
  H: -1313.47 * unit.kilojoule_per_mole
full_v1.1:
  hdf5_schema: 2
  available_properties: [atomic_numbers, positionsenergy]
  remote_dataset:
    url: {url}
    gz_data_file: {{file_name: toy.hdf5.gz, length: 1, md5: {gz}}}
    hdf5_data_file: {{file_name: toy.hdf5, md5: {hdf5}}}
small_v1.1:
  remote_dataset:
    url: http://127.0.0.1/small.hdf5.gz
    gz_data_file: {{file_name: small.hdf5.gz, md5: 01234567012345670123456701234567}}
    hdf5_data_file: {{file_name: small.hdf5, md5: null}}
"""
OLD = """\
dataset: toy
latest: full_v0
full_v0:
  version: 0
  gz_data_file: {{length: 1, md5: {gz}, name: toy.hdf5.gz}}
  hdf5_data_file: {{md5: {hdf5}, name: toy.hdf5}}
  processed_data_file: {{md5: null, name: toy.npz}}
  url: {url}?rlkey=abc&dl=1
"""
LOCAL = """\
dataset: toy
latest: 1.10
1.10:
  local_dataset:
    hdf5_data_file: {{file_name: '{path}', md5: {hdf5}}}
"""


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def server(tmp_path):
    (tmp_path / "site").mkdir()
    with serve(tmp_path / "site") as server:
        yield server


def publish(server, records, template=REMOTE, **changes):
    hdf5, archive = write(server.folder / "toy.hdf5", records), server.folder / "toy.hdf5.gz"
    archive.write_bytes(gzip.compress(hdf5.read_bytes()))
    entries = {"url": server.url(archive.name), "gz": md5(archive), "hdf5": md5(hdf5)} | changes
    yaml = server.folder.parent / "toy.yaml"
    yaml.write_text(template.format(**entries), "utf-8")
    return yaml


def local(tmp_path, records):
    checksum = md5(write(tmp_path / "toy.hdf5", records))
    (tmp_path / "toy.yaml").write_text(LOCAL.format(path="toy.hdf5", hdf5=checksum))
    return tmp_path / "toy.yaml"


@pytest.mark.parametrize(("template", "schema"), [(REMOTE, dict), (OLD, in_old_schema)])
def test_from_a_url_to_a_cache_that_works_offline(server, template, schema, monkeypatch):
    monkeypatch.setattr(units, "_registry", None)
    yaml = publish(server, schema(molecules()), template)
    ds = modelforge.materialize(yaml, PROPERTIES)
    for key in ("positions", "energy"):
        assert_samples(ds, key, conformers(molecules(), key))
    assert "toy-full_v" in ds.encoding["source"]
    server.requests.clear()
    again = modelforge.materialize(yaml, PROPERTIES[::-1])
    assert again.encoding["source"] == ds.encoding["source"]
    other = modelforge.materialize(yaml, ["energy"])
    assert set(other.data_vars) == {"energy", "record"}
    assert not server.requests


@pytest.mark.parametrize("wrong", ["gz", "hdf5"])
def test_both_checksums_are_checked(server, wrong):
    yaml = publish(server, molecules(), **{wrong: "f" * 32})
    with pytest.raises(lazyds.ChecksumError, match="f" * 32):
        modelforge.materialize(yaml, PROPERTIES)


@pytest.mark.parametrize("damaged", [[], ["toy.hdf5"], ["toy.hdf5", "toy.hdf5.gz"]])
def test_files_that_modelforge_has_downloaded_are_used(server, tmp_path, damaged):
    yaml, kept = publish(server, molecules()), tmp_path / "kept"
    kept.mkdir()
    for file in server.folder.iterdir():
        (kept / file.name).write_bytes(file.read_bytes()[: 100 if file.name in damaged else None])
    ds = modelforge.materialize(yaml, PROPERTIES, data_dir=kept)
    assert_samples(ds, "energy", conformers(molecules(), "energy"))
    assert bool(server.gets) == (len(damaged) == 2)
    assert modelforge.materialize(yaml, PROPERTIES).encoding["source"] == ds.encoding["source"]


def test_its_rules_for_choosing_samples(tmp_path):
    records = molecules()
    del records["ammonia"]["energy"]
    records["methane"]["positions"].values[1, 0, 0] = np.nan
    with pytest.warns(LazydsWarning) as caught:
        ds = modelforge.materialize(local(tmp_path, records), PROPERTIES, elements=[(-9,)])
    assert len(caught) == 1
    assert ds.record.values.tolist() == ["methane"] * 4 + ["water"] * 3
    assert ds.attrs["dropped_records"] == {"missing_key": 1, "elements": 1}


@pytest.mark.parametrize("schema", [dict, in_old_schema])
@pytest.mark.slow
def test_values_are_converted_to_its_units(tmp_path, schema):
    cases = {
        "positions": ("bohr", "length", NM_IN_BOHR),
        "energy": ("hartree", "energy", KJ_PER_MOL_IN_HARTREE),
        "kcal": ("kilocalorie_per_mole", "energy", 4.184),
        "same": ("kilojoule / mole", "energy", 1),
        "forces": ("hartree / bohr", "force", KJ_PER_MOL_IN_HARTREE / NM_IN_BOHR),
        "dipole": ("debye", "dipole_moment", 0.020819433),
        "heat": ("calorie / mole / kelvin", "heat_capacity", 0.004184),
        "temperature": ("kelvin", "temperature", 1),
        "spin": ("dimensionless", "charge", 1),
    }
    values = {key: np.array([[1], [3]]) for key in cases} | {"positions": np.ones((2, 1), "f4")}
    record = {key: tagged(values[key], "per_system", *cases[key][:2]) for key in cases}
    yaml = local(tmp_path, schema({"a": {"n_configs": 2, **record}}))
    ds = modelforge.materialize(yaml, list(cases))
    for key, (_, _, factor) in cases.items():
        np.testing.assert_allclose(ds[key], values[key] * factor, rtol=1e-7, err_msg=key)
    assert (ds.positions.dtype, ds.energy.dtype, ds.same.dtype) == ("f4", "f8", "i8")
    assert ds.forces.attrs["units"] == "kilojoule_per_mole / nanometer"
    assert ds.temperature.attrs["units"] == "kelvin"
    source = modelforge.source(yaml, list(cases))
    np.testing.assert_array_equal(lazyds.open(source).energy, ds.energy)
    assert lazyds.materialize(source.records).energy.values.tolist() == [[1], [3]]


@pytest.mark.parametrize(("unit", "message"), [("second", "do not convert"), ("ell?", "pint can")])
def test_units_that_cannot_be_converted(tmp_path, unit, message):
    yaml = local(
        tmp_path, {"a": {"n_configs": 1, "e": tagged([[1]], "per_system", unit, "energy")}}
    )
    with pytest.raises(SourceError, match=f"'e' in toy-1.10 .*{message}"):
        modelforge.materialize(yaml, ["e"])


def test_a_real_file(shared_data, tmp_path):
    path = shared_data / "hdf5" / "modelforge_qm9_ntc_10.hdf5"
    (tmp_path / "qm9.yaml").write_text(LOCAL.format(path=path, hdf5=md5(path).upper()))
    keys = ["positions", "internal_energy_at_0K", "harmonic_vibrational_frequencies"]
    ds = modelforge.materialize(tmp_path / "qm9.yaml", keys)
    with h5py.File(path) as file:
        for key in keys:
            assert_samples(ds, key, [group[key][0] for group in file.values()])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_versions_and_aliases(tmp_path, encoding):
    text = REMOTE.format(url="http://127.0.0.1/toy.hdf5.gz", gz="a" * 32, hdf5="b" * 32)
    (yaml := tmp_path / "toy.yaml").write_text(text, encoding, newline="\r\n")
    assert modelforge.source(yaml, "e") == modelforge.source(yaml, "e", version="full_v1.1")
    small = modelforge.source(yaml, "e", version="latest_test").records
    assert (small.checksum, small.unpacked_checksum) == ("md5:" + "01234567" * 4, None)
    with pytest.raises(SourceError, match=r"no version 'v2'.*'latest_test', 'full_v1\.1'"):
        modelforge.source(yaml, "e", version="v2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no version"),
        ("- a\n- b\n", "lists no version"),
        ("a: [", "not valid YAML"),
        (LOCAL.format(path="a.h5", hdf5="checksum_value"), "not 32 hex digits"),
        (LOCAL.format(path="", hdf5="a" * 32), "has no file_name"),
        (OLD.format(url="toy.gz", gz="a" * 32, hdf5="b" * 32), "is no URL"),
        (" " * (5 << 20), "over 4 MiB"),
    ],
    ids=range(7),
)
def test_files_that_list_no_dataset(tmp_path, text, message):
    (tmp_path / "toy.yaml").write_text(text)
    with pytest.raises(SourceError, match=message) as caught:
        modelforge.source(tmp_path / "toy.yaml", PROPERTIES)
    assert "toy.yaml" in str(caught.value)


def test_yaml_runs_no_code(tmp_path):
    yaml = local(tmp_path, molecules())
    made = (tmp_path / "made").as_posix()
    yaml.write_text(yaml.read_text() + f"about: !!python/object/apply:os.mkdir ['{made}']\n")
    assert modelforge.source(yaml, PROPERTIES).name == "toy-1.10"
    assert not (tmp_path / "made").exists()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(ImportError, match="`modelforge` extra"):
        modelforge.source(local(tmp_path, molecules()), PROPERTIES)
