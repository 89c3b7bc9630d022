"""`materialize(per_file=True)`. The oracle is a single cache of the same source."""

import json
import logging
import pickle
import sys
import warnings

import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.cache.write import build
from lazyds.cli import main
from lazyds.convert.dataset import from_dataset
from lazyds.model.batches import read_batch
from lazyds.model.table import CACHE_ATTRS
from lazyds.storage.local import LocalFile
from tests.making import flip_byte, ragged, where, write_h5
from tests.sources.images.making import picture, write_folder, write_tar, write_zip
from tests.sources.samples import making as samples

pytestmark = pytest.mark.filterwarnings("ignore::lazyds.LazydsWarning")


def assert_same(found, expected):
    """All but what describes the caches themselves."""
    ours, theirs = from_dataset(found), from_dataset(expected)
    assert list(found.variables) == list(expected.variables)
    assert [set(each.coords) for each in (found, expected)] == [set(expected.coords)] * 2
    for name in ("data_keys", "sources"):
        assert found.attrs[name] == expected.attrs[name]
    np.testing.assert_equal(
        *({k: t.attrs[k] for k in t.attrs.keys() - CACHE_ATTRS} for t in (ours, theirs))
    )
    for name, field in theirs.fields.items():
        np.testing.assert_equal(ours.fields[name].attrs, field.attrs)
        assert (found[name].dims, found[name].dtype) == (field.dims, field.column.dtype)
        np.testing.assert_array_equal(found[name].values, expected[name].values)
    rows = np.random.default_rng(0).permutation(len(theirs))
    tables = pickle.loads(pickle.dumps(ours)), theirs
    one, other = (read_batch(each.only(each.item_names()), rows) for each in tables)
    np.testing.assert_equal([one.values, one.counts], [other.values, other.counts])


@pytest.fixture
def grow(tmp_path_factory, monkeypatch):
    """Caches a source by file, holds that to a single cache, and gives the parts that were built.

    `grow.opened` has the names of the source's files that were opened for it.
    """
    built, opened, fill, open_file = [], set(), build._fill, LocalFile.open
    single = tmp_path_factory.mktemp("single")

    def noting(*args):
        built.extend([args[-1].recipe.name] * ("part" in args[-1].recipe.key_parts["options"]))
        fill(*args)

    def opening(file, *args, **options):
        # Every file's first bytes are looked at, to see whether it is compressed.
        if "stages" not in file.path and sys._getframe(1).f_code.co_name != "compression_of":
            opened.add(file.path.rpartition("/")[2])
        return open_file(file, *args, **options)

    monkeypatch.setattr(build, "_fill", noting)
    monkeypatch.setattr(LocalFile, "open", opening)

    def run(source, **options):
        built.clear(), opened.clear()
        run.ds = lazyds.materialize(source, per_file=True, **options)
        run.opened = set(opened)
        assert_same(run.ds, lazyds.materialize(source, cache_dir=single))
        return list(built)

    return run


def photos(week, classes, count=2):
    names = [f"{name}/{n}.png" for name in classes for n in range(count)]
    return {name: picture(100 * week + n, (12 + n, 9)) for n, name in enumerate(names)}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"size": 4}, {"on_error": "skip", "max_side": 13}])
def test_a_new_changed_or_removed_archive_costs_only_itself(tmp_path, grow, options):
    source = lazyds.Images(tmp_path / "w*", **options)
    bad = {"dog/bad.png": b"no image"} if "on_error" in options else {}
    write_tar(tmp_path / "w1.tar", photos(1, ["dog", "cat"]) | bad)
    assert grow(source) == ["w1"]
    write_zip(tmp_path / "w3.zip", photos(3, ["cat"]))
    assert grow(source) == ["w3"]
    # It lies between the others, and its class takes the number 0.
    write_tar(tmp_path / "w2.tar", photos(2, ["ant", "dog"]))
    assert grow(source) == ["w2"] and grow.opened == {"w2.tar"}
    assert grow.ds.attrs["class_to_index"] == {"ant": 0, "cat": 1, "dog": 2}
    assert grow(source) == [] and grow.opened == set()
    write_tar(tmp_path / "w1.tar", photos(9, ["dog", "cat"]))
    assert grow(source) == ["w1"] and grow.opened == {"w1.tar"}
    (tmp_path / "w2.tar").unlink()
    assert grow(source) == [] and grow.opened == set()


