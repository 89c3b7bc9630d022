"""A mask's file gives the ids that were put in it."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from lazyds import LazydsError
from lazyds.imaging.masks import decode_mask, resample_mask, square_mask

IDS = np.random.default_rng(0).integers(0, 4, (6, 8), np.uint8)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def palette(ids):
    image = Image.fromarray(ids)
    image.putpalette([9, 0, 0, 128, 0, 0, 0, 128, 0, 192, 128, 128])
    return image


def png(ids, depth, colour_type=0):
    """A PNG of a depth that Pillow does not write."""
    bits = np.unpackbits(ids.astype(">u2")[..., None].view(np.uint8), axis=-1)[..., -depth:]
    rows = b"".join(b"\0" + np.packbits(row).tobytes() for row in bits)
    header = struct.pack(">IIBBBBB", ids.shape[1], len(ids), depth, colour_type, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


DEEP, WIDE = IDS.astype(np.uint16) * 333, IDS.astype(np.int32) * 70_000 - 1
FILES = {
    "palette": (saved(palette(IDS)), IDS),
    "transparent palette": (saved(palette(IDS), transparency=0), IDS),
    "palette GIF": (saved(palette(IDS), "GIF", optimize=False), IDS),
    "palette BMP": (saved(palette(IDS), "BMP"), IDS),
    "palette TIFF": (saved(palette(IDS), "TIFF"), IDS),
    "grey": (saved(Image.fromarray(IDS)), IDS),
    "grey with alpha": (saved(Image.fromarray(IDS).convert("LA")), IDS),
    "grey as RGB": (saved(Image.fromarray(IDS).convert("RGB")), IDS),
    "grey as RGBA": (saved(Image.fromarray(IDS).convert("RGBA")), IDS),
    "1 bit": (png(IDS % 2, 1), IDS % 2),
    "2 bits": (png(IDS, 2), IDS),
    "4 bits": (png(IDS, 4), IDS),
    "16 bits": (png(DEEP, 16), DEEP),
    "big-endian TIFF": (saved(Image.fromarray(DEEP.astype(">u2")), "TIFF"), DEEP),
    "32-bit TIFF": (saved(Image.fromarray(WIDE), "TIFF"), WIDE),
    "white is zero": (saved(Image.fromarray(255 - IDS), "TIFF", tiffinfo={262: 0}), IDS),
    "PBM": (b"P4 8 6\n" + np.packbits(IDS % 2).tobytes(), IDS % 2),
    "PGM up to 3": (b"P5\n# 7 classes\n8 6\n3\n" + IDS.tobytes(), IDS),
    "PGM up to 999": (b"P5 8 6 999\n" + DEEP.astype(">u2").tobytes(), DEEP),
}


@pytest.mark.parametrize("kind", FILES)
def test_the_stored_ids_are_kept(kind):
    file, ids = FILES[kind]
    for data in (file, np.frombuffer(file, np.uint8)):
        np.testing.assert_array_equal(decode_mask(data), ids, strict=True)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (saved(palette(IDS).convert("RGB")), "holds colours"),
        (png(np.dstack([DEEP] * 3), 16, colour_type=2), "channels of 16 bits"),
        (saved(Image.fromarray(IDS / np.float32(2)), "TIFF"), "floating"),
        (saved(palette(IDS))[:-30], "truncated"),
        (b"", "empty"),
    ],
    ids=["colours", "deep colour", "floats", "cut", "empty"],
)
def test_a_file_without_ids_is_named(file, cause):
    with pytest.raises(LazydsError, match=f"a/b.png.*{cause}"):
        decode_mask(file, name="a/b.png")


@pytest.mark.parametrize("box", [(0, 0, 40, 50), (3, 7, 13, 29), (2.25, 0.5, 30.5, 41.25)])
@pytest.mark.parametrize("size", [11, 63])
def test_resampling_takes_the_value_under_each_centre(box, size):
    top, left, height, width = box
    # The images' filter turns a ramp into the place of each pixel's centre.
    for ramp in np.mgrid[:60, :60]:
        image = Image.fromarray(ramp.astype(np.float32))
        region = (left + 5, top + 5, left + 5 + width, top + 5 + height)
        centres = image.resize((size, size), Image.Resampling.BILINEAR, region)
        taken = resample_mask(ramp, (top + 5, left + 5, height, width), size)
        assert np.abs(taken - np.asarray(centres)).max() <= 0.6


def test_the_square_is_the_central_one():
    ids = np.arange(5 * 8).reshape(5, 8)
    np.testing.assert_array_equal(square_mask(ids, 5), ids[:, 2:7])
    np.testing.assert_array_equal(square_mask(ids.T, 10), ids.T[2:7].repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_shapes_that_are_only_in_the_alpha_are_not_dropped(mode):
    painted = Image.new(mode, IDS.shape[::-1], "white")
    assert (decode_mask(saved(painted)) == 255).all()
    painted.putalpha(Image.fromarray(IDS * 85))
    with pytest.raises(LazydsError, match="only in its transparency"):
        decode_mask(saved(painted))


def test_a_tiff_may_have_previews_but_no_other_planes():
    def with_page(page):
        more = [Image.fromarray(page)]
        return saved(Image.fromarray(IDS), "TIFF", save_all=True, append_images=more)

    np.testing.assert_array_equal(decode_mask(with_page(IDS[::2, ::2])), IDS)
    with pytest.raises(LazydsError, match="several pages"):
        decode_mask(with_page(IDS + 1))


def test_a_tiff_keeps_the_sign_of_its_ids():
    def tiff(ids):
        pytest.importorskip("tifffile").imwrite(file := io.BytesIO(), ids)
        return file.getvalue()

    for ids in (IDS.astype("i1") - 1, IDS.astype("i2") - 1, IDS.astype("u4") << 29):
        np.testing.assert_array_equal(decode_mask(tiff(ids)), ids)
    with pytest.raises(LazydsError, match="do not fit"):
        decode_mask(tiff(IDS.astype("u4") << 30))
