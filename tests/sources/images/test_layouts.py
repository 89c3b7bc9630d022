import hashlib
import os
import random
import shutil
import tarfile

import fsspec
import numpy as np
import pytest

import lazyds
from tests.sources.images.making import (
    contents_of,
    files_of,
    labels_of,
    names_of,
    opened,
    picture,
    pictures,
    tar_bytes,
    write_folder,
    write_tar,
)

CLASSES = ["0", "1", "2", "10", "Zebra", "ant", "ant-2", "x/ant", "x/n9", "n010"]
FILES = ["1.png", "02.PNG", "10.jpg", "b.JPEG", "A_3.jpeg"]


@pytest.fixture(scope="module")
def tree():
    names = [f"{folder}/{file}" for folder in CLASSES for file in FILES]
    random.Random(0).shuffle(names)
    return pictures(names)


def assert_as_in_timm(path, reader, **options):
    ds = opened(path, **options)
    items = [reader[row] for row in range(len(reader))]
    assert files_of(ds) == [file.read() for file, _ in items]
    assert labels_of(ds) == [label for _, label in items]
    classes = getattr(reader, "class_name_to_idx", None) or reader.class_to_idx
    assert ds.attrs["class_to_index"] == classes
    assert len(set(names_of(ds))) == len(items)
    for file, _ in items:
        file.close()


@pytest.fixture(scope="module")
def in_tar():
    return pytest.importorskip("timm.data.readers.reader_image_in_tar").ReaderImageInTar


@pytest.mark.slow
def test_a_single_tar_as_in_timm(tmp_path, tree, in_tar):
    path = write_tar(tmp_path / "t.tar", {**tree, "ant/01.png": picture(99)})
    with pytest.warns(lazyds.LazydsWarning, match="are one class"):
        assert_as_in_timm(path, in_tar(str(path)))


def test_a_folder_of_tars_as_in_timm(tmp_path, in_tar):
    for number, stem in enumerate(["n10", "n9", "Cat"]):
        names = [f"{3 * row + number}.jpg" for row in range(5)] + [f"sub/{number}.png"]
        write_tar(tmp_path / f"{stem}.tar", {n: picture([number, i]) for i, n in enumerate(names)})
    assert_as_in_timm(tmp_path, in_tar(str(tmp_path)))
    assert_as_in_timm(tmp_path / "*.tar", in_tar(str(tmp_path)))


def test_a_tar_of_tars_as_in_timm(tmp_path, in_tar):
    def child(seed):
        return tar_bytes({name: picture([seed, row]) for row, name in enumerate(FILES)})

    members = {"loose/1.png": picture(9), "deep/n10.tar": child(1), "n9.TAR": child(2)}
    members["z.tar"] = tar_bytes({"loose/1.png": picture(8)})
    path = write_tar(tmp_path / "t.tar", members)
    assert_as_in_timm(path, in_tar(str(path)))


def test_a_class_map_as_in_timm(tmp_path, tree, in_tar):
    path = write_tar(tmp_path / "t.tar", tree)
    (tmp_path / "map.txt").write_text("n9\nant\n10\nunseen\n")
    reader = in_tar(str(path), class_map=str(tmp_path / "map.txt"))
    with pytest.warns(lazyds.LazydsWarning, match="Left out 30 images"):
        assert_as_in_timm(path, reader, class_map=tmp_path / "map.txt")


def test_a_folder_as_in_timm(tmp_path, tree):
    readers = pytest.importorskip("timm.data.readers.reader_image_folder")
    write_folder(tmp_path, {**tree, "cover.png": picture(99)})
    with (
        pytest.warns(lazyds.LazydsWarning, match="are one class"),
        pytest.warns(lazyds.LazydsWarning, match="beside the class folders"),
    ):
        assert_as_in_timm(tmp_path, readers.ReaderImageFolder(str(tmp_path)))


def test_a_folder_as_in_torchvision(tmp_path, tree):
    datasets = pytest.importorskip("torchvision.datasets")
    extra = pictures(["x/z.png", "x/ant/a/1.png", "x/ant-b/1.bmp", "cover.png"])
    write_folder(tmp_path, tree | extra)
    (tmp_path / "empty").mkdir()
    theirs = datasets.ImageFolder(str(tmp_path), allow_empty=True)
    with pytest.warns(lazyds.LazydsWarning, match=r"cover\.png.*outside the class folders"):
        ds = opened(tmp_path, labelling="torchvision")
    assert [tmp_path / name for name in names_of(ds)] == [tmp_path / p for p, _ in theirs.samples]
    assert labels_of(ds) == theirs.targets
    assert ds.attrs["class_to_index"] == theirs.class_to_idx


def test_the_documented_class_orders(tmp_path):
    write_folder(tmp_path, pictures(f"{name}/x.png" for name in ["0", "1", "2", "10", "a1", "A01"]))
    assert list(opened(tmp_path).attrs["class_to_index"]) == ["0", "1", "2", "10", "A01", "a1"]
    plain = opened(tmp_path, labelling="torchvision")
    assert list(plain.attrs["class_to_index"]) == ["0", "1", "10", "2", "A01", "a1"]


