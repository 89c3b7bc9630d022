import collections
import json
import pickle

import numpy as np
import pytest

import lazyds
from lazyds.fetch.workspace import Workspace
from tests.sources.images.making import (
    labels_of,
    names_of,
    opened,
    pictures,
    write_folder,
    write_tar,
)

MAP = {"owl": 0, "cat": 1, "café": 2}
LINES = "owl\ncat\ncafé\n"


@pytest.fixture
def folders(tmp_path):
    return write_tar(tmp_path / "t.tar", pictures(["café/1.png", "cat/1.png", "owl/1.png"]))


@pytest.fixture
def flat(tmp_path):
    return write_tar(tmp_path / "val.tar", pictures(["v_1.JPEG", "v 2.JPEG", "v_10.JPEG"]))


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("map.txt", LINES),
        ("map.txt", LINES.strip()),
        ("map.TXT", LINES.replace("\n", " \r\n").encode("utf-8-sig") + b"\r\n\r\n"),
        ("map.txt", LINES.replace("\n", "\r")),
        ("classes", LINES.encode("utf-16")),
        ("map.json", json.dumps(MAP)),
        ("map.json", json.dumps(list(MAP), ensure_ascii=False).encode("utf-8-sig")),
        ("map.json", json.dumps({name: str(n) for name, n in MAP.items()}).encode("utf-16")),
        ("map.pkl", pickle.dumps(MAP, 0)),
        ("map.pkl", pickle.dumps(collections.OrderedDict(MAP))),
    ],
    ids=lambda value: value if str(value).startswith("map") else "",
)
@pytest.mark.slow
def test_class_map_files(tmp_path, folders, name, content):
    source = lazyds.Images(folders, class_map=written(tmp_path, name, content))
    ds = lazyds.open(source)
    assert (labels_of(ds), ds.attrs["class_to_index"]) == ([2, 1, 0], MAP)
    plain = lazyds.Images(folders, class_map=MAP)
    assert source.identify(Workspace()) == plain.identify(Workspace())


@pytest.mark.parametrize(
    "class_map", [list(MAP), np.array(list(MAP)), {k: np.int64(v) for k, v in MAP.items()}]
)
def test_class_maps_in_memory(folders, class_map):
    assert opened(folders, class_map=class_map).attrs["class_to_index"] == MAP


def test_numbers_may_repeat_and_accents_may_be_stored_apart(folders):
    assert labels_of(opened(folders, class_map={"cafe\u0301": 7, "cat": 3, "owl": 3})) == [7, 3, 3]


def test_a_class_map_is_found_in_the_folder(tmp_path):
    write_folder(tmp_path, {**pictures(["a/1.png", "b/1.png"]), "order.txt": b"b\na\n"})
    assert labels_of(opened(tmp_path, class_map="order.txt")) == [1, 0]


def test_blank_and_repeated_lines_count_as_in_timm(tmp_path, folders):
    path = written(tmp_path, "map.txt", "owl\n\ncat\ncafé\nowl\n")
    with pytest.warns(lazyds.LazydsWarning) as warned:
        assert labels_of(opened(folders, class_map=path)) == [3, 2, 4]
    assert "Line 2" in str(warned[0].message)
    assert "repeats 'owl'" in str(warned[1].message)


