"""What is read when, what is kept, and what makes it stale."""

import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest

import lazyds
from lazyds.digests import digest_json
from lazyds.fetch.workspace import Workspace
from lazyds.sources.archives import inputs, members, tar
from lazyds.sources.images import columns, survey
from lazyds.storage import local
from lazyds.storage.ranges import fill_ranges
from tests.sources.images.making import (
    contents_of,
    files_of,
    opened,
    picture,
    pictures,
    tar_bytes,
    write_folder,
    write_tar,
)

SMALL = pictures(["a/1.png", "a/2.png", "b/3.png"])


@pytest.fixture
def count(monkeypatch):
    def count(module, name):
        calls, real = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or real(*a, **k))
        return calls

    return count


@pytest.fixture
def reads(monkeypatch):
    """Each range of bytes that is read from an archive or a loose file."""
    found = []

    def counting(handle, ranges, label):
        fill_ranges(handle, (found.append(each[0]) or each for each in ranges), label)

    for module in (local, members):
        monkeypatch.setattr(module, "fill_ranges", counting)
    return found


def identity(source):
    found = source.identify(Workspace())
    return digest_json([[file.checksum for file in found.files], found.options])


def edit_in_place(path):
    """Change a file's first pixel data, and leave its size and its mtime."""
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data.replace(picture(0), picture(9)))
    assert path.stat().st_size == status.st_size
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_second_opening_walks_no_headers_and_checks_no_image(tmp_path, cache_dir, count):
    path = write_tar(tmp_path / "t.tar", SMALL)
    scans, checks = count(tar, "members"), count(survey, "check_image")
    for _ in range(2):
        assert contents_of(opened(path, on_error="skip")) == SMALL
        assert (len(scans), len(checks)) == (1, 3)
    opened(path, size=8, class_map=["b", "a"])
    assert len(scans) == 1
    assert os.listdir(tmp_path) == ["t.tar"]
    for array in cache_dir.rglob("*.npy"):
        assert np.load(array, allow_pickle=False).dtype.kind in "iu"
    assert not (cache_dir / "stages" / "digest").exists()


@pytest.mark.parametrize("write", [write_tar, write_folder])
def test_opening_reads_no_image_and_one_look_reads_one(tmp_path, count, reads, write):
    path = write(tmp_path / "data", {f"{n}.png": picture() for n in range(100)})
    hashed = count(inputs, "open_loose")
    decodes = count(columns, "decode_image")
    ds = opened(path, size=4)
    repr(ds)
    assert reads == hashed == decodes == []
    ds["image"][70].load()
    assert len(reads) == len(decodes) == 1


def test_each_file_is_one_read_and_no_decode(tmp_path, count, reads):
    table = lazyds.Images(write_tar(tmp_path / "t.tar", SMALL)).read(Workspace())
    checks = count(columns, "check_image")
    ragged, rows = table.ragged["image_byte"], np.array([2, 0, 2])
    found = table.fields["image"].column.runs(ragged.start.take(rows), ragged.count.take(rows))
    assert found.tobytes() == picture(2) + picture(0) + picture(2)
    assert (len(reads), len(checks)) == (3, 0)


@pytest.mark.parametrize("size", [None, 4])
def test_a_task_does_not_carry_the_index(tmp_path, size):
    child = tar_bytes({f"{n}.png": b"x" for n in range(20)})
    path = write_tar(tmp_path / "t.tar", {f"n{n}.tar": child for n in range(200)})
    for name, column in lazyds.Images(path, size=size).read(Workspace()).columns():
        if name != "image":
            np.testing.assert_array_equal(pickle.loads(pickle.dumps(column)).load(), column.load())
        assert len(pickle.dumps(column.part(0, 10))) < 2000


@pytest.mark.parametrize("write", [write_tar, write_folder])
def test_an_edit_is_noticed_though_size_and_mtime_stay(tmp_path, write):
    path = write(tmp_path / "data", SMALL)
    source = lazyds.Images(path)
    before, old = identity(source), lazyds.open(source)
    edit_in_place(path if path.is_file() else path / "a" / "1.png")
    with pytest.raises(lazyds.SourceError, match="has changed"):
        files_of(old)
    assert files_of(lazyds.open(source))[0] == picture(9)
    assert identity(source) != before


