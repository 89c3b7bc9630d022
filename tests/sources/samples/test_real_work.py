"""Datasets as they are published, read without glue."""

import io
import json
import zipfile

import numcodecs
import numpy as np
import pytest
from PIL import Image

import lazyds
from lazyds.cli import main
from tests.http_server import serve
from tests.making import where
from tests.sources.images.making import names_of, picture, write_folder, write_zip
from tests.sources.samples.making import (
    FIELDS,
    MASK,
    opened,
    palette_png,
    parts_of,
    values_of,
    write_shard,
)

BESIDE = {"image": "images/*.png", "mask": "masks/*.png"}


def segmentation_set(sizes):
    """Each image's red is its mask's id, so that the two can be compared after any crop."""
    members, masks = {"README.md": b"notes"}, []
    for number, (width, height) in enumerate(sizes):
        ids = parts_of(number, (width // 8, height // 8))["mask"].repeat(8, 0).repeat(8, 1)
        stream = io.BytesIO()
        Image.fromarray(np.dstack([ids] * 3)).save(stream, "PNG")
        members |= {f"images/{number}.png": stream.getvalue()}
        members |= {f"masks/{number}.png": palette_png(ids)}
        masks.append(ids)
    return members, masks


@pytest.mark.parametrize("write", [write_folder, write_zip])
def test_images_beside_palette_masks(tmp_path, write):
    members, masks = segmentation_set([(32, 16), (16, 48), (16, 16)])
    path = write(tmp_path / ("set" if write is write_folder else "set.zip"), members)
    ds = lazyds.materialize(lazyds.Samples(path, BESIDE, kinds=MASK, size=16))
    expected = np.stack([masks[0][:, 8:24], masks[1][16:32], masks[2]])
    np.testing.assert_array_equal(ds["mask"], expected, strict=True)
    np.testing.assert_array_equal(ds["image"][:, 0], expected, strict=True)
    halved = opened(path, BESIDE, size=8)["mask"]
    np.testing.assert_array_equal(halved, expected[:, 1::2, 1::2], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 16])
def test_both_adapters_keep_masks_with_their_images(tmp_path, size):
    adapters = pytest.importorskip("lazyds.torch")
    members, _ = segmentation_set([(16, 16)] * 6)
    source = lazyds.Samples(write_folder(tmp_path / "set", members), BESIDE, kinds=MASK, size=size)
    augment = [adapters.Flip()]
    for ds in (lazyds.open(source), lazyds.materialize(source)):
        items = adapters.MapDataset(ds, augment=augment)
        assert all(
            (item["image"][0] == item["mask"]).all() for item in map(items.__getitem__, [0, 5])
        )
        (batch,) = adapters.StreamDataset(ds, 6, augment=augment)
        assert batch["mask"].shape == (6, 16, 16) and (batch["image"][:, 0] == batch["mask"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("numbers", [(range(4), range(4, 12)), (range(4), range(3))])
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_shards_give_what_webdataset_gives(tmp_path, numbers):
    webdataset = pytest.importorskip("webdataset")
    for shard, each in enumerate(numbers):
        write_shard(tmp_path, each, f"shard-{shard:03}.tar")
    url = f"{tmp_path}/shard-{{000..001}}.tar"
    theirs = list(webdataset.WebDataset(url, shardshuffle=False).decode())
    ds = opened(url)
    assert ds.sizes["sample"] == len(theirs) == sum(map(len, numbers))
    for row, expected in enumerate(theirs):
        item = lazyds.sample(ds, row)
        assert item["name"].rpartition("/")[2] == expected["__key__"]
        assert (bytes(item["image"]), bytes(item["mask"])) == (expected["jpg"], expected["seg.png"])
        assert (item["label"], item["caption"]) == (expected["cls"], expected["txt"])
        np.testing.assert_array_equal(item["depth"], expected["npy"], strict=True)
        np.testing.assert_array_equal(item["boxes"], expected["boxes.npy"], strict=True)


def test_zstd_shards_on_a_server(tmp_path):
    shards = [write_shard(tmp_path, range(2 * n, 2 * n + 2), f"{n:02}.tar") for n in range(2)]
    for each in shards:
        each.with_suffix(".tar.zst").write_bytes(numcodecs.Zstd().encode(each.read_bytes()))
    with serve(tmp_path) as server:
        url = server.url() + "{00..01}.tar.zst"
        ds = lazyds.materialize(lazyds.Samples(url, FIELDS, kinds=MASK, size=4))
    local = opened(shards, size=4)
    assert names_of(ds) == names_of(local) and len(ds["name"]) == 4
    for name in FIELDS:
        np.testing.assert_array_equal(ds[name].values, local[name].values, strict=True)


def test_boxes_of_varying_number_make_batches(tmp_path):
    adapters = pytest.importorskip("lazyds.torch")
    ds = opened(write_shard(tmp_path), {"boxes": "*.boxes.npy"})
    (batch,) = adapters.StreamDataset(ds, 9, shuffle=False)
    boxes = [parts_of(number)["boxes"] for number in range(9)]
    np.testing.assert_array_equal(batch["boxes"].numpy(), np.concatenate(boxes), strict=True)
    assert batch["boxes_count"].tolist() == list(map(len, boxes))


def test_loveda(shared_data):
    path = shared_data / "zips/loveda_train.zip"
    fields = {"image": "Train/*/images_png/*.png", "mask": "Train/*/masks_png/*.png"}
    ds = lazyds.materialize(lazyds.Samples(path, fields, kinds=MASK))
    assert names_of(ds) == ["Rural/01", "Urban/01"]
    with zipfile.ZipFile(path) as archive:
        files = [archive.read(f"Train/{area}/masks_png/01.png") for area in ("Rural", "Urban")]
    assert list(map(bytes, values_of(ds, "mask"))) == files
    expected = np.stack([Image.open(io.BytesIO(content)) for content in files])
    np.testing.assert_array_equal(opened(path, fields, size=len(expected[0]))["mask"], expected)


def test_eurosat(shared_data):
    tifffile = pytest.importorskip("tifffile")
    path = shared_data / "zips/eurosat_13_bands.zip"
    ds = lazyds.materialize(lazyds.Samples(path, {"x": "*/tif/*.tif"}, kinds={"x": "array"}))
    with zipfile.ZipFile(path) as archive:
        files = [archive.read(name) for name in sorted(archive.namelist()) if name.endswith("tif")]
    expected = np.stack([tifffile.imread(io.BytesIO(content)) for content in files])
    assert expected.shape == (2, 64, 64, 13)
    np.testing.assert_array_equal(ds["x"], expected, strict=True)
    with pytest.raises(lazyds.SourceError, match=r"AnnualCrop_1.tif.*13 bands.*'array'"):
        lazyds.materialize(lazyds.Samples(path, {"image": "*.tif"}))


def test_the_command_builds_the_same_cache(tmp_path, capsys):
    path = write_shard(tmp_path)
    options = ["--option", f"fields={json.dumps(FIELDS)}", "--option", "kinds={'mask': 'mask'}"]
    assert not main(["build", str(path), "--size", "4", *options])
    cached = lazyds.materialize(lazyds.Samples(path, FIELDS, kinds=MASK, size=4))
    assert capsys.readouterr().out.strip() == str(where(cached))
    assert not main(["info", str(path), *options])
    assert "boxes" in capsys.readouterr().out


def test_a_cache_follows_the_files_and_the_options(tmp_path):
    folder = write_folder(tmp_path / "set", segmentation_set([(8, 8)] * 2)[0])

    def cache(fields=BESIDE, **options):
        return where(lazyds.materialize(lazyds.Samples(folder, fields, kinds=MASK, **options)))

    first = cache()
    write_folder(folder, {"README.md": b"other notes"})
    assert cache() == first
    swapped = dict(zip(BESIDE, reversed(BESIDE.values()), strict=True))
    others = [cache(size=4), cache(size=5), cache(swapped), cache(on_error="skip")]
    write_folder(folder, {"images/0.png": picture(0, (8, 8))})
    assert len({first, *others, cache()}) == 6
