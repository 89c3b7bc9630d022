"""A TIFF gives its right pixels, or an error with the true cause."""

import io

import numpy as np
import pytest

import lazyds
from lazyds.imaging.decode import check_image, decode_image
from lazyds.imaging.masks import decode_mask
from tests.sources.images.making import write_folder, write_tar

tifffile = pytest.importorskip("tifffile")


def written(bands, dtype, planar, **options):
    """Values as (y, x, band), and their file."""
    values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (8, 10, bands), dtype)
    stored = values.transpose(2, 0, 1) if planar == "separate" else values
    tifffile.imwrite(stream := io.BytesIO(), stored, planarconfig=planar, **options)
    return values, stream.getvalue()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
class TestLayouts:
    @pytest.mark.parametrize("bands", [3, 4])
    def test_colours(self, bands, dtype, planar, compression):
        values, data = written(bands, dtype, planar, photometric="rgb", compression=compression)
        if (dtype, planar, compression) == ("u2", "separate", None):
            with pytest.raises(lazyds.SourceError, match=r"planar TIFF of 16 bits.*'array'"):
                decode_image(data)
        else:
            top_bits = values[..., :3] >> (8 if dtype == "u2" else 0)
            np.testing.assert_array_equal(decode_image(data), top_bits)

    @pytest.mark.parametrize("bands", [2, 3, 13])
    def test_bands_that_are_not_colours(self, bands, dtype, planar, compression):
        _, data = written(bands, dtype, planar, photometric="minisblack", compression=compression)
        for decode in (decode_image, check_image, decode_mask):
            with pytest.raises(lazyds.SourceError, match=rf"a\.tif: it is a TIFF of {bands} bands"):
                decode(data, name="a.tif")


def test_grey_with_alpha_is_a_picture():
    values, data = written(2, "u1", "contig", photometric="minisblack", extrasamples=["unassalpha"])
    np.testing.assert_array_equal(decode_image(data, mode="L"), values[..., 0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_tiffs_are_not_denied_to_be_tiffs():
    _, data = written(3, "u4", "contig", photometric="rgb")
    for content, cause in ((data, "bands: 3, bits: 32"), (data[:20], "damaged or cut short")):
        with pytest.raises(lazyds.SourceError, match=f"it is a TIFF .*{cause}"):
            decode_image(content)


@pytest.mark.parametrize(
    ("write", "options"), [(write_tar, {"size": 4}), (write_folder, {"max_side": 4})]
)
def test_a_cache_of_garbled_planes_is_retired(tmp_path, monkeypatch, write, options):
    planar, plain = (
        written(3, "u2", each, photometric="rgb")[1] for each in ("separate", "contig")
    )
    garbled, sound = (
        lazyds.Images(write(tmp_path / name, {"0.tif": plain, "1.tif": data}), **options)
        for name, data in (("garbled", planar), ("sound", plain))
    )
    with monkeypatch.context() as first_release:
        first_release.setattr("lazyds.imaging.decode.check_tiff", lambda stream: None)
        first_release.setattr("lazyds.sources.images.index.VERSION", 1)
        _, place = (lazyds.materialize(each).encoding["source"] for each in (garbled, sound))

    with pytest.raises(lazyds.SourceError, match=r"1\.tif.*planar"):
        lazyds.materialize(garbled)
    assert lazyds.materialize(sound).encoding["source"] == place
