"""Zips, as the usual writers make them and as they get damaged."""

import io
import shutil
import struct
import subprocess
import zipfile
import zlib
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_STORED

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from lazyds.storage.local import LocalFile
from tests.sources.images.making import (
    caches_in,
    contents_of,
    labels_of,
    names_of,
    opened,
    picture,
    pictures,
    write_folder,
    write_tar,
    write_zip,
    zip_bytes,
)

FILES = pictures(["cat/1.png", "cat/10.png", "cat/2.png", "犬/ポチ.png", "Bär/кот.png"])
METHODS = pytest.mark.parametrize("method", [ZIP_STORED, ZIP_DEFLATED], ids=["stored", "deflated"])


class Pipe(io.BytesIO):
    """Makes zipfile put each member's sizes after its data."""

    def seek(self, *_):
        raise OSError


def entry_of(data, name):
    """Where a member's entry in the directory starts."""
    return data.rindex(name.encode()) - 46


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


@METHODS
def test_a_zip_gives_what_a_tar_gives(tmp_path, method):
    members = {**FILES, "cat/1.txt": "süß".encode(), "__MACOSX/cat/._1.png": b"x", "a.md": b""}
    zipped = write_zip(tmp_path / "a.zip", {"cat/": b"", **members}, method)
    with pytest.warns(lazyds.LazydsWarning, match="'txt' is empty"):
        pairs = [
            (read(lazyds.Images(zipped, size=size)), opened(tar, size=size))
            for tar in [write_tar(tmp_path / "a.tar", members)]
            for read, size in [(lazyds.open, None), (lazyds.open, 4), (lazyds.materialize, None)]
        ]
    for found, expected in pairs:
        xr.testing.assert_equal(found.reset_coords(drop=True), expected.reset_coords(drop=True))
    whole = pairs[0][0]["image"]
    assert whole[5:900].values.tobytes() == whole.values[5:900].tobytes()


@METHODS
@pytest.mark.parametrize("writer", ["stream", "zip64", "zip64 stream", "comment", "reversed"])
def test_writers(tmp_path, monkeypatch, method, writer):
    stream = Pipe() if "stream" in writer else io.BytesIO()
    if "zip64" in writer:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, content in FILES.items():
            with archive.open(name, "w", force_zip64="zip64" in writer) as member:
                member.write(content)
        if writer == "comment":
            archive.comment = b"PK\x05\x06" + bytes(40)
        if writer == "reversed":
            archive.infolist().reverse()
    assert (b"PK\x06\x06" in stream.getvalue()) == ("zip64" in writer)
    (tmp_path / "a.zip").write_bytes(stream.getvalue())
    assert contents_of(lazyds.open(tmp_path / "a.zip")) == FILES


@pytest.mark.skipif(not shutil.which("zip"), reason="needs Info-ZIP")
@pytest.mark.parametrize("flags", ["-ry0", "-ry9", "-ry -fz"])
def test_info_zip(tmp_path, flags):
    folder = write_folder(tmp_path / "set", FILES)
    (folder / "cat/link.png").symlink_to("1.png")
    subprocess.run(["zip", "-q", *flags.split(), "../a.zip", "."], cwd=folder, check=True)
    with pytest.warns(lazyds.LazydsWarning, match="link.png"):
        assert contents_of(opened(tmp_path / "a.zip")) == FILES


@pytest.mark.filterwarnings("error")
def test_names_without_the_utf8_flag(tmp_path):
    def named(raw, extra=b""):
        info = zipfile.ZipInfo("?" * len(raw))
        info.extra = extra
        data = zip_bytes({info: picture()}).replace(b"?" * len(raw), raw)
        (path := tmp_path / f"{zlib.crc32(data)}.zip").write_bytes(data)
        return names_of(opened(path))

    assert named("犬/a.png".encode()) == ["犬/a.png"]
    assert named(b"set\\cat\\a.png") == ["set/cat/a.png"]
    raw, clear = "犬/a.png".encode("cp932"), "犬/a.png".encode()
    field = struct.pack("<HHBI", 0x7075, 5 + len(clear), 1, zlib.crc32(raw)) + clear
    assert named(raw, field) == ["犬/a.png"]
    with pytest.warns(lazyds.LazydsWarning, match="code page"):
        assert named("Bär/a.png".encode("cp437")) == ["Bär/a.png"]


