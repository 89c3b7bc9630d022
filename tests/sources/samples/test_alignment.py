"""Masks and arrays lie over their images, or the user is told."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import lazyds
from tests.sources.images.making import picture, saved, write_tar
from tests.sources.samples.making import MASK, npy, palette_png

PAIR = {"image": "*.jpg", "mask": "*.png"}


def tagged(folder, orientation, width, *, is_upright=True, plain=0):
    """A photograph with an EXIF tag, which is 60 times as bright as its mask's ids."""
    blocks = np.random.default_rng(0).integers(0, 4, (4, width // 8), np.uint8)
    ids = blocks.repeat(8, 0).repeat(8, 1)
    files = {}
    for n in range(plain + 1):
        (photo := Image.fromarray(60 * ids)).getexif()[274] = (
            orientation if n == min(plain, 1) else 1
        )
        drawn_on = ImageOps.exif_transpose(photo) if is_upright else photo
        files[f"{n}.jpg"] = saved(photo, "JPEG", exif=photo.getexif())
        files[f"{n}.png"] = palette_png(np.asarray(drawn_on) // 60)
    return write_tar(folder / "a.tar", files)


def assert_aligned(item):
    np.testing.assert_array_equal(np.rint(np.asarray(item["image"])[0] / 60), item["mask"])


@pytest.mark.parametrize(("orientation", "width"), [(3, 48), (6, 32), (6, 48), (2, 48)])
class TestTaggedPhotographs:
    @pytest.mark.parametrize("on_error", ["raise", "skip"])
    @pytest.mark.parametrize("size", [None, 32])
    def test_the_user_is_asked(self, tmp_path, orientation, width, on_error, size):
        path = tagged(tmp_path, orientation, width)
        with pytest.raises(lazyds.SourceError, match=r"0\.jpg.*exif_orientation=True"):
            lazyds.open(lazyds.Samples(path, PAIR, kinds=MASK, on_error=on_error, size=size))

    def test_a_per_file_build_asks_too(self, tmp_path, orientation, width):
        source = lazyds.Samples(tagged(tmp_path, orientation, width), PAIR, kinds=MASK, size=32)
        with pytest.raises(lazyds.SourceError, match="exif_orientation=True"):
            lazyds.materialize(source, per_file=True)

    @pytest.mark.parametrize("upright", [False, True])
    def test_either_answer_fits(self, tmp_path, orientation, width, upright):
        path = tagged(tmp_path, orientation, width, is_upright=upright)
        options = {"kinds": MASK, "exif_orientation": upright}
        assert_aligned(
            lazyds.sample(lazyds.open(lazyds.Samples(path, PAIR, size=32, **options)), 0)
        )
        pytest.importorskip("torch")
        from lazyds.torch import MapDataset

        assert_aligned(MapDataset(lazyds.materialize(lazyds.Samples(path, PAIR, **options)))[0])


def test_a_mask_that_fits_only_the_stored_pixels_needs_no_option(tmp_path):
    path = tagged(tmp_path, 6, 48, is_upright=False)
    assert_aligned(lazyds.sample(lazyds.open(lazyds.Samples(path, PAIR, kinds=MASK, size=32)), 0))
    with pytest.raises(lazyds.SourceError, match="With exif_orientation=False they would"):
        lazyds.materialize(lazyds.Samples(path, PAIR, kinds=MASK, exif_orientation=True))


def test_a_build_finds_the_one_tagged_photograph(tmp_path):
    ds = lazyds.open(lazyds.Samples(tagged(tmp_path, 3, 32, plain=99), PAIR, kinds=MASK))
    with pytest.raises(lazyds.SourceError, match=r"of 1\.jpg.*exif_orientation=True"):
        lazyds.materialize(ds)


def beside_images(folder, shape, **options):
    values = np.random.default_rng(0).random(shape, "f4")
    files = {"0.jpg": picture(0, (32, 24), "JPEG"), "0.npy": npy(values)}
    path = write_tar(folder / "a.tar", files)
    return lazyds.Samples(path, {"image": "*.jpg", "v": "*.npy"}, **options), values


@pytest.mark.parametrize("shape", [(24, 32), (24, 32, 13), (2, 24, 32), (12, 16)])
def test_size_warns_of_the_arrays_that_it_leaves_behind(tmp_path, shape):
    source, _ = beside_images(tmp_path, shape, size=16)
    for _ in ("a build", "a hit"):
        with pytest.warns(lazyds.LazydsWarning, match=r"no longer correspond.*masks=\['v'\]"):
            lazyds.materialize(source)


@pytest.mark.parametrize("shape", [(3, 4), (77, 64), (24,)])
def test_other_arrays_get_no_warning(tmp_path, shape):
    assert not lazyds.materialize(beside_images(tmp_path, shape, size=16)[0])["v"].attrs


@pytest.mark.parametrize(("shape", "x"), [((24, 32), 1), ((24, 32, 13), 1), ((2, 24, 32), 2)])
def test_augment_moves_an_array_or_warns(tmp_path, shape, x):
    pytest.importorskip("torch")
    from lazyds.torch import Flip, MapDataset

    source, values = beside_images(tmp_path, shape)
    ds = lazyds.materialize(source)
    with pytest.warns(lazyds.LazydsWarning, match=r"masks=\['v'\]"):
        MapDataset(ds, augment=[Flip(1)])
    moved = MapDataset(ds, augment=[Flip(1)], masks=["v"])[0]["v"]
    np.testing.assert_array_equal(moved, np.flip(values, x))


def test_a_depth_png_is_not_cut_to_eight_bits_in_silence(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"0.png": saved(Image.new("I;16", (4, 4), 999))})
    with pytest.warns(lazyds.LazydsWarning, match="depth map"):
        lazyds.open(lazyds.Samples(path, {"depth": "*.png"}))


def bands_and_mask(folder, bands, axis, mask_file=palette_png, step=1):
    ids = np.random.default_rng(0).integers(0, 9, (32, 40), np.uint8)
    values = np.stack([ids + np.uint16(100 * band) for band in range(bands)], axis)
    files = {"0.npy": npy(values), "0.seg": mask_file(ids[::step, ::step])}
    fields = {"bands": "*.npy", "mask": "*.seg"}
    return lazyds.open(lazyds.Samples(write_tar(folder / "a.tar", files), fields, kinds=MASK))


@pytest.mark.parametrize(
    ("bands", "axis", "mask_file"),
    [(13, -1, palette_png), (13, 0, palette_png), (50, -1, palette_png), (50, -1, npy)],
)
def test_bands_without_an_image_move_with_their_mask(tmp_path, bands, axis, mask_file):
    adapters = pytest.importorskip("lazyds.torch")
    ds = bands_and_mask(tmp_path, bands, axis, mask_file)
    steps = [adapters.RandomResizedCrop(16), adapters.Flip(1)]
    with pytest.raises(lazyds.DatasetError, match=r"name them in masks=.*augment=\{"):
        adapters.MapDataset(ds, augment=steps)
    item = adapters.MapDataset(ds, augment={"bands": steps, "mask": steps}, masks=["bands"])[0]
    expected = [item["mask"].numpy() + np.uint16(100 * band) for band in range(bands)]
    np.testing.assert_array_equal(item["bands"].numpy(), np.stack(expected, axis), strict=True)


def test_bands_and_a_mask_of_unequal_size_do_not_move_together(tmp_path):
    adapters = pytest.importorskip("lazyds.torch")
    ds, steps = bands_and_mask(tmp_path, 13, -1, step=2), [adapters.PadCrop(16)]
    with pytest.raises(lazyds.DatasetError, match=r"'mask' is 20x16.*'bands' is 40x32"):
        adapters.MapDataset(ds, augment={"bands": steps, "mask": steps}, masks=["bands"])[0]
