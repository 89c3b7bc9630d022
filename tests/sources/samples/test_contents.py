"""What each kind of field gives, and what becomes of a bad file."""

import io
import sys

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from tests.making import where
from tests.sources.images.making import names_of, picture, saved, write_tar, write_zip
from tests.sources.samples.making import (
    FIELDS,
    MASK,
    members_in,
    npy,
    opened,
    palette_png,
    values_of,
    write_shard,
)

GRID = np.arange(24).reshape(2, 3, 4)


def tiff(values, **options):
    stream = io.BytesIO()
    pytest.importorskip("tifffile").imwrite(stream, values, **options)
    return stream.getvalue()


def source_of(folder, files, kind="array", **options):
    path = write_tar(folder / "a.tar", {f"{n}.bin": content for n, content in enumerate(files)})
    return lazyds.Samples(path, {"v": "*.bin"}, kinds=kind and {"v": kind}, **options)


def assert_arrays(source, expected):
    for ds in (lazyds.open(source), lazyds.materialize(source)):
        for found, values in zip(values_of(ds, "v"), expected, strict=True):
            np.testing.assert_array_equal(found, values, strict=True)


@pytest.mark.parametrize(
    "arrays",
    [
        [GRID.astype(">u2"), np.asfortranarray(GRID + 1).astype("<u2")],
        [GRID[:1].astype("f2"), GRID[:0].astype("f2"), GRID.astype("f2")],
        [np.array(True), np.array(False)],
        [np.array([1j]), np.array([2j, 3])],
        [GRID.astype("M8[s]")],
        [np.zeros((0, 4), "f4")] * 2,
    ],
    ids=["orders", "ragged", "scalars", "complex", "times", "all empty"],
)
def test_arrays_keep_their_values_and_dtype(tmp_path, arrays):
    native = [each.astype(each.dtype.newbyteorder("=")) for each in arrays]
    assert_arrays(source_of(tmp_path, map(npy, arrays)), native)


def test_arrays_of_words(tmp_path):
    words = [["a", "été"], ["longer"]]
    ds = lazyds.materialize(source_of(tmp_path, map(npy, words)))
    assert [each.tolist() for each in values_of(ds, "v")] == words


def test_an_empty_list_is_no_rows_of_the_others_form(tmp_path):
    boxes = np.ones((2, 4), "i4")
    assert_arrays(source_of(tmp_path, map(npy, [[], boxes, []])), [boxes[:0], boxes, boxes[:0]])


@pytest.mark.parametrize(
    ("first", "other"),
    [(GRID, GRID[..., :2]), (GRID, GRID / 2), (GRID, GRID[0]), (1, [1]), (1, []), (1, 1.5)],
)
def test_arrays_that_differ_otherwise_are_refused(tmp_path, first, other):
    with pytest.raises(lazyds.SourceError, match=r"0.bin in .* holds .* but 2.bin in .*'bytes'"):
        lazyds.open(source_of(tmp_path, map(npy, [first, first, other]), on_error="skip"))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("kind", ["array", "mask"])
def test_nothing_is_unpickled(tmp_path, kind):
    with pytest.raises(lazyds.SourceError, match=r"0\.bin.*pickle"):
        lazyds.materialize(source_of(tmp_path, [npy(np.array([[Trap()]]))], kind))


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((5, 6, 13), "u2", {"planarconfig": "contig", "byteorder": ">"}),
        ((3, 5, 6), "u2", {"planarconfig": "separate", "photometric": "rgb"}),
        ((20, 40), "f8", {"tile": (16, 16), "compression": "zlib"}),
        ((7, 5, 6), "i2", {"bigtiff": True, "compression": "lzw"}),
    ],
)
def test_tiffs_of_any_bands_and_depth(tmp_path, shape, dtype, options):
    pytest.importorskip("imagecodecs")
    arrays = np.random.default_rng(0).integers(0, 30000, (2, *shape)).astype(dtype)
    files = [tiff(each, **{"photometric": "minisblack", **options}) for each in arrays]
    assert_arrays(source_of(tmp_path, files), arrays)


def test_tiffs_that_are_not_whole_or_too_large(tmp_path, monkeypatch):
    whole = tiff(np.ones((40, 40), "u2"))
    stream = io.BytesIO()
    with pytest.importorskip("tifffile").TiffWriter(stream) as writer:
        writer.write(GRID[0]), writer.write(GRID[1])
    causes = {whole[:-9]: "cut short", whole[:8]: "cut short", stream.getvalue(): "several"}
    for content, cause in causes.items():
        with pytest.raises(lazyds.SourceError, match=rf"0\.bin.*{cause}"):
            lazyds.open(source_of(tmp_path, [content]))
    monkeypatch.setattr("lazyds.sources.samples.contents.MAX_TIFF_BYTES", 3000)
    with pytest.raises(lazyds.SourceError, match="3,200 bytes, and the limit is 3,000"):
        lazyds.open(source_of(tmp_path, [whole]))


def test_a_missing_extra_is_no_bad_file(tmp_path, monkeypatch):
    source = source_of(tmp_path, [saved(Image.new("L", (2, 2)), "TIFF")], on_error="skip")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(lazyds.SourceError, match=r"^Reading 0.bin .* takes tifffile.*'tiff' extra"):
        lazyds.open(source)