def test_torchvision_labelling_is_for_folders(tmp_path):
    with pytest.raises(lazyds.SourceError, match="for folders"):
        opened(write_tar(tmp_path / "t.tar", pictures(["a/1.png"])), labelling="torchvision")


def test_unlabelled_sets_have_no_label(tmp_path):
    members = pictures(["1.png", "2.png"])
    for path in (write_tar(tmp_path / "t.tar", members), write_folder(tmp_path / "f", members)):
        ds = opened(path)
        assert set(ds.data_vars) == {"image", "name"}
        assert "class_to_index" not in ds.attrs


def test_shards_that_would_be_classes_are_pointed_out(tmp_path):
    for number in range(2):
        write_tar(tmp_path / f"shard-{number:06}.tar", pictures([f"{number}.png"]))
    with pytest.warns(lazyds.LazydsWarning, match="labelling=None"):
        assert labels_of(opened(tmp_path)) == [0, 1]
    assert "label" not in opened(tmp_path, labelling=None)
    numbered = write_tar(tmp_path / "signs" / "t.tar", pictures(["00000/1.png", "00001/1.png"]))
    assert labels_of(opened(numbered)) == [0, 1]


def test_names_tell_tars_of_one_name_apart(tmp_path):
    paths = [write_tar(tmp_path / part / "t.tar", pictures(["c/1.png"])) for part in "ba"]
    assert names_of(opened(paths)) == ["b/t.tar/c/1.png", "a/t.tar/c/1.png"]


def test_globs_of_images_and_of_class_folders(tmp_path):
    members = pictures(["cat/1.png", "cat/2.png", "dog/1.png"])
    write_folder(tmp_path, {**members, "notes.md": b"x"})
    for pattern in ("*", "*/*.png", "**"):
        ds = opened(tmp_path / pattern)
        assert (contents_of(ds), labels_of(ds)) == (members, [0, 0, 1])
    assert names_of(opened(tmp_path / "dog" / "1.png")) == ["1.png"]


def test_a_folder_with_both_images_and_tars(tmp_path):
    write_tar(tmp_path / "cat.tar", pictures(["1.png"]))
    write_folder(tmp_path, pictures(["preview.png"]))
    with pytest.warns(lazyds.LazydsWarning, match=r"preview\.png"):
        assert names_of(opened(tmp_path)) == ["cat.tar/1.png"]
    with pytest.raises(lazyds.SourceError, match="both archives"):
        opened(tmp_path / "*")
    (tmp_path / "preview.png").unlink()
    write_folder(tmp_path, pictures(["cat/1.png"]))
    with pytest.warns(lazyds.LazydsWarning, match=r"cat\.tar"):
        assert names_of(opened(tmp_path)) == ["cat/1.png"]


def test_a_folder_without_images(tmp_path):
    write_tar(tmp_path / "train" / "0.tar", pictures(["1.png"]))
    with pytest.raises(lazyds.SourceError, match=r"no images.*train/0\.tar"):
        opened(tmp_path)


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_links_and_hidden_files_in_a_folder(tmp_path):
    hidden = ["a/._1.png", ".git/1.png", "__MACOSX/a/1.png"]
    root = write_folder(tmp_path / "root", pictures(["a/1.png", *hidden]))
    (root / "b").symlink_to(write_folder(tmp_path / "elsewhere", {"2.png": picture(7)}))
    (root / "a" / "loop").symlink_to(root)
    (root / "a" / "3.png").symlink_to("gone.png")
    with pytest.warns(lazyds.LazydsWarning, match=r"a/3\.png.*links"):
        assert contents_of(opened(root)) == {"a/1.png": picture(0), "b/2.png": picture(7)}


def test_declared_checksums_stand_in_for_a_folder_of_tars(tmp_path):
    folder = tmp_path / "train"
    paths = [write_tar(folder / f"{name}.tar", pictures([f"{name}.png"])) for name in ("n9", "n10")]
    sums = {path.name: "md5:" + hashlib.md5(path.read_bytes()).hexdigest() for path in paths}
    source = lazyds.Images(folder, size=4, checksum=sums)
    built = lazyds.materialize(source).encoding["source"]
    paths[0].unlink()
    with pytest.raises(lazyds.LazydsError, match=r"n9\.tar"):
        lazyds.open(source)
    assert lazyds.materialize(source).encoding["source"] == built
    shutil.rmtree(folder)
    assert lazyds.materialize(source).encoding["source"] == built


def test_a_wrong_checksum(tmp_path):
    path = write_tar(tmp_path / "t.tar", pictures(["1.png"]))
    with pytest.raises(lazyds.ChecksumError):
        lazyds.materialize(lazyds.Images(path, checksum="md5:" + "0" * 32))
    with pytest.raises(lazyds.SourceError, match="only for an archive"):
        opened(write_folder(tmp_path / "f", pictures(["1.png"])), checksum="md5:" + "0" * 32)


