"""`record=`: what one record is, and the advice that leads to it."""

import ast
import re
import shutil

import h5py
import numpy as np
import pytest

import lazyds
from lazyds import LazydsWarning, Records, SourceError
from tests.sources.hdf5.records.files import assert_samples, load


def store(path, arrays, attrs=None, **storage):
    """`attrs` are by the path of their group or dataset."""
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(storage if np.ndim(values) else {}))
        for name, each in (attrs or {}).items():
            file[name].attrs.update(each)
    return path


def advised(message, option):
    """The first value that a message gives for an option."""
    found = re.search(rf"\b{option}=('[^']*'|\{{.*?\}})", str(message))
    return {option: ast.literal_eval(found[1])}


def refusal(path, **options):
    with pytest.raises(SourceError) as caught:
        load(path, **options)
    return str(caught.value)


def robomimic(path, steps=(3, 5, 4), xml="<scene/>"):
    arrays = {"mask/train": np.array([b"demo_0", b"demo_1"]), "mask/valid": np.array([b"demo_2"])}
    attrs = {"data": {"total": sum(steps), "env_args": path.stem}}
    for number, count in enumerate(steps):
        demo = f"data/demo_{number}"
        for key, width in (("actions", 7), ("obs/eef", 3), ("obs/object", 10)):
            arrays[f"{demo}/{key}"] = np.full((count, width), number, float)
        attrs[demo] = {"num_samples": count, "model_file": f"{xml}{number}"}
    return store(path, arrays, attrs)


def configs(path, sizes):
    arrays = {}
    for batch, size in enumerate(sizes):
        for number in range(size):
            at, atoms = f"batch_{batch}/config_{number}", 4 + batch + number
            arrays[f"{at}/atomic_numbers"] = np.full(atoms, 6)
            arrays[f"{at}/positions"] = np.full((atoms, 3), 10.0 * batch + number)
    return store(path, arrays, {f"batch_{n}": {"batch": n} for n in range(len(sizes))})


def test_each_file_is_a_record_with_its_scalars_and_attrs(tmp_path):
    for number, slices in ((2, 2), (10, 3)):
        arrays = {"kspace": np.full((slices, 4), number), "rss": np.zeros(slices)}
        attrs = {"/": {"origin": [number, 0, 0], "spacing": [1.0, 1, 1]}}
        store(tmp_path / f"v{number}.h5", arrays | {"header": f"<{number}>"}, attrs)
    ds = load(tmp_path / "v*.h5", record=".")
    assert ds.record.values.tolist() == ["v2"] * 2 + ["v10"] * 3
    assert ds.header.values.tolist() == ["<2>"] * 2 + ["<10>"] * 3
    assert ds.origin.values[:, 0].tolist() == ds.kspace.values[:, 0].tolist() == [2, 2, 10, 10, 10]
    assert load(tmp_path / "v*.h5", record=".", kinds="per_system").identical(ds)


def test_a_file_for_each_sample(tmp_path):
    for number in range(3):
        store(tmp_path / f"{number}.h5", {"img": np.full((4, 4, 2), number), "label": number})
    ds = load(tmp_path / "*.h5", record=".")
    assert ds.img.shape == (3, 4, 4, 2)
    assert ds.label.values.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["x/a/e.h5", "x/b/e.h5", "x/b/f.h5"], ["a/e", "b/e", "b/f"]),
        (["x/a/e.h5", "x/b/f.h5"], ["e", "f"]),
        (["x/a/e.h5", "x/a/e.hdf5"], ["e#0", "e#1"]),
    ],
)
def test_names_tell_files_apart(tmp_path, files, names):
    (tmp_path / "x").mkdir()
    paths = [store(tmp_path / name, {"v": 1}) for name in files]
    assert load(paths, record=".").record.values.tolist() == names


@pytest.mark.parametrize("pattern", ["*/*.h5", "**/*.h5", "{1..%d}/e.h5"])
def test_a_name_lasts_when_a_file_of_the_same_stem_arrives(tmp_path, pattern):
    for last, names in ((1, ["1/e"]), (2, ["1/e", "2/e"])):
        store(tmp_path / f"{last}/e.h5", {"v": 1})
        ds = load(tmp_path / pattern.replace("%d", str(last)), record=".")
        assert ds.record.values.tolist() == names


def test_a_renamed_file_is_another_cache_and_a_moved_one_is_not(tmp_path):
    first = store(tmp_path / "x" / "a.h5", {"v": 1})
    moved, renamed = (shutil.copy(first, tmp_path / name) for name in ("a.h5", "b.h5"))
    caches = [lazyds.materialize(Records(path, record=".")) for path in (first, moved, renamed)]
    assert [each.record.values.tolist() for each in caches] == [["a"], ["a"], ["b"]]
    assert caches[0].encoding["source"] == caches[1].encoding["source"]


