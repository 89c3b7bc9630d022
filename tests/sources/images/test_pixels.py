import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import lazyds
from lazyds.imaging.decode import MAX_PIXELS, check_image, decode_image
from tests.sources.images.making import (
    caches_in,
    files_of,
    labels_of,
    names_of,
    opened,
    picture,
    pictures,
    saved,
    write_folder,
    write_tar,
)

ORANGE = (200, 100, 50)


def pixels(data, **options):
    return np.asarray(decode_image(data, **options))


def oriented(number, size=(40, 20), format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = number
    return picture(number, size, format, exif=exif)


def test_the_crop_rounds_halves_to_even(tmp_path):
    offsets = {0: 0, 1: 0, 3: 2, 5: 2, 7: 4, 8: 4}
    members, expected = {}, []
    for more, offset in offsets.items():
        for turn, (size, corner) in enumerate(
            [((20 + more, 20), (offset, 0)), ((20, 20 + more), (0, offset))]
        ):
            members[f"{more}_{turn}.jpg"] = data = picture(more, size, "JPEG")
            square = Image.open(io.BytesIO(data)).crop((*corner, corner[0] + 20, corner[1] + 20))
            expected.append(np.asarray(square.resize((7, 7), Image.BILINEAR)).transpose(2, 0, 1))
    image = opened(write_tar(tmp_path / "t.tar", members), size=7)["image"]
    assert (image.dims, image.dtype) == (("sample", "channel", "y", "x"), np.uint8)
    np.testing.assert_array_equal(image, expected)


def test_photographs_equal_torchvision_s(shared_data):
    functional = pytest.importorskip("torchvision.transforms.functional")
    ds = opened(shared_data / "photos", size=128).isel(sample=slice(32))
    for name, found in zip(names_of(ds), ds["image"].values, strict=True):
        image = Image.open(shared_data / "photos" / name).convert("RGB")
        image = functional.resize(functional.center_crop(image, min(image.size)), 128)
        np.testing.assert_array_equal(found, functional.pil_to_tensor(image))


def test_formats_and_modes_are_told_from_the_bytes(tmp_path):
    plain = Image.new("RGB", (8, 8), ORANGE)
    members = {
        "1_cmyk.jpg": saved(plain.convert("CMYK"), "JPEG", quality=100),
        "2_palette.png": saved(plain.quantize(), transparency=b"\x80"),
        "3_alpha.png": saved(Image.new("RGBA", (8, 8), (*ORANGE, 9))),
        "4_png.JPEG": saved(plain),
        "5.webp": saved(plain, "WEBP", lossless=True),
        "6.gif": saved(plain, "GIF"),
        "7_grey.jpg": saved(Image.new("L", (8, 8), 77), "JPEG"),
    }
    path = write_tar(tmp_path / "t.tar", members)
    colours = opened(path, size=2)["image"].values[:, :, 0, 0]
    np.testing.assert_allclose(colours, [ORANGE] * 6 + [(77, 77, 77)], atol=1)
    assert opened(path, size=2, mode="L")["image"].values[3].tolist() == [[[124, 124]] * 2]
    alpha = opened(path, size=8, mode="RGBA")["image"].values[:4, 3, 0, 0]
    assert alpha.tolist() == [255, 128, 9, 255]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_keep_their_gradient(format):
    ramp = np.linspace(0, 65535, 256).astype(np.uint16)[None]
    found = pixels(saved(Image.fromarray(ramp), format))
    np.testing.assert_array_equal(found[0], np.arange(256)[:, None].repeat(3, 1))


def test_every_real_image(shared_data):
    for path in sorted((shared_data / "images").iterdir()):
        data, image = path.read_bytes(), Image.open(path)
        if image.mode == "F":
            for read in (decode_image, check_image):
                with pytest.raises(lazyds.SourceError, match="floating"):
                    read(data)
            continue
        check_image(data)
        if image.mode.startswith("I"):
            expected = (np.asarray(image) // 256)[..., None].repeat(3, 2)
        else:
            expected = np.asarray(image.convert("RGBA"))[..., :3]
        np.testing.assert_array_equal(pixels(data), expected, path.name)


@pytest.mark.parametrize("number", range(1, 9))
def test_orientation_is_an_option(number):
    data = oriented(number)
    assert decode_image(data).size == (40, 20)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(pixels(data, exif_orientation=True), upright)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_bad_exif_does_not_end_the_run():
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHII", 0x011A, 5, 1, 38)
    zero_denominator = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + struct.pack("<III", 0, 72, 0)
    for exif, size in [(zero_denominator, (20, 40)), (b"Exif\0\0rubbish", (40, 20))]:
        data = picture(0, (40, 20), "JPEG", exif=exif)
        assert decode_image(data, exif_orientation=True).size == size


def test_any_buffer_decodes():
    data = picture()
    for buffer in (memoryview(data), np.frombuffer(data, np.uint8).repeat(2)[::2]):
        np.testing.assert_array_equal(pixels(buffer), pixels(data))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(picture())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(lazyds.SourceError, match=f"huge.png.*more than {MAX_PIXELS:,} pixels"):
        decode_image(bytes(data), name="huge.png")


def test_only_raster_formats_are_tried():
    with pytest.raises(lazyds.SourceError, match="none of JPEG"):
        decode_image(picture(format="EPS"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "GIF"])
@pytest.mark.parametrize("lenient", [False, True])
def test_a_cut_image_fails_however_pillow_is_set(monkeypatch, format, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = picture(0, (64, 64), format)
    for read in (decode_image, check_image):
        read(data)
        with pytest.raises(lazyds.SourceError, match="truncated"):
            read(data[: len(data) // 2])


def ten(cut=True, empty=True):
    members = {f"c{n // 4}/{n}.jpg": picture(n, (64, 48), "JPEG") for n in range(10)}
    if cut:
        members["c0/3.jpg"] = members["c0/3.jpg"][:1200]
    if empty:
        members["c2/8.jpg"] = b""
    return members


@pytest.mark.parametrize("options", [{}, {"size": 8}, {"max_side": 32}], ids=str)
@pytest.mark.parametrize("name", ["c0/3.jpg", "c2/8.jpg"])
def test_a_bad_image_is_named_and_never_cached(tmp_path, cache_dir, options, name):
    path = write_tar(tmp_path / "t.tar", ten(cut=name == "c0/3.jpg", empty=name == "c2/8.jpg"))
    # Shards this small cut through every image.
    with pytest.raises(lazyds.SourceError, match=rf"decode {name} in .*t\.tar.*on_error"):
        lazyds.materialize(lazyds.Images(path, **options), shard_bytes=1000)
    assert not caches_in(cache_dir)


def test_a_selection_is_checked_as_far_as_it_goes(tmp_path):
    members = ten(empty=False)
    ds = opened(write_tar(tmp_path / "t.tar", members))
    assert files_of(ds) == list(members.values())
    with pytest.raises(lazyds.SourceError, match=r"c0/3\.jpg"):
        lazyds.materialize(lazyds.select(ds, [5, 3]))
    cached = lazyds.materialize(lazyds.select(ds, [4, 2]), shard_bytes=1000)
    assert files_of(cached) == [members["c1/4.jpg"], members["c0/2.jpg"]]


@pytest.mark.parametrize("write", [write_tar, write_folder])
@pytest.mark.parametrize("options", [{}, {"size": 8}, {"max_side": 32}], ids=str)
@pytest.mark.slow
def test_skipping_keeps_labels_aligned(tmp_path, write, options):
    source = lazyds.Images(write(tmp_path / "bad", ten()), on_error="skip", **options)
    with pytest.warns(lazyds.LazydsWarning, match=r"Skipped 2 .*'c0/3.jpg', 'c2/8.jpg'"):
        ds = lazyds.materialize(source)
    assert ds.attrs["skipped"] == ["c0/3.jpg", "c2/8.jpg"]
    assert labels_of(ds) == [0, 0, 0, 1, 1, 1, 1, 2]
    good = {name: data for name, data in ten().items() if name not in ds.attrs["skipped"]}
    clean = opened(write(tmp_path / "good", good), **options)
    assert names_of(ds) == list(good)
    np.testing.assert_array_equal(ds["image"], clean["image"])


def test_skipping_everything_is_an_error(tmp_path):
    with pytest.raises(lazyds.SourceError, match=r"No image .* can be used.*none of JPEG"):
        opened(write_tar(tmp_path / "t.tar", {"1.jpg": b"<html>"}), on_error="skip")


def test_max_side_shrinks_only_what_is_too_large(tmp_path):
    gradient = Image.radial_gradient("L").resize((200, 100)).convert("RGB")
    members = {"1.png": saved(gradient), **pictures(["2.png"]), "3.jpg": oriented(6, (80, 40))}
    path = write_tar(tmp_path / "t.tar", members)
    source = lazyds.Images(path, max_side=50, exif_orientation=True)
    files = files_of(lazyds.materialize(source, shard_bytes=500))
    assert files == files_of(lazyds.open(source))
    assert files[1] == members["2.png"]
    sizes = [decode_image(file, exif_orientation=True).size for file in files]
    assert sizes == [(50, 25), (12, 9), (25, 50)]
    np.testing.assert_allclose(pixels(files[0]), gradient.resize((50, 25)), atol=6)
    assert len(files_of(opened(path, max_side=50, quality=20))[2]) < len(files[2])
    assert (
        decode_image(files_of(opened(path, max_side=50, mode="RGBA"))[0], mode="RGBA").format
        == "PNG"
    )
