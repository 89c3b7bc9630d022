"""Which files make a sample."""

import unicodedata

import pytest

import lazyds
from lazyds.sources.archives.members import MemberIndex
from tests.sources.images.making import names_of, picture, write_folder, write_tar, write_zip
from tests.sources.samples.making import opened, write_shard

PAIR = {"a": "a/*.txt", "b": "b/*.txt"}


def texts(*names):
    """Each file says its own name."""
    return {name: name.encode() for name in names}


def rows_of(ds):
    return list(zip(*(ds[name].values.tolist() for name in ds.data_vars), strict=True))


@pytest.mark.parametrize("write", [write_tar, write_zip, write_folder])
def test_equal_parts_pair_in_natural_order(tmp_path, write):
    parts = [("x", "2"), ("x", "10"), ("x", "deep/1"), ("Y", "01"), ("Y", "1")]
    names = [f"{area}/{side}/{rest}.txt" for area, rest in parts for side in "ab"]
    members = texts(*reversed(names), "x/c/2.txt", "x/a/.hidden.txt", "__MACOSX/x/a/3.txt")
    suffix = {write_tar: ".tar", write_zip: ".zip", write_folder: ""}[write]
    ds = opened(write(tmp_path / f"set{suffix}", members), {"a": "*/a/*.txt", "b": "*/b/*.txt"})
    assert rows_of(ds) == [(f"{x}/a/{y}.txt", f"{x}/b/{y}.txt", f"{x}/{y}") for x, y in parts]


def test_more_literal_text_wins_in_any_order(tmp_path):
    path = write_tar(tmp_path / "a.tar", texts("1.txt", "1.en.txt", "1.2.txt", "1.2.en.txt"))
    for fields in ({"any": "*.txt", "en": "*.en.txt"}, {"en": "*.en.txt", "any": "*.txt"}):
        ds = opened(path, fields)
        assert ds["any"].values.tolist() == ["1.txt", "1.2.txt"]
        assert ds["en"].values.tolist() == ["1.en.txt", "1.2.en.txt"]
    with pytest.raises(lazyds.SourceError, match=r"'1.en.txt' fits both '\*en.txt' and '1.\*.txt'"):
        opened(path, {"a": "*en.txt", "b": "1.*.txt"})


def test_names_as_cameras_and_macs_write_them(tmp_path):
    apart = unicodedata.normalize("NFD", "a/été [1].TXT")
    ds = opened(write_tar(tmp_path / "a.tar", texts(apart, "./b/été [1].txt")), PAIR)
    assert rows_of(ds) == [(apart, "./b/été [1].txt", "été [1]")]


def test_a_sample_may_span_archives_which_a_pattern_may_name(tmp_path):
    paths = [write_zip(tmp_path / f"{side}.zip", texts(f"{side}/1.txt")) for side in "ab"]
    for path in (paths, tmp_path):
        assert rows_of(opened(path, PAIR)) == [("a/1.txt", "b/1.txt", "1")]
    flat = [write_tar(tmp_path / f"{side}.tar", {"1.txt": side.encode()}) for side in "ab"]
    assert rows_of(opened(flat, {"a": "a.tar/*.txt", "b": "b.tar/*.txt"})) == [("a", "b", "1")]


def test_shards_that_reuse_names_are_kept_apart(tmp_path):
    for shard in (9, 10):
        write_tar(tmp_path / f"{shard}.tar", {"a/0.txt": b"a%d" % shard, "b/0.txt": b"b%d" % shard})
    assert rows_of(opened(tmp_path, PAIR)) == [("a9", "b9", "9.tar/0"), ("a10", "b10", "10.tar/0")]


def test_two_files_for_one_place_are_refused(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("1.txt", b"old"), ("1.txt", b"new")])
    with pytest.raises(lazyds.SourceError, match=r"same field of one sample: '1.txt', '1.txt'"):
        opened(path, {"a": "*.txt"})


