"""What every `Column` class must do. The examples are taken from real datasets."""

import importlib
import importlib.util
import pickle
import pkgutil

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.convert.blocks import computation_of
from lazyds.convert.columns import DaskColumn
from lazyds.convert.dataset import from_dataset
from lazyds.model.anchors import AnchorAxis, AnchorGrid, Cut
from lazyds.model.arrays import ConstantColumn, MemoryColumn
from lazyds.model.column import Column, ColumnView, RowsView, SliceView
from lazyds.model.holding import holding
from lazyds.model.runs import expand_runs
from lazyds.model.views import ElementwiseView, JoinedStartsColumn, JoinedView, RootedView, RunsView
from lazyds.model.windows import WindowView
from lazyds.sources.arrays.ragged import FlatRowsColumn
from tests.making import ragged
from tests.sources.images.making import picture, write_tar
from tests.sources.samples.making import FIELDS, MASK, write_shard
from tests.sources.zarr.making import write_frames

HAS_TORCH = importlib.util.find_spec("torch") is not None
GRID = AnchorGrid((AnchorAxis.fit(np.array([0, 4, 10]), 1, 0, 2),))
VIEWS = {
    WindowView: lambda column: WindowView(column, GRID, (Cut(0, np.array([2, 0])),)),
    SliceView: lambda column: SliceView(column, 2, 9),
    RowsView: lambda column: RowsView(column, np.array([7, 1, 1, 4])),
    RunsView: lambda column: RunsView(column, np.array([6, 0]), np.array([3, 2])),
    RootedView: lambda column: RootedView(column, None, "x"),
    JoinedView: lambda column: JoinedView([MemoryColumn(np.arange(3)), column]),
    ElementwiseView: lambda column: ElementwiseView(column, np.sqrt, float),
}


def concrete_classes():
    for module in pkgutil.walk_packages(lazyds.__path__, "lazyds.", onerror=lambda name: None):
        needs_torch = module.name.startswith("lazyds.torch") or module.name.endswith("networks")
        if not module.name.endswith("__main__") and (HAS_TORCH or not needs_torch):
            importlib.import_module(module.name)
    found = [Column]
    for each in found:
        found += [kind for kind in each.__subclasses__() if kind.__module__.startswith("lazyds")]
    bases = ("Column", "RunColumn", "ColumnView", "_SampleColumn", "_FieldColumn", "_MappedColumn")
    return [each for each in dict.fromkeys(found) if each.__name__ not in bases]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("columns")
    values = np.random.default_rng(0).integers(0, 9, (12, 1100))
    with h5py.File(folder / "a.h5", "w") as file:
        file["plain"], file["text"] = values.astype(">i4"), [f"nº {n}" for n in range(12)]
        file.create_dataset("gzip", data=values, chunks=(2, 1100), compression="gzip")
        file.create_dataset("in_its_type", (), np.dtype(("i4", (3,))))
        rows = file.create_dataset("vlen", (12,), h5py.vlen_dtype("i2"))
        for n in range(12):
            rows[n] = np.arange(n % 4)
    members = {f"a/{n}.png": picture(n) for n in range(5)} | {f"a/{n}.txt": b"x" for n in range(5)}
    write_tar(folder / "a.tar", members)
    np.save(folder / "a.npy", values.astype(">i4"))
    foreign_rows = xr.Dataset({"x": (("sample", "k"), values)})
    sources = [
        lazyds.HDF5(folder / "a.h5"),
        lazyds.NumPy(folder / "a.npy", sample_dim=1),
        lazyds.Zarr(write_frames(folder / "a.zarr", list(members.values())), images=["frames"]),
        lazyds.NumPy(folder / "a.npy", sample_dim="file"),
        ragged(folder / "r.h5"),
        lazyds.Images(folder / "a.tar"),
        lazyds.Images(folder / "a.tar", size=4),
        *(lazyds.Samples(write_shard(folder), FIELDS, kinds=MASK, size=n) for n in (None, 4)),
    ]
    datasets = [lazyds.open(source, cache_dir=folder) for source in sources]
    datasets.append(lazyds.materialize(sources[0], cache_dir=folder, shard_bytes=20_000))
    datasets.append(lazyds.windows(foreign_rows, {"sample": 2, "k": 3}, stride={"k": 400}, pad=0))
    foreign = xr.Dataset({"x": (("sample", "k"), values)})
    columns = [
        ConstantColumn(3, 5),
        JoinedStartsColumn([MemoryColumn(np.arange(4))] * 2, np.array([0, 9])),
        *(make(MemoryColumn(np.arange(10))) for make in VIEWS.values()),
    ]
    columns.append(holding(MemoryColumn(values), lambda column: column, np.arange(12)))
    columns.append(FlatRowsColumn(MemoryColumn(values)))
    for ds in (*datasets, foreign, foreign.chunk(sample=5)):
        columns += [column for _, column in from_dataset(ds).columns()]
    if HAS_TORCH:
        columns.append(importlib.import_module("lazyds.torch.memory").SharedColumn(values))
    stored = [
        lazyds.materialize(each, cache_dir=folder) for each in (foreign, foreign.head(sample=5))
    ]
    columns.append(from_dataset(lazyds.concat(stored)).fields["x"].column._joint)
    for column in columns:
        columns += column.inputs
    return [each for column in columns for each in (column, column.for_storage()) if each.shape]


