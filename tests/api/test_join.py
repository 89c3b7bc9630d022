import json
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lazyds
from lazyds.convert.dataset import from_dataset
from tests.sources.images.making import files_of, names_of, opened, pictures, write_folder

NAMES = ["a.png", "b.png", "c.png"]
BOXES = [[[0, 1, 2, 3], [4, 5, 6, 7.5]], [], [[8, 9, 10, 11]]]
AGES = "file,age\nc.png,7\na.png,34\nb.png,61\n"


@pytest.fixture
def photos(tmp_path):
    return opened(write_folder(tmp_path / "photos", pictures(NAMES)))


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def each(ds, name):
    return [lazyds.sample(ds, n)[name].tolist() for n in range(ds.sizes["sample"])]


def test_a_csv_of_ages_copies_no_images_and_keeps_the_fast_path(tmp_path, photos):
    ds = lazyds.join(photos, written(tmp_path / "ages.csv", AGES), on="file")
    assert (ds.age.values.tolist(), ds.age.dtype) == ([34, 61, 7], np.int64)
    table = from_dataset(ds)
    assert table.fields["image"].column is from_dataset(photos).fields["image"].column
    assert not any(column.uses_dask for _, column in pickle.loads(pickle.dumps(table)).columns())


def test_the_key_covers_the_tables_content(tmp_path, photos):
    caches = [
        lazyds.materialize(lazyds.join(photos, written(tmp_path / name, text), on="file"))
        for name, text in [
            ("a.csv", AGES),
            ("b.csv", AGES.replace(",", ";")),
            ("a.csv", AGES.replace("61", "62")),
        ]
    ]
    first, same, edited = (cache.encoding["source"] for cache in caches)
    assert first == same != edited
    assert caches[2].age.values.tolist() == [34, 62, 7]
    assert files_of(caches[2]) == files_of(photos)


def test_a_folder_with_metadata_jsonl(tmp_path, photos):
    objects = [{"bbox": boxes, "kind": ["cat", "dog"][: len(boxes)]} for boxes in BOXES]
    rows = [
        {"file_name": name, "text": f"Café {name}", "objects": found}
        for name, found in zip(NAMES, objects, strict=True)
    ]
    path = written(tmp_path / "photos/metadata.jsonl", "\n".join(map(json.dumps, rows[::-1])))
    cached = lazyds.materialize(lazyds.join(photos, path, on="file_name"))
    assert cached.text.values.tolist() == [f"Café {name}" for name in NAMES]
    assert each(cached, "objects_bbox") == BOXES
    assert each(cached, "objects_kind") == [["cat", "dog"], [], ["cat"]]
    stock = xr.open_zarr(cached.encoding["source"])
    assert stock.objects_bbox.values.tolist() == [*BOXES[0], *BOXES[2]]


@pytest.mark.slow
def test_boxes_of_varying_number_reach_a_padded_batch(tmp_path, photos):
    torch = pytest.importorskip("torch")
    from lazyds.torch import MapDataset, StreamDataset, collate

    pd.DataFrame({"file": NAMES, "boxes": BOXES}).to_csv(tmp_path / "boxes.csv")
    ds = lazyds.join(photos, tmp_path / "boxes.csv", on="file")
    for source in (ds, lazyds.materialize(ds)):
        padded = partial(collate, pad=True)
        loader = torch.utils.data.DataLoader(MapDataset(source), batch_size=3, collate_fn=padded)
        for batches in (loader, StreamDataset(source, batch_size=3, shuffle=False, pad=True)):
            (batch,) = batches
            assert batch["boxes"].tolist() == [BOXES[0], [[0] * 4] * 2, [*BOXES[2], [0] * 4]]
            assert batch["boxes_mask"].tolist() == [[True, True], [False, False], [True, False]]


def test_splits_that_are_joined_apart_fit_together(photos):
    table = pd.DataFrame({"file": NAMES, "boxes": BOXES})
    parts = [lazyds.join(lazyds.select(photos, rows), table, on="file") for rows in ([1], [2, 0])]
    assert each(lazyds.materialize(parts[0]), "boxes") == [[]]
    assert each(lazyds.concat(parts), "boxes") == [BOXES[1], BOXES[2], BOXES[0]]


def test_a_row_for_each_label_is_refused_with_the_way_to_group_them(photos):
    table = pd.DataFrame({"file": ["a", "b", "a", "c"], "tag": [1, 2, 3, 4]})
    with pytest.raises(lazyds.SourceError, match=r"'a\.png' twice, in row 0 and row 2.*agg\(list"):
        lazyds.join(photos, table, on="file")
    ds = lazyds.join(photos, table.groupby("file").agg(list), on="file")
    assert each(ds, "tag") == [[1, 3], [2], [4]]


