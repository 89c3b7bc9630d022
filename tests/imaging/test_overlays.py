"""Masks in `show`."""

import io

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from lazyds import DatasetError
from tests.imaging.making import blocks, files_dataset, mask_file, painted

pytest.importorskip("matplotlib")
IDS = np.stack([blocks(32, 48, seed) for seed in range(4)])
YX = ("sample", "y", "x")


def photo(ids):
    Image.fromarray(painted(ids)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def files(masks=IDS):
    return files_dataset(image=[*map(photo, IDS)], mask=[*map(mask_file, masks)])


def arrays(pixels, **masks):
    return xr.Dataset({"image": ((*YX, "channel"), pixels), **masks})


def overlaid(figure):
    """The ids in each cell, read back from the colours of its layer by the figure's keys."""
    keys = {
        key.get_title().get_text(): {
            tuple(np.rint(255 * np.array(patch.get_facecolor()[:3]))): int(text.get_text())
            for patch, text in zip(key.legend_handles, key.get_texts(), strict=True)
        }
        for key in figure.legends
    }
    drawn, found = figure.axes[0].images, []
    for at, (image, layer) in enumerate(zip(drawn[::2], drawn[1::2], strict=True)):
        assert image.get_extent() == layer.get_extent()
        rgba, key = layer.get_array(), list(keys.values())[at % len(keys)]
        ids = np.zeros(rgba.shape[:2], int)
        for colour, number in key.items():
            ids[(rgba[..., :3] == colour).all(2) & (rgba[..., 3] > 0)] = number
        found.append(ids)
    return np.stack(found)


def test_a_mask_is_drawn_over_its_image_or_alone():
    ds = files()
    figure = lazyds.show(ds, [2, 0])
    np.testing.assert_array_equal(overlaid(figure), IDS[[2, 0]])
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), painted(IDS[2]))
    for alone in (lazyds.show(ds, [1], key="mask"), lazyds.show(ds.drop_vars("image"), [1])):
        np.testing.assert_array_equal(overlaid(alone), IDS[[1]])
    plain = lazyds.show(ds, [2, 0], masks=[])
    assert len(plain.axes[0].images) == 2 and not plain.legends


@pytest.mark.parametrize("pixels", [painted(IDS), painted(IDS) / 255], ids=["uint8", "float"])
def test_named_masks_each_get_a_copy_of_the_image(pixels):
    hot = ("sample", "class", "y", "x"), np.stack([IDS == 1, IDS == 2], 1)
    ds = arrays(pixels, seg=(YX, IDS), hot=hot)
    figure = lazyds.show(ds, [3], masks=["seg", "hot"])
    np.testing.assert_array_equal(overlaid(figure), [IDS[3], IDS[3] % 255])
    assert {"#3 seg", "#3 hot"} <= {text.get_text() for text in figure.axes[0].texts}


@pytest.mark.parametrize("form", ["files", "arrays"])
def test_each_frame_of_a_window_gets_its_mask(form):
    ds = files() if form == "files" else arrays(painted(IDS), mask=(YX, IDS))
    view = lazyds.windows(ds, {"sample": 2})
    for key in (None, "mask"):
        figure = lazyds.show(view, [2, 0], key=key, masks=["mask"])
        np.testing.assert_array_equal(overlaid(figure), IDS[[2, 3, 0, 1]])
    with pytest.raises(DatasetError, match="'mask' has 2 steps and 'image' has 1"):
        lazyds.show(lazyds.windows(ds, {"sample": {"mask": 2}}), [0], masks=["mask"])


def test_a_mask_of_another_size_is_not_stretched_to_fit():
    with pytest.raises(DatasetError, match=r"In 1\.x \(sample 1\), the mask 'mask' is 48x16"):
        lazyds.show(files([IDS[0], IDS[1, :16], *IDS[2:]]))


def test_a_masks_name_stays_text():
    ds = arrays(painted(IDS), **{r"$\nope$": (YX, IDS)})
    figure = lazyds.show(ds, [0], masks=[r"$\nope$"])
    figure.savefig(io.BytesIO(), format="png")
    assert figure.legends[0].get_title().get_text() == r"$\nope$"


@pytest.mark.parametrize(
    ("dims", "shape"),
    [("abc", (32, 48, 13)), ("abc", (13, 32, 48)), ("yxc", (32, 48, 17)), ("ycx", (32, 2, 48))],
)
def test_each_band_is_a_panel_under_the_mask(dims, shape):
    bands = ("sample", *dims), np.zeros((1, *shape), "u2")
    figure = lazyds.show(
        xr.Dataset({"bands": bands, "seg": (("sample", "i", "j"), IDS[:1])}), masks=["seg"]
    )
    np.testing.assert_array_equal(overlaid(figure), [IDS[0]] * min(shape))
