"""The shard writer and readers against zarr-python, over dtypes, shapes and selections."""

import tempfile

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import lazyds
from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.read.ranges import RangeReadColumn
from lazyds.convert.dataset import from_dataset
from tests.making import shard_files, where

DTYPES = ["?", "u1", "i1", "u2", ">i4", "i8", "u8", "f2", ">f4", "f8", "c8", "M8[s]", "m8[ms]"]


@st.composite
def arrays(draw):
    shape = (draw(st.integers(0, 70)), *draw(npst.array_shapes(min_dims=0, min_side=0, max_side=4)))
    if draw(st.integers(0, 5)) == 0:
        texts = st.text(st.characters(codec="utf-8"), max_size=6)
        return draw(npst.arrays(object, shape, elements=texts)).astype("T")
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return rng.integers(0, 2 if dtype.kind == "b" else 100, shape).astype(dtype)


@settings(max_examples=80)
@given(arrays(), st.sampled_from([None, "zstd"]), st.sampled_from([None, 200, 1500]), st.data())
@pytest.mark.slow
def test_zarr_and_both_readers_agree_with_numpy(values, compression, shard_bytes, data):
    dims = ("sample", *"abcd")[: values.ndim]
    with tempfile.TemporaryDirectory() as folder:
        ds = xr.Dataset({"v": (dims, values)})
        cached = lazyds.materialize(
            ds, cache_dir=folder, compression=compression, shard_bytes=shard_bytes
        )
        oracle = zarr.open_group(where(cached), mode="r")["v"][...]
        np.testing.assert_array_equal(oracle, values)
        assert oracle.dtype == cached.v.dtype
        lazyds.verify(cached)
        column = from_dataset(cached).fields["v"].column.column
        position = st.integers(0, len(values))
        spans = np.sort(
            np.array(data.draw(st.lists(st.tuples(position, position))), int).reshape(-1, 2)
        )
        rows = spans.ravel()[spans.ravel() < len(values)]
        runs = np.concatenate([oracle[:0], *(oracle[a:b] for a, b in spans)])
        for reader in (column, RangeReadColumn(column.store, column.layout, column.shard_infos)):
            np.testing.assert_array_equal(reader.take(rows), oracle[rows], strict=True)
            for method in (reader.runs, reader.long_runs):
                found = method(spans[:, 0], spans[:, 1] - spans[:, 0])
                np.testing.assert_array_equal(found, runs, strict=True)
            for start, stop in spans[:2].tolist():
                np.testing.assert_array_equal(reader.read(start, stop), oracle[start:stop])
        cached.close()


@pytest.mark.parametrize("row_bytes", [3, 1000, 3072, 49152, 300_000])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.slow
def test_many_chunks_in_many_shards(row_bytes, compression):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 256, (2_000_000 // row_bytes + 1, row_bytes), "u1")
    ds = xr.Dataset({"v": (("sample", "k"), values)})
    cached = lazyds.materialize(ds, shard_bytes=400_000, compression=compression)
    assert len(shard_files(cached, "v")) > 3
    np.testing.assert_array_equal(zarr.open_group(where(cached), mode="r")["v"][...], values)
    column = from_dataset(cached).fields["v"].column
    for _ in range(3):
        rows = rng.integers(len(values), size=40)
        found = column.take(rows)
        np.testing.assert_array_equal(found, values[rows])
        assert found.flags.writeable and found.flags.c_contiguous
        found[:] = 0
    for count in (2, len(values) // 2):
        starts = rng.integers(len(values) - count, size=3)
        expected = np.concatenate([values[start : start + count] for start in starts])
        np.testing.assert_array_equal(column.runs(starts, np.full(3, count)), expected)


def test_scalars_and_text_beyond_one_chunk():
    names = np.array([f"näme {n}\0" * (n % 3) for n in range(1500)], "T")
    ds = xr.Dataset({"name": ("sample", names), "pi": 3.14, "title": "a"})
    cached = lazyds.materialize(ds)
    for found in (cached, xr.open_zarr(where(cached))):
        assert found.name.values.tolist() == names.tolist()
        assert (found.pi.values[()], found.title.values[()]) == (3.14, "a")
    rows = [1499, 2, 700, 2]
    assert lazyds.select(cached, rows).name.values.tolist() == names[rows].tolist()


def test_large_variables_get_chunks_near_64_kib_and_shards_near_128_mib():
    layout = ShardLayout.plan((1_300_000, 3, 32, 32), np.dtype("u1"), None)
    assert layout.chunk_rows == 21
    assert 120 << 20 < layout.shard_rows * 3072 < 129 << 20


def test_many_small_rows_make_few_files():
    cached = lazyds.materialize(xr.Dataset({"v": (("sample", "k"), np.zeros((100_000, 64), "f4"))}))
    assert len(list(where(cached).rglob("*"))) < 100