def test_masks_take_the_widest_dtype_among_them(tmp_path):
    ids = np.array([[0, 1], [15, 255]], "u1")
    files = [palette_png(ids), saved(Image.fromarray(ids * np.uint16(257))), npy(ids > 1)]
    expected = [each.astype("u2") for each in (ids, ids * np.uint16(257), ids > 1)]
    assert_arrays(source_of(tmp_path, files, "mask", size=2), expected)
    signed = ids.astype("i8") - 1
    source = source_of(tmp_path, [files[0], npy(signed)], "mask", size=2)
    assert_arrays(source, [ids.astype("i4"), signed.astype("i4")])


def test_numbers_text_and_bytes(tmp_path):
    numbers = lazyds.open(source_of(tmp_path, [b"7\r\n", b"\xef\xbb\xbf-1", b"3.0"], "int"))
    np.testing.assert_array_equal(numbers["v"], [7, -1, 3], strict=True)
    texts = lazyds.open(source_of(tmp_path, ["\ufeffété\n".encode(), b""], "text"))
    assert texts["v"].values.tolist() == ["été\n", ""]
    files = [b"\0\xff", b"", picture()]
    cached = lazyds.materialize(source_of(tmp_path, files, None))
    assert list(map(bytes, values_of(xr.open_zarr(where(cached)), "v"))) == files


BAD = {
    "image": ("4.jpg", picture(0, format="JPEG")[:-60], "truncated"),
    "empty image": ("4.jpg", b"", "empty"),
    "mask": ("4.seg.png", b"<html>", "none of"),
    "empty mask": ("4.seg.png", b"", "empty"),
    "coloured mask": ("4.seg.png", picture(), "colours"),
    "unequal size": ("4.seg.png", palette_png(np.ones((12, 9), "u1")), "9x12.*4.jpg.*12x9"),
    "cut array": ("4.npy", npy(np.ones((3, 4), "f4"))[:-1], "cut short"),
    "cut header": ("4.npy", npy(np.ones((3, 4), "f4"))[:40], "cut short"),
    "no array": ("4.boxes.npy", picture(), "neither"),
    "number": ("4.cls", b"cat", "'cat'"),
    "text": ("4.txt", "été".encode("latin-1"), "UTF-8"),
}


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(("name", "content", "cause"), BAD.values(), ids=BAD)
def test_a_bad_file_is_named_or_skipped(tmp_path, name, content, cause, size):
    path = write_tar(tmp_path / "a.tar", members_in([3, 4, 5]) | {name: content})
    with pytest.raises(lazyds.SourceError, match=rf"{name} in .*a\.tar.*{cause}.*skip"):
        lazyds.materialize(lazyds.Samples(path, FIELDS, kinds=MASK, size=size))
    with pytest.warns(lazyds.LazydsWarning, match=rf"Skipped 1 sample with a bad file.*{name}"):
        ds = opened(path, size=size, on_error="skip")
    assert (names_of(ds), ds.attrs["skipped"]) == (["3", "5"], ["4"])
    assert ds["label"].values.tolist() == [0, 2] and list(map(len, values_of(ds, "boxes"))) == [
        3,
        1,
    ]


def test_a_wrong_crc_is_named_or_skipped(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"1.bin": b"sound", "2.bin": b"flipped"})
    path.write_bytes(path.read_bytes().replace(b"flipped", b"flopped"))
    with pytest.raises(lazyds.SourceError, match=r"2\.bin.*CRC"):
        lazyds.materialize(lazyds.Samples(path, {"v": "*.bin"}))
    with pytest.warns(lazyds.LazydsWarning, match="CRC"):
        assert names_of(opened(path, {"v": "*.bin"}, on_error="skip")) == ["1"]


def test_skipping_every_sample_is_an_error(tmp_path):
    with pytest.raises(lazyds.SourceError, match=r"No sample in .* can be used.*'cat'"):
        lazyds.open(source_of(tmp_path, [b"cat"], "int", on_error="skip"))


@pytest.mark.parametrize("size", [None, 4])
def test_masks_read_as_images_get_a_warning_on_a_hit_too(tmp_path, size):
    path, fields = write_shard(tmp_path), {"image": "*.jpg", "mask": "*.seg.png"}
    for _ in range(2):
        with pytest.warns(lazyds.LazydsWarning, match="kinds={'mask': 'mask'}"):
            lazyds.materialize(lazyds.Samples(path, fields, size=size))
    opened(path, fields, kinds={"mask": "image"}, size=size)


def test_size_does_not_part_masks_from_arrays(tmp_path):
    with pytest.raises(lazyds.SourceError, match="no field holds images"):
        opened(write_shard(tmp_path), {"bands": "*.boxes.npy", "mask": "*.seg.png"}, size=4)


def test_a_field_may_not_be_named_as_a_dimension(tmp_path):
    with pytest.raises(lazyds.SourceError, match="'x' has the name of a dimension"):
        opened(write_shard(tmp_path), {"x": "*.jpg"}, size=4)
