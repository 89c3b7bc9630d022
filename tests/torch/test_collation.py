"""Ragged variables, padded."""

import functools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import lazyds
from lazyds.torch import MapDataset, StreamDataset, StreamLoader, collate
from tests.making import ragged, ragged_rows
from tests.sources.images.making import picture, write_tar


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    folder = tmp_path_factory.mktemp("points")
    return lazyds.materialize(ragged(folder / "r.h5"), cache_dir=folder)


def checked_ids(batches):
    found = []
    for batch in batches:
        ids = batch["id"].ravel().tolist()
        expected = np.zeros((len(ids), max(n % 5 for n in ids), 3), "f4")
        for row, sample in zip(expected, ids, strict=True):
            row[: sample % 5] = ragged_rows(sample)
        np.testing.assert_array_equal(batch["points"].numpy(), expected, strict=True)
        mask = batch["points_mask"].numpy()
        np.testing.assert_array_equal(mask, expected.any(2), strict=True)
        assert batch["points_count"].tolist() == [n % 5 for n in ids]
        assert "points_index" not in batch
        found += ids
    return found


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"shuffle": "block"}])
def test_a_stream_pads_each_batch_to_its_own_longest(points, size, options):
    plain = [n for b in StreamDataset(points, size, **options) for n in b["id"].ravel().tolist()]
    assert checked_ids(StreamDataset(points, size, pad=True, **options)) == plain


def test_padding_is_no_part_of_a_state(points):
    options = {"rank": 1, "world_size": 3}
    stream = StreamDataset(points, 2, **options)
    next(iter(stream))
    loader = StreamLoader(StreamDataset(points, 2, pad=True, **options))
    loader.load_state_dict(stream.state_dict())
    whole = checked_ids(StreamDataset(points, 2, pad=True, **options))
    assert checked_ids(loader) == whole[2:]


@pytest.mark.parametrize("context", [None, pytest.param("spawn", marks=pytest.mark.slow)])
def test_it_is_a_collate_fn(points, context):
    workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    padding = functools.partial(collate, pad=True)
    loader = DataLoader(MapDataset(points), 3, collate_fn=padding, **workers)
    assert checked_ids(loader) == list(range(20))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.complex64])
def test_dtypes_are_kept(dtype):
    items = [{"v": torch.ones(count).to(dtype)} for count in (2, 0, 1)]
    batch = collate(items, ragged=["v"], pad=True)
    assert batch["v"].dtype == dtype
    assert batch["v"].tolist() == batch["v_mask"].tolist() == [[1, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize(("word", "blank"), [("a", ""), (["a", "b"], ["", ""])])
def test_text_is_filled_up_with_empty_text(word, blank):
    batch = collate([{"v": []}, {"v": [word, word]}, {"v": [word]}], ragged=["v"], pad=True)
    assert batch["v"] == [[blank, blank], [word, word], [word, blank]]
    assert batch["v_mask"].sum(1).tolist() == [0, 2, 1]


def test_lists_of_numbers_are_padded_as_tensors():
    batch = collate([{"v": [7]}, {"v": []}, {"v": [8, 9]}], ragged=["v"], pad=True)
    assert batch["v"].dtype == torch.int64 and batch["v"].tolist() == [[7, 0], [0, 0], [8, 9]]


def test_a_mask_overwrites_nothing(points):
    clashing = points.assign(points_mask=points.id)
    assert "points_index" in next(iter(StreamDataset(clashing, 2)))
    adding = StreamDataset(points, 2, pad=True, transform=lambda item: item | {"points_mask": 1})
    for call in (
        lambda: StreamDataset(clashing, 2, pad=True),
        lambda: collate(MapDataset(clashing).__getitems__([0, 1]), pad=True),
        lambda: list(adding),
    ):
        with pytest.raises(lazyds.DatasetError, match="need the name 'points_mask'"):
            call()


def test_encoded_images_are_not_padded(tmp_path):
    write_tar(tmp_path / "a.tar", {f"a/{n}.png": picture(n) for n in range(2)})
    ds = lazyds.open(tmp_path / "a.tar")
    (batch,) = StreamDataset(ds.assign(image_mask=ds.label), 2, pad=True)
    assert batch["image"].shape[:2] == (2, 3) and batch["image_mask"].tolist() == [0, 0]


@pytest.mark.parametrize("pad", [0, -100, "edge"])
def test_a_fill_value_is_not_taken_for_a_switch(points, pad):
    with pytest.raises(lazyds.DatasetError, match="pad must be True or False"):
        StreamDataset(points, 2, pad=pad)
    with pytest.raises(lazyds.DatasetError, match="pad must be True or False"):
        collate([{"v": 1}], pad=pad)
