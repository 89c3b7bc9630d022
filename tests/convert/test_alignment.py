"""What xarray does to samples and not to their ragged values, or the reverse."""

import h5py
import numpy as np
import pytest

import lazyds
from tests.making import ragged
from tests.sources.images.making import picture, write_tar

BACK = [3, 2, 1, 0]


@pytest.fixture(scope="module", params=["source", "cache", "view"])
def images(request, tmp_path_factory):
    """Image i has the label i."""
    folder = tmp_path_factory.mktemp("images")
    write_tar(folder / "a.tar", {f"c{n}/{n}.png": picture(n) for n in range(4)})
    if request.param == "cache":
        return lazyds.materialize(folder / "a.tar", cache_dir=folder)
    ds = lazyds.open(folder / "a.tar", cache_dir=folder, chunks=3)
    return ds if request.param == "source" else lazyds.concat(halves(ds))


def halves(ds):
    return [lazyds.select(ds, rows) for rows in ([0, 1], [2, 3])]


def back(ds):
    return ds.isel(sample=BACK)


def updated(ds, other):
    ds = ds.copy()
    ds.update(other)
    return ds


PARTED = {
    "roll": lambda ds: ds.roll(sample=1),
    "roll after isel": lambda ds: back(ds).roll(sample=-1),
    "isel after roll": lambda ds: ds.roll(sample=1).isel(sample=[0, 1]),
    "assign_coords": lambda ds: ds.assign_coords(z=back(ds).label),
    "update": lambda ds: updated(ds, back(ds)[["label"]]),
}


@pytest.mark.parametrize("name", PARTED)
def test_images_that_were_parted_from_their_names_are_refused(images, name):
    for use in (lazyds.materialize, lambda ds: lazyds.sample(ds, 0)):
        with pytest.raises(lazyds.DatasetError, match=r"other samples than \['name'\]"):
            use(PARTED[name](images))


SOUND = {
    "isel": (back, BACK, BACK),
    "roll_coords": (lambda ds: ds.roll(sample=1, roll_coords=True), [3, 0, 1, 2], [3, 0, 1, 2]),
    "a whole turn": (lambda ds: ds.roll(sample=1).roll(sample=3), range(4), range(4)),
    "other labels": (lambda ds: ds.assign(label=back(ds).label), range(4), BACK),
    "old labels": (lambda ds: back(ds).assign(label=ds.label), BACK, range(4)),
    "rolled labels": (lambda ds: ds.assign(label=ds.label.roll(sample=1)), range(4), [3, 0, 1, 2]),
    "the next name": (lambda ds: ds.assign(next=ds.name.roll(sample=1)), range(4), range(4)),
    "names by value": (lambda ds: ds.assign(name=("sample", ds.name.values[::-1])), range(4), None),
    "two routes": (lambda ds: back(ds).assign(name=ds.name[::-1].variable), BACK, BACK),
    "select and isel": (lambda ds: lazyds.select(ds, BACK).assign(name=back(ds).name), BACK, BACK),
    "update in step": (lambda ds: updated(back(ds), back(ds)[["label"]]), BACK, BACK),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_is_meant_is_not_refused(images, name):
    change, pictures, labels = SOUND[name]
    ds = change(images)
    found = [lazyds.sample(ds, row) for row in range(4)]
    assert [each["image"].tobytes() for each in found] == [picture(n) for n in pictures]
    assert [each["label"] for each in found] == list(labels or range(4))


def test_rolled_records_are_refused(tmp_path):
    with pytest.raises(lazyds.DatasetError, match=r"other samples than \['record'\]"):
        lazyds.sample(lazyds.open(ragged(tmp_path / "r.h5")).roll(sample=2), 0)


def test_without_names_all_the_variables_must_have_moved(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"], file["b"] = np.arange(4), np.arange(4)
        rows = file.create_dataset("v", (4,), h5py.vlen_dtype("i2"))
        for n in range(4):
            rows[n] = np.full(n + 1, n)
    ds = lazyds.open(tmp_path / "a.h5")
    for parted in (ds.roll(sample=1), ds.assign_coords(z=back(ds).a)):
        with pytest.raises(lazyds.DatasetError, match=r"other samples than \['a', 'b'\]"):
            lazyds.sample(parted, 0)
    for meant, a in (
        (ds.assign(a=ds.a.roll(sample=2)), 2),
        (ds.assign(back(ds)[["a", "b"]].data_vars), 3),
    ):
        found = lazyds.sample(meant, 0)
        assert (found["v"].tolist(), found["a"]) == ([0], a)