def test_samples_without_a_row(tmp_path, photos):
    path = written(tmp_path / "t.csv", "file,age\nc,7\n,9\na,34\nz,1\n")
    message = r"no row for 1 sample: 'b\.png'; and no 'file' in 1 row, first in line 3"
    with pytest.raises(lazyds.SourceError, match=message):
        lazyds.join(photos, path, on="file")
    with pytest.warns(lazyds.LazydsWarning, match=message):
        ds = lazyds.join(photos, path, on="file", on_missing="skip")
    assert (names_of(ds), ds.age.values.tolist()) == (["a.png", "c.png"], [34, 7])
    assert files_of(ds) == files_of(photos)[::2]
    assert ds.attrs["samples_without_row"] == 1


def test_samples_of_several_files_are_found_by_their_images_path(tmp_path):
    write_folder(tmp_path, pictures([f"{part}/{name}" for part in "xy" for name in NAMES]))
    ds = lazyds.open(lazyds.Samples(tmp_path, {"left": "x/*.png", "right": "y/*.png"}))
    table = pd.DataFrame({"file": ["x/c.png", "x/a.png", "x/b.png"], "age": [7, 34, 61]})
    assert lazyds.join(ds, table, on="file").age.values.tolist() == [34, 61, 7]


def test_samples_may_share_a_key():
    ds = xr.Dataset({"patient": ("sample", [7, 3, 7])})
    table = pd.DataFrame({"id": ["003", "007"], "visits": [[1], [2, 3]], "other": 0})
    joined = lazyds.join(ds, table, on="id", key="patient", columns=["visits"])
    assert list(joined) == ["patient", "visits"]
    assert each(joined, "visits") == [[2, 3], [1], [2, 3]]


def test_a_later_edit_of_the_frame_changes_nothing(photos):
    table = pd.DataFrame({"file": NAMES, "age": [1.0, 2.0, 3.0]})
    ds = lazyds.join(photos, table, on="file")
    table.loc[0, "age"] = 9
    assert ds.age.values.tolist() == [1, 2, 3]


def test_new_labels_do_not_keep_the_names_of_the_old(tmp_path):
    ds = opened(write_folder(tmp_path, pictures(["cat/a.png", "dog/b.png"])))
    table = pd.DataFrame({"file": ["a", "b"], "label": [5, 0]})
    with pytest.raises(lazyds.DatasetError, match=r"'label', which is taken.*drop_vars"):
        lazyds.join(ds, table, on="file")
    assert lazyds.join(ds.drop_vars("label"), table, on="file").attrs == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "File"}, r"no column 'File'. Choose from \['file', 'age'\]"),
        ({"columns": ["years"]}, "no column 'years'"),
        ({"key": "id"}, "no variable 'id'"),
        ({"key": "image"}, "one string or one whole number"),
        ({"on": "age"}, "names none of the samples: its column 'age' has '1'"),
        ({"on_missing": "fill"}, "on_missing must be"),
    ],
)
def test_wrong_arguments(photos, options, message):
    with pytest.raises(lazyds.LazydsError, match=message):
        lazyds.join(photos, pd.DataFrame({"file": NAMES, "age": 1}), **{"on": "file", **options})


def test_samples_that_xarray_rolls_away_from_their_boxes_are_refused(tmp_path):
    ds = opened(write_folder(tmp_path, pictures(NAMES)), size=4)
    ds = lazyds.join(ds, pd.DataFrame({"file": NAMES, "boxes": BOXES}), on="file")
    assert each(ds.isel(sample=[2, 0]), "boxes") == [BOXES[2], BOXES[0]]
    for view in (ds, lazyds.select(ds, [2, 0])):
        with pytest.raises(lazyds.DatasetError, match="belong to other samples"):
            lazyds.sample(view.roll(sample=1), 0)


def test_a_new_label_of_any_kind_does_not_keep_the_old_ones_classes():
    attrs = {"class_to_index": {"cat": 0}, "coarse_class_to_index": {"animal": 0}}
    ds = xr.Dataset({"name": ("sample", ["a"]), "label": ("sample", [0])}, attrs=attrs)
    joined = lazyds.join(ds, pd.DataFrame({"file": ["a"], "coarse_label": [0]}), on="file")
    assert joined.attrs == {"class_to_index": {"cat": 0}}