@pytest.mark.slow
def test_labels_from_tables_maps_and_sidecars_cost_no_part(tmp_path, grow):
    for week in (1, 2):
        members = photos(week, ["a", "b"], 1) | {"a/0.cls": b"7", "b/0.cls": b"%d" % week}
        write_tar(
            tmp_path / f"w{week}.tar", members | {"a/0.txt": b"text"} if week == 1 else members
        )
    assert grow(lazyds.Images(tmp_path)) == ["w1", "w2"]
    assert grow(lazyds.Images(tmp_path, labels=["x", "y", "z", "x"])) == []
    assert grow.opened == set()
    # Only the second loses a sample.
    assert grow(lazyds.Images(tmp_path, class_map={"7": 0, "1": 1})) == ["w2"]


@pytest.mark.slow
def test_samples_within_archives_and_across_them(tmp_path, grow):
    source = lazyds.Samples(tmp_path / "s*.tar", samples.FIELDS, kinds=samples.MASK, size=4)
    for number in range(3):
        samples.write_shard(tmp_path, range(number, 12, 3), f"s{number}.tar")
        assert grow(source) == [f"s{number}"]
    # The very first sample shows which axes of the arrays are y and x.
    assert grow.opened == {"s0.tar", "s2.tar"}
    paired = lazyds.Samples(tmp_path / "p*.tar", {"image": "*.png", "note": "*.txt"})
    write_tar(tmp_path / "p-images.tar", {f"{n}.png": picture(n) for n in range(3)})
    for text in (b"old", b"new"):
        write_tar(tmp_path / "p-notes.tar", {f"{n}.txt": text + b"%d" % n for n in range(3)})
        assert grow(paired) == ["p-images"]


