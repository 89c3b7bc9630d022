"""Random chains of views, derivations and caches, against a model in plain NumPy."""

import pickle
from dataclasses import dataclass, replace

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyds
from lazyds.convert.dataset import item_table
from lazyds.model.batches import read_batch
from tests.making import ragged_rows


@dataclass(frozen=True)
class Sample:
    id: int
    x: np.ndarray
    record: str
    points: np.ndarray


def original(n):
    return Sample(n, np.arange(3, dtype="f4") + n, f"r{n:02}{'é' * (n % 3)}", ragged_rows(n))


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    """A folder for caches, which all chains share, and some datasets with their models."""
    folder, found = tmp_path_factory.mktemp("chains"), []
    for number, ids in enumerate((range(9), range(20, 27))):
        model = [original(n) for n in ids]
        with h5py.File(folder / f"{number}.h5", "w") as file:
            for each in model:
                for key in ("id", "x", "points"):
                    file[f"{each.record}/{key}"] = getattr(each, key)
        source = lazyds.Records(folder / f"{number}.h5")
        found += [
            (lazyds.open(source, cache_dir=folder, chunks=c), model) for c in ("auto", 4, None)
        ]
    return folder, found


def slices(size):
    end = st.none() | st.integers(-size, size)
    return st.builds(slice, end, end, st.sampled_from([1, 1, 2, -1, -3]))


def positions(size):
    lists = st.lists(st.integers(-size, size - 1), max_size=10) if size else st.just([])
    masks = st.lists(st.booleans(), min_size=size, max_size=size)
    return (
        slices(size)
        | lists.map(lambda r: np.array(r, int))
        | masks.map(lambda m: np.array(m, bool))
    )


def chosen(model, rows):
    return [model[n] for n in np.arange(len(model))[rows]]


def plus_lengths(batch):
    return {"x": batch["x"] + batch["points_count"][:, None].astype("f4")}


class Chain:
    """A dataset and its model. Each public method is one step."""

    def __init__(self, draw, folder, starts):
        self._draw, self._folder, self.seen = draw, folder, list(starts)
        self.ds, self.model = draw(st.sampled_from(starts))

    def select(self):
        rows = self._draw(positions(len(self.model)))
        return lazyds.select(self.ds, rows), chosen(self.model, rows)

    def isel(self):
        rows = self._draw(positions(len(self.model)))
        return self.ds.isel(sample=rows), chosen(self.model, rows)

    def roll(self):
        shift = self._draw(st.integers(-3, 3))
        rows = np.roll(np.arange(len(self.model)), shift)
        return self.ds.roll(sample=shift, roll_coords=True), chosen(self.model, rows)

    def split(self):
        tagged = self.ds.assign(row=("sample", np.arange(len(self.model))))
        parts = lazyds.split(tagged, [0.6, 0.4], seed=self._draw(st.integers(0, 3)))
        rows = np.concatenate([part.row.values for part in parts])
        assert sorted(rows) == list(range(len(self.model)))
        return lazyds.concat(parts).drop_vars("row"), chosen(self.model, rows)

    def concat(self):
        others = [self.seen[self._draw(st.integers(0, len(self.seen) - 1))]]
        parts = [(self.ds, self.model), *others][:: self._draw(st.sampled_from([1, -1]))]
        return lazyds.concat([ds for ds, _ in parts]), [s for _, model in parts for s in model]

    def arithmetic(self):
        name, by = self._draw(st.sampled_from(["x", "points"])), self._draw(st.integers(1, 2))
        model = [replace(each, **{name: getattr(each, name) + by}) for each in self.model]
        return self.ds.assign({name: self.ds[name] + by}), model

    def map_batches(self):
        if not self.model:
            return self.ds, self.model
        made = lazyds.map_batches(plus_lengths, self.ds, batch_size=self._draw(st.integers(2, 9)))
        model = [replace(each, x=each.x + len(each.points)) for each in self.model]
        return self.ds.assign(x=(self.ds.x.dims, made.x.data)), model

    def materialize(self):
        options = self._draw(st.sampled_from([{}, {"shard_bytes": 100}, {"compression": "zstd"}]))
        cached = lazyds.materialize(self.ds, cache_dir=self._folder, **options)
        chunks = self._draw(st.sampled_from(["auto", 3, None]))
        return lazyds.open(cached.encoding["source"], chunks=chunks), self.model

    def rechunk(self):
        return self.ds.chunk(sample=self._draw(st.integers(2, 6))), self.model

    def pickle(self):
        return pickle.loads(pickle.dumps(self.ds)), self.model


STEPS = [name for name in vars(Chain) if not name.startswith("_")]


def check(ds, model, look):
    """By the adapters' reader, by xarray alone, and by a look at some rows."""
    batch = read_batch(item_table(ds, None), np.arange(len(model)))
    loaded, dim = ds.compute(), ds.points.dims[0]
    for name in ("id", "x", "record"):
        expected = [np.ravel(getattr(each, name)).tolist() for each in model]
        for found in (batch.values[name], loaded[name].values):
            assert [np.ravel(row).tolist() for row in found] == expected
        np.testing.assert_array_equal(ds[name][look].values, loaded[name].values[look])
    runs = zip(loaded[f"{dim}_start"].values, loaded[f"{dim}_count"].values, strict=True)
    for found in (batch.pieces("points"), [loaded.points.values[s : s + n] for s, n in runs]):
        assert [each.tolist() for each in found] == [each.points.tolist() for each in model]


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data())
@pytest.mark.filterwarnings("ignore:split leaves the parts")
def test_any_chain_gives_the_models_samples(starts, data):
    chain = Chain(data.draw, *starts)
    for step in data.draw(st.lists(st.sampled_from(STEPS), min_size=2, max_size=6)):
        chain.ds, chain.model = getattr(chain, step)()
        chain.seen.append((chain.ds, chain.model))
    check(chain.ds, chain.model, data.draw(positions(len(chain.model))))