def test_a_folder_s_identity_is_its_names_and_content(tmp_path, count):
    path = write_folder(tmp_path / "data", SMALL)
    hashed = count(inputs, "open_loose")
    first = identity(lazyds.Images(path))
    write_folder(path, {"README.md": b"x", "a/.DS_Store": b"x"})
    assert identity(lazyds.Images(path)) == first
    assert len(hashed) == 3
    assert identity(lazyds.Images(shutil.copytree(path, tmp_path / "moved"))) == first
    write_folder(path, {"b/4.png": picture(4)})
    added = identity(lazyds.Images(path))
    (path / "b" / "4.png").rename(path / "a" / "4.png")
    assert len({first, added, identity(lazyds.Images(path))}) == 3
    (path / "a" / "4.png").unlink()
    assert identity(lazyds.Images(path)) == first


@pytest.mark.parametrize("packed", [False, True])
def test_an_old_view_is_never_cached_as_the_grown_source(tmp_path, packed):
    def add(name):
        if packed:
            write_tar(tmp_path / f"{name}.tar", pictures(["1.png"]))
        else:
            write_folder(tmp_path, pictures([f"{name}/1.png"]))

    add("a")
    old = opened(tmp_path)
    add("b")
    with pytest.raises(lazyds.SourceError, match="changed"):
        lazyds.materialize(old)
    assert lazyds.materialize(lazyds.Images(tmp_path)).sizes["sample"] == 2


def test_a_deleted_file_is_named(tmp_path):
    ds = opened(write_folder(tmp_path, SMALL), size=4)
    (tmp_path / "a" / "2.png").unlink()
    with pytest.raises(lazyds.MissingFileError, match=r"2\.png"):
        ds.load()


def test_tar_names_count_only_where_they_set_labels(tmp_path):
    path = write_tar(tmp_path / "cat.tar", SMALL)
    alone, in_folder = identity(lazyds.Images(path)), identity(lazyds.Images(tmp_path))
    path = path.rename(tmp_path / "dog.tar")
    assert identity(lazyds.Images(path)) == alone
    assert identity(lazyds.Images(tmp_path)) != in_folder


def test_every_option_changes_the_identity_and_the_repr(tmp_path):
    base = lazyds.Images(write_folder(tmp_path, SMALL))
    many = [f"c{n}" for n in range(100)]
    changes = [
        *({"size": 4}, {"size": 8}, {"mode": "L"}, {"exif_orientation": True}),
        *({"class_map": many}, {"class_map": many[::-1]}, {"labels": [0, 1, 2]}),
        *({"on_error": "skip"}, {"labelling": "torchvision"}, {"labelling": None}),
        *({"suffixes": ["png"]}, {"sidecars": False}),
        *({"max_side": 8}, {"max_side": 8, "quality": 50}),
    ]
    sources = [base, *(replace(base, **change) for change in changes)]
    for view in (identity, repr, lambda source: source):
        assert len(set(map(view, sources))) == len(sources)
    assert pickle.loads(pickle.dumps(sources)) == sources


@pytest.mark.parametrize("option", ["class_map", "labels"])
def test_an_edited_side_file_is_another_cache(tmp_path, option):
    source = lazyds.Images(write_tar(tmp_path / "t.tar", SMALL), **{option: tmp_path / "x.txt"})
    found = []
    for text in ("a\nb\nc\n", "b\na\nc\n"):
        (tmp_path / "x.txt").write_text(text)
        found.append(lazyds.materialize(source)["label"].values[0])
    assert found == [0, 1]


def test_the_source_keeps_its_own_copy_and_no_secret():
    classes = {"a": 0}
    url = "https://me:secret@example.invalid/t.tar?signature=secret"
    source = lazyds.Images([url], class_map=classes, labels=url, checksum={url: "md5:0"})
    classes["b"] = 1
    assert source.class_map == {"a": 0}
    assert "secret" not in repr(source)


@pytest.mark.parametrize(
    "options",
    [
        *({"size": 0}, {"size": (8, 8)}, {"size": 10**6}, {"quality": None}),
        *({"on_error": "ignore"}, {"mode": "CMYK"}, {"size": 8, "max_side": 8}),
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        lazyds.Images("t.tar", **options)


@pytest.mark.slow
def test_a_cache_of_files_is_exact_and_hardly_larger(shared_data, cache_dir):
    cached = lazyds.materialize(lazyds.Images(shared_data / "photos"))
    originals = {path.name: path.read_bytes() for path in (shared_data / "photos").iterdir()}
    assert contents_of(cached) == originals
    stored = sum(path.stat().st_size for path in cache_dir.rglob("*") if path.is_file())
    assert stored < 1.05 * sum(map(len, originals.values()))
