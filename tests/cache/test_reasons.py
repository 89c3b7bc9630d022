"""A rebuild says what changed."""

import h5py
import numpy as np
import pytest

import lazyds
from tests.making import numbered

CODE = """
import numpy as np
SCALE = 2
def shift(x):
    return x + 1
def closed(offset):
    return lambda x: x + offset
class Clip:
    LIMIT = 50
    def apply(self, x):
        return np.minimum(x, self.LIMIT)
add = closed(5)
def embed(batch):
    return {"y": Clip().apply(add(shift(batch["id"]) * SCALE))}
"""


def reason(ds, **options):
    return lazyds.materialize(ds, **options).attrs["lazyds"]["reason"]


def embedded(ds, code=CODE):
    exec(code, names := {"__name__": "notebook"})
    return ds.merge(lazyds.map_batches(names["embed"], ds))


@pytest.fixture
def ds(tmp_path):
    return lazyds.open(numbered(tmp_path / "a.h5"))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x + 1", "x + 2", "the function shift changed"),
        ("* SCALE", "- SCALE", "the function embed changed"),
        ("SCALE = 2", "SCALE = 3", "the value of SCALE changed"),
        ("closed(5)", "closed(6)", "the value of offset changed"),
        ("LIMIT = 50", "LIMIT = 9", "the value of Clip.LIMIT changed"),
        ("minimum", "maximum", "the function Clip.apply changed"),
    ],
)
def test_an_edit_is_named(ds, old, new, expected):
    reason(embedded(ds))
    assert reason(embedded(ds, CODE.replace(old, new))) == expected


def test_a_named_cache_is_compared_with_the_last_of_its_name(ds):
    reason(embedded(ds))
    reason(embedded(ds), name="features")
    edited = CODE.replace("x + 1", "x + 2")
    assert reason(embedded(ds, edited), name="features") == "the function shift changed"
    back = CODE.replace("SCALE = 2", "SCALE = 3")
    assert reason(embedded(ds, back), name="features") == (
        "the function shift changed; the value of SCALE changed"
    )


def test_a_file_that_code_reads_is_named(ds, tmp_path):
    code = CODE.replace("SCALE = 2", f"PATH = {str(tmp_path / 'w.npy')!r}")
    for value in (1, 2):
        np.save(tmp_path / "w.npy", value)
        found = reason(embedded(ds, code.replace("SCALE", "np.load(PATH)")))
    assert found == "the file w.npy changed"


def test_without_users_code_the_variable_is_named(ds):
    reason(ds.assign(y=ds.id * 2))
    assert reason(ds.assign(y=ds.id * 3)) == "the rows or the computation of y changed"
    noted = ds.assign(y=ds.id * 3).assign_attrs(note="new")
    assert reason(noted, name="n") == "no cache of it exists yet"
    assert reason(noted.assign_attrs(note="newer"), name="n") == (
        "attrs, dimensions or dtypes changed"
    )


def test_a_changed_input_is_named(tmp_path):
    paths = [numbered(tmp_path / f"{name}.h5", 10 + n).path for n, name in enumerate("abc")]

    def reasons(paths):
        joined = lazyds.concat([lazyds.open(path) for path in paths])
        return reason(lazyds.HDF5(paths), name="all"), reason(joined, name="joined")

    reasons(paths[:2])
    with h5py.File(paths[1], "r+") as file:
        file["id"][0] = -1
    assert reasons(paths) == (
        "source changed (changed: b.h5; new: c.h5)",
        "its inputs b, c changed (changed: b.h5; new: c.h5)",
    )
    assert reasons(paths[1:]) == ("source changed (gone: a.h5)", "it has fewer inputs (gone: a.h5)")
