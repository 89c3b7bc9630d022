"""`split(stable=True)`."""

import numpy as np
import pytest
import xarray as xr

import lazyds
from tests.making import ragged
from tests.sources.images.making import picture, write_tar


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


def test_records_and_names_are_the_defaults(tmp_path):
    few, many = (lazyds.open(ragged(tmp_path / f"{n}.h5", range(n, 60))) for n in (30, 0))
    assert placed(few, "record").items() <= placed(many, "record").items()
    found = []
    for number in range(3):
        write_tar(tmp_path / f"{number}.tar", {f"a/{n}.png": picture(n) for n in range(30)})
        found.append(lazyds.open(lazyds.Images(tmp_path / "*.tar")))
    assert placed(found[1], "name").items() <= placed(found[2], "name").items()
    for alone in (found[0], lazyds.materialize(tmp_path / "0.tar")):
        with pytest.warns(UserWarning, match="lack the name of their archive"):
            placed(alone, "name")
    advised = placed(found[0], "name", by=[f"0.tar/{name}" for name in found[0]["name"].values])
    assert {f"0.tar/{k}": n for k, n in advised.items()}.items() <= placed(found[2], "name").items()


def test_shards_whose_samples_have_names_of_their_own_give_no_warning(tmp_path):
    found = []
    for shard in range(3):
        write_tar(tmp_path / f"{shard}.tar", {f"{shard}-{n}.txt": b"x" for n in range(30)})
        found.append(lazyds.open(lazyds.Samples(tmp_path / "*.tar", {"text": "*.txt"})))
    assert placed(found[1], "name").items() <= placed(found[2], "name").items()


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
