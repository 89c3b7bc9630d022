import numpy as np
import pytest
from PIL import Image

import lazyds
from tests.making import numbered, ragged, ragged_rows


def test_it_is_lazy_and_gives_numbers_and_text(tmp_path):
    ds, sizes = lazyds.open(numbered(tmp_path / "a.h5")), []

    def describe(batch):
        sizes.append(len(batch["id"]))
        batch["x"] *= 2
        return {"twice": batch["x"], "text": [f"row {n}" for n in batch["id"]]}

    outputs = {"twice": ("f4", (4,)), "text": (str, ())}
    new = lazyds.map_batches(describe, ds * 1, batch_size=30, outputs=outputs)
    assert not sizes
    cached = lazyds.materialize(ds.assign(new), version=1)
    assert sorted(sizes) == [10, 30, 30, 30]
    np.testing.assert_array_equal(cached.twice.values, ds.x.values * 2)
    np.testing.assert_array_equal(cached.x.values, ds.x.values)
    assert cached.text.values[99] == "row 99"


def test_ragged_records_come_with_counts_and_index(tmp_path):
    ids = [7, 5, 19, 3, 7]
    ds = lazyds.open(ragged(tmp_path / "r.h5")).isel(sample=ids)

    def total(batch):
        size = len(batch["points_count"])
        return {"total": np.bincount(batch["points_index"], batch["points"].sum(1), size)}

    found = lazyds.map_batches(total, ds, keys=["points"], batch_size=2).total.values
    assert found.tolist() == [ragged_rows(n).sum() for n in ids]


def test_images_come_decoded(tmp_path):
    for n in range(1, 6):
        Image.new("RGB", (n, 7), (n, 0, 0)).save(tmp_path / f"{n}.png")

    def measure(batch):
        return {"facts": [[*image.shape, image[0].max()] for image in batch["image"]]}

    found = lazyds.map_batches(measure, lazyds.open(tmp_path), batch_size=2).facts.values
    assert found.tolist() == [[3, 7, n, n] for n in range(1, 6)]


def test_other_weights_give_another_cache(tmp_path):
    torch = pytest.importorskip("torch")
    ds, places = lazyds.open(numbered(tmp_path / "a.h5")), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        model = torch.nn.Linear(4, 2).requires_grad_(False)
        new = lazyds.map_batches(lambda b, m=model: {"y": m(torch.from_numpy(b["x"]))}, ds)
        places.append(lazyds.materialize(new).encoding["source"])
    assert places[0] == places[1] != places[2]


@pytest.mark.parametrize("function", [lambda b: b["x"], lambda b: {"y": b["x"][1:]}])
def test_a_wrong_result_is_explained(tmp_path, function):
    with pytest.raises(lazyds.DatasetError, match="one row for each sample"):
        lazyds.map_batches(function, lazyds.open(numbered(tmp_path / "a.h5")))