def test_webdataset_sidecars(tmp_path):
    for shard in range(2):
        members = {}
        for key in (2 * shard, 2 * shard + 1):
            members |= {f"{key}.cls": b"%d\n" % (7 - key), f"{key}.png": picture(key)}
            members |= {f"{key}.txt": f"№ {key}\n".encode(), f"{key}.json": b'{"k": %d}' % key}
        write_tar(tmp_path / f"{shard:05}.tar", members)
    source = lazyds.Images(tmp_path)
    for ds in (lazyds.open(source), lazyds.materialize(source)):
        assert labels_of(ds) == ds["cls"].values.tolist() == [7, 6, 5, 4]
        assert ds["txt"].values.tolist() == [f"№ {key}\n" for key in range(4)]
        assert ds["json"].values.tolist() == [f'{{"k": {key}}}' for key in range(4)]
        assert files_of(ds) == [picture(key) for key in range(4)]
    assert set(opened(tmp_path, sidecars=False, labelling=None).data_vars) == {"image", "name"}


def test_caption_shards_have_no_label(tmp_path):
    write_tar(tmp_path / "a.tar", {"1.png": picture(), "1.txt": b"one"})
    write_tar(tmp_path / "b.tar", {"1.png": picture(), "2.png": picture(), "2.png.txt": b"two"})
    with pytest.warns(lazyds.LazydsWarning, match=r"1 image without a \.txt"):
        ds = opened(tmp_path)
    assert "label" not in ds
    assert ds["txt"].values.tolist() == ["one", "", "two"]


def test_dotted_repeated_and_distant_names(tmp_path):
    names = ["v1.0/a.1.jpg", "v1.0/a.2.jpg", "v1.0/a.1.jpg"]
    members = [(name, picture(seed)) for seed, name in enumerate(names)]
    members += [(name.replace(".jpg", ".cls"), b"%d" % seed) for seed, name in enumerate(names)]
    with pytest.warns(lazyds.LazydsWarning, match=r"more than once \('v1.0/a.1.jpg'\)"):
        ds = opened(write_tar(tmp_path / "t.tar", members))
    assert labels_of(ds) == [0, 2, 1]
    assert files_of(ds) == [picture(0), picture(2), picture(1)]
    assert ds.attrs["duplicate_names"] == ["v1.0/a.1.jpg"]


def test_masks_beside_images_are_pointed_out(tmp_path):
    path = write_tar(tmp_path / "t.tar", {**pictures(["1.rgb.jpg", "1.seg.png"]), "1.cls": b"cat"})
    with pytest.warns(lazyds.LazydsWarning, match="share one sidecar"):
        opened(path)
    ds = opened(path, suffixes=["JPG"])
    assert (names_of(ds), ds["cls"].values.tolist()) == (["1.rgb.jpg"], ["cat"])
    assert ds.attrs["class_to_index"] == {"cat": 0}


def test_bad_sidecars(tmp_path):
    members = {**pictures(["1.png", "2.png", "3.png"]), "1.cls": b"4", "3.cls": b"5"}
    members |= {"1.txt": b"fine", "3.txt": b"caf\xe9"}
    path = write_tar(tmp_path / "t.tar", members)
    with pytest.raises(lazyds.SourceError, match=r"no class from a \.cls file: '2\.png'"):
        opened(path)
    with pytest.warns(lazyds.LazydsWarning, match="Skipped 2"):
        ds = opened(path, on_error="skip")
    assert (labels_of(ds), ds.attrs["skipped"]) == ([4], ["2.png", "3.png"])
    path = write_tar(tmp_path / "u.tar", {"3.png": picture(), "3.txt": b"caf\xe9"})
    with pytest.raises(lazyds.SourceError, match=r"3\.txt in .*u\.tar is not UTF-8"):
        opened(path)["txt"].load()


def test_real_shards(shared_data):
    ds = opened(shared_data / "tars" / "wds_sample.tgz", size=28, mode="L")
    with tarfile.open(shared_data / "tars" / "wds_sample.tgz") as tar:
        expected = [int(tar.extractfile(name[:-3] + "cls").read()) for name in names_of(ds)]
    assert labels_of(ds) == expected
    assert np.asarray(ds["image"]).shape == (90, 1, 28, 28)
    flat = opened(shared_data / "tars" / "clip_image1.tar")
    assert (flat.sizes["sample"], "label" in flat) == (4, False)


def test_remote_shards_and_class_map(tmp_path):
    remote, base = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    remote.pipe({f"{base}/n{n}.tar": tar_bytes({"1.png": picture(n)}) for n in (10, 9)})
    remote.pipe({f"{base}/map.txt": b"n10\nn9\n", f"{base}/1.png": picture()})
    ds = lazyds.materialize(lazyds.Images(f"{base}/*.tar", class_map=f"{base}/map.txt"))
    assert contents_of(ds) == {"n9.tar/1.png": picture(9), "n10.tar/1.png": picture(10)}
    assert labels_of(ds) == [1, 0]
    with pytest.raises(lazyds.SourceError, match="this machine only"):
        opened(f"{base}/*.png")
