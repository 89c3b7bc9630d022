"""`images=`: image files within records."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

import lazyds
from lazyds import DatasetError, LazydsWarning, Records, SourceError
from tests.sources.hdf5.records.files import load, per_sample
from tests.sources.images.making import picture

TYPES = ["variable", "padded", "string", "terminated", "opaque"]


def frames(episode, steps, kind="JPEG"):
    return [picture(10 * episode + step, (12 + episode, 10 + step), kind) for step in range(steps)]


def put(group, name, images, how, **storage):
    """Store a list of image files, or one."""
    shape, images = ((len(images),), images) if isinstance(images, list) else ((), [images])
    strings = np.array(images, f"S{max(map(len, images)) + 7}").reshape(shape)
    if how == "variable":
        rows = np.empty(len(images), h5py.vlen_dtype("u1"))
        for index, image in enumerate(images):
            rows[index] = np.frombuffer(image, "u1")
        dataset = group.create_dataset(name, shape, rows.dtype, **storage)
        dataset.id.write(h5py.h5s.ALL, h5py.h5s.ALL, rows.reshape(shape))
    elif how == "terminated":
        # As C programs declare strings.
        stored = h5py.h5t.C_S1.copy()
        stored.set_size(strings.itemsize)
        dataset = group.create_dataset(name, shape, h5py.Datatype(stored), **storage)
        dataset.id.write(h5py.h5s.ALL, h5py.h5s.ALL, strings, stored)
    else:
        padded = strings.reshape(-1).view("u1").reshape(*shape, -1)
        values = {
            "string": strings,
            "padded": padded,
            "opaque": strings.view(f"V{strings.itemsize}"),
        }
        group.create_dataset(name, data=values[how], **storage)


def episodes(folder, types, steps, kind="JPEG", **storage):
    expected = []
    for number, (how, count) in enumerate(zip(types, steps, strict=True)):
        with h5py.File(folder / f"episode_{number}.h5", "w") as file:
            put(file, "obs/top", images := frames(number, count, kind), how, **storage)
            file["action"] = np.arange(len(expected), len(expected) + count, dtype=float)
            file.attrs["task"] = f"task {number}"
        expected += images
    return folder / "episode_*.h5", expected


def assert_files(ds, name, expected):
    for found, image in zip(per_sample(ds, name), expected, strict=True):
        assert found.tobytes() == image.ljust(len(found), b"\0")


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(image)).convert("RGB")).transpose(2, 0, 1)


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("types", [*([each] * 5 for each in TYPES), TYPES], ids=[*TYPES, "mixed"])
def test_the_bytes_are_kept(tmp_path, types, storage):
    path, expected = episodes(tmp_path, types, (3, 1, 18, 2, 2), **storage)
    ds = lazyds.open(Records(path, record=".", images=["obs/top"]))
    assert_files(ds, "obs.top", expected)
    rows = [25, 0, 4, 21, 4]
    assert_files(lazyds.select(ds, rows), "obs.top", [expected[row] for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_file_for_each_episode_is_split_whole_and_decoded(tmp_path, kind):
    adapters = pytest.importorskip("lazyds.torch")
    path, expected = episodes(tmp_path, TYPES, [3] * 5, kind)
    source = Records(path, record=".", images="obs/top")
    for ds in (lazyds.open(source), lazyds.materialize(source, shard_bytes=3000)):
        train, test = lazyds.split(ds, [0.6, 0.4], seed=0)
        assert (train.sizes["sample"], test.sizes["sample"]) == (9, 6)
        assert not set(train.task.values) & set(test.task.values)
        for item in (adapters.MapDataset(train)[row] for row in range(9)):
            np.testing.assert_array_equal(item["obs.top"], pixels(expected[int(item["action"])]))
        stream = adapters.StreamDataset(
            test, batch_size=6, seed=0, augment=[adapters.CenterCrop(8)]
        )
        assert [batch["obs.top"].shape for batch in stream] == [(6, 3, 8, 8)]


@pytest.mark.parametrize("how", TYPES)
def test_one_image_for_each_record(tmp_path, how):
    goals = frames(0, 3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, goal in enumerate(goals):
            put(file, f"photos/{number}", goal, how)
            put(file, f"demos/{number}/goal", goal, how)
            file[f"demos/{number}/x"] = file[f"demos/{number}/y"] = np.zeros(number + 1)
    assert_files(load(tmp_path / "a.h5", record="photos/*", images="data"), "data", goals)
    ds = load(tmp_path / "a.h5", group="demos", images="goal")
    assert_files(ds, "goal", [goals[n] for n in (0, 1, 1, 2, 2, 2)])
    assert ds.goal.attrs["encoded"] == "image"


@pytest.mark.parametrize("how", ["variable", "padded"])
def test_frames_follow_the_steps_that_stay(tmp_path, how):
    path, expected = episodes(tmp_path, [how] * 2, (4, 3))
    with h5py.File(tmp_path / "episode_0.h5", "a") as file:
        file["action"][1] = np.nan
    with h5py.File(tmp_path / "episode_2.h5", "w") as file:
        file["action"] = file["obs/top"] = []
    for name in ("camera", "obs/top", "obs.top"):
        keys = {"camera": "obs/top", "action": "action"}
        with pytest.warns(LazydsWarning, match="1 record without.*1 conformer with NaN"):
            ds = load(path, record=".", keys=keys, images=[name], on_nan="skip")
        assert_files(ds, "camera", expected[:1] + expected[2:])


def test_what_is_not_declared_leads_to_the_option(tmp_path):
    path, _ = episodes(tmp_path, ["variable"] * 2, (2, 3))
    with pytest.warns(LazydsWarning, match="'obs/top'.*images="):
        load(path, record=".")
    with pytest.raises(SourceError, match=r"'obs/top'.*images="):
        load(path, record=".", keys=["obs/top"])
    episodes(tmp_path, ["string"] * 2, (2, 3))
    with pytest.raises(SourceError, match=r"not UTF-8 text.*images="):
        load(path, record=".", kinds="per_system")
    episodes(tmp_path, ["padded"] * 2, (2, 3))
    with pytest.raises(DatasetError, match="images="):
        lazyds.channel_stats(load(path, record="."))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": "top"}, r"images= names 'top'.*\['action', 'obs.top', 'task'\]"),
        ({"images": "obs/top", "keys": ["action"]}, r"images= names 'obs.top'.*\['action'\]"),
        ({"images": "action"}, r"episode_0.h5 holds no image files: it has shape \(2,\)"),
        ({"images": "task"}, "it is an attr"),
        ({"images": "obs/top", "kinds": "per_record"}, "one image for each step"),
    ],
)
def test_bad_images(tmp_path, options, message):
    path, _ = episodes(tmp_path, ["variable"] * 2, (2, 3))
    with pytest.raises(SourceError, match=message):
        load(path, record=".", **options)


def test_a_frame_that_does_not_decode_names_its_record(tmp_path):
    path, _ = episodes(tmp_path, ["padded"] * 2, (2, 3))
    with h5py.File(tmp_path / "episode_1.h5", "a") as file:
        file["obs/top"][1] = 0
    with pytest.raises(SourceError, match=r"episode_1 \(sample 3\)"):
        lazyds.channel_stats(lazyds.open(Records(path, record=".", images="obs/top")))
