"""Records through a cache, and into batches."""

import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import lazyds
from tests.sources.hdf5.records.files import assert_samples, conformers, molecules, write


def test_ragged_arrays_round_trip_and_open_in_stock_xarray(tmp_path):
    arrays = [np.arange(3.0 * rows).reshape(rows, 3) for rows in (3, 0, 17)]
    path = write(tmp_path / "a.h5", {f"g{i}": {"points": each} for i, each in enumerate(arrays)})
    cached = lazyds.materialize(lazyds.Records(path))
    assert_samples(cached, "points", arrays)
    assert_samples(xr.open_zarr(cached.encoding["source"]), "points", arrays)


@pytest.mark.slow
def test_many_records_make_few_files(tmp_path):
    path = write(tmp_path / "a.h5", {f"{i:04}": {"v": np.arange(i % 7)} for i in range(1000)})
    cached = lazyds.materialize(lazyds.Records(path))
    assert_samples(cached, "v", [np.arange(i % 7) for i in range(1000)])
    assert sum(each.is_file() for each in Path(cached.encoding["source"]).rglob("*")) < 30


def test_a_hit_keeps_the_counts_and_does_not_warn_again(tmp_path):
    source = lazyds.Records(write(tmp_path / "a.h5", molecules()), elements=[(6,)])
    with pytest.warns(lazyds.LazydsWarning) as caught:
        lazyds.materialize(source)
    assert len(caught) == 1
    hit = lazyds.materialize(source)
    assert hit.attrs["dropped_records"] == {"elements": 2}
    assert hit.energy.attrs["units"] == "kilojoule_per_mole"


def test_split_keeps_conformers_together(tmp_path):
    ds = lazyds.open(lazyds.Records(write(tmp_path / "a.h5", molecules())))
    for part in lazyds.split(ds, [0.5, 0.5], seed=0):
        whole = {name: molecules()[name] for name in dict.fromkeys(part.record.values)}
        assert_samples(part.compute(), "positions", conformers(whole, "positions"))


@pytest.mark.parametrize("route", ["open", "materialize"])
def test_atomic_numbers_line_up_with_atoms_in_a_batch(tmp_path, route):
    pytest.importorskip("torch")
    from lazyds.torch import MapDataset, collate

    records = molecules()
    ds = getattr(lazyds, route)(lazyds.Records(write(tmp_path / "a.h5", records)))
    batch = collate([MapDataset(ds)[row] for row in (10, 0, 9)])
    assert batch["atomic_numbers"].ravel().tolist() == [8, 1, 1, 7, 1, 1, 1, 8, 1, 1]
    assert batch["atomic_numbers_index"].tolist() == batch["positions_index"].tolist()
    expected = [conformers(records, "positions")[row] for row in (10, 0, 9)]
    np.testing.assert_array_equal(batch["positions"], np.concatenate(expected))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_read_a_source_that_the_parent_has_read(tmp_path):
    data = pytest.importorskip("torch.utils.data")
    from lazyds.torch import MapDataset, collate

    records = molecules()
    items = MapDataset(lazyds.open(lazyds.Records(write(tmp_path / "a.h5", records))))
    assert items[0]["smiles"] == "é4"
    loader = data.DataLoader(
        items, 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=60
    )
    batches = list(loader)
    positions = np.concatenate([batch["positions"] for batch in batches])
    np.testing.assert_array_equal(positions, np.concatenate(conformers(records, "positions")))
    smiles = [each for batch in batches for each in batch["smiles"]]
    assert smiles == ["é4"] * 2 + ["é5"] * 6 + ["é3"] * 3