def test_robomimic(tmp_path):
    path = robomimic(tmp_path / "lift.h5")
    plain = load(path, **advised(refusal(path), "group"))
    assert plain.record.values.tolist() == ["demo_0"] * 3 + ["demo_1"] * 5 + ["demo_2"] * 4
    assert "env_args" not in plain

    robomimic(tmp_path / "can.h5", (2, 6, 3))
    ds = lazyds.materialize(Records(tmp_path / "*.h5", group="data", record="*"))
    names = [f"{task}/demo_{number}" for task in ("can", "lift") for number in range(3)]
    steps = [2, 6, 3, 3, 5, 4]
    assert ds.record.values.tolist() == np.repeat(names, steps).tolist()
    assert ds.num_samples.values.tolist() == np.repeat(steps, steps).tolist()
    assert ds["obs.eef"].values[:, 0].tolist() == np.repeat([0, 1, 2] * 2, steps).tolist()
    assert ds.env_args.values.tolist() == ["can"] * 11 + ["lift"] * 12
    assert ds.total.values.tolist() == [11] * 11 + [12] * 12
    parts = [set(each.record.values) for each in lazyds.split(ds, [0.5, 0.5], seed=0)]
    assert sorted([*parts[0], *parts[1]]) == names

    for options in ({}, {"record": "*"}):
        message = refusal(tmp_path / "*.h5", **options)
        options = advised(message, "record" if options else "group")
        assert load(tmp_path / "*.h5", **options).sizes["sample"] == 23


@pytest.mark.parametrize("record", [None, "*"])
def test_episodes_of_one_length_say_which_kinds_to_add(tmp_path, record):
    path, options = robomimic(tmp_path / "a.h5", (4, 4)), {"group": "data", "record": record}
    ds = load(path, **options, **advised(refusal(path, **options), "kinds"))
    assert ds["obs.object"].shape == (8, 10)


def test_long_text_for_each_step_warns_also_on_a_hit(tmp_path):
    path = robomimic(tmp_path / "a.h5", (30, 50), "x" * 5000)
    for call in (lazyds.open, lazyds.materialize, lazyds.materialize):
        with pytest.warns(LazydsWarning, match="'model_file'.*keys=.*kinds='per_record'"):
            call(Records(path, group="data"))
    assert "model_file" not in load(path, group="data", keys=["actions", "obs/eef"])
    once = load(path, group="data", keys=["model_file"], kinds="per_record")
    assert [text[-2:] for text in once.model_file.values] == ["x0", "x1"]


def test_long_text_that_differs_by_step_is_no_waste(tmp_path):
    arrays = {f"e{n}/text": [f"{step:3000}" for step in range(n)] for n in (20, 30)}
    assert load(store(tmp_path / "a.h5", arrays), kinds="per_system").sizes["sample"] == 50


@pytest.mark.parametrize("sizes", [(2, 2, 1), (2, 2)])
def test_records_two_levels_down(tmp_path, sizes):
    path = configs(tmp_path / "train.h5", sizes)
    ds = load(path, **advised(refusal(path), "record"))
    places = [(batch, number) for batch, size in enumerate(sizes) for number in range(size)]
    assert ds.record.values.tolist() == [f"train/batch_{b}/config_{n}" for b, n in places]
    assert ds.batch.values.tolist() == [batch for batch, _ in places]
    assert_samples(ds, "positions", [np.full((4 + b + n, 3), 10 * b + n) for b, n in places])
    assert load(path, record="batch_1/*").batch.values.tolist() == [1, 1]
    assert load(path, **advised(refusal(path, group="batch_*"), "record")).identical(ds)


def test_files_with_a_top_group_of_their_own(tmp_path):
    for number in (1, 2):
        arrays = {f"gdb_{number}/m{number}{n}/energy": number for n in range(2)}
        store(tmp_path / f"{number}.h5", arrays)
    ds = load(tmp_path / "*.h5", **advised(refusal(tmp_path / "*.h5"), "record"))
    assert ds.energy.values.tolist() == [1, 1, 2, 2]


def test_numbered_groups_that_became_variables_warn_also_on_a_hit(tmp_path):
    path = store(tmp_path / "a.h5", {f"b{b}/c{c}/energy": 1.0 for b in (0, 1) for c in (0, 1, 2)})
    for _ in range(2):
        with pytest.warns(LazydsWarning, match=r"record='\*/\*'.*record='\*'"):
            lazyds.materialize(Records(path))
    assert [load(path, record=each).sizes["sample"] for each in ("*/*", "*")] == [6, 2]


