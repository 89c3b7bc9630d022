import datetime
import gzip
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lazyds

CLEAN = "id,age,score,text\n007,34,1.5,a cat\n010,61,-0.25,NA\n"
WANTED = {"age": [34, 61], "score": [1.5, -0.25], "text": ["a cat", "NA"]}
ROWS = [
    {"id": "007", "age": 34, "score": 1.5, "text": "a cat"},
    {"id": "010", "age": 61, "score": -0.25, "text": "NA"},
]


def joined(table, names=("x/007.jpg", "x/010.jpg"), **options):
    return lazyds.join(xr.Dataset({"name": ("sample", list(names))}), table, on="id", **options)


def values_of(ds):
    return {name: ds[name].values.tolist() for name in ds if name != "name"}


@pytest.fixture
def file(tmp_path):
    def write(content, name="t.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


SAVED = {
    "clean.csv": CLEAN,
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "bars.txt": CLEAN.replace(",", " | "),
    "spaces.txt": CLEAN.replace("a cat", '"a cat"').replace(",", "  "),
    "decimal-commas.csv": CLEAN.replace(",", ";").replace(".", ","),
    "title.csv": 'sep=,\n"Ages, by id",,,\nid,,,\n\n' + CLEAN,
    "empty-rows.csv": CLEAN.replace("\n", "\n,,,\n \n"),
    "mark.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig") + b"\x1a",
    "unicode.txt": CLEAN.replace(",", "\t").replace("-", "\N{MINUS SIGN}").encode("utf-16"),
    "zeros-lost.csv": CLEAN.replace("007", "7").replace("010", "10.0"),
    "empty-columns.csv": "".join(f",{line},,\r" for line in CLEAN.splitlines()),
    "index.csv": pd.DataFrame(ROWS).to_csv(),
    "end-to-end.csv": CLEAN.replace("010", "id,age,score,text\n010"),
    "note.csv": CLEAN + "\nSource: a survey\n",
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "array.json": json.dumps(ROWS, indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them(file, name):
    ds = joined(file(SAVED[name], name))
    assert values_of(ds) == WANTED
    assert (ds.age.dtype, ds.score.dtype) == (np.int64, np.float64)


def test_parquet_keeps_dtypes_and_lists(tmp_path, file):
    pytest.importorskip("pyarrow")
    boxes = [[[1.0, 2.0], [3.0, 4.0]], []]
    found = [[{"kind": "cat"}], [{"kind": "dog"}, {"kind": "owl"}]]
    frame = pd.DataFrame(ROWS).assign(boxes=boxes, found=found).astype({"score": "float32"})
    frame.to_parquet(tmp_path / "t.parquet")
    ds = joined(tmp_path / "t.parquet")
    assert values_of(ds) == WANTED | {"boxes": boxes[0], "found_kind": ["cat", "dog", "owl"]}
    assert (ds.score.dtype, ds.found_kind_value_count.values.tolist()) == (np.float32, [1, 2])
    with pytest.raises(lazyds.SourceError, match="not a whole Parquet"):
        joined(file((tmp_path / "t.parquet").read_bytes()[:-9]))


@pytest.mark.parametrize(
    ("one", "other", "wanted"),
    [
        ("TRUE", "false", [True, False]),
        ("01234", "99999", ["01234", "99999"]),
        ("1", "1e3", [1.0, 1000.0]),
        ("-0,125", "1,250", [-0.125, 1.25]),
        ("1,250.75", "3", [1250.75, 3.0]),
        ("1.250,75", "1\xa0000,5", [1250.75, 1000.5]),
        ("1,250,000", "3", [1250000, 3]),
        ("1.250", "3", [1.25, 3.0]),
        ("2024-01-02", "03.04.2024", ["2024-01-02", "03.04.2024"]),
        ("['a', 'b, c']", '["d"]', ["a", "b, c", "d"]),
        ("[(1, 2)]", "[]", [[1, 2]]),
        ("[laughs]", "[sighs]", ["[laughs]", "[sighs]"]),
        ('"Hi" she said', '"open', ['"Hi" she said', '"open']),
    ],
)
def test_what_cells_spell(file, one, other, wanted):
    found = joined(file(f"id\tv\n007\t{one}\n010\t{other}\n")).v.values.tolist()
    assert repr(found) == repr(wanted)


def test_the_types_of_a_frame_are_kept():
    day = datetime.date(2024, 1, 2)
    frame = pd.DataFrame(
        {
            "id": [7.0, 10.0, None],
            "small": pd.array([1, 2, None], "Int8"),
            "kind": pd.Categorical(["a", "b", None]),
            "day": [day, day, None],
            "zoned": pd.to_datetime(["2024-01-02T01:00+01:00"] * 2 + [None]),
            "points": [np.ones((2, 3), "f4"), np.ones((1, 3), "f4"), None],
        }
    )
    ds = joined(frame)
    assert (ds.small.dtype, ds.points.dtype, ds.points.shape) == (np.int8, np.float32, (3, 3))
    assert ds.kind.values.tolist() == ["a", "b"]
    assert (ds.day.values == np.datetime64(day)).all()
    assert (ds.zoned.values == np.datetime64(day)).all()


@pytest.mark.parametrize(
    ("cell", "blank", "wanted"),
    [("3", "NA", "[3.0, nan]"), ("a", "", "['a', '']"), ("[1]", "", "[1]")],
)
def test_empty_cells_are_reported(file, cell, blank, wanted):
    with pytest.warns(lazyds.LazydsWarning, match="no 'v' in 1 row, first in line 3"):
        assert str(joined(file(f"id,v\n007,{cell}\n010,{blank}\n")).v.values.tolist()) == wanted


def test_a_row_of_units_is_refused_or_left_out(file):
    table = file(CLEAN.replace("\n", "\n,years,m,\n", 1))
    with pytest.raises(lazyds.SourceError, match="no 'id' in 1 row, first in line 2"):
        joined(table)
    with pytest.warns(lazyds.LazydsWarning, match="no 'id' in 1 row"):
        assert values_of(joined(table, on_missing="skip")) == WANTED


def test_a_sample_may_be_called_as_the_heading_is(file):
    assert joined(file("id,v\nego,1\nid,2\n"), ["id", "ego"]).v.values.tolist() == [2, 1]


def test_one_json_object_is_not_called_invalid(file):
    with pytest.raises(lazyds.SourceError, match="one JSON object, and not a list of rows"):
        joined(file(json.dumps({"annotations": ROWS}, indent=2), "coco.json"))


def test_the_stated_limits(file):
    assert values_of(joined(file("A title\n" * 99 + CLEAN))) == WANTED
    with pytest.raises(lazyds.SourceError, match="no line of headings"):
        joined(file("A title\n" * 100 + CLEAN))
    assert len(joined(file(CLEAN.replace("a cat", "x" * 131_072))).text.values[0]) == 131_072
    with pytest.raises(lazyds.SourceError, match=r"Line 2 .* field limit"):
        joined(file(CLEAN.replace("a cat", "x" * 131_073)))


def test_the_closest_key_wins(file):
    table = file("id,v\nval/1.jpg,1\n1.jpg,2\n7,3\n007,4\n")
    assert joined(table, ["1.jpg", "007.jpg"]).v.values.tolist() == [2, 4]
    with pytest.raises(lazyds.SourceError, match=r"'7' in line 2 .* fits several"):
        joined(file("id,v\n7,1\n"), ["07.jpg", "007.jpg"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no line of headings"),
        ("007,3\n010,4\n", r"no line of headings with 'id'.*'007,3'.*names="),
        ("id,v\n007,1,5\n010,2\n", "Line 2 .* more cells .* decimal comma"),
        ("id,v,\n007,1,5\n010,2,\n", "Line 2 .* more cells"),
        ('id,v\n007,"1,5"\n010,2\n', "'1,5' in line 2, .* decimal comma or a list"),
        ("id\tv\n007\t1,3\n010\t2\n", "decimal comma or a list"),
        ("id;v\n007;1,500\n010;2\n", "'1,500' in line 2, .* decimals or for thousands"),
        ("id;v\n007;900\n010;1.500\n", "'1.500' in line 3, .* decimals or for thousands"),
        ("id;v\n007;1,5\n010;2.5\n", "one kind of decimal mark"),
        ("id,v\n007,3\n010,unknown\n", "'unknown' in line 3, among cells that look like numbers"),
        ("id,v\n007,45%\n010,5%\n", "'45%' in line 2"),
        ("id,v\n007,16 0\n010,1 2\n", r"'16 0' in line 2.*str\.split"),
        ("id,v\n007,[1 -2]\n010,[3]\n", "not a whole list with commas"),
        ("id,v\n007,['a' 'b']\n010,['c']\n", "not a whole list with commas"),
        ('id,v\n007,"open\n010,b\n', "Line 2 .* quotes"),
        ("id,v,v\n007,1,2\n010,3,4\n", "2 columns named 'v'"),
        ("id,v\n007,1\n010,2\n007.jpg,1\n", "twice, in line 2 and line 4"),
        ("id,survey 3\n\nid,v\n007,a\n010,b\n", "Lines 1 and 3 .* title"),
        ("id,v,w\n007,a,b\nid,w,v\n010,b,a\n", "Lines 1 and 3 .* the same columns"),
        ("id,sample\n007,1\n010,2\n", "name is taken"),
        ("id,v\n007,é\n".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_bad_tables(file, content, message):
    with pytest.raises(lazyds.SourceError, match=message):
        joined(file(content))


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ("1", '"2"', "'2' for 'v' in line 2, which is text, but a number in line 1, 1"),
        ("[1]", "2", "a number, but a list"),
        ("[[1, 2]]", "[[1, 2], [3]]", "line 2, which is an inner list of 1, but one of 2"),
        ("-1", str(2**63), "over 63 bits"),
        ("null", str(2**53 + 1), "9007199254740993 for 'v' in line 2, .* would round"),
        ("[]", "[" * 40 + "]" * 40, "nested over"),
        ("1", "2,", "Line 2 .* not valid JSON"),
    ],
)
def test_bad_json_lines(file, one, other, message):
    text = f'{{"id": "007", "v": {one}}}\n{{"id": "010", "v": {other}}}\n'
    with pytest.raises(lazyds.SourceError, match=message):
        joined(file(text, "t.jsonl"))


def test_a_gap_does_not_round_long_whole_numbers(file):
    frame = pd.DataFrame({"id": ["007", "010"], "v": pd.array([-(2**53) - 1, None], "Int64")})
    for table in (frame, file(frame.to_csv(index=False))):
        with pytest.raises(lazyds.SourceError, match="would round"):
            joined(table)
        assert values_of(joined(table, ["007"])) == {"v": [-(2**53) - 1]}
