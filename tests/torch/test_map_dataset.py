import copy
import multiprocessing
import pickle
import sys
import threading

import dask
import numpy as np
import psutil
import pytest
import torch
import xarray as xr
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, WeightedRandomSampler

import lazyds
from lazyds.cache.read.mmap import MmapColumn
from lazyds.torch import Flip, MapDataset, collate
from tests.making import numbered, ragged, ragged_rows, run_python, write_h5


def ids_of(loader):
    return [n for batch in loader for n in batch["id"].tolist()]


@pytest.mark.parametrize("in_memory", [False, True])
def test_subsets_samplers_and_concatenation(hundred, in_memory):
    items = MapDataset(hundred, in_memory=in_memory)
    assert (
        len(items) == 100 and items[-1]["id"] == 99 and items[np.int64(3)]["x"].tolist() == [3] * 4
    )
    assert sorted(ids_of(DataLoader(items, 7, shuffle=True))) == list(range(100))
    assert ids_of(DataLoader(Subset(items, [5, 90, 5]), 2)) == [5, 90, 5]
    assert ids_of(DataLoader(ConcatDataset([Subset(items, [1]), items]), 3))[:3] == [1, 0, 1]
    only_eight = WeightedRandomSampler(torch.arange(100) == 8, 5)
    assert ids_of(DataLoader(items, 4, sampler=only_eight)) == [8] * 5
    assert len(list(items)) == 100
    with pytest.raises(IndexError, match="no sample 100"):
        items[100]


def test_a_batch_is_one_read_without_dask_or_a_second_copy(hundred, monkeypatch):
    reads, take = [], MmapColumn.take
    monkeypatch.setattr(MmapColumn, "take", lambda *args: reads.append(take(*args)) or reads[-1])
    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("dask ran")):
        view = lazyds.select(hundred, slice(10, None))
        batch = next(iter(DataLoader(MapDataset(view, keys=["x"]), 32, shuffle=True)))
    assert len(reads) == 1 and np.shares_memory(batch["x"].numpy(), reads[0])


def test_a_custom_collate_fn_sees_ordinary_items(hundred):
    def backwards(items):
        assert isinstance(items[0], dict) and len(items[1:]) == 2
        items.sort(key=lambda item: -item["id"])
        return torch.utils.data.default_collate(items)

    def edit_first(items):
        items[0]["id"] = torch.tensor(-1)
        return torch.utils.data.default_collate(items)

    items = MapDataset(hundred)
    assert next(iter(DataLoader(items, 3, collate_fn=backwards)))["id"].tolist() == [2, 1, 0]
    assert next(iter(DataLoader(items, 3, collate_fn=edit_first)))["id"].tolist() == [-1, 1, 2]
    assert [item["id"] for item in pickle.loads(pickle.dumps(items.__getitems__([4, 2])))] == [4, 2]


@pytest.mark.parametrize("in_memory", [False, True])
def test_nothing_handed_out_aliases_the_data_and_transforms_run_afresh(hundred, in_memory):
    noisy = {"x": lambda x: x.add_(torch.rand(()))}
    items = MapDataset(hundred, in_memory=in_memory, transform=noisy)
    values = [float(items[7]["x"][0]) for _ in range(20)]
    assert len(set(values)) > 15 and all(7 <= value <= 8 for value in values)


EDITS = [
    lambda ds: ds.isel(sample=slice(None, None, -1)),
    lambda ds: ds.roll(sample=3),
    lambda ds: ds.sortby(-ds.id.compute()),
    lambda ds: ds + 1,
    lambda ds: ds.assign(x=ds.x.copy(data=ds.x.data[::-1])),
    lambda ds: xr.concat([ds, ds], "sample").isel(sample=slice(50, 150)),
]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_dataset_is_never_read_raw(hundred, edit):
    edited = edit(hundred)
    with pytest.warns(lazyds.LazydsWarning, match=r"lazyds\.select.*lazyds\.materialize") as caught:
        slow = MapDataset(edited)
    assert len(caught) == 1 and caught[0].filename == __file__
    for items in (slow, MapDataset(edited, in_memory=True), MapDataset(edited.compute())):
        batch = collate(items.__getitems__([9, 0, 9, 99]))
        np.testing.assert_array_equal(batch["x"], edited.x.values[[9, 0, 9, 99]])


def test_dtypes_through_the_default_collate(tmp_path):
    columns = {name: np.arange(3).astype(name) for name in (">f4", ">i4", "u2", "?", "c8")}
    path = write_h5(tmp_path / "a.h5", **columns, text=[b"a", b"b", b"c"], pairs=[[b"x", b"y"]] * 3)
    for ds in (lazyds.open(path), lazyds.materialize(path)):
        for options in ({}, {"transform": dict}, {"in_memory": True}):
            (batch,) = DataLoader(MapDataset(ds, **options), 3)
            assert batch["text"] == ["a", "b", "c"] and batch["pairs"] == [["x", "y"]] * 3
            for name, values in columns.items():
                assert batch[name].numpy().dtype == values.dtype.newbyteorder("=")
                np.testing.assert_array_equal(batch[name], values)


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("collate_fn", [None, collate])
@pytest.mark.parametrize("ids", [[3, 5, 9], [2, 7, 12], [0, 5]])
@pytest.mark.slow
def test_ragged_batches(tmp_path, ids, collate_fn, transform):
    items = MapDataset(lazyds.materialize(ragged(tmp_path / "r.h5")), transform=transform)
    (batch,) = DataLoader(items, batch_sampler=[ids], collate_fn=collate_fn)
    for found in (batch, collate([items[n] for n in ids])):
        np.testing.assert_array_equal(found["points"], np.concatenate([*map(ragged_rows, ids)]))
        assert found["points_count"].tolist() == [n % 5 for n in ids]
        assert found["points_index"].tolist() == [
            i for i, n in enumerate(ids) for _ in range(n % 5)
        ]