def write_day(path, day, rows):
    write_h5(
        path,
        x=np.full((rows, 2), day, "f4"),
        text=np.full(rows, b"t%d" % day),
        day=day,
        edges=[0] * 2,
    )
    with h5py.File(path, "a") as file:
        file["x"].attrs.update(units="K", made=day // 3)
        lists = file.create_dataset("lists", (rows,), h5py.vlen_dtype("i2"))
        for row in range(rows):
            lists[row] = np.arange((row + day) % 3)


def test_hdf5_with_scalars_and_attrs_that_come_to_differ(tmp_path, grow):
    source = lazyds.HDF5(tmp_path / "*.h5")
    for day, rows in ((1, 12), (2, 0), (3, 9)):
        write_day(tmp_path / f"d{day}.h5", day, rows)
        assert grow(source) == [f"d{day}"] * (rows > 0)
    assert grow.ds.x.attrs == {"units": "K"} and grow.ds.day.dims == ("sample",)


def test_names_that_swap_and_files_that_are_linked_are_in_a_part_s_key(tmp_path, grow):
    write_h5(tmp_path / "1.h5", a=[1], b=[2])
    write_h5(tmp_path / "2.h5", a=[3], b=h5py.ExternalLink("other.hdf", "b"))
    for keys, value, built in (("ab", 4, ["1", "2"]), ("ab", 5, ["2"]), ("ba", 5, ["1", "2"])):
        write_h5(tmp_path / "other.hdf", b=[value])
        assert (
            grow(lazyds.HDF5(tmp_path / "*.h5", keys=dict(zip("xy", keys, strict=True)))) == built
        )


def test_numpy_files_that_make_a_variable_ragged_rebuild_the_rest(tmp_path, grow):
    source = lazyds.NumPy(tmp_path / "*.npy", sample_dim="file")
    for name, rows, built in (("a", 2, ["a"]), ("b", 2, ["b"]), ("c", 3, ["a", "b", "c"])):
        np.save(tmp_path / f"{name}.npy", np.full((rows, 2), ord(name)))
        assert grow(source) == built
    assert grow(lazyds.NumPy([tmp_path / "a.npy"] * 2)) == ["a"]


@pytest.mark.parametrize("record", [None, "*"])
def test_records_walk_only_the_new_file(tmp_path, grow, monkeypatch, record):
    from lazyds.sources.hdf5.records.walk import RecordWalk

    walked, start = [], RecordWalk.__init__
    monkeypatch.setattr(
        RecordWalk, "__init__", lambda *a: walked.append(a[3].filename) or start(*a)
    )
    source = lazyds.Records(tmp_path / "*.h5", record=record)
    for number in (2, 1):
        ragged(path := tmp_path / f"{number}.h5", range(10 * number, 10 * number + 7))
        with h5py.File(path, "a") as file:
            file.attrs["site"] = f"nº {number}"
            for group in file.values():
                group["flag"], group["code"] = True, np.bytes_("ab")
                group["pair"] = np.array((1, 2.5), [("n", ">i2"), ("f", "f2")])
        walked.clear()
        assert grow(source) == [str(number)]
    # The oracle walks both.
    assert len(walked) == 3


@pytest.fixture
def two(tmp_path):
    for week in (1, 2):
        write_tar(tmp_path / f"w{week}.tar", photos(week, ["a", "b"]))
    return lazyds.Images(tmp_path / "*.tar", size=4)


def parts_of(ds):
    folders = [where(ds).parents[1] / each[0] for each in ds.attrs["lazyds"]["manifest"]["parts"]]
    return [each / json.loads((each / "current.json").read_text())["build"] for each in folders]


def test_it_opens_by_its_path_and_each_part_is_plain_zarr(two, cache_dir, capsys):
    assert main(["build", two.path, "--size", "4", "--per-file"]) == 0
    ds = lazyds.open(capsys.readouterr().out.strip())
    assert main(["info", two.path, "--size", "4", "--per-file", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cache"]["data_keys"] == ["image", "label", "name"]
    assert where(lazyds.materialize(lazyds.open(two), per_file=True)) == where(ds)
    assert where(lazyds.materialize(ds, per_file=True)) == where(ds)
    second = xr.open_zarr(where(ds))["part"].values == 1
    np.testing.assert_array_equal(xr.open_zarr(parts_of(ds)[1]).image, ds.image[second])
    merged = lazyds.materialize(ds)
    assert xr.open_zarr(where(merged)).equals(ds)
    moved = cache_dir.rename(cache_dir.with_name(cache_dir.name + "-moved"))
    assert lazyds.open(moved / where(ds).relative_to(cache_dir)).image.shape == (8, 3, 4, 4)


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_a_stream_has_the_batches_of_a_single_cache(two, shuffle):
    stream = pytest.importorskip("lazyds.torch").StreamDataset
    found, expected = (
        [
            {k: list(map(str, v)) for k, v in b.items()}
            for b in stream(ds, 3, shuffle=shuffle, seed=1)
        ]
        for ds in (lazyds.materialize(two, per_file=each) for each in (True, False))
    )
    assert found == expected and len(found) == 3


def test_what_is_derived_from_it_follows_its_parts(two, tmp_path):
    sums = []
    for week in (2, 3):
        write_tar(tmp_path / "w2.tar", photos(week, ["a", "b"]))
        ds = lazyds.materialize(two, per_file=True)
        total = lazyds.materialize(ds.image.sum(["channel", "y", "x"]).to_dataset()).image.values
        assert total.tolist() == ds.image.values.sum((1, 2, 3)).tolist()
        sums.append(ds.attrs["checksum"])
    assert sums[0] != sums[1]


def test_a_lost_or_damaged_part_is_named_and_built_again(two, grow, caplog):
    grow(two)
    ds, (first, second) = grow.ds, parts_of(grow.ds)
    flip_byte(shard := next((second / "image").glob("c*")), 3)
    with pytest.raises(lazyds.CacheError, match=f"{second.parent.name}.*image"):
        lazyds.verify(ds)
    shard.unlink()
    assert grow(two) == ["w2"]
    (first.parent / "current.json").unlink(), (first / "zarr.json").unlink()
    with pytest.raises(lazyds.CacheError, match=f"{first.parent.name}, a part of .* is missing"):
        lazyds.open(where(ds))
    with caplog.at_level(logging.INFO, "lazyds"):
        assert grow(two) == ["w1"]
    assert where(grow.ds) == where(ds)
    assert grow(two, force=True) == ["w1", "w2"]
    lazyds.verify(where(ds))


def test_parts_on_an_object_store_keep_their_own_local_copies(two, tmp_path):
    options = {"per_file": True, "cache_dir": f"memory://{tmp_path.name}", "compression": "zstd"}
    for _ in range(2):
        ds = lazyds.materialize(two, shard_cache="1MB", **options)
        assert_same(ds, lazyds.materialize(two))


def test_warnings_come_again_on_a_hit(tmp_path):
    for name in "ab":
        write_h5(tmp_path / f"{name}.h5", x=np.zeros((3, 50)), label=np.zeros((1, 50)))
    messages = []
    for options in ({}, {"per_file": True}, {"per_file": True}):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lazyds.materialize(lazyds.HDF5(tmp_path / "*.h5"), **options)
        messages.append({str(each.message) for each in caught})
    assert messages[0] and messages[1:] == [messages[0]] * 2


def test_refusals_name_the_way_that_works(two, tmp_path):
    folder = write_folder(tmp_path / "loose", photos(1, "a"))
    for what, message in (
        (lazyds.Images(folder), "loose files"),
        (lazyds.Zarr(tmp_path / "a.zarr"), "not for Zarr.*lazyds.concat"),
        (lazyds.HDF5(write_h5(tmp_path / "a.h5", x=1)), "sample_dim='file'"),
        (lazyds.open(two).head(sample=2), "needs a source"),
    ):
        with pytest.raises(lazyds.LazydsError, match=message):
            lazyds.materialize(what, per_file=True)
    assert lazyds.caches() == []
