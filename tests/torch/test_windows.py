"""Windows through the adapters: frames, ranks, states, and how often chunks are read."""

import h5py
import numpy as np
import pytest
import torch
import xarray as xr

import lazyds
from lazyds import DatasetError, windows
from lazyds.cache.read.ranges import RangeReadColumn
from lazyds.sources.zarr.chunks import ChunkedArray
from lazyds.torch import Flip, MapDataset, RandomResizedCrop, StreamDataset, collate
from tests.sources.images.making import picture, write_tar

VALUES = np.random.default_rng(0).random((1200, 16, 16), "f4")
pytestmark = pytest.mark.filterwarnings("ignore:These windows take")


def fields():
    return xr.Dataset({"v": (("sample", "y", "x"), VALUES), "id": ("sample", np.arange(1200))})


def film(tmp_path, seeds, **options):
    members = {f"a/{n}.png": picture(seed, (20, 16)) for n, seed in enumerate(seeds)}
    return lazyds.open(lazyds.Images(write_tar(tmp_path / "a.tar", members), **options))


@pytest.mark.parametrize("pad", ["edge", 9])
def test_encoded_frames_are_decoded(tmp_path, pad):
    ds = film(tmp_path, range(6))
    frames, files = (MapDataset(ds, decode=each)[range(6)]["image"] for each in ("tensor", None))
    expected = frames[(torch.arange(6)[:, None] + torch.tensor([-2, 0])).clip(0)]
    if pad != "edge":
        expected[:2, 0] = pad
    view = windows(ds, {"sample": {"image": [-2, 0]}}, pad=pad)
    for each in (view, lazyds.materialize(view)):
        for options in ({}, {"shuffle": "block"}, {"in_memory": True}):
            (batch,) = StreamDataset(each, 6, keys=["image", "name"], **options)
            assert list(batch) == ["image", "name"]
            assert torch.equal(batch["image"], expected[[int(n[2]) for n in batch["name"]]])
    stored = MapDataset(view, decode=None)
    assert collate([stored[2], stored[3]])["image"] == [[files[0], files[2]], [files[1], files[3]]]
    with pytest.raises(DatasetError, match="image_sizes"):
        MapDataset(view.drop_vars("image_sizes"))
    with pytest.raises(DatasetError, match="windows of several images"):
        lazyds.channel_stats(view)


@pytest.mark.parametrize("source", [lazyds.HDF5, lazyds.Records])
def test_frames_in_hdf5_are_decoded(tmp_path, source):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        steps = {"": 7} if source is lazyds.HDF5 else {"a": 3, "b": 4}
        for record, count in steps.items():
            rows = file.create_dataset(f"{record}/camera", (count,), h5py.vlen_dtype("u1"))
            for n in range(count):
                rows[n] = np.frombuffer(picture(n + count, (8, 8)), "u1")
            file[f"{record}/action"] = np.arange(count * 2.0).reshape(count, 2)
    ds = lazyds.open(source(tmp_path / "a.h5", images=["camera"]))
    firsts = torch.tensor([0, 1, 2, 3, 4, 5] if source is lazyds.HDF5 else [0, 1, 3, 4, 5])
    batch = MapDataset(windows(ds, {"sample": 2}))[range(len(firsts))]
    frames = MapDataset(ds)[range(7)]["camera"]
    assert torch.equal(batch["camera"], frames[firsts[:, None] + torch.arange(2)])


@pytest.mark.parametrize("size", [None, 16])
def test_frames_share_a_crop_and_a_flip(tmp_path, size):
    view = windows(film(tmp_path, [0] * 9, size=size), {"sample": 3})
    (batch,) = StreamDataset(view, 7, augment=[RandomResizedCrop(8), Flip()])
    frames = batch["image"]
    assert frames.shape == (7, 3, 3, 8, 8) and (frames == frames[:, :1]).all()
    assert len(frames[:, 0].unique(dim=0)) > 4


