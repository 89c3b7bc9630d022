"""`split(stable=True)`."""

import numpy as np
import pytest
import xarray as xr

import lazyds
from tests.making import ragged
from tests.sources.images.making import picture, write_tar, write_zip


def placed(ds, name, fractions=(0.5, 0.3, 0.2), **options):
    parts = lazyds.split(ds, fractions, stable=True, **{"seed": 0, **options})
    assert sum(part.sizes["sample"] for part in parts) == ds.sizes["sample"]
    return {each: n for n, part in enumerate(parts) for each in part[name].values.tolist()}


def dataset(values):
    return xr.Dataset({"key": ("sample", values), "id": ("sample", np.arange(len(values)))})


@pytest.mark.parametrize("make", [np.asarray, lambda n: n.astype(str), lambda n: n / 8])
def test_samples_stay_put_and_the_parts_have_about_their_shares(make):
    numbers = np.random.default_rng(0).permutation(6000)
    few, many = (placed(dataset(make(n)), "key", by="key") for n in (numbers[900:99:-1], numbers))
    assert few.items() <= many.items()
    shares = np.bincount(list(many.values())) / len(many)
    np.testing.assert_allclose(shares, [0.5, 0.3, 0.2], atol=0.02)
    other = placed(dataset(make(numbers)), "key", by="key", seed=1)
    assert np.mean([other[key] == many[key] for key in many]) == pytest.approx(0.38, abs=0.03)


def test_the_parts_are_pinned_and_ignore_the_dtype():
    def parts(values):
        found = placed(dataset(np.zeros(20)), "id", by=values)
        return "".join(str(found[row]) for row in range(20))

    numbers = np.arange(-4, 16)
    assert {parts(numbers.astype(kind)) for kind in ("i1", "i8", "f4", object)} == {
        "01112011010112021210"
    }
    assert {parts(numbers.astype(str).astype(kind)) for kind in ("U9", "S", "T", "O")} == {
        "00010100000022010202"
    }
    days = numbers.astype("M8[D]")
    assert {parts(days.astype(f"M8[{unit}]")) for unit in ("D", "s", "ns")} == {
        "00012000010001010011"
    }


def test_records_are_the_first_default(tmp_path):
    few, many = (lazyds.open(ragged(tmp_path / f"{n}.h5", range(n, 60))) for n in (30, 0))
    assert placed(few, "record").items() <= placed(many, "record").items()


@pytest.mark.parametrize("kind", [lazyds.Images, lambda at: lazyds.Samples(at, {"txt": "*.txt"})])
def test_samples_stay_put_though_new_archives_change_their_names(tmp_path, kind):
    found, names, image = [], set(), picture()
    # The second repeats the names of the first, and the third lies outside their folder.
    for path, write in (("x/0.tar", write_tar), ("x/1.zip", write_zip), ("y/2.TAR", write_tar)):
        members = {f"a/{n}.png": image for n in range(100)}
        write(tmp_path / path, members | {f"a/{n}.txt": f"{path} {n}".encode() for n in range(100)})
        ds = lazyds.open(kind(tmp_path / "*/*"))
        found.append(placed(ds, "txt"))
        names.add(ds["name"].values[0])
    assert len(names) == 3 and set(found[0].values()) == {0, 1, 2}
    assert found[0].items() < found[1].items() < found[2].items()


def test_few_names_that_archives_repeat_get_a_warning():
    ds = xr.Dataset({"name": ("sample", [f"{a}.tar.gz/{n}" for a in range(99) for n in range(9)])})
    with pytest.warns(UserWarning, match="only 9 in all.*by='name'"):
        placed(ds, "name", (0.5, 0.5))
    shares = np.bincount(list(placed(ds, "name", by="name").values())) / ds.sizes["sample"]
    np.testing.assert_allclose(shares, [0.5, 0.3, 0.2], atol=0.05)


def test_positions_must_be_asked_for_and_what_cannot_be_stable_is_refused():
    ds = dataset(np.zeros(100))
    first = placed(ds.head(sample=50), "id", by="sample")
    assert first.items() <= placed(ds, "id", by="sample").items()
    with pytest.raises(lazyds.DatasetError, match="by='sample' to go by position"):
        placed(ds, "id")
    with pytest.raises(lazyds.DatasetError, match="one of stable and stratify"):
        placed(ds, "id", by="id", stratify="key")
    with pytest.raises(lazyds.DatasetError, match="NoneType"):
        placed(ds, "id", by=[None] * 100)
    with pytest.warns(UserWarning, match="1 group"):
        placed(ds, "id", by="key")
    assert set(placed(ds, "id", (0, 1, 0), by="id").values()) == {1}