def test_several_zips_and_a_mixture(tmp_path):
    files = pictures(["0.png", "1.png", "2.png"])
    for (name, content), stem in zip(files.items(), ["cat", "dog", "owl"], strict=True):
        write_zip(tmp_path / f"set/{stem}.zip", {name: content})
    ds = lazyds.open(tmp_path / "set")
    assert names_of(ds) == ["cat.zip/0.png", "dog.zip/1.png", "owl.zip/2.png"]
    assert ds.attrs["class_to_index"] == {"cat": 0, "dog": 1, "owl": 2}
    tars = [write_tar(tmp_path / f"set/{n}.tar", {f"{n}.png": picture(n)}) for n in (7, 8)]
    mixed = opened([tars[0], tmp_path / "set/dog.zip", tars[1]], labelling=None)
    assert list(contents_of(mixed).values()) == [files["1.png"], picture(7), picture(8)]


def test_a_zip_beside_images_stays_left_out(tmp_path):
    write_zip(write_folder(tmp_path / "set", pictures(["a.png"])) / "old.zip", FILES)
    with pytest.warns(lazyds.LazydsWarning, match="old.zip"):
        assert names_of(lazyds.open(tmp_path / "set")) == ["a.png"]


def test_a_zip_of_arrays_is_still_numpy(tmp_path):
    with (tmp_path / "a.zip").open("wb") as file:
        np.savez(file, x=np.arange(3))
    assert lazyds.open(tmp_path / "a.zip")["x"].values.tolist() == [0, 1, 2]


def test_a_read_asks_once_and_for_data_alone(tmp_path, monkeypatch):
    ds, asked = opened(write_zip(tmp_path / "a.zip", FILES)), []
    read_into = LocalFile.read_into

    def counting(file, ranges):
        asked.append(ranges := list(ranges))
        read_into(file, ranges)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    total = len(ds["image"].values)
    assert [sum(len(room) for _, room in ranges) for ranges in asked] == [total]


def test_every_cut_is_refused(tmp_path):
    data = zip_bytes(FILES)
    for size in [4, 30, 500, data.index(b"PK\x01\x02") + 50, len(data) - 22, len(data) - 1]:
        (path := tmp_path / f"{size}.zip").write_bytes(data[:size])
        for source in (path, lazyds.Images(path)):
            with pytest.raises(lazyds.SourceError, match=rf"{size}\.zip is a damaged zip.*cut"):
                lazyds.open(source)


def spoilt(how):
    """A zip in which cat/2.png alone is bad."""
    method = {"bzip2": ZIP_BZIP2, "bit": ZIP_STORED}.get(how, ZIP_DEFLATED)
    info = zipfile.ZipInfo("cat/2.png")
    info.compress_type = method
    data = zip_bytes({info if name == "cat/2.png" else name: FILES[name] for name in FILES})
    entry, start = entry_of(data, "cat/2.png"), data.index(b"cat/2.png") + 9
    return {
        "bzip2": data,
        "bit": patched(data, start + 200, bytes([data[start + 200] ^ 1])),
        "stream": patched(data, start, b"\xff\xff"),
        "crc": patched(data, entry + 16, b"1234"),
        "encrypted": patched(data, entry + 8, b"\x01"),
        "huge": patched(data, entry + 24, struct.pack("<I", 3 * 10**9)),
        "understated": patched(data, entry + 24, struct.pack("<I", 10)),
    }[how]


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("bit", "CRC"),
        ("crc", "CRC"),
        ("stream", "damaged"),
        ("understated", "size"),
        ("bzip2", "bzip2"),
        ("encrypted", "encrypted"),
        ("huge", "limit.*LAZYDS_MAX_UNPACKED_BYTES"),
    ],
)
def test_a_bad_member_is_named_or_skipped(tmp_path, cache_dir, how, cause):
    (path := tmp_path / "a.zip").write_bytes(spoilt(how))
    with pytest.raises(lazyds.SourceError, match=rf"cat/2\.png in .*a\.zip .*{cause}"):
        lazyds.materialize(path)
    assert not caches_in(cache_dir)
    with pytest.warns(lazyds.LazydsWarning, match=r"cat/2\.png"):
        ds = opened(path, on_error="skip")
    assert ds.attrs["skipped"] == ["cat/2.png"]
    assert contents_of(ds) == {name: FILES[name] for name in FILES if name != "cat/2.png"}


