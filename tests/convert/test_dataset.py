"""Odd names, sizes and indexes, between tables and xarray."""

import itertools

import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.convert.dataset import to_dataset, to_indexed_dataset
from lazyds.model.column import Column
from lazyds.model.table import Field, Table
from tests.making import write_h5


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({1: ("sample", [1]), "1": ("sample", [2])}, "variables 1 and '1'"),
        ({"a": (("sample", 1), [[1]]), "b": (("sample", "1"), [[2, 3]])}, "dimensions 1 and '1'"),
    ],
)
def test_names_that_are_equal_as_text_are_refused(variables, message):
    with pytest.raises(lazyds.DatasetError, match=message):
        lazyds.materialize(xr.Dataset(variables))


def test_a_name_that_is_no_text_becomes_text():
    assert lazyds.sample(xr.Dataset({1: ("sample", [7]), "2": ("sample", [8])}), 0) == {
        "1": 7,
        "2": 8,
    }


@pytest.mark.skipif(
    tuple(map(int, xr.__version__.split(".")[:2])) < (2026, 2), reason="it loses reversed slices"
)
def test_every_slice_without_dask(tmp_path):
    values = np.arange(30).reshape(6, 5)
    x = lazyds.open(write_h5(tmp_path / "a.h5", x=values), chunks=None).x.variable
    ends = None, -9, -1, 0, 4, 9
    # A reversed slice that starts before the first row is misread by xarray itself, and by dask.
    starts = None, -5, -1, 0, 4, 9
    for cut in itertools.starmap(slice, itertools.product(starts, ends, (1, 2, -1, -3))):
        np.testing.assert_array_equal(x[cut].values, values[cut], str(cut), strict=True)
        np.testing.assert_array_equal(x[1:, cut].values, values[1:, cut], str(cut), strict=True)


class Declared(Column):
    """A shape with nothing behind it."""

    dtype = np.dtype("u1")

    def __init__(self, *shape):
        self.shape, self.provenance = shape, ("declared", *shape)


def declaring(*shape, names=("x",)):
    return Table({n: Field(("sample", "k")[: len(shape)], Declared(*shape)) for n in names})


@pytest.mark.parametrize(
    ("table", "chunks"),
    [
        (declaring(10**15), "auto"),
        (declaring(2**64 - 1), "auto"),
        (declaring(10**9, 10**9), "auto"),
        (declaring(10**9), 1),
        (declaring(2, 10**12), {"k": 10}),
        (declaring(10**13, names=map(str, range(100))), "auto"),
    ],
)
def test_too_many_blocks_are_refused(table, chunks):
    with pytest.raises(lazyds.DatasetError, match="the limit is 5,000,000"):
        to_dataset(table, chunks)


def test_a_huge_dataset_opens_with_larger_blocks_or_none():
    assert to_dataset(declaring(10**15), "1TB").x.data.numblocks == (1000,)
    assert to_indexed_dataset(declaring(10**15)).sizes["sample"] == 10**15


@pytest.mark.parametrize("convert", [to_dataset, to_indexed_dataset])
def test_a_huge_index_is_refused(convert):
    with pytest.raises(lazyds.DatasetError, match="'time' has 100,000,000,000 values"):
        convert(Table({"time": Field(("time",), Declared(10**11), is_coord=True)}))