def test_files_whose_records_have_one_name_warn_also_on_a_hit(tmp_path):
    for number in range(3):
        store(tmp_path / f"{number}.h5", {f"obs/{key}": np.zeros(2 + number) for key in "ab"})
    for _ in range(2):
        with pytest.warns(LazydsWarning, match="same name, 'obs'") as caught:
            lazyds.materialize(Records(tmp_path / "*.h5"))
    ds = load(tmp_path / "*.h5", **advised(caught[0].message, "record"))
    assert [each.sizes["sample"] > 0 for each in lazyds.split(ds, [0.6, 0.4], seed=0)] == [True] * 2


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("lengths", [(6, 6, 6), (6, 2, 9)])
def test_a_dataset_for_each_waveform(tmp_path, lengths, storage):
    traces = [np.random.default_rng(n).random((size, 3)) for n, size in enumerate(lengths)]
    arrays = {f"data/t{n}": each for n, each in enumerate(traces)} | {"data/rate": 100, "v": "1"}
    attrs = {f"data/t{n}": {"p": n, "snr": [n] * 3, "at": [0] * 3, "units": "m"} for n in range(3)}
    path = store(tmp_path / "stead.h5", arrays, attrs, **storage)
    options = {"group": "data", **advised(refusal(path, group="data"), "record")}
    ds = lazyds.materialize(Records(path, **options))
    assert set(ds.data_vars) - {"record"} == {"data", "p", "snr", "at", "rate", "v"}
    assert_samples(ds, "data", traces)
    assert ds["data"].attrs["units"] == "m"
    assert ds.record.values.tolist() == ["stead/t0", "stead/t1", "stead/t2"]
    assert ds.snr.values[:, 0].tolist() == ds.p.values.tolist() == [0, 1, 2]
    assert (ds.rate.values.tolist(), ds.v.values.tolist()) == ([100] * 3, ["1"] * 3)
    rows = load(path, **options, keys={"wave": "data", "p": "p"}, kinds="per_system")
    np.testing.assert_array_equal(rows.wave, np.concatenate(traces))
    assert rows.p.values.tolist() == np.repeat([0, 1, 2], lengths).tolist()
    assert "['data', " in refusal(path, **options, keys=["wave"])


def test_scalars_are_records_where_nothing_else_is(tmp_path):
    ds = load(store(tmp_path / "a.h5", {"x": "one", "y": "two"}), record="*")
    assert ds["data"].values.tolist() == ["one", "two"]


def test_the_nearest_value_of_a_name_wins(tmp_path):
    arrays = {"rate": 1, "a/rate": 2, "a/x/rate": 3, "a/y/v": 0, "a/x/v": 0, "b/x/v": 0, "c/x/v": 0}
    path = store(tmp_path / "f.h5", arrays, {"c": {"rate": 4}})
    assert load(path, record="*/*").rate.values.tolist() == [3, 2, 1, 4]
    assert load(path, group="b/x", record=".", keys=["rate"]).rate.values.tolist() == [1]


def test_groups_beside_datasets(tmp_path):
    path = store(tmp_path / "a.h5", {"t0": [1, 2], "t1": [3, 4], "meta/v": 1})
    assert "both groups" in refusal(path, record="*")
    assert load(path, record="t*")["data"].values.tolist() == [[1, 2], [3, 4]]
    with pytest.warns(LazydsWarning, match="1 record lacking"):
        assert load(path, record="*", keys=["data"], on_missing="skip").sizes["sample"] == 2


def test_links_to_other_files_count_only_where_they_fit(tmp_path):
    path = store(tmp_path / "a.h5", {"e0/v": 1})
    with h5py.File(path, "a") as file:
        file["other"] = h5py.ExternalLink(store(tmp_path / "b.h5", {"e1/v": 2}), "e1")
    assert load(path, record="e*").v.values.tolist() == [1]
    assert "another file" in refusal(path, record="*")


def test_a_pattern_that_fits_nothing_shows_what_there_is(tmp_path):
    path = robomimic(tmp_path / "a.h5")
    assert "['data/demo_0', 'data/demo_1'" in refusal(path, record="data/episode_*")
    assert "['data', 'mask']" in refusal(path, record="episodes/*")
    assert "'env_args'" in refusal(path, record="data/*", keys=["env"])


@pytest.mark.parametrize("record", ["", "/", "**", "../*", 2, ["*"]])
def test_bad_patterns(record):
    with pytest.raises(SourceError, match="record must be a pattern"):
        Records("a.h5", record=record)


def test_records_that_are_packed_differently_are_refused(tmp_path):
    paths = [
        store(tmp_path / f"{n}.h5", {"t": np.ones(n + 2, "i2")}, {"t": {"scale_factor": scale}})
        for n, scale in enumerate([0.5, 0.5, 0.25])
    ]
    assert lazyds.open(Records(paths[:2], record=".")).t.size == 5
    with pytest.raises(SourceError, match=r"scale_factor=0\.5 in .*=0\.25 in .*decode_cf=True"):
        lazyds.open(Records(paths, record="."))
