"""Masks through both adapters. The images show their own ids, so any slip between them is seen."""

import json

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from PIL import Image
from torch.utils.data import DataLoader

import lazyds
from lazyds import DatasetError, LazydsWarning, SourceError
from lazyds.torch import (
    CenterCrop,
    Flip,
    MapDataset,
    Normalize,
    PadCrop,
    RandomResizedCrop,
    RandomSquareCrop,
    StreamDataset,
)
from tests.imaging.making import blocks, files_dataset, mask_file, painted, ragged_dataset
from tests.torch.augment.making import boxes, encode, noise, seeds

AUGMENTS = [
    [Flip()],
    [PadCrop(40, 6), Flip()],
    [RandomResizedCrop(56, scale=(0.3, 1)), Flip()],
    [Flip(), RandomResizedCrop(24, scale=(0.7, 1))],
    [CenterCrop(45, fraction=0.8), PadCrop(44)],
    [RandomSquareCrop(48), Flip()],
]
CROP = [RandomResizedCrop(32, scale=(0.4, 1)), Flip()]
IDS = np.stack([blocks(64, 96, seed) for seed in range(8)])
PIXELS = painted(IDS)
YX, YXC = ("sample", "y", "x"), ("sample", "y", "x", "channel")


@pytest.fixture(autouse=True)
def same_draws():
    """`MapDataset` draws from torch's generator, and a rare crop blends more pixels than most."""
    torch.manual_seed(0)


def arrays(**more):
    return xr.Dataset({"image": (YXC, PIXELS), "mask": (YX, IDS), **more})


def files(ids=IDS, format="JPEG", **options):
    images = [encode(painted(each), format, quality=95) for each in ids]
    return files_dataset(image=images, mask=[mask_file(each) for each in ids], **options)


def whole(ds, **options):
    (batch,) = StreamDataset(ds, ds.sizes["sample"], shuffle=False, threads=0, **options)
    return batch


def assert_aligned(images, masks):
    """Each image has its mask's colours, but for the pixels that were blended at an edge."""
    for image, mask in zip(images, masks, strict=True):
        off = np.abs(np.moveaxis(image.numpy(), -3, -1).astype(int) - painted(mask.numpy()))
        assert (off.max(-1) < 40).mean() > 0.85


@pytest.mark.parametrize("augment", AUGMENTS, ids=str)
@pytest.mark.parametrize("form", ["JPEG", "PNG", "arrays"])
def test_a_mask_moves_with_its_image_and_the_image_is_as_without_it(form, augment):
    ds = arrays() if form == "arrays" else files(format=form)
    options = {"augment": augment, "masks": ["mask"] if form == "arrays" else None}
    streamed = whole(ds, **options)
    for batch in (streamed, MapDataset(ds, **options)[range(8)]):
        assert batch["mask"].dtype == torch.uint8
        assert batch["mask"].shape == (8, *batch["image"].shape[2:])
        assert set(batch["mask"].unique().tolist()) <= set(np.unique(IDS).tolist())
        assert_aligned(batch["image"], batch["mask"])
    assert torch.equal(streamed["image"], whole(ds, keys=["image"], augment=augment)["image"])
    normalised = whole(ds, **options | {"augment": [*augment, Normalize(0.5, 0.5)]})
    assert torch.equal(normalised["mask"], streamed["mask"])


def test_a_crop_takes_the_pixels_that_pillow_does(monkeypatch):
    ids, crop = noise(8, 64, 96), RandomResizedCrop(32)
    dataset = MapDataset(arrays(mask=(YX, ids)), augment=[crop], masks=["mask"])
    monkeypatch.setattr(torch, "randint", lambda *_, **__: torch.from_numpy(seeds(8).view("i8")))
    found = dataset[range(8)]["mask"]
    for mask, stored, box in zip(found, ids, boxes(crop, [(64, 96)] * 8), strict=True):
        region = Image.fromarray(stored[box.top :, box.left :][: box.height, : box.width])
        np.testing.assert_array_equal(mask, region.resize((32, 32), Image.Resampling.NEAREST))


