import io
import os
import re
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lazyds
from lazyds.fetch.locate import natural_key
from lazyds.sources.archives import tar
from lazyds.sources.archives.sorting import sort_key
from tests.sources.images.making import (
    contents_of,
    files_of,
    labels_of,
    names_of,
    opened,
    picture,
    pictures,
    tar_bytes,
    write_tar,
)

THREE = pictures(["a/1.png", "a/2.png", "b/3.png"])


def scanned(data):
    return list(tar.members(io.BytesIO(data), 0, len(data), "t.tar"))


def headers_of(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return [member.offset for member in archive], archive.offset


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_and_foreign_names(tmp_path, format):
    members = pictures(["d" * 120 + "/cat/" + "x" * 90 + ".png", "kätzchen/猫.png", "z/\udce4.png"])
    ds = opened(write_tar(tmp_path / "t.tar", members, format=format))
    assert names_of(ds) == [*list(members)[:2], r"z/\xe4.png"]
    assert files_of(ds) == list(members.values())
    assert ds.attrs["class_to_index"] == {"cat": 0, "kätzchen": 1, "z": 2}


def test_real_tars_scan_as_in_tarfile(shared_data):
    for path in sorted((shared_data / "tars").iterdir()):
        with tarfile.open(path) as archive:
            expected = [
                (os.fsencode(member.name).removeprefix(b"./"), archive.extractfile(member).read())
                for member in archive
                if member.isfile() or member.islnk()
            ]
            archive.fileobj.seek(0)
            data = archive.fileobj.read()
        found = [(name, data[at : at + size]) for name, at, size in scanned(data) if at >= 0]
        assert found == expected, path.name


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_over_8_gigabytes(format):
    member = tarfile.TarInfo("big.bin")
    member.size = 9 << 30
    head, tail = member.tobuf(format), tar_bytes({"after.png": b"x"})

    class Holey(io.BytesIO):
        def seek(self, at):
            return super().seek(at if at < len(head) else at - member.size)

    found = tar.members(Holey(head + tail), 0, len(head + tail) + member.size, "t.tar")
    after = len(head) + member.size + 512
    assert list(found) == [(b"big.bin", len(head), member.size), (b"after.png", after, 1)]


def test_dot_slash_is_no_class(tmp_path):
    ds = opened(write_tar(tmp_path / "t.tar", pictures(["./b/1.png", "./a/./2.png", "/c/3.png"])))
    assert names_of(ds) == ["a/2.png", "b/1.png", "c/3.png"]
    assert labels_of(ds) == [0, 1, 2]
    assert "label" not in opened(write_tar(tmp_path / "flat.tar", pictures(["./1.png"])))


def test_hard_links_are_samples(tmp_path):
    def link(target):
        return {"type": tarfile.LNKTYPE, "linkname": target}

    long = ".store/" + "x" * 150
    members = {"./a/1.png": picture(1), long: picture(2), "b/1.png": link("./a/1.png")}
    members |= {"b/2.png": link(long), "c/1.png": picture(3), "c/2.png": link("c/1.png")}
    ds = opened(write_tar(tmp_path / "t.tar", members))
    assert files_of(ds) == [picture(seed) for seed in (1, 1, 2, 3, 3)]
    assert labels_of(ds) == [0, 1, 1, 2, 2]


def test_what_cannot_be_read_is_reported_at_each_opening(tmp_path):
    members = {**THREE, "a/4.png": {"type": tarfile.SYMTYPE, "linkname": "/data/4.png"}}
    members |= {"a/5.HEIC": b"x", "more.tar.gz": b"x", "README": b"x"}
    path = write_tar(tmp_path / "t.tar", members)
    for _ in range(2):
        with pytest.warns(lazyds.LazydsWarning) as warned:
            ds = opened(path)
        assert [re.search("such as '(.*?)'", str(w.message))[1] for w in warned] == [
            "a/4.png",
            "a/5.HEIC",
            "more.tar.gz",
        ]
        assert ds.attrs["left_out"] == {"link": 1, "format": 1, "archive": 1}
        assert contents_of(ds) == THREE


def test_hidden_members_are_ignored(tmp_path):
    junk = ["a/._1.png", "__MACOSX/a/1.png", "a/.ipynb_checkpoints/1.png", ".x.png", "._b.tar"]
    path = write_tar(tmp_path / "t.tar", {**dict.fromkeys(junk, b"junk"), **THREE})
    assert contents_of(opened(path)) == THREE


def test_names_are_never_written_to(tmp_path, cache_dir):
    names = ["../../up.png", f"{tmp_path}/absolute.png"]
    path = write_tar(tmp_path / "in" / "t.tgz", pictures(names), mode="w:gz")
    assert lazyds.materialize(lazyds.Images(path, size=4)).sizes["sample"] == 2
    assert not [
        *tmp_path.rglob("*.png"),
        *cache_dir.rglob("*.png"),
        *cache_dir.parent.glob("*.png"),
    ]


def test_every_cut_is_an_error():
    data = tar_bytes({**THREE, "c/" + "x" * 120 + ".png": b"last"})
    _, end = headers_of(data)
    for cut in range(512, end + 1024, 128):
        with pytest.raises(lazyds.SourceError, match=f"cut short at byte {cut}"):
            scanned(data[:cut])
    assert len(scanned(data[: end + 1024])) == 4


def test_any_changed_byte_of_a_header_is_an_error():
    data = tar_bytes(THREE)
    second = headers_of(data)[0][1]
    # The last two bytes of the checksum only end its digits.
    for at in [*range(154), *range(156, 512)]:
        spoilt = bytearray(data)
        spoilt[second + at] ^= 0x41
        with pytest.raises(lazyds.SourceError, match=f"header at byte {second} "):
            scanned(bytes(spoilt))


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_wiped_header_is_not_the_end(tmp_path, blocks):
    data = bytearray(tar_bytes(THREE))
    second = headers_of(bytes(data))[0][1]
    data[second : second + 512 * blocks] = bytes(512 * blocks)
    (tmp_path / "t.tar").write_bytes(data)
    with pytest.raises(lazyds.SourceError, match=f"end marker at byte {second}, but more data"):
        opened(tmp_path / "t.tar")


def test_the_blank_tail_of_an_unfinished_download(tmp_path):
    data = tar_bytes(THREE)
    third = headers_of(data)[0][2]
    (tmp_path / "t.tar").write_bytes(data[:third])
    os.truncate(tmp_path / "t.tar", 20 << 20)
    with pytest.raises(lazyds.SourceError, match=f"blank from byte {third}"):
        opened(tmp_path / "t.tar")


def test_a_damaged_child_is_named(tmp_path):
    path = write_tar(tmp_path / "t.tar", {"n01.tar": tar_bytes(THREE)[:2048]})
    with pytest.raises(lazyds.SourceError, match=r"t\.tar/n01\.tar is a damaged tar.* byte 2560"):
        opened(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html>" * 100, "not a tar archive.*DOCTYPE"),
        (b"PK\x03\x04" + bytes(600), "zip"),
        (b"\x89HDF\r\n" + bytes(600), "lazyds.HDF5"),
        (tar_bytes({}), "holds no images"),
        (tar_bytes({"notes.md": b"x"}), "holds no images.*notes.md.*suffixes="),
        (tar_bytes(THREE) * 2, "joined with `cat`"),
        (tar_bytes({"x" * 5000 + ".png": b"x"}), "limit is 4096"),
        (tar_bytes({"a.png": {"pax_headers": {"GNU.sparse.major": "1"}}}), "sparse"),
    ],
    ids=["empty", "html", "zip", "hdf5", "bare", "text", "cat", "name", "sparse"],
)
def test_bad_input(tmp_path, cache_dir, content, message):
    (tmp_path / "t.tar").write_bytes(content)
    with pytest.raises(lazyds.SourceError, match=message) as raised:
        lazyds.materialize(lazyds.Images(tmp_path / "t.tar"))
    assert "t.tar" in str(raised.value)
    assert not list(cache_dir.rglob("zarr.json"))


def test_a_missing_file(tmp_path):
    with pytest.raises(lazyds.MissingFileError, match=r"gone\.tar"):
        opened(tmp_path / "gone.tar")


def test_nesting_has_a_limit(tmp_path):
    members = pictures(["1.png"])
    for name in "abc":
        members = {f"{name}.tar": tar_bytes(members)}
    ds = opened(write_tar(tmp_path / "four.tar", members))
    assert contents_of(ds) == pictures(["c.tar/b.tar/a.tar/1.png"])
    assert ds.attrs["class_to_index"] == {"a": 0}
    with pytest.raises(lazyds.SourceError, match="5 tars deep, and the limit is 4"):
        opened(write_tar(tmp_path / "five.tar", {"d.tar": tar_bytes(members)}))


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_compressed_tars(tmp_path, compression):
    path = write_tar(tmp_path / f"t.tar.{compression}", THREE, mode=f"w:{compression}")
    assert contents_of(opened(path)) == THREE


@given(st.lists(st.text("aB/._ -0019٣²İß", max_size=8)))
def test_the_packed_key_sorts_naturally(names):
    assert sorted(names, key=sort_key) == sorted(names, key=natural_key)