def test_a_batch_of_items_acts_as_a_list(hundred):
    items = MapDataset(hundred)
    for use in (copy.copy, torch.utils.data.default_convert, lambda each: (2 * each)[2:]):
        assert [item["id"] for item in use(items.__getitems__([4, 2]))] == [4, 2]


def test_tuples_follow_a_transform_that_adds_and_drops_keys(hundred):
    def change(item):
        return {"twice": 2 * item["id"], "id": item["id"]}

    items = MapDataset(hundred, keys=["x", "id"], as_tuple=True, transform=change)
    assert items[3] == (3, 6)


def test_a_ragged_key_stays_ragged(tmp_path):
    ds = lazyds.open(ragged(tmp_path / "r.h5"))
    items = MapDataset(ds)
    for edit in (lambda item: item.copy(), lambda item: item | {"more": 1}):
        assert collate([edit(items[n]) for n in (1, 6)])["points_count"].tolist() == [1, 1]
    with pytest.raises(lazyds.DatasetError, match="key of its own"):
        next(iter(DataLoader(MapDataset(ds, transform={"points": torch.sum}), 3)))


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
def test_an_index_variable_is_read_like_any_other(hundred):
    (batch,) = DataLoader(MapDataset(hundred.assign_coords(sample=np.arange(100) + 5)), 100)
    assert batch["sample"].tolist() == list(range(5, 105))


def test_decoding_and_tuples(tmp_path):
    for name, size in (("a/1.png", (4, 3)), ("b/2.png", (2, 5))):
        (tmp_path / name).parent.mkdir()
        Image.effect_noise(size, 50).convert("RGB").save(tmp_path / name)
    ds, pixels = lazyds.materialize(tmp_path), np.asarray(Image.open(tmp_path / "b/2.png"))
    np.testing.assert_array_equal(MapDataset(ds)[1]["image"], pixels.transpose(2, 0, 1))
    np.testing.assert_array_equal(MapDataset(ds, decode="pil")[1]["image"], pixels)
    assert MapDataset(ds, decode=None)[1]["image"] == (tmp_path / "b/2.png").read_bytes()
    ((images, labels),) = DataLoader(MapDataset(ds, as_tuple=True, augment=[Flip(1)]), 2)
    assert labels.tolist() == [0, 1]
    np.testing.assert_array_equal(images[1], pixels[:, ::-1].transpose(2, 0, 1))


def test_mistakes_are_explained(hundred):
    with pytest.raises(lazyds.DatasetError, match=r"no variable 'y'.*\['id', 'label', 'x'\]"):
        MapDataset(hundred, keys=["y"])
    with pytest.raises(lazyds.DatasetError, match="no variable 'y'"):
        MapDataset(hundred, transform={"y": abs})
    with pytest.raises(lazyds.DatasetError, match="no 'sample' dimension"):
        MapDataset(hundred.rename(sample="time"))
    with pytest.raises(TypeError, match=r"lazyds\.open"):
        MapDataset(lazyds.HDF5("a.h5"))
    lock = threading.Lock()
    with pytest.raises(lazyds.DatasetError, match="cannot be sent to worker"):
        pickle.dumps(MapDataset(hundred, transform=lambda item: lock and item))


@pytest.mark.skipif(sys.platform != "linux", reason="needs each process's private memory")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_in_memory_data_is_held_once(tmp_path, method):
    def private_bytes(width):
        def measure(item):
            return psutil.Process().memory_full_info().uss if item["id"] == 1999 else 0

        ds = lazyds.open(numbered(tmp_path / f"{width}.h5", 2000, width))
        items = MapDataset(ds, in_memory=True, transform=measure)
        loader = DataLoader(items, 20, num_workers=1, multiprocessing_context=method)
        return max(int(batch.max()) for batch in loader)

    assert private_bytes(20_000) - private_bytes(1) < 160e6 / 3


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="POSIX limits")
@pytest.mark.slow
def test_more_shards_than_file_descriptors(tmp_path):
    cached = lazyds.materialize(numbered(tmp_path / "a.h5", 300), shard_bytes=16)
    code = """
        import resource, sys, lazyds
        from lazyds.torch import MapDataset, StreamDataset
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        ds = lazyds.open(sys.argv[1])
        found = [int(n) for batch in StreamDataset(ds, 32) for n in batch["x"][:, 0]]
        print(sorted(found) == [int(item["x"][0]) for item in MapDataset(ds)] == list(range(300)))
    """
    assert run_python(code, cached.encoding["source"]) == "True"


def test_a_batch_sampler_may_be_the_sampler(hundred):
    items, sampler = MapDataset(hundred), torch.utils.data.BatchSampler(range(100), 32, False)
    batches = list(DataLoader(items, sampler=sampler, batch_size=None))
    torch.testing.assert_close(batches, list(DataLoader(items, batch_sampler=sampler)))
    assert items[np.array([7, -1])]["id"].tolist() == [7, 99]
    with pytest.raises(TypeError):
        items[1.0]


def test_lists_of_indices_are_taken_as_arrays_are(tmp_path):
    dataset = MapDataset(lazyds.materialize(numbered(tmp_path / "a.h5")), keys=["x"])
    for indices in ([3, 99, 3], [0, -1], [1, np.int32(2)], [np.int64(2), 1]):
        assert dataset[indices]["x"][:, 0].tolist() == [each % 100 for each in indices]
    for indices in ([0, 100], [0, -101], [0, 1.0], [0, "1"], [0, 2**63], [0, 2**64], [True]):
        with pytest.raises(lazyds.DatasetError):
            dataset[indices]