@pytest.mark.parametrize("augment", [None, [Flip()], CROP], ids=str)
def test_files_of_any_size_and_depth_keep_their_ids(augment):
    ids = [blocks(48 + 16 * n, 64, n) for n in range(4)]
    images = [encode(painted(each), "PNG") for each in ids]
    masks = [*map(mask_file, ids[:3]), encode(ids[3].astype("u2") * 256, "PNG")]
    batch = whole(files_dataset(image=images, mask=masks), augment=augment)
    assert list(batch) == ["image", "mask", "name"]
    assert {each.dtype for each in batch["mask"]} == {torch.uint16}
    found = [*batch["mask"][:3], torch.from_numpy(batch["mask"][3].numpy() // 256)]
    assert_aligned(batch["image"], found)
    for mask, stored in zip(found, ids, strict=True) if augment is None else ():
        np.testing.assert_array_equal(mask, stored)


@pytest.mark.parametrize("augment", AUGMENTS[1:3], ids=str)
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f4"])
def test_masks_keep_their_dtype_and_their_other_dimensions(dtype, augment):
    square, planes = IDS[..., :64], np.stack([IDS[..., :64] == 1, IDS[..., :64] == 2], 1)
    planes = planes.astype(dtype)
    ds = xr.Dataset(
        {
            "image": (("sample", "h", "w", "channel"), painted(square)),
            "mask": (("sample", "h", "w"), square),
            "first": (("sample", "a", "b", "c"), planes),
            "last": (("sample", "b", "c", "a"), planes.transpose(0, 2, 3, 1)),
            "turned": (("sample", "w", "a", "h"), planes.transpose(0, 3, 1, 2)),
        }
    )
    batch = whole(ds, augment=augment, masks=["mask", "first", "last", "turned"])
    expected = np.stack([batch["mask"] == 1, batch["mask"] == 2], 1).astype(dtype)
    for name, order in {
        "first": (0, 1, 2, 3),
        "last": (0, 2, 3, 1),
        "turned": (0, 3, 1, 2),
    }.items():
        np.testing.assert_array_equal(batch[name].numpy(), expected.transpose(order), strict=True)


def test_ragged_masks_move_with_their_samples():
    objects = [IDS[n] == np.arange(1, n % 3 + 2)[:, None, None] for n in range(8)]
    ds = ragged_dataset({"objects": objects, "mask": list(IDS)}).assign(image=(YXC, PIXELS))
    with pytest.warns(LazydsWarning, match="'mask' looks like a mask"):
        MapDataset(ds, keys=["image", "mask"], augment=CROP)
    batch = whole(ds, augment=CROP, masks=["mask", "objects"])
    assert_aligned(batch["image"], batch["mask"])
    assert "mask_count" not in batch
    assert batch["objects_count"].tolist() == [n % 3 + 1 for n in range(8)]
    numbers = torch.cat([torch.arange(1, n + 1) for n in batch["objects_count"]])
    expected = batch["mask"][batch["objects_index"]] == numbers[:, None, None]
    assert torch.equal(batch["objects"], expected)


@pytest.mark.parametrize("source", ["HDF5", "Zarr", "NumPy", "files in HDF5"])
def test_masks_of_other_sources_are_named(tmp_path, source):
    if source == "Zarr":
        arrays().to_zarr(tmp_path / "a.zarr", consolidated=False)
        ds = lazyds.open(lazyds.Zarr(tmp_path / "a.zarr"))
    elif source == "NumPy":
        np.savez(tmp_path / "a.npz", image=PIXELS, mask=IDS)
        ds = lazyds.open(lazyds.NumPy(tmp_path / "a.npz"))
    else:
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["image"] = PIXELS
            if source == "HDF5":
                file["mask"] = IDS
            else:
                rows = file.create_dataset("mask", (8,), h5py.vlen_dtype("u1"))
                for n, each in enumerate(IDS):
                    rows[n] = np.frombuffer(mask_file(each), "u1")
        ds = lazyds.open(
            lazyds.HDF5(tmp_path / "a.h5", images=None if source == "HDF5" else ["mask"])
        )
    with pytest.warns(LazydsWarning, match=r"'mask' stays as it is. Pass masks=\['mask'\]"):
        MapDataset(ds, augment=CROP)
    expected = whole(arrays(), augment=CROP, masks=["mask"])
    for each, in_memory in ((ds, False), (ds, True), (lazyds.materialize(ds), False)):
        batch = whole(each, augment=CROP, masks=["mask"], in_memory=in_memory)
        assert all(torch.equal(batch[name], expected[name]) for name in expected)


@pytest.mark.filterwarnings("ignore:These windows take")
@pytest.mark.parametrize("pad", ["edge", 0])
@pytest.mark.parametrize("form", ["files", "arrays"])
def test_the_masks_of_a_window_move_with_its_frames(form, pad):
    ds, masks = (files(format="PNG"), None) if form == "files" else (arrays(), ["mask"])
    view = lazyds.windows(ds, {"sample": [-1, 0, 1]}, pad=pad)
    expected = IDS[(np.arange(8)[:, None] + [-1, 0, 1]).clip(0, 7)]
    if pad == 0:
        expected[0, 0] = expected[7, 2] = 0
    for each in (view, lazyds.materialize(view)):
        batch = whole(each, keys=["image", "mask"], masks=masks)
        assert list(batch) == ["image", "mask"]
        np.testing.assert_array_equal(batch["mask"], expected)
    batch = whole(view, augment=CROP, masks=masks)
    assert batch["mask"].shape == (8, 3, 32, 32)
    assert_aligned(batch["image"], batch["mask"])
    batch = whole(lazyds.windows(ds, {"sample": {"image": [-1, 0]}}), augment=CROP, masks=masks)
    assert_aligned(batch["image"][:, 1], batch["mask"])


@pytest.mark.parametrize("size", [None, 64])
@pytest.mark.parametrize("suffix", ["png", "npy"])
def test_the_masks_of_samples_need_no_option(tmp_path, suffix, size):
    for folder in ("images", "masks"):
        (tmp_path / "set" / folder).mkdir(parents=True)
    for n, ids in enumerate(IDS):
        (tmp_path / f"set/images/{n}.png").write_bytes(encode(painted(ids), "PNG"))
        (tmp_path / f"set/masks/{n}.png").write_bytes(mask_file(ids))
        np.save(tmp_path / f"set/masks/{n}.npy", ids)
    fields = {"image": "images/*.png", "mask": f"masks/*.{suffix}"}
    ds = lazyds.open(lazyds.Samples(tmp_path / "set", fields, kinds={"mask": "mask"}, size=size))
    np.testing.assert_array_equal(whole(ds)["mask"], IDS[..., 16:80] if size else IDS)
    batch = whole(ds, augment=CROP)
    assert_aligned(batch["image"], batch["mask"])


def test_decode_leaves_masks_as_tensors_or_as_bytes():
    ds = files()
    item = MapDataset(ds, decode="pil", augment=[CenterCrop(64)])[2]
    assert item["image"].size == (64, 64)
    assert torch.equal(item["mask"], torch.from_numpy(IDS[2, :, 16:80]))
    assert MapDataset(ds, decode=None)[2]["mask"] == mask_file(IDS[2])
    view = lazyds.windows(ds, {"sample": [-1, 0]}, pad=0)
    assert MapDataset(view, decode=None)[0]["mask"] == [b"", mask_file(IDS[0])]
    with pytest.raises(ValueError, match="decode is None"):
        MapDataset(ds, decode=None, augment={"mask": [Flip()]})


def test_tuples_and_devices_take_masks():
    image, mask = whole(files(), augment=CROP, as_tuple=True, device="meta")
    assert (image.shape, mask.shape) == ((8, 3, 32, 32), (8, 32, 32)) and mask.is_meta
    ds = arrays(label=("sample", np.arange(8)))
    _, label, mask = MapDataset(ds, masks=["mask"], as_tuple=True)[3]
    assert label == 3 and torch.equal(mask, torch.from_numpy(IDS[3]))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_resumed_stream_gives_the_same_masks(workers):
    ds = lazyds.materialize(files())
    first, second = (StreamDataset(ds, 2, augment=CROP, seed=3) for _ in range(2))
    first.set_epoch(1)
    expected = list(first)
    first.set_step(5)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    rest = DataLoader(second, batch_size=None, num_workers=workers)
    for batch, wanted in zip(rest, expected[1:], strict=True):
        assert all(torch.equal(batch[name], wanted[name]) for name in ("image", "mask"))


@pytest.mark.parametrize("augment", [None, [Flip()], CROP], ids=str)
def test_unequal_sizes_are_an_error_that_names_the_sample(augment):
    images, masks = [encode(each) for each in PIXELS], [mask_file(each) for each in IDS]
    masks[5] = mask_file(IDS[5].T)
    ds = files_dataset(image=images, mask=masks)
    message = r"In 5\.x \(sample 5\), the mask 'mask' is 64x96 .* 'image' is 96x64.* transposed"
    with pytest.raises(DatasetError, match=message):
        whole(ds, augment=augment)
    with pytest.raises(DatasetError, match=r"sample 4\b.* is 64x96"):
        whole(lazyds.windows(ds, {"sample": 2}), augment=augment)
    assert MapDataset(ds, augment=augment)[4]["mask"].ndim == 2
    halved = arrays(mask=(("sample", "a", "b"), IDS[:, ::2, ::2]))
    with pytest.raises(DatasetError, match="In sample 3, the mask 'mask' is 48x32"):
        MapDataset(halved, augment=augment, masks=["mask"])[3]


def test_a_mask_that_does_not_decode_is_named():
    good = mask_file(IDS[0])
    for file, cause in ((good[:-40], "truncated"), (encode(noise(64, 96, 3), "PNG"), "colours")):
        ds = files_dataset(image=[encode(PIXELS[0])] * 2, mask=[good, file])
        with pytest.raises(SourceError, match=rf"'mask' of 1\.x \(sample 1\): .*{cause}"):
            whole(ds, augment=CROP)


def test_with_several_images_a_mask_follows_equal_lists_or_its_own():
    ds = arrays(other=(YXC, PIXELS))
    both = {"image": CROP, "other": [*CROP, Normalize(0.5, 0.5)]}
    batch = whole(ds, augment=both, masks=["mask"])
    assert_aligned(batch["image"], batch["mask"])
    unlike = {"image": [Flip()], "other": CROP}
    with pytest.raises(DatasetError, match="cannot follow them all"):
        MapDataset(ds, augment=unlike, masks=["mask"])
    batch = whole(ds, augment=unlike | {"mask": [*CROP, Normalize(0.5, 0.5)]}, masks=["mask"])
    assert_aligned(batch["other"], batch["mask"])
    still = whole(ds, augment={"image": CROP, "mask": []}, masks=["mask"])
    np.testing.assert_array_equal(still["mask"], IDS)


def test_what_cannot_be_a_mask_is_refused_or_passed_by():
    ds = arrays(label=("sample", np.arange(8)))
    with pytest.raises(DatasetError, match="no variable 'seg'"):
        MapDataset(ds, masks=["seg"])
    with pytest.raises(DatasetError, match=r"'label' is int64 .* cannot be masks"):
        MapDataset(ds, masks=["label"])
    assert list(MapDataset(ds, keys=["image"], masks="mask")[0]) == ["image"]
    ds.mask.attrs["is_mask"] = True
    ds["area"] = ds.mask.sum(("y", "x"), keep_attrs=True)
    assert whole(ds, augment=CROP)["area"].tolist() == IDS.sum((1, 2)).tolist()


def test_what_looks_like_a_mask_gets_a_warning_and_keeps_its_values():
    for name, values in {"mask": IDS, "target": IDS.astype("i8"), "depth": IDS / 2}.items():
        ds = xr.Dataset({"image": (YXC, PIXELS), name: (YX, values)})
        with pytest.warns(LazydsWarning, match=f"{name!r} looks like a mask"):
            np.testing.assert_array_equal(whole(ds, augment=[Flip()])[name], values)
        np.testing.assert_array_equal(whole(ds, augment=[Flip()], masks=[])[name], values)
        MapDataset(ds, augment=[Normalize(0.5, 0.5)])
    with pytest.warns(LazydsWarning, match="changes its ids"):
        MapDataset(arrays(), augment={"image": CROP, "mask": CROP})
    MapDataset(arrays(), augment={"image": [Flip()], "mask": [Flip()]})
    others = {"right": (YXC, PIXELS), "labels": (("sample", "box", "side"), np.zeros((8, 9, 4)))}
    MapDataset(arrays(**others).drop_vars("mask"), augment=CROP)
    MapDataset(files().assign(labels=others["labels"]), augment=CROP)