@pytest.mark.filterwarnings("ignore:A memory_budget")
@pytest.mark.parametrize(
    "options", [{}, {"in_memory": True}, {"shuffle": "block", "memory_budget": "300KiB"}]
)
def test_ranks_share_the_anchors_and_resume(options):
    cached = lazyds.materialize(fields())
    halves = [lazyds.select(cached, slice(*at)) for at in ((100,), (100, 200))]
    view = lazyds.concat(windows(h, {"sample": 3, "x": 12}, stride={"x": 2}) for h in halves)

    def stream(ds=view, rank=0):
        return StreamDataset(ds, 16, rank=rank, world_size=2, remainder="exact", **options)

    batches, seen = [*stream(), *stream(rank=1)], set()
    for batch in batches:
        for v, ids, x in zip(
            batch["v"], batch["id"].tolist(), batch["x_anchor"].tolist(), strict=True
        ):
            np.testing.assert_array_equal(v, VALUES[ids[0] : ids[0] + 3, :, x : x + 12])
            seen.add((ids[0], x))
    assert len(seen) == sum(len(batch["v"]) for batch in batches) == 2 * 98 * 3
    (first := stream()).set_step(5)
    (second := stream()).load_state_dict(first.state_dict())
    assert torch.equal(next(iter(second))["v"], batches[5]["v"])
    one, other = (stream(windows(cached, {"sample": each})) for each in ([0, 1, 3], [0, 2, 3]))
    with pytest.raises(DatasetError, match="another stream"):
        other.load_state_dict(one.state_dict())


def test_memory_holds_the_rows_and_not_the_windows():
    view = windows(fields().chunk(sample=500) * 2, {"sample": 1000, "y": 8, "x": 8})
    view = lazyds.concat([view] * 30)
    assert view.v.nbytes > 10**11
    held = MapDataset(view, in_memory=True)
    np.testing.assert_array_equal(held[1]["v"], 2 * VALUES[:1000, :8, 1:9])


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A store of 300 by 2 by 2 chunks, and the chunks that are read of it."""
    encoding = {"v": {"chunks": (4, 8, 8)}}
    fields()[["v"]].to_zarr(tmp_path / "a.zarr", encoding=encoding, consolidated=False)
    cells, visit = [], ChunkedArray.visit
    monkeypatch.setattr(
        ChunkedArray, "visit", lambda s, c, use: (cells.extend(c), visit(s, c, use))
    )
    return lazyds.open(lazyds.Zarr(tmp_path / "a.zarr", sample_dim="sample")), cells


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A memory_budget")
def test_chunks_are_read_if_touched_and_about_once_an_epoch(store):
    ds, cells = store
    lazyds.sample(windows(ds, {"sample": 2, "y": 4, "x": 4}), 3 * 169 + 6)
    assert sorted(cells) == [(0, 0, 0), (0, 0, 1), (1, 0, 0), (1, 0, 1)]
    for offsets in ({"sample": [-1, 0, 1]}, {"sample": 3, "y": 15, "x": 15}):
        cells.clear()
        view = windows(ds, offsets)
        stream = StreamDataset(view, 64, shuffle="block", memory_budget="1.7MiB")
        assert sum(len(batch["v"]) for batch in stream) == view.sizes["sample"]
        assert 1200 <= len(cells) <= 1.25 * 1200


def test_a_cache_of_patches_opens_anywhere_and_takes_weights():
    ds = fields().isel(sample=slice(4)).assign_coords(y=np.arange(16) / 2)
    view = windows(lazyds.materialize(ds), {"y": 8, "x": 8}, stride=8)
    stock = xr.open_zarr(lazyds.materialize(view).encoding["source"])
    np.testing.assert_array_equal(stock.v[6], VALUES[1, 8:, :8])
    assert stock.y[6].values.tolist() == (np.arange(8, 16) / 2).tolist()
    (batch,) = StreamDataset(view, 16, weights=view.y_anchor.values, shuffle="block")
    assert batch["y_anchor"].tolist() == [8] * 16


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A memory_budget")
def test_a_compressed_cache_is_decoded_about_once_an_epoch(monkeypatch):
    values = np.repeat(np.arange(1600, dtype="f4"), 4096).reshape(1600, 64, 64)
    ds = xr.Dataset({"v": (("sample", "y", "x"), values)})
    view = windows(lazyds.materialize(ds, compression="zstd"), {"sample": 3})
    decoded, decode = [], RangeReadColumn._decode
    monkeypatch.setattr(
        RangeReadColumn, "_decode", lambda s, n, how: decoded.extend(n) or decode(s, n, how)
    )
    stream = StreamDataset(view, 64, shuffle="block", memory_budget="24MiB")
    assert sorted(torch.cat([b["v"][:, 2, 0, 0] for b in stream]).tolist()) == list(range(2, 1600))
    assert 400 <= len(decoded) <= 1.25 * 400
