import pickle

import h5py
import numpy as np
import pytest

import lazyds
from lazyds.sources.hdf5.arrays import columns
from tests.sources.hdf5.arrays.oracle import (
    assert_holds,
    bytes_read,
    column,
    everything,
    rows_of,
    write,
)

ROWS = 700
COMPOUND = np.dtype([("a", ">i4"), ("b", [("c", "<f8", (2,)), ("d", "S3")])], align=True)
LAYOUTS = {
    "contiguous": {},
    "whole-row chunks": {"chunks": (50, 3)},
    "an index of chunks": {"chunks": (2, 3), "maxshape": (None, 3)},
    "a part-filled last chunk": {"chunks": (64, 3)},
    "tiles": {"chunks": (50, 2)},
    "gzip": {"chunks": (64, 3), "compression": "gzip", "shuffle": True},
    "lzf tiles": {"chunks": (600, 1), "compression": "lzf", "fletcher32": True},
}


def random(dtype, shape):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).names:
        values = np.zeros(shape, dtype)
        for name in values.dtype.names:
            values[name] = random(values.dtype[name].base, values[name].shape)
        return values
    return rng.integers(0, 2 if dtype == "?" else 250, shape).astype(dtype)


def check_reads(path):
    """Every way to read each column agrees with h5py."""
    ds, rng = lazyds.open(lazyds.HDF5(path)), np.random.default_rng(1)
    with h5py.File(path) as file:
        everything_in_file = everything(file)
    assert set(ds) == set(everything_in_file)
    for name, expected in everything_in_file.items():
        assert_holds(ds, name, expected)
        values, reader = ds[name].values, pickle.loads(pickle.dumps(column(ds, name)))
        n = len(values)
        reads = [(reader.load(), values), (reader.read(3, n - 1), values[3:-1])]
        reads.append((reader.read(5, 5), values[:0]))
        for count in (0, 1, 2, 40, 3 * n):
            rows = rng.integers(0, n, count)
            reads.append((reader.take(rows), values[rows]))
        for found, wanted in reads:
            np.testing.assert_array_equal(found, wanted, strict=True)
            assert found.flags.c_contiguous and found.flags.writeable and not found.dtype.metadata
    return ds


@pytest.mark.parametrize("userblock", [None, 1024])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_layouts_and_dtypes(tmp_path, layout, userblock):
    libver = "latest" if userblock else "earliest"
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock, libver=libver) as file:
        for number, dtype in enumerate(["u1", ">f4", "<u2", "?", "c8", "f2", "S3", COMPOUND]):
            values = random(dtype, (ROWS, 3))
            dataset = file.create_dataset(f"v{number}", values.shape, dtype, **LAYOUTS[layout])
            # The later half first, so that chunks do not lie in order.
            dataset[ROWS // 2 :], dataset[: ROWS // 2] = values[ROWS // 2 :], values[: ROWS // 2]
    check_reads(tmp_path / "a.h5")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (7, 3, 1500)},
        {"chunks": (7, 3, 1500), "compression": "gzip"},
        {"chunks": (7, 2, 1400), "compression": "gzip", "shuffle": True},
        {"chunks": (40, 2, 1400), "compression": "lzf"},
    ],
)
@pytest.mark.slow
def test_wide_rows(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, dtype in {"x": ">i4", "y": "u1", "z": [("a", "u1"), ("b", "i2")]}.items():
            file.create_dataset(name, data=random(dtype, (45, 3, 1500)), **options)
    check_reads(tmp_path / "a.h5")


def test_gzipped_chunks_that_are_missing_or_stored_raw(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"shape": (6, 9000), "dtype": "i2", "chunks": (2, 9000), "compression": "gzip"}
        file.create_dataset("sparse", fillvalue=3, **options)[2] = 1
        mixed = file.create_dataset("mixed", data=np.ones((6, 9000)), **options)
        mixed.id.write_direct_chunk((2, 0), np.full(18000, 7, "i2").tobytes(), filter_mask=1)
    check_reads(tmp_path / "a.h5")


def test_a_narrow_field_is_read_in_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "SLAB_BYTES", 1000)
    check_reads(write(tmp_path / "a.h5", t=random(COMPOUND, (ROWS,))))


