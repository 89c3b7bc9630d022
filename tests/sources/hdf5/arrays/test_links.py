import gzip
import hashlib
import shutil

import h5py
import numpy as np
import pytest

import lazyds
from lazyds import HDF5, MissingFileError, SourceError
from tests.sources.hdf5.arrays.oracle import column, write


def virtual(path, sources, rows=2):
    layout = h5py.VirtualLayout((rows * len(sources),), "i8")
    for number, name in enumerate(sources):
        layout[number * rows : (number + 1) * rows] = h5py.VirtualSource(name, "x", (rows,))
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("v" if "." in sources else "x", layout, fillvalue=-1)
    return path


@pytest.fixture(params=["link", "chain", "virtual", "nested virtual", "raw"])
def linked(request, tmp_path):
    """A file whose `x` is [0, 1, 2, 3], and a function that rewrites the file `part` behind it."""
    folder = tmp_path / "data"
    folder.mkdir()
    main, part, kind = folder / "main.h5", folder / "part", request.param

    def rewrite(last):
        if kind == "raw":
            part.write_bytes(b"skip" + np.array([0, 1, 2, last], "<i8").tobytes()[13:])
        else:
            write(part, x=[2, last] if "virtual" in kind else [0, 1, 2, last])

    rewrite(3)
    if kind == "raw":
        (folder / "first").write_bytes(np.array([0, 1], "<i8").tobytes()[:13])
        with h5py.File(main, "w") as file:
            segments = [("first", 0, 13), ("part", 4, h5py.h5f.UNLIMITED)]
            file.create_dataset("x", (4,), "<i8", external=segments)
    elif "virtual" in kind:
        write(folder / "first", x=[0, 1])
        virtual(main if kind == "virtual" else folder / "middle", ["first", "part"])
        if kind != "virtual":
            virtual(main, ["middle"], rows=4)
    else:
        write(folder / "middle", y=h5py.ExternalLink("part", "/x"), x=h5py.SoftLink("y"))
        write(main, x=h5py.ExternalLink("part" if kind == "link" else "middle", "/x"))
    return main, part, rewrite


@pytest.mark.slow
def test_an_edit_to_a_linked_file_is_a_new_cache(linked):
    main, _, rewrite = linked
    view, first = lazyds.open(HDF5(main)), lazyds.materialize(HDF5(main))
    assert view.x.values.tolist() == first.x.values.tolist() == [0, 1, 2, 3]
    assert "part" in [each["name"] for each in first.attrs["sources"]]
    rewrite(9)
    assert lazyds.materialize(HDF5(main)).x.values.tolist() == [0, 1, 2, 9]
    assert lazyds.open(HDF5(main)).x.data.name != view.x.data.name
    with pytest.raises(SourceError, match="part has changed"):
        view.load()


def test_a_missing_linked_file_is_an_error(linked):
    main, part, _ = linked
    view = lazyds.open(HDF5(main))
    lazyds.materialize(HDF5(main))
    part.unlink()
    for attempt in (
        view.load,
        lambda: lazyds.open(HDF5(main)),
        lambda: lazyds.materialize(HDF5(main)),
    ):
        with pytest.raises(MissingFileError, match="part"):
            attempt()


def test_a_hit_opens_no_hdf5_file_even_after_a_move(linked, tmp_path, monkeypatch):
    main, _, _ = linked
    place = lazyds.materialize(HDF5(main)).encoding["source"]
    monkeypatch.delattr(h5py, "File")
    assert lazyds.materialize(HDF5(main)).encoding["source"] == place
    main.parent.rename(tmp_path / "moved")
    assert lazyds.materialize(HDF5(tmp_path / "moved/main.h5")).encoding["source"] == place


def declared(path):
    return HDF5(path, checksum="md5:" + hashlib.md5(path.read_bytes()).hexdigest())


def test_a_declared_checksum_outlives_the_files(linked):
    source = declared(linked[0])
    place = lazyds.materialize(source).encoding["source"]
    linked[0].unlink()
    assert lazyds.materialize(source).encoding["source"] == place
    shutil.rmtree(linked[0].parent)
    assert lazyds.materialize(source).encoding["source"] == place


@pytest.mark.slow
def test_a_declared_checksum_does_not_vouch_for_linked_files(linked):
    main, _, rewrite = linked
    source = declared(main)
    lazyds.materialize(source)
    rewrite(9)
    assert lazyds.materialize(source).x.values[-1] == 9
    shutil.rmtree(main.parent)
    with pytest.raises(MissingFileError):
        lazyds.materialize(source)


def test_links_in_a_packed_file_are_refused(linked):
    packed = linked[0].with_name("packed.h5.gz")
    packed.write_bytes(gzip.compress(linked[0].read_bytes()))
    with pytest.raises(SourceError, match="not followed"):
        lazyds.open(HDF5(packed))


def test_a_link_that_is_not_needed_may_be_missing(tmp_path):
    path = write(tmp_path / "a.h5", x=[1, 2], y=h5py.ExternalLink("gone.h5", "/y"))
    assert lazyds.materialize(HDF5(path, keys=["x"])).x.values.tolist() == [1, 2]


def test_a_virtual_source_without_its_dataset(tmp_path):
    write(tmp_path / "part.h5", other=[1, 2])
    with pytest.raises(SourceError, match=r"part\.h5, which has no such dataset"):
        lazyds.open(HDF5(virtual(tmp_path / "a.h5", ["part.h5"])))


def test_a_virtual_source_that_is_too_short_gives_no_fill_values(tmp_path):
    write(tmp_path / "part.h5", x=[1])
    with pytest.raises(SourceError):
        lazyds.open(HDF5(virtual(tmp_path / "a.h5", ["part.h5"]))).load()


def test_a_virtual_dataset_within_one_file(tmp_path):
    path = virtual(write(tmp_path / "a.h5", x=[4, 5]), [".", "."])
    assert lazyds.materialize(HDF5(path, keys=["v"])).v.values.tolist() == [4, 5, 4, 5]


def test_a_virtual_source_found_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    write("data/part.h5", x=[4, 5])
    ds = lazyds.open(HDF5(virtual("data/a.h5", ["data/part.h5"])))
    assert ds.x.values.tolist() == [4, 5]
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(SourceError, match="working folder"):
        ds.load()


def test_a_virtual_dataset_over_many_files(tmp_path):
    names = [write(tmp_path / f"{n}.h5", x=[2 * n, 2 * n + 1]).name for n in range(70)]
    ds = lazyds.open(HDF5(virtual(tmp_path / "all.h5", names)))
    rows = np.random.default_rng(0).integers(0, 140, 50)
    assert ds.x.values.tolist() == list(range(140))
    assert column(ds, "x").take(rows).tolist() == rows.tolist()


def test_a_virtual_dataset_that_can_grow(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file.create_dataset("x", data=[1, 2, 3], maxshape=(None,))
    layout = h5py.VirtualLayout((1,), "i8", maxshape=(None,))
    source = h5py.VirtualSource("part.h5", "x", (1,), maxshape=(None,))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    ds = lazyds.open(HDF5(tmp_path / "a.h5"))
    assert ds.x.values.tolist() == [1, 2, 3]
    (tmp_path / "part.h5").unlink()
    with pytest.raises(MissingFileError):
        column(ds, "x").take(np.array([2]))


def test_raw_storage_that_is_cut_short(tmp_path):
    (tmp_path / "part").write_bytes(bytes(8))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4,), "i8", external=[("part", 0, 32)])
    with pytest.raises(SourceError, match=r"needs 32 bytes.*only 8"):
        lazyds.open(HDF5(tmp_path / "a.h5"))
