"""Layouts that timm's rules misread. The labels stay, and each warning's advice is run."""

import json
import re
import shutil
import warnings

import pytest

import lazyds
from lazyds.sources.images import doubts, review
from tests.sources.images.making import (
    labels_of,
    names_of,
    opened,
    picture,
    write_folder,
    write_tar,
    write_zip,
)

PICTURE = picture()
WRITERS = {"set": write_folder, "set.tar": write_tar, "set.zip": write_zip}
each_container = pytest.mark.parametrize("container", WRITERS)


def files(names):
    return {name: b"7" if name.endswith(("cls", "txt")) else PICTURE for name in names.split()}


def told(read, source):
    with warnings.catch_warnings(record=True, action="always") as caught:
        ds = read(source)
    return ds, [str(each.message) for each in caught]


def advised(message, function):
    """What the call in a warning gives."""
    call = re.search(rf"lazyds\.{function}\(.*\)(?=\. |, or )", message)[0]
    return eval(call, {"lazyds": lazyds})


@pytest.mark.parametrize(
    ("names", "labels", "advice"),
    [
        ("n01/images/a.png n02/images/a.png", [0, 0], 'labelling="path"'),
        ("apple/healthy/a.png apple/ill/a.png pear/healthy/a.png", [0, 1, 0], 'labelling="path"'),
        ("images/a.png images/b.png", [0, 0], "labelling=None"),
        ("test/a.png train/a.png", [0, 1], "splits"),
        ("d/train/cat/a.png d/train/dog/a.png d/valid/cat/a.png", [0, 1, 0], "'d/train/'"),
        ("images/a.png masks/a.png", [0, 1], "lazyds.Samples"),
        ("00000/000000000.png 00001/000010000.png", [0, 1], "shards"),
        ("part_1/a.png part_2/a.png", [0, 1], "shards"),
        ("a.png cat/a.png", [0, 1], "beside the class folders"),
    ],
)
def test_one_warning_on_opening_and_on_a_hit(tmp_path, cache_dir, names, labels, advice):
    path = write_tar(tmp_path / "set.tar", files(names))
    ds, (first,) = told(lazyds.materialize, path)
    assert labels_of(ds) == labels
    assert advice in first
    shutil.rmtree(cache_dir / "stages")
    assert told(lazyds.materialize, path)[1] == [first]
    assert labels_of(opened(path, class_map=ds.attrs["class_to_index"])) == labels


@pytest.mark.parametrize(
    "names",
    [
        "train/cat/a.png train/dog/a.png",
        "bus/a.png train/a.png",
        "with_mask/a.png without_mask/a.png",
        "0/a.png 1/a.png 2/a.png",
        "class_000/a.png class_001/a.png",
        "00000/00000_00001.png 00001/00000_00001.png",
        "cat/cat.1.png cat/cat.2.png cat/cat.txt.md cat/cat.3.xml README.md",
        "cat/a.png cat/a.cls cat/a.png.txt",
    ],
)
def test_sound_layouts_get_none(tmp_path, names):
    assert told(lazyds.open, write_tar(tmp_path / "set.tar", files(names)))[1] == []


@pytest.mark.parametrize(
    ("stem", "warns"),
    [
        ("train-{:04}", True),
        ("data-{:05}-of-00002", True),
        ("{:03}", True),
        ("n0144076{}", False),
        ("{}", False),
    ],
)
def test_numbered_archives(tmp_path, stem, warns):
    for number in range(2):
        write_tar(tmp_path / f"set/{stem.format(number)}.tar", files(f"{number}.png"))
    ds, messages = told(lazyds.open, tmp_path / "set")
    assert labels_of(ds) == [0, 1]
    assert ["labelling=None" in each for each in messages] == [True] * warns


@each_container
def test_labelling_by_path(tmp_path, container):
    path = WRITERS[container](tmp_path / container, files("n10/images/a.png n9/images/a.png"))
    ds = lazyds.materialize(lazyds.Images(path, labelling="path"))
    assert ds.attrs["class_to_index"] == {"n9/images": 0, "n10/images": 1}
    assert labels_of(ds) == [0, 1]


def test_the_advice_for_splits(tmp_path):
    ds, (message,) = told(
        lazyds.open, write_zip(tmp_path / "a.zip", files("val/a.png train/a.png"))
    )
    call = re.search(r"lazyds\.select\(.*\)", message)[0]
    assert names_of(eval(call, {"lazyds": lazyds, "ds": ds})) == ["train/a.png"]


@pytest.mark.parametrize(
    ("names", "fields"),
    [
        ("d/images/a.png d/masks/a.png", {"image", "mask"}),
        ("a.png a_mask.png", {"image", "mask"}),
        ("s.input.png s.output.cls s.outputs.txt", {"image", "output_cls", "outputs_txt"}),
        ("s.1.png s.1.cls s.1.depth.bin", {"image", "label", "depth_bin"}),
    ],
)
@each_container
def test_the_advised_samples_read_it(tmp_path, container, names, fields):
    path = WRITERS[container](tmp_path / container, files(names))
    _, (message,) = told(lazyds.materialize, path)
    assert told(lazyds.materialize, path)[1] == [message]
    ds = lazyds.open(advised(message, "Samples"))
    assert ds.sizes["sample"] == 1
    assert fields <= set(ds.data_vars)


@pytest.mark.parametrize(("suffix", "write"), [("zip", write_zip), ("tar", write_tar)])
def test_an_archive_of_images_beside_one_of_masks(tmp_path, suffix, write):
    for stem in ("images", "train_masks"):
        write(tmp_path / f"set/{stem}.{suffix}", files("a.png b.png"))
    ds, (message,) = told(lazyds.open, tmp_path / "set")
    assert sorted(labels_of(ds)) == [0, 0, 1, 1]
    assert names_of(lazyds.open(advised(message, "Samples"))) == ["a", "b"]


@each_container
def test_the_advised_join_reads_metadata(tmp_path, monkeypatch, container):
    rows = [json.dumps({"file_name": f"{n}.png", "age": 30 + n}) for n in (1, 0)]
    members = files("0.png 1.png") | {"metadata.jsonl": "\n".join(rows).encode()}
    path = WRITERS[container](tmp_path / container, members)
    ds, (message,) = told(lazyds.materialize, path)
    assert told(lazyds.materialize, path)[1] == [message]
    # Caches of what is derived from it have these attrs in their keys.
    assert "left_out" not in ds.attrs
    if "Extract it" in message:
        monkeypatch.chdir(write_folder(tmp_path / "extracted", members))
    assert advised(message, "join")["age"].values.tolist() == [30, 31]


def test_a_large_set_is_probed_once(tmp_path, monkeypatch):
    for module in (doubts, review):
        monkeypatch.setattr(module, "PROBED_NAMES", 8)
    names = " ".join(f"{split}/cat/{n}.png" for split in ("train", "val") for n in range(20))
    path = write_tar(tmp_path / "set.tar", files(names))
    _, (message,) = told(lazyds.materialize, path)
    monkeypatch.delattr(review, "probed_rows")
    assert told(lazyds.materialize, path)[1] == [message]


def test_loveda(shared_data):
    _, (message,) = told(lazyds.open, shared_data / "zips/loveda_train.zip")
    assert names_of(lazyds.open(advised(message, "Samples"))) == [
        "Train/Rural/01",
        "Train/Urban/01",
    ]