def test_a_sample_that_lacks_a_field(tmp_path):
    path = write_tar(tmp_path / "a.tar", texts("a/1.txt", "a/2.txt", "b/2.txt", "b/3.txt"))
    with pytest.raises(
        lazyds.SourceError, match=r"a.tar has 1 sample without.*'b'.*'a/1.txt'.*skip"
    ):
        opened(path, PAIR)
    for _ in range(2):
        with pytest.warns(
            lazyds.LazydsWarning, match="Skipped 2 samples lacking a field.*'1', '3'"
        ):
            ds = opened(path, PAIR, on_missing="skip")
        assert (names_of(ds), ds.attrs["skipped"]) == (["2"], ["1", "3"])


@pytest.mark.parametrize("per_file", [False, True])
def test_a_cache_hit_tells_what_was_skipped(tmp_path, per_file):
    path = write_tar(tmp_path / "a.tar", {"1.png": picture(), "1.txt": b"", "2.png": b"cut"})
    for source, name in (
        (lazyds.Samples(path, {"image": "*.png", "text": "*.txt"}, on_missing="skip"), "2"),
        (lazyds.Images(path, on_error="skip"), "2.png"),
    ):
        for start in ("Skipped 1", "lacks 1 sample"):
            with pytest.warns(lazyds.LazydsWarning, match=f"{start}.*'{name}'") as caught:
                lazyds.materialize(source, per_file=per_file)
            assert len(caught) == 1


@pytest.mark.parametrize("on_missing", ["raise", "skip"])
def test_patterns_that_pair_nothing_show_both_names(tmp_path, on_missing):
    path = write_tar(tmp_path / "a.tar", texts("a/1.txt", "b/1_gt.txt"))
    with pytest.raises(lazyds.SourceError, match=r"'1'.*No sample has every field.*'1_gt'"):
        opened(path, PAIR, on_missing=on_missing)


@pytest.mark.parametrize("pattern", ["a/*.txt", "*.png"])
@pytest.mark.parametrize("write", [write_tar, write_folder])
def test_a_pattern_that_matches_nothing_shows_names(tmp_path, write, pattern):
    path = write(tmp_path / ("a.tar" if write is write_tar else "a"), texts("top/a/1.txt"))
    with pytest.raises(lazyds.SourceError, match=r"'x' by its pattern .* such as 'top/a/1.txt'"):
        opened(path, {"x": pattern}, on_missing="skip")


def test_the_files_tell_the_kind_where_a_pattern_has_no_suffix(tmp_path):
    folder = write_folder(tmp_path / "set", {"images/1.png": picture()})
    assert opened(folder, {"image": "images/*"}, size=4)["image"].shape == (1, 3, 4, 4)
    write_folder(folder, {"images/Thumbs.db": b"x"})
    with pytest.raises(lazyds.SourceError, match=r"several kinds.*Thumbs.db"):
        opened(folder, {"image": "images/*"})


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ("*.jpg", {}, "fields must map"),
        ({}, {}, "fields must map"),
        ({"name": "*.txt"}, {}, "cannot name a field"),
        ({"a/b": "*.txt"}, {}, "cannot name a field"),
        ({"a": ["*.jpg", "*.png"]}, {}, "must be text"),
        ({"a": "jpg"}, {}, r"a single \*"),
        ({"a": "**/*.jpg"}, {}, "also spans folders"),
        (PAIR, {"kinds": {"c": "mask"}}, "kinds must map"),
        (PAIR, {"kinds": {"a": "masks"}}, "kind of 'a' must be one of"),
        (PAIR, {"on_missing": "ignore"}, "on_missing must be"),
        (PAIR, {"size": 0}, "size must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(fields, options, message):
    with pytest.raises(lazyds.SourceError, match=message):
        lazyds.Samples("absent", fields, **options)


def test_reopening_looks_at_no_member(tmp_path, monkeypatch):
    path = write_shard(tmp_path)
    opened(path, size=4)
    for method in ("fill", "inner_names"):
        monkeypatch.setattr(MemberIndex, method, None)
    assert opened(path, size=6)["mask"].shape == (9, 6, 6)
