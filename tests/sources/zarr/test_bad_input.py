"""Each error names the array, the cause and the remedy, and leaves no cache."""

import json
import pickle
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import lazyds
from tests.making import flip_byte
from tests.sources.zarr.making import counting, zipped


@pytest.fixture
def refused(cache_dir):
    def check(source, message):
        with pytest.raises(lazyds.LazydsError, match=message):
            lazyds.materialize(source)
        assert not list(cache_dir.rglob("zarr.json"))

    return check


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("length", [0, 5, -5])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"compressors": codecs.BloscCodec()},
        {"compressors": codecs.GzipCodec()},
        {"compressors": {"name": "numcodecs.bz2", "configuration": {}}},
        {"shards": (4, 3)},
    ],
)
@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
def test_a_chunk_that_is_cut_short(tmp_path, refused, options, length):
    counting(tmp_path / "a", **options)
    chunk = tmp_path / "a/x/c/1/0"
    chunk.write_bytes(chunk.read_bytes()[:length])
    refused(tmp_path / "a", r"x/c/1/0 of 'x' in .* does not decode.*write it again")


def test_a_chunk_that_fails_its_checksum_or_is_another_arrays(tmp_path, refused):
    counting(tmp_path / "a", compressors=codecs.Crc32cCodec())
    flip_byte(tmp_path / "a/x/c/1/0", 3)
    refused(tmp_path / "a", "fails its checksum")
    counting(tmp_path / "a"), counting(tmp_path / "b", chunk=1)
    shutil.copy(tmp_path / "b/x/c/1/0", tmp_path / "a/x/c/1/0")
    refused(tmp_path / "a", "holds 12 bytes, and not 24")


@pytest.mark.parametrize("codec", [codecs.ZstdCodec(), codecs.BloscCodec()])
@pytest.mark.parametrize("width", [100, 20_000, 600_000])
def test_a_chunk_that_would_fill_only_some_of_its_rows(tmp_path, refused, codec, width):
    for name, chunk in (("a", 2), ("b", 1)):
        array = counting(tmp_path / name, 4, chunk, width=width, compressors=codec)["x"]
    np.testing.assert_array_equal(lazyds.open(tmp_path / "a").x, array[...])
    shutil.copy(tmp_path / "b/x/c/1/0", tmp_path / "a/x/c/1/0")
    refused(tmp_path / "a", f"holds {4 * width} bytes, and not {8 * width}")


@pytest.mark.parametrize("version", [2, 3])
def test_a_missing_codec(tmp_path, refused, version):
    group = zarr.create_group(tmp_path / "a", zarr_format=version)
    for name in "xy":
        group.create_array(name, data=np.arange(4))
    if version == 2:
        edit(tmp_path / "a/x/.zarray", compressor={"id": "squeeze"})
    else:
        edit(tmp_path / "a/x/zarr.json", codecs=[{"name": "bytes"}, {"name": "squeeze"}])
    for keys in (None, ["x"]):
        refused(lazyds.Zarr(tmp_path / "a", keys=keys), r"'x' in .*squeeze.*Install.*keys=")
    assert lazyds.open(lazyds.Zarr(tmp_path / "a", keys=["y"])).y.values.tolist() == [0, 1, 2, 3]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "|O", "filters": [{"id": "pickle"}]}, "never unpickles"),
        ({"compressor": {"id": "pickle"}}, "never unpickles"),
        ({"dtype": "|O", "filters": [numcodecs.JSON().get_config()]}, "Python objects"),
    ],
)
def test_an_object_array(tmp_path, refused, changes, message):
    zarr.create_array(tmp_path / "a", data=np.arange(4), compressors=None, zarr_format=2)
    edit(tmp_path / "a/.zarray", **changes)
    (tmp_path / "a/0").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    refused(tmp_path / "a", rf"'data' in .*{message}")
    assert not (tmp_path / "sprung").exists()


def test_options_that_do_not_fit(tmp_path, refused):
    counting(path := tmp_path / "a")
    refused(lazyds.Zarr(path, sample_dim="day"), r"dimension 'day'.*\['k', 'time'\]")
    refused(lazyds.Zarr(path, dims={"x": ("sample",)}), r"'x' in .*one for each axis")
    refused(lazyds.Zarr(path, keys=["y"]), r"no array 'y'.*\['x'\]")
    refused(lazyds.Zarr(tmp_path), "no Zarr store")
    counting(tmp_path / "b")
    refused(tmp_path / "[ab]*", "2 stores.*lazyds.concat")
    with pytest.raises(lazyds.SourceError, match="version"):
        lazyds.Zarr(path, version=1.5)


def test_damaged_metadata(tmp_path, refused):
    counting(tmp_path / "a")
    edit(tmp_path / "a/x/zarr.json", shape=[-1, "k"])
    refused(tmp_path / "a", r"'x' in .*metadata")
    (tmp_path / "a/x/zarr.json").write_text("{")
    refused(tmp_path / "a", r"x/zarr.json is damaged: it is not JSON")


def test_what_has_gone_is_not_the_fill_value(tmp_path, refused):
    counting(tmp_path / "a")
    ds = lazyds.open(tmp_path / "a")
    (tmp_path / "a/x/c/1/0").unlink()
    (tmp_path / "a/x/c/1/0").symlink_to("not-fetched")
    refused(tmp_path / "a", "link to a file that does not exist")
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(lazyds.MissingFileError, match=r"'x' in .* has gone"):
        ds.compute()


def test_a_damaged_zip(tmp_path, refused):
    counting(tmp_path / "a", compressors=None)
    path = zipped(tmp_path / "a", tmp_path / "a.zip")
    flip_byte(path, path.read_bytes().index(np.full(3, 5, "f4").tobytes()))
    refused(path, "x/c/2/0 fails its CRC")
    path.write_bytes(path.read_bytes()[:-30])
    refused(lazyds.Zarr(path), "cannot be read as a zip")
