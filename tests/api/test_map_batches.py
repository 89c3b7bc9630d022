import re
import weakref

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from lazyds.convert import graphs
from tests.imaging.making import blocks, files_dataset, mask_file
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


def test_a_missing_value_among_text_is_not_stored_as_text(tmp_path):
    ds = lazyds.open(numbered(tmp_path / "a.h5"))
    with pytest.raises(lazyds.DatasetError, match="'t' holds objects that are not all text"):
        lazyds.map_batches(lambda b: {"t": ["a" if n else float("nan") for n in b["id"]]}, ds)


@pytest.mark.parametrize("in_a_chain", [True, False])
def test_each_setup_of_a_computation_runs_once(tmp_path, in_a_chain):
    ds, log = lazyds.open(numbered(tmp_path / "a.h5")), []
    for number in range(4):
        new = lazyds.map_batches(
            lambda b, k: {"id": b["id"] + k},
            ds[["id"]],
            setup=lambda number=number: log.append(number) or 1,
            batch_size=5,
            outputs=None if in_a_chain else {"id": ("i8", ())},
        )
        ds = ds.assign({"id" if in_a_chain else f"new{number}": new.id})
    cached = lazyds.materialize(ds, version=1)
    assert sorted(log) == [0, 1, 2, 3]
    assert cached["id" if in_a_chain else "new3"][0] == (4 if in_a_chain else 1)


def test_the_results_of_earlier_setups_are_let_go(tmp_path):
    ds, models = lazyds.open(numbered(tmp_path / "a.h5")), weakref.WeakSet()

    class Model:
        def __init__(self):
            models.add(self)

    held = [lazyds.map_batches(lambda b, model: b, ds, setup=Model) for _ in range(5)]
    assert (len(held), len(models)) == (5, 2)


def test_the_work_on_a_graph_grows_in_line_with_its_variables(tmp_path, monkeypatch):
    calls, real = [], graphs._node
    monkeypatch.setattr(graphs, "_node", lambda *args: calls.append(0) or real(*args))
    counts = []
    for width in (5, 20):
        ds = xr.Dataset({f"v{n}": ("sample", np.arange(8)) for n in range(width)})
        lazyds.materialize(lazyds.map_batches(dict, ds, batch_size=2))
        counts.append(len(calls) - sum(counts))
    assert counts[1] <= 4 * counts[0]


def pairs_of(number):
    return np.arange(2 * (number % 4), dtype="i4").reshape(-1, 2) + number


def test_a_list_of_arrays_makes_a_ragged_variable(tmp_path):
    ds, seen = lazyds.open(numbered(tmp_path / "a.h5")), []

    def find(batch):
        seen.extend(batch["id"])
        pairs = [pairs_of(n).astype("i4") if n % 4 else [] for n in batch["id"]]
        return {"pairs": pairs, "words": [["a", "bc"][: n % 3] for n in batch["id"]]}

    new = lazyds.map_batches(find, ds, batch_size=7)
    cached = lazyds.materialize(lazyds.select(ds.merge(new), slice(None, None, -1)))
    assert sorted(seen) == sorted([*range(100), *range(7)])
    assert (cached.pairs.dtype, cached.pairs.dims) == (np.int32, ("pairs_value", "pairs_dim1"))
    for n in (0, 1, 2, 7, 99):
        found = lazyds.sample(cached, 99 - n)
        assert (found["id"], found["pairs"].tolist()) == (n, pairs_of(n).tolist())
        assert found["words"].tolist() == ["a", "bc"][: n % 3]
    with pytest.raises(lazyds.DatasetError, match=r"ds\.merge"):
        lazyds.materialize(ds.assign(new))


def test_ragged_outputs_are_keyed_by_their_values():
    ds = xr.Dataset({"n": ("sample", [1, 2])})
    places = [
        lazyds.materialize(lazyds.map_batches(lambda b, v=v: {"v": v}, ds)).encoding["source"]
        for v in ([[1], [2, 3]], [[1], [2, 3]], [[1, 2], [3]], [[1], [2, 4]])
    ]
    assert places[0] == places[1]
    assert len(set(places)) == 3


@pytest.mark.parametrize("sizes", [[2, 2, 1, 3], [0, 0, 2, 2], [2, 2, 0, 0]])
def test_a_first_batch_of_one_length_needs_outputs(sizes):
    ds = xr.Dataset({"n": ("sample", sizes)})

    def find(batch):
        return {"pairs": [pairs_of(n).astype("i4") for n in batch["n"]], "n": batch["n"]}

    outputs = {"pairs": ("int32", (None, 2)), "n": ("int64", ())}
    with pytest.raises(lazyds.DatasetError, match=re.escape(f"outputs={outputs}")):
        lazyds.map_batches(find, ds, batch_size=2).compute()
    new = lazyds.map_batches(find, ds, batch_size=2, outputs=outputs)
    found = [lazyds.sample(new, at)["pairs"].tolist() for at in range(4)]
    assert found == [pairs_of(n).tolist() for n in sizes]


@pytest.mark.parametrize(
    ("rows", "outputs", "message"),
    [
        ([np.ones((2, 1)), np.ones((2, 3))], None, "Only the first axis"),
        ([[1, 2], 3], None, "Only the first axis"),
        ([[1], [2, 3], [4]], None, "one row for each sample"),
        ([["a"], [1, 2]], None, "not all text"),
        ([[0.5], []], {"v": ("i8", (None,))}, "declared as int64"),
        ([1, 2], {"v": ("i8", (None,))}, "declared with shape"),
    ],
)
def test_wrong_ragged_outputs(rows, outputs, message):
    ds = xr.Dataset({"n": ("sample", [1, 2])})
    with pytest.raises(lazyds.DatasetError, match=message):
        lazyds.map_batches(lambda batch: {"v": rows}, ds, outputs=outputs)


def test_encoded_masks_come_as_their_ids():
    ids = np.stack([blocks(16, 32, seed) for seed in range(3)])
    ds = files_dataset(image=[b"unread"] * 3, mask=[*map(mask_file, ids)])
    found = lazyds.map_batches(lambda batch: {"ids": np.stack(batch["mask"])}, ds, keys=["mask"])
    np.testing.assert_array_equal(found["ids"], ids)