def same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.flags.c_contiguous and found.flags.writeable
    assert [np.asarray(row).tolist() for row in found] == [np.asarray(r).tolist() for r in expected]


@pytest.mark.parametrize("kind", concrete_classes(), ids=lambda kind: kind.__name__)
def test_all_reads_of_a_column_agree(kind, examples):
    columns = [each for each in examples if type(each) is kind]
    assert columns, "a new class needs an example"
    for column in columns:
        size, rng = len(column), np.random.default_rng(0)
        whole = column.load()
        assert (whole.shape, whole.dtype) == (column.shape, column.dtype)
        rows, start = rng.integers(size, size=7), size // 3
        starts, counts = np.array([start, 0, 0]), np.array([size - start, 0, 1])
        for each in (column, pickle.loads(pickle.dumps(column)), column.for_storage()):
            same(each.take(rows), whole[rows])
            same(each.take(rows[:0]), whole[:0])
            same(each.read(start, size), whole[start:])
            same(each.runs(starts, counts), whole[expand_runs(starts, counts)])
            same(each.part(start, size).load(), whole[start:])
            same(each.pick(rows).load(), whole[rows])
            each.release()
        if column.shape[1:] and all(column.shape):
            box = tuple(-(-n // 2) for n in column.shape[1:])
            corners = rng.integers(np.subtract(column.shape[1:], box) + 1, size=(7, len(box)))
            boxes = [whole[r, *map(slice, c, c + box)] for r, c in zip(rows, corners, strict=True)]
            same(column.crops(rows, corners, box), np.stack(boxes, dtype=whole.dtype))
        assert not np.shares_memory(column.read(0, size), column.read(0, size))


class Spy(Column):
    shape, dtype, block_rows, grain = (10,), np.dtype(np.int64), 4, 3

    def __init__(self):
        self.released = False

    def take(self, rows):
        return rows.copy()

    def for_storage(self):
        return MemoryColumn(np.arange(10) * 2)

    def release(self):
        self.released = True


def test_every_public_view_is_listed():
    views = {kind for kind in concrete_classes() if issubclass(kind, ColumnView)}
    assert {kind for kind in views if not kind.__name__.startswith("_")} == set(VIEWS)


@pytest.mark.parametrize("make", VIEWS.values(), ids=[kind.__name__ for kind in VIEWS])
def test_a_view_passes_every_hook_on(make):
    view = make(spy := Spy())
    assert (view.block_rows, view.grain, view.uses_dask) == (4, 3, False)
    same(view.for_storage().load(), make(spy.for_storage()).load())
    view.release()
    assert spy.released
    through_dask = make(DaskColumn(da.arange(10, chunks=4), "x"))
    assert through_dask.uses_dask
    same(computation_of(through_dask).compute(), view.load())