def test_train_and_validation_share_a_map(tmp_path):
    train = write_tar(tmp_path / "train.tar", pictures(["a/1.png", "b/1.png", "c/1.png"]))
    shared = lazyds.materialize(lazyds.Images(train, size=4)).attrs["class_to_index"]
    val = write_tar(tmp_path / "val.tar", pictures(["a/1.png", "c/1.png", "d/1.png", "d/2.png"]))
    with pytest.warns(lazyds.LazydsWarning, match="Left out 2 images .*'d'"):
        ds = opened(val, class_map=shared)
    assert (names_of(ds), labels_of(ds)) == (["a/1.png", "c/1.png"], [0, 2])
    assert ds.attrs == {"class_to_index": shared, "outside_class_map": {"d": 2}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("map.txt", "\n", "names no classes"),
        ("map.txt", LINES.encode("cp1252"), r"not UTF-8 text \(line 3\)"),
        ("map.txt", "ant,0\nbee,1\n", "No image .* is in the class map.*'ant,0'.*{'café': 0"),
        ("map.json", '{"owl": 0,}', "not valid JSON.*line 1"),
        ("map.json", '{"owl": 0, "owl": 1}', "two values"),
        ("map.json", '{"owl": 0.5}', "whole numbers"),
        ("map.json", '{"owl": "bird"}', "Give such a dict"),
        ("map.json", '[["owl", 0]]', "not a name"),
        ("map.pkl", pickle.dumps(MAP)[:-5], "not a whole pickle"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_class_maps(tmp_path, folders, name, content, message):
    with pytest.raises(lazyds.SourceError, match=message):
        opened(folders, class_map=written(tmp_path, name, content))


def test_a_pickle_runs_no_code(tmp_path, folders):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(lazyds.SourceError, match=r"io\.open.*runs no code"):
        opened(folders, class_map=written(tmp_path, "map.pkl", pickle.dumps({"owl": Opens()})))
    assert not (tmp_path / "ran").exists()


def test_a_class_map_needs_classes_and_a_file(tmp_path, flat):
    with pytest.raises(lazyds.SourceError, match="labels="):
        opened(flat, class_map=["a"])
    with pytest.raises(lazyds.MissingFileError, match=r"gone\.txt"):
        opened(flat, class_map=tmp_path / "gone.txt")


OBJECTS = [
    {"text": "a caption", "file_name": f"{name}.JPEG", "label": label}
    for name, label in {"v_1": "n10", "v 2": "n9", "v_10": "n10"}.items()
]
LABEL_FILES = {
    "spaces": "v_1.JPEG n10\nv 2.JPEG  n9\nv_10.JPEG n10\n",
    "tabs": "v_10\tn10\r\nv_1\tn10\r\nv 2\tn9\r\n\r\n",
    "spreadsheet": 'My labels;\n;\nfile;kind\n"v_1.JPEG";n10\n;\n"v 2.JPEG"; n9\nv_10.JPEG;n10',
    "pandas": ",file,label\n0,v_1.JPEG,n10\n1,v 2.JPEG,n9\n2,v_10.JPEG,n10\n",
    "turned": "n10,val/v_1.JPEG\nn9,val\\v 2.JPEG\nn10,./v_10.JPEG\n".encode("utf-16"),
    "kaggle": "ImageId,PredictionString\nv_1,n10 1 2 3 4\nv 2,n9 5 6 7 8\nv_10,n10 2 2 3 4 \n",
    "unheaded-index": ",file,breed\n0,v_1.JPEG,n10\n1,v 2.JPEG,n9\n2,v_10.JPEG,n10\n",
    "boxed": "v_1.JPEG\tn10\t0\t3\t4\t6\nv 2.JPEG\tn9\t1\t3\t4\t6\nv_10.JPEG\tn10\t0\t3\t4\t6\n",
    "metadata.jsonl": "\n".join(map(json.dumps, OBJECTS)),
    "objects.json": json.dumps(OBJECTS),
    "in-order": "n9\nn10\nn10\n",
    "as.json": json.dumps({"v_1.JPEG": "n10", "v 2.JPEG": "n9", "v_10.JPEG": "n10"}),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_label_files(tmp_path, flat, name):
    ds = opened(flat, labels=written(tmp_path, name, LABEL_FILES[name]))
    found = dict(zip(names_of(ds), labels_of(ds), strict=True))
    if name == "in-order":
        assert labels_of(ds) == [0, 1, 1]
    else:
        assert found == {"v_1.JPEG": 1, "v 2.JPEG": 0, "v_10.JPEG": 1}
    assert ds.attrs["class_to_index"] == {"n9": 0, "n10": 1}


def test_whole_numbers_are_labels_as_they_are(flat):
    ds = opened(flat, labels={"v_1": np.int64(65), "v 2": "3", "v_10": 970.0})
    assert dict(zip(names_of(ds), labels_of(ds), strict=True))["v_10.JPEG"] == 970
    assert ds.attrs["class_to_index"] == {"3": 3, "65": 65, "970": 970}
    assert labels_of(opened(flat, labels=[5, 0, 5], class_map={5: 0, 0: 1})) == [0, 1, 0]
    with pytest.raises(lazyds.SourceError, match="use numbers as they are"):
        opened(flat, labels=[1, 0, 1], class_map=["cat", "dog"])


def test_labels_from_savetxt(tmp_path, flat):
    np.savetxt(tmp_path / "labels.txt", [970, 0, 65])
    assert labels_of(opened(flat, labels=tmp_path / "labels.txt")) == [970, 0, 65]


def test_labels_go_through_the_class_map(flat):
    assert labels_of(opened(flat, labels=["c", "a", "c"], class_map=["a", "b", "c"])) == [2, 0, 2]


def test_images_and_labels_that_lack_the_other(flat):
    labels = {"v_1": "a", "v_10": "b"}
    with pytest.raises(lazyds.SourceError, match=r"no class from labels=: 'v 2\.JPEG'"):
        opened(flat, labels=labels)
    with pytest.warns(lazyds.LazydsWarning, match="Skipped 1"):
        assert opened(flat, labels=labels, on_error="skip").attrs["skipped"] == ["v 2.JPEG"]
    with pytest.warns(lazyds.LazydsWarning, match="1 missing image: 'v_3'"):
        opened(flat, labels=labels | {"v 2": "a", "v_3": "c"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x.png a\ny.png b\nz.png c\n", "names none of the images"),
        ("v_1.JPEG\nv 2.JPEG\nv_10.JPEG\n", "names none|0 columns"),
        ("label\na\nb\nc\n", "lists 4 classes.* 3 images"),
        ("", "lists 0 classes"),
        ("v_1,a,7\nv 2,b,8\nv_10,c,9\n", "2 columns beside"),
        ("v_1.JPEG -1 1\nv 2.JPEG 1 1\nv_10.JPEG 1 -1\n", "2 columns beside"),
        ("v_1.JPEG a 0 9\nv 2.JPEG a 3 7\nv_10.JPEG b 1 8\n", "3 columns beside"),
        ("File,age,sex\nv_1,3,f\n", r"lazyds\.join\(ds, path, on='File'\)"),
        ("v_1,a\nv_1.JPEG,b\n", "two classes"),
        ("v_1,65\nv 2,n/a\nv_10,7\n", "mostly numbers.*'n/a'"),
        ("v_1,1.200\nv 2,3\nv_10,7\n", "mostly numbers.*'1.200'"),
        ("v_1,a\nv 2,\nv_10,c\n", "no class from"),
    ],
)
def test_bad_label_files(tmp_path, flat, content, message):
    with pytest.raises(lazyds.SourceError, match=message):
        opened(flat, labels=written(tmp_path, "labels.csv", content))


def test_images_named_by_number_are_not_taken_for_row_numbers(tmp_path):
    path = write_tar(tmp_path / "t.tar", pictures(["0.png", "1.png", "2.png"]))
    for table in ("id,label\n2,0\n0,1\n1,1\n", ",id,label\n0,2.png,0\n1,0.png,1\n2,1.png,1\n"):
        assert labels_of(opened(path, labels=written(tmp_path, "l.csv", table))) == [1, 1, 0]
    with pytest.raises(lazyds.SourceError, match=r"Columns \[1, 2\]"):
        opened(path, labels=written(tmp_path, "l.csv", ",shot,label\n0,2,a\n1,0,b\n2,1,b\n"))


@pytest.mark.parametrize(
    "table",
    [
        "digit,image_id\n1,0\n2,1\n0,2\n",
        ",id,y\n0,2,0\n1,0,1\n2,1,2\n",
        "label,id\n1,0\n2,1\n0,2\n",
        "id,label,fold\n0,1,0\n1,2,0\n2,0,0\n",
        "0 1\n1 2\n2 0\n",
    ],
)
def test_the_heading_says_which_numbers_are_the_classes(tmp_path, table):
    path = write_tar(tmp_path / "t.tar", pictures(["0.png", "1.png", "2.png"]))
    assert labels_of(opened(path, labels=written(tmp_path, "l.csv", table))) == [1, 2, 0]


def test_a_name_that_fits_two_images(folders):
    with pytest.raises(lazyds.SourceError, match="fits several images"):
        opened(folders, labels={"1.png": "a"})


def test_classes_that_alone_fit_the_names_are_not_taken_for_them(tmp_path):
    path = write_tar(tmp_path / "t.tar", pictures(["0.png", "1.png"]))
    with pytest.raises(lazyds.SourceError, match="names none of the images: it has '17', '18'"):
        opened(path, labels=written(tmp_path, "l.csv", "label,id\n1,17\n0,18\n"))


def test_json_rows_without_a_label_lead_to_join(tmp_path, flat):
    path = written(tmp_path, "m.jsonl", '{"file_name": "v_1.JPEG", "text": "a cat"}')
    with pytest.raises(lazyds.SourceError, match=r"lazyds\.join\(ds, path, on='file_name'\)"):
        opened(flat, labels=path)


PUBLISHED_MAPS = {
    "id2label.json": json.dumps({"2": "café", "0": "owl", "1": "cat"}),
    "config.json": json.dumps({"depth": 3, "id2label": dict(enumerate(MAP))}),
    "index.json": json.dumps({n: [name, "words"] for name, n in MAP.items()}),
    "synsets.txt": "owl a bird, at night\ncat a pet\ncafé a shop, small\n",
    "words.txt": "owl\ta bird\ncat\ta pet\ncafé\ta shop\n",
    "number-first.txt": "1 cat\n0 owl\n2 café\n",
    "headed.csv": 'name;number\n"cat";1\nowl;0\ncafé;2\n',
    "titled.csv": "sep=,\nClasses,\n,\nname,number\nowl,0\n\ncat,1\ncafé,2\n",
    "empty-rows.csv": "owl,0\n,\ncat,1\ncafé,2\n,\n,\n",
    "empty-column.csv": "owl;\ncat;\ncafé;\n",
    "quoted.csv": '"owl"\n"cat"\n"café"\n',
    "colons.txt": "1: cat\n0: owl\n2: café\n",
    "data.yaml": "train: a\n\nnc: 3\nnames:\n  0: owl\n  1: cat\n  2: café\n\n# Get it\nurl: x",
    "pandas.csv": ",class\n0,owl\n1,cat\n2,café\n",
}


@pytest.mark.parametrize("name", PUBLISHED_MAPS)
def test_published_class_maps(tmp_path, folders, name):
    ds = opened(folders, class_map=written(tmp_path, name, PUBLISHED_MAPS[name]))
    assert labels_of(ds) == [2, 1, 0]
    assert list(ds.attrs["class_to_index"].items()) == list(MAP.items())


def test_a_class_table_may_lack_some_classes_and_have_others(tmp_path, folders):
    path = written(tmp_path, "c.csv", "name,number\nowl,4\ncat,1\nelk,2\n")
    with pytest.warns(lazyds.LazydsWarning, match="outside the class map: 'café'"):
        assert labels_of(opened(folders, class_map=path)) == [1, 4]


def test_a_class_without_its_number_is_not_taken_for_a_heading(tmp_path, folders):
    with pytest.raises(lazyds.SourceError, match="the map has 'owl,n/a'"):
        opened(folders, class_map=written(tmp_path, "c.csv", "owl,n/a\ncat,1\ncafé,2\n"))


def test_a_label_table_whose_classes_are_all_empty(tmp_path, flat):
    with pytest.raises(lazyds.SourceError, match="no class beside any"):
        opened(flat, labels=written(tmp_path, "l.csv", "file,label\nv_1.JPEG,\n"))


def test_labels_on_two_lines_of_a_cell_are_not_run_together(tmp_path):
    path = write_tar(tmp_path / "t.tar", pictures(["a.png", "b.png"]))
    table = written(tmp_path, "l.csv", 'a.png,"cat\ndog"\nb.png,owl\n')
    with pytest.warns(lazyds.LazydsWarning, match="several labels"):
        assert list(opened(path, labels=table).attrs["class_to_index"]) == ["cat\ndog", "owl"]


def test_a_title_of_any_words_is_told_but_a_background_class_is_not(tmp_path, folders):
    with pytest.warns(lazyds.LazydsWarning, match="'Seen in May'.* one too high"):
        opened(folders, class_map=written(tmp_path, "a.txt", "Seen in May\n" + LINES))
    path = written(tmp_path, "b.txt", "__background__\n" + LINES)
    assert labels_of(opened(folders, class_map=path)) == [3, 2, 1]


def test_a_heading_in_a_class_list_is_told_on_each_hit(tmp_path, folders):
    source = lazyds.Images(folders, class_map=written(tmp_path, "c.csv", "Class name\n" + LINES))
    for _ in range(2):
        with pytest.warns(lazyds.LazydsWarning, match="'Class name'.* one too high"):
            assert labels_of(lazyds.materialize(source)) == [3, 2, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["16 0", "7 1 2", "1 3"], "several labels .* '1 3'.*lazyds.join"),
        (["cat", "dog", "cat dog"], "several labels .* 'cat dog',"),
        (["cat|dog", "owl", "owl"], "several labels"),
        (["Cat", "cat", "dog"], r"case or in spaces, such as \['.at', '.at'\]"),
        (["sea lion", "sea\xa0lion", "dog"], r"case or in spaces.*\\xa0"),
        (["cat", "cat.", "dog"], "a full stop"),
        (["cat", "NA", "dog"], "'NA', which seems to stand for no label"),
    ],
)
def test_doubtful_cells_are_told(flat, labels, message):
    with pytest.warns(lazyds.LazydsWarning, match=message):
        assert len(opened(flat, labels=labels).attrs["class_to_index"]) == len(set(labels))
    assert labels_of(opened(flat, labels=labels, class_map=list(dict.fromkeys(labels))))[0] == 0


def test_names_of_several_words_and_a_class_called_label_are_not_doubted(tmp_path, flat):
    labels = ["golden retriever", "tench, Tinca tinca", "label"]
    assert labels_of(opened(flat, labels=labels)) == [0, 2, 1]
    path = written(tmp_path, "c.txt", "\n".join(labels[::-1]))
    assert labels_of(opened(flat, labels=labels, class_map=path)) == [2, 1, 0]