@pytest.mark.parametrize("kind", ["cls", "txt"])
def test_a_bad_sidecar_follows_on_error(tmp_path, kind):
    members = pictures(["a.png", "b.png"]) | {f"a.{kind}": b"12345", f"b.{kind}": b"67890"}
    (path := tmp_path / "a.zip").write_bytes(zip_bytes(members).replace(b"12345", b"12346"))
    with pytest.raises(lazyds.SourceError, match=rf"a\.{kind} in .*CRC"):
        lazyds.materialize(path)
    with pytest.warns(lazyds.LazydsWarning, match=r"Skipped.*a\.png"):
        assert names_of(opened(path, on_error="skip")) == ["b.png"]


def test_a_part_of_a_member_is_checked_too(tmp_path):
    (tmp_path / "a.zip").write_bytes(spoilt("bit"))
    ds = opened(tmp_path / "a.zip")
    start = int(ds["image_byte_start"][names_of(ds).index("cat/2.png")])
    with pytest.raises(lazyds.SourceError, match="CRC"):
        lazyds.open(tmp_path / "a.zip", chunks=None)["image"][start : start + 8].load()


def test_the_limit_can_be_set(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYDS_MAX_UNPACKED_BYTES", "100")
    with pytest.raises(lazyds.SourceError, match="limit for one member is 100"):
        opened(write_zip(tmp_path / "a.zip", FILES, ZIP_DEFLATED))
    assert contents_of(opened(write_zip(tmp_path / "b.zip", FILES))) == FILES


def test_members_that_share_their_bytes_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.png", picture())
        archive.infolist().extend(archive.infolist() * 5)
    with pytest.raises(lazyds.SourceError, match=r"a\.png overlaps"):
        opened(tmp_path / "a.zip")


@pytest.mark.slow
def test_no_damage_to_the_directory_gives_a_raw_error_or_wrong_bytes(tmp_path):
    files = pictures(["a.png", "b.png"])
    data = zip_bytes(files, ZIP_DEFLATED)
    for at in range(entry_of(data, "b.png"), len(data), 2):
        (path := tmp_path / f"{at}.zip").write_bytes(patched(data, at, b"\xff\xff"))
        try:
            found = contents_of(lazyds.open(lazyds.Images(path), chunks=None))
        except lazyds.SourceError:
            continue
        except lazyds.LazydsWarning:
            continue
        assert set(found.values()) <= set(files.values())


def test_published_zips(shared_data):
    path = shared_data / "zips/loveda_train.zip"
    ds = opened(path, labelling=None)
    with zipfile.ZipFile(path) as archive:
        expected = {name: archive.read(name) for name in archive.namelist() if name[-1] != "/"}
    assert contents_of(ds) == expected
    first = Image.open(io.BytesIO(expected[names_of(ds)[0]])).convert("RGB")
    assert opened(path, labelling=None, size=1)["image"].values[0, 0, 0, 0] == np.mean(first)

    path = shared_data / "zips/eurosat_13_bands.zip"
    ds = lazyds.open(path)
    assert ds.attrs["class_to_index"] == {"AnnualCrop": 0, "Forest": 1}
    assert labels_of(ds) == [0, 1]
    with zipfile.ZipFile(path) as archive:
        assert contents_of(ds) == {name: archive.read(name) for name in names_of(ds)}