def test_unallocated_storage_reads_as_the_fill_value(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("never", (20, 2), "i4", fillvalue=7)
        file.create_dataset("partly", (20, 2), "i4", chunks=(4, 2), fillvalue=9)[8:10] = 1
        grown = file.create_dataset("grown", data=np.ones((30, 2)), chunks=(8, 2), maxshape=(40, 2))
        grown.resize(18, 0)
        grown.resize(20, 0)
    ds = check_reads(tmp_path / "a.h5")
    assert (ds.never == 7).all()
    assert ds.partly.values[:, 0].tolist() == [9] * 8 + [1, 1] + [9] * 10


def test_types_that_hdf5_converts_are_not_read_raw(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        narrow.set_offset(4)
        padded = h5py.h5t.FORTRAN_S1.copy()
        padded.set_size(6)
        for name, kind, values in [
            (b"narrow", narrow, np.arange(-5, 5)),
            (b"padded", padded, np.array([b"ab"] * 10)),
        ]:
            made = h5py.h5d.create(file.id, name, kind, h5py.h5s.create_simple((10,)))
            h5py.Dataset(made)[:] = values
    ds = check_reads(tmp_path / "a.h5")
    assert ds.narrow.values.tolist() == list(range(-5, 5))
    assert ds.padded.values.tolist() == ["ab"] * 10


def test_array_types_text_and_opaque_bytes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, options in {"plain": {}, "packed": {"compression": "gzip"}}.items():
            made = file.create_dataset(name, (9,), np.dtype((">i2", (2, 3))), **options)
            made[:] = np.arange(54).reshape(9, 2, 3)
        file["text"] = [["", "né"], ["猫", "x" * 5000], *[["a", "b"]] * 7]
        file["utf8"] = np.array(["é".encode()] * 9)
    check_reads(tmp_path / "a.h5")
    path = write(
        tmp_path / "b.h5",
        blobs=np.frombuffer(bytes(range(60)), "V2"),
        blob=np.void(b"\0\xff\0"),
        pair=np.array((1, [2, 3]), [("n", "i4"), ("v", "f4", (2,))]),
        word="scalar",
    )
    for ds in (lazyds.open(lazyds.HDF5(path)), lazyds.materialize(lazyds.HDF5(path))):
        assert ds.blobs.values.tolist() == np.arange(60).reshape(30, 2).tolist()
        assert ds.blob.values.tolist() == [0, 255, 0]
        assert (ds["pair.n"].values.tolist(), ds["pair.v"].values.tolist()) == (1, [2, 3])
        assert ds.word.values.tolist() == "scalar"


def test_empty_arrays(tmp_path):
    path = write(tmp_path / "a.h5", x=np.zeros((0, 3), "f4"), y=np.zeros(0, "i8"))
    ds = lazyds.materialize(lazyds.HDF5(path))
    assert (ds.x.values.shape, ds.y.dims) == ((0, 3), ("sample",))
    path = write(tmp_path / "b.h5", x=np.zeros((4, 0), "f4"), y=np.arange(4))
    assert lazyds.materialize(lazyds.HDF5(path)).x.values.shape == (4, 0)


def test_text_that_is_not_utf8_is_named(tmp_path):
    path = write(tmp_path / "a.h5", names=np.array([b"ok", b"caf\xe9"]))
    with pytest.raises(lazyds.SourceError, match=r"'/names' in .*a\.h5.*not UTF-8.*caf"):
        lazyds.materialize(lazyds.HDF5(path))


@pytest.mark.parametrize("dtype", ["u1", "<f4", ">i4"])
@pytest.mark.parametrize("options", [{}, {"chunks": (4,)}, {"chunks": (4,), "compression": "gzip"}])
@pytest.mark.slow
def test_variable_length_rows_are_ragged(tmp_path, options, dtype):
    rows = [np.arange(n % 5, dtype=dtype) + n for n in range(22)]
    for name, part in (("a.h5", rows[:9]), ("b.h5", rows[9:])):
        with h5py.File(tmp_path / name, "w") as file:
            dataset = file.create_dataset("v", len(part), h5py.vlen_dtype(dtype), **options)
            for number, row in enumerate(part):
                dataset[number] = row
    source = lazyds.HDF5(tmp_path / "*.h5")
    for ds in (lazyds.open(source, chunks=7), lazyds.materialize(source)):
        assert ds.v.dtype == np.dtype(dtype).newbyteorder("=")
        assert [row.tolist() for row in rows_of(ds, "v")] == [row.tolist() for row in rows]
        chosen = rows_of(lazyds.select(ds, [14, 0, 3]), "v")
        assert [row.tolist() for row in chosen] == [rows[n].tolist() for n in (14, 0, 3)]


def test_big_endian_rows_in_a_compound_and_an_attr(tmp_path):
    kind = h5py.vlen_dtype(">i4")
    table = np.array([(0, np.array([1, 2], ">i4"))], [("n", "u1"), ("v", kind)])
    with h5py.File(write(tmp_path / "a.h5", t=table), "r+") as file:
        file.attrs.create("v", table["v"], dtype=kind)
    assert np.array([1, 2], ">i4").tobytes() in (tmp_path / "a.h5").read_bytes()
    ds = lazyds.open(lazyds.HDF5(tmp_path / "a.h5"))
    assert ds["t.v"].values.tolist() == ds.attrs["v"][0].tolist() == [1, 2]


def test_rows_of_equal_length_stay_ragged(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", 3, h5py.vlen_dtype("i4"))
        for number in range(3):
            dataset[number] = [number, 9]
        file.create_dataset("unwritten", 3, h5py.vlen_dtype("i4"))
    ds = lazyds.open(lazyds.HDF5(tmp_path / "a.h5"))
    assert ds.v.values.tolist() == [0, 9, 1, 9, 2, 9]
    assert lazyds.select(ds, [1]).v.values.tolist() == [1, 9]
    assert ds.unwritten_values_count.values.tolist() == [0, 0, 0]


def test_attrs_are_the_same_in_the_cache(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("g/x", data=np.arange(3, dtype="i2"))
        file.attrs["title"], file["g"].attrs["kind"] = np.bytes_("né".encode()), "inner"
        x.attrs.update(
            _FillValue=np.int16(0),
            scale_factor=np.array([0.5], ">f4"),
            nan=np.nan,
            raw=np.bytes_(b"\xff\xfe"),
            opaque=np.void(b"a\0b"),
            nothing=h5py.Empty("f4"),
            target=file["g"].ref,
            names=["a", "b"],
            pair=np.array((1, b"one"), [("n", "i4"), ("s", "S3")]),
        )
    expected = {
        "_FillValue": 0,
        "scale_factor": np.array([0.5], "f4"),
        "nan": np.nan,
        "raw": b"\xff\xfe",
        "opaque": b"a\0b",
        "nothing": None,
        "target": "/g",
        "names": ["a", "b"],
        "pair": {"n": 1, "s": "one"},
    }
    source = lazyds.HDF5(tmp_path / "a.h5")
    for ds in (lazyds.open(source), lazyds.materialize(source)):
        np.testing.assert_equal(ds["g.x"].attrs, expected)
        assert (ds.attrs["title"], ds.attrs["g.kind"]) == ("né", "inner")
        assert_holds(ds, "g.x", np.arange(3, dtype="i2"))
    assert lazyds.open(lazyds.HDF5(source.path, group="g")).attrs == {
        "title": "né",
        "kind": "inner",
    }


def test_what_cannot_be_kept_is_named_once(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(10)
        file["refs"] = np.array([file.ref] * 10, h5py.ref_dtype)
        file["null"] = h5py.Empty("f4")
        file["dangling"] = h5py.SoftLink("/nowhere")
        file["circle"] = h5py.SoftLink("/circle")
        file["g/up"] = file["/"]
        file["type"] = np.dtype("f4")
        file.create_dataset("grid", (10, 2), h5py.vlen_dtype("i4"))
        file.create_dataset("short", 2, h5py.vlen_dtype("i4"))
    with pytest.warns(lazyds.LazydsWarning, match="Left 7 out") as caught:
        ds = lazyds.materialize(lazyds.HDF5(tmp_path / "a.h5"))
    assert len(caught) == 1 and list(ds) == ["x"]
    assert set(ds.left_out) == {"refs", "null", "dangling", "circle", "g.up", "grid", "short"}
    with pytest.raises(lazyds.SourceError, match=r"'refs'.*cannot be read.*references"):
        lazyds.open(lazyds.HDF5(tmp_path / "a.h5", keys=["x", "refs"]))


@pytest.fixture
def noise(tmp_path):
    """8 MB that do not compress, so that the bytes read count the chunks decoded."""
    values = np.random.default_rng(0).integers(0, 256, (2000, 4096), np.uint8)

    def make(**options):
        with h5py.File(tmp_path / "noise.h5", "w") as file:
            file.create_dataset("x", data=values, **options)
        return lazyds.open(lazyds.HDF5(tmp_path / "noise.h5")), values

    return make


@pytest.mark.parametrize("chunks", [(100, 4096), (100, 512)])
@pytest.mark.parametrize("compression", ["lzf", "gzip"])
@pytest.mark.slow
def test_a_shuffled_batch_decodes_each_chunk_once(noise, chunks, compression):
    ds, values = noise(chunks=chunks, compression=compression)
    reader, rows = column(ds, "x"), np.random.default_rng(1).integers(500, 1500, 256)
    assert reader.block_rows % 100 == 0
    before = bytes_read()
    batch = reader.take(rows)
    assert bytes_read() - before < 1.1 * values[500:1500].nbytes
    np.testing.assert_array_equal(batch, values[rows])


def test_a_writer_decodes_each_chunk_once(noise):
    ds, values = noise(chunks=(300, 4096), compression="lzf")
    reader, before = column(ds, "x").part(0, 2000).for_storage(), bytes_read()
    slabs = [reader.read(start, min(start + 310, 2000)) for start in range(0, 2000, 310)]
    assert bytes_read() - before < 1.15 * values.nbytes
    np.testing.assert_array_equal(np.concatenate(slabs), values)


@pytest.mark.parametrize("chunks", [None, (500, 4096), (1, 4096)])
def test_unfiltered_rows_are_read_alone_and_without_h5py(noise, chunks, tmp_path, monkeypatch):
    ds, values = noise(chunks=chunks)
    before = bytes_read()
    ds = lazyds.open(lazyds.HDF5(tmp_path / "noise.h5"))
    monkeypatch.delattr(h5py, "File")
    rows = np.array([1999, 3, 1000, 3])
    np.testing.assert_array_equal(column(ds, "x").take(rows), values[rows])
    assert bytes_read() - before < values.nbytes / 20
    assert len(pickle.dumps(column(ds, "x").part(0, 10))) < 4000
