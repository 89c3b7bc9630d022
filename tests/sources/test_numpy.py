"""`.npy` and `.npz` files, against `numpy.load`."""

import gzip
import io
import itertools
import zipfile

import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds import NumPy, SourceError
from lazyds.cli import main
from tests.making import flip_byte, where

VALUES = np.arange(120).reshape(4, 5, 6)
SAVERS = {
    "a.npy": lambda path, x: np.save(path, x),
    "a.npz": lambda path, x: np.savez(path, other=np.arange(2)[0], data=x),
    "packed.npz": lambda path, x: np.savez_compressed(path, data=x),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("dtype", ["u1", ">f4", "?", "c8", "M8[s]", "U4", "S4"])
@pytest.mark.parametrize(("order", "axis"), [("C", None), ("F", 0), ("C", -1), ("F", 1)])
def test_values(tmp_path, name, dtype, order, axis):
    SAVERS[name](tmp_path / name, values := VALUES.astype(dtype, order))
    expected = np.moveaxis(values.astype(str) if dtype == "S4" else values, axis or 0, 0)
    ds = lazyds.open(NumPy(tmp_path / name, sample_dim=axis), chunks=None)
    assert ds.data.values.tolist() == expected.tolist() and ds.data.dims[0] == "sample"
    assert lazyds.sample(ds, 2)["data"].tolist() == expected[2].tolist()
    assert ds.data.dtype == (
        np.dtype("T") if dtype[0] in "US" else np.dtype(dtype).newbyteorder("=")
    )


def test_structured_empty_and_scalar_arrays(tmp_path):
    table = np.array(
        [(1, [2, 3], "é"), (4, [5, 6], "b")], [("a", "i2"), ("v", "f4", 2), ("t", "U1")]
    )
    np.savez(tmp_path / "a.npz", t=table, none=np.empty((2, 0)), lone=2.5)
    ds = lazyds.materialize(tmp_path / "a.npz")
    found = {name: ds[name].values.tolist() for name in ds}
    rows = {"t.a": [1, 4], "t.v": [[2, 3], [5, 6]], "t.t": ["é", "b"], "none": [[], []]}
    assert found == rows | {"lone": 2.5}


def test_files_are_joined_or_are_one_sample_each(tmp_path):
    for n in (1, 2, 10):
        np.savez(tmp_path / f"{n}.npz", x=VALUES * n, points=np.ones((n, 3)) * n, label=n)
    joined = lazyds.open(NumPy(tmp_path / "*.npz", keys={"y": "x", "n": "label"}))
    assert joined.y.shape == (12, 5, 6) and joined.n.values.tolist() == [1] * 4 + [2] * 4 + [10] * 4
    each = lazyds.materialize(NumPy(tmp_path / "*.npz", sample_dim="file"))
    found = lazyds.sample(each, 1)
    assert (found["x"] == VALUES * 2).all() and found["label"] == 2
    assert found["points"].tolist() == [[2, 2, 2]] * 2


def test_a_bare_path_the_backend_and_the_command(tmp_path, capsys):
    np.save(tmp_path / "a.npy", VALUES)
    (tmp_path / "b.npy.gz").write_bytes(gzip.compress((tmp_path / "a.npy").read_bytes()))
    (tmp_path / "unnamed").write_bytes((tmp_path / "a.npy").read_bytes())
    for name in ("a.npy", "b.npy.gz", "unnamed"):
        assert (xr.open_dataset(tmp_path / name, engine="lazyds").data == VALUES).all()
    assert main(["build", str(tmp_path / "a.npy"), "--option", "sample_dim=-1"]) == 0
    assert lazyds.open(capsys.readouterr().out.strip()).data.shape == (6, 4, 5)


def test_an_edit_is_a_miss_and_stops_an_open_dataset(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    ds, first = lazyds.open(tmp_path / "a.npy"), lazyds.materialize(tmp_path / "a.npy")
    assert where(lazyds.materialize(ds)) == where(first)
    np.save(tmp_path / "a.npy", VALUES[:1] + 1)
    with pytest.raises(SourceError, match="has changed"):
        ds.load()
    assert lazyds.materialize(tmp_path / "a.npy").data.values[0, 0, 0] == 1


def test_objects_are_never_unpickled(tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    np.savez(tmp_path / "a.npz", x=VALUES, meta=np.array([Opens()] * 4))
    for keys in (None, ["meta"]):
        with pytest.raises(SourceError, match=r"'meta' in .*a\.npz.*never unpickles.*keys="):
            lazyds.materialize(NumPy(tmp_path / "a.npz", keys=keys))
    assert list(lazyds.materialize(NumPy(tmp_path / "a.npz", keys=["x"]))) == ["x"]
    assert not (tmp_path / "ran").exists()


# A .npy file has no checksum by which to tell a changed value.
@pytest.mark.parametrize(
    ("name", "damage"),
    [*itertools.product(SAVERS, ["cut", "header"]), ("a.npz", "value"), ("packed.npz", "value")],
)
def test_damage_is_an_error_and_leaves_no_cache(tmp_path, cache_dir, name, damage):
    SAVERS[name](path := tmp_path / name, np.random.default_rng(0).random(9000))
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-300])
    elif damage == "header":
        flip_byte(path, path.read_bytes().find(b"'descr'") if name == "a.npy" else 70)
    else:
        flip_byte(path, 40_000)
    with pytest.raises(SourceError, match=rf"{name}.*[Cc]opy"):
        lazyds.materialize(path)
    assert not list(cache_dir.glob("*/current.json"))


def test_a_member_that_inflates_past_the_limit_is_refused(tmp_path, monkeypatch):
    np.save(content := io.BytesIO(), np.zeros(10**6))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", content.getvalue())
    monkeypatch.setenv("LAZYDS_MAX_UNPACKED_BYTES", "1e6")
    with pytest.raises(SourceError, match="more than the limit"):
        lazyds.open(tmp_path / "a.npz")


def test_scipys_sparse_matrices(tmp_path):
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.csr_array(VALUES[0] % 3)
    sparse.save_npz(tmp_path / "rows.npz", matrix)
    row = lazyds.sample(lazyds.materialize(tmp_path / "rows.npz"), 4)
    assert (row["data"].tolist(), row["indices"].tolist()) == ([1, 2, 1, 2], [1, 2, 4, 5])
    sparse.save_npz(tmp_path / "columns.npz", matrix.tocsc())
    with pytest.raises(SourceError, match=r"stored by column.*tocsr"):
        lazyds.open(tmp_path / "columns.npz")
