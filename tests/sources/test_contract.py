"""What every source must do. Each case gives a source and its samples, from an oracle."""

import dataclasses
import io
import multiprocessing
import pickle
from dataclasses import dataclass

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
from PIL import Image

import lazyds
from lazyds.convert import blocks
from tests.making import where, write_h5
from tests.sources.images.making import picture, write_folder, write_tar
from tests.sources.samples.making import FIELDS, MASK, members_of, parts_of, write_shard
from tests.test_docs import ROOT
from tests.test_docs import blocks as blocks_of

PICTURES = {f"{'ab'[n // 5]}/{n}.jpg": picture(n, (20 + n, 24), "JPEG") for n in range(9)}


def hdf5(folder):
    rng = np.random.default_rng(0)
    arrays = {"x": rng.random((9, 2, 3)).astype(">f4"), "flag": rng.random(9) > 0.5}
    paths = [
        write_h5(folder / f"{n}.h5", **{k: v[at] for k, v in arrays.items()})
        for n, at in enumerate(np.s_[:4, 4:])
    ]
    return lazyds.HDF5(paths), {"x": list(arrays["x"].astype("f4")), "flag": list(arrays["flag"])}


def compressed_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("g/x", data=np.arange(90).reshape(9, 10), chunks=(2, 5), compression=4)
        return lazyds.HDF5(folder / "a.h5", keys={"y": "g/x"}), {"y": list(file["g/x"][...])}


def records(folder):
    expected = {"positions": [], "energy": [], "record": []}
    with h5py.File(folder / "r.h5", "w") as file:
        for name, conformers, atoms in (("a", 2, 4), ("b", 6, 1), ("c", 1, 5)):
            rng = np.random.default_rng(atoms)
            file[f"{name}/positions"] = rng.random((conformers, atoms, 3))
            file[f"{name}/energy"] = rng.random(conformers)
            expected["record"] += [name] * conformers
            for key in ("positions", "energy"):
                expected[key] += list(file[name][key][...])
    return lazyds.Records(folder / "r.h5"), expected


def resized(content, size):
    image = Image.open(io.BytesIO(content)).convert("RGB")
    side = min(image.size)
    left, top = (round((edge - side) / 2) for edge in image.size)
    square = image.crop((left, top, left + side, top + side))
    return np.asarray(square.resize((size, size), Image.Resampling.BILINEAR)).transpose(2, 0, 1)


def labelled(images):
    return {"image": images, "label": list(np.arange(9) // 5), "name": list(PICTURES)}


def sized_tar(folder):
    write_tar(folder / "a.tar", PICTURES)
    return lazyds.Images(folder / "a.tar", size=8), labelled(
        [resized(p, 8) for p in PICTURES.values()]
    )


def encoded_tar(folder):
    write_tar(folder / "a.tar.gz", PICTURES, mode="w:gz")
    files = [np.frombuffer(content, "u1") for content in PICTURES.values()]
    return lazyds.Images(folder / "a.tar.gz"), labelled(files)


def image_folder(folder):
    write_folder(folder / "set", PICTURES)
    return lazyds.Images(folder / "set", size=5), labelled(
        [resized(p, 5) for p in PICTURES.values()]
    )


def sample_shard(folder):
    parts = [parts_of(n) for n in range(9)]
    expected = {name: [each[name] for each in parts] for name in ("depth", "boxes", "caption")}
    for name in ("image", "mask"):
        files = (members_of(n)[FIELDS[name].replace("*", str(n))] for n in range(9))
        expected[name] = [np.frombuffer(content, "u1") for content in files]
    return lazyds.Samples(write_shard(folder), FIELDS, kinds=MASK), expected


def sized_sample_folder(folder):
    images = []
    for n in range(9):
        write_folder(folder / "set", members := members_of(n, size=(12, 6)))
        images.append(resized(members[f"{n}.jpg"], 6))
    masks = [parts_of(n, size=(12, 6))["mask"][:, 3:9] for n in range(9)]
    expected = {"image": images, "mask": masks, "label": list(np.arange(9) % 3)}
    return lazyds.Samples(folder / "set", FIELDS, kinds=MASK, size=6), expected


def cifar(folder):
    data = np.random.default_rng(0).integers(0, 256, (9, 3072), "u1")
    files = {
        "test_batch": {"data": data, "labels": list(range(9))},
        "batches.meta": {"label_names": list("abcdefghij")},
    }
    write_folder(folder / "cifar-10-batches-py", {k: pickle.dumps(v, 2) for k, v in files.items()})
    source = lazyds.CIFAR(folder / "cifar-10-batches-py", split="test")
    return source, {"image": list(data.reshape(9, 3, 32, 32)), "label": list(np.arange(9))}


def packed_zarr(folder):
    values = np.random.default_rng(0).random((3, 9))
    values[1, 4] = np.nan
    ds = xr.Dataset({"t": (("place", "time"), values)}, {"time": np.arange(9) * 6})
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1, "chunks": (2, 4)}
    ds.to_zarr(folder / "a.zarr", zarr_format=2, encoding={"t": packing})
    oracle = xr.open_zarr(folder / "a.zarr")
    return lazyds.Zarr(folder / "a.zarr", sample_dim="time"), {"t": list(oracle.t.values.T)}


def sharded_zarr(folder):
    array = zarr.create_array(
        folder / "a.zarr", shape=(9, 5), dtype="i4", chunks=(2, 2), shards=(4, 4), fill_value=7
    )
    array[1:6] = np.arange(25).reshape(5, 5)
    return lazyds.Zarr(folder / "a.zarr"), {"data": list(array[...])}


def npz(folder):
    np.savez_compressed(folder / "a.npz", x=np.arange(54.0).reshape(9, 2, 3), y=np.arange(9))
    with np.load(folder / "a.npz") as oracle:
        return lazyds.NumPy(folder / "a.npz"), {name: list(oracle[name]) for name in oracle}


def matlab(folder):
    with h5py.File(folder / "a.mat", "w") as file:
        file["X"] = values = np.arange(36.0).reshape(4, 9)
    return lazyds.HDF5(folder / "a.mat", sample_dim=-1), {"X": list(values.T)}


@dataclass(frozen=True)
class Npy:
    """A user's own source."""

    path: str

    def identify(self, workspace):
        (file,) = workspace.find(self.path)
        return lazyds.Identity(file.stem, [workspace.digest(file)])

    def read(self, workspace):
        (file,) = workspace.find(self.path)
        values = np.load(workspace.fetch(file).path, mmap_mode="r")
        return xr.Dataset({"x": (("sample", "k"), da.from_array(values, (4, 2), name=False))})


def own(folder):
    np.save(folder / "a.npy", values := np.arange(18.0).reshape(9, 2))
    return Npy(str(folder / "a.npy")), {"x": list(values)}


CASES = [hdf5, compressed_hdf5, records, sized_tar, encoded_tar, image_folder, cifar, own]
CASES += [packed_zarr, sharded_zarr, npz, matlab, sample_shard, sized_sample_folder]


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    return request.param(tmp_path)


def assert_same(found, expected, rows=range(9)):
    """`found` has a dict for each of `rows`."""
    for item, row in zip(found, rows, strict=True):
        for name, values in expected.items():
            value = np.frombuffer(item[name], "u1") if type(item[name]) is bytes else item[name]
            np.testing.assert_array_equal(value, values[row], strict=not isinstance(value, str))


def samples(ds):
    return [lazyds.sample(ds, row) for row in range(ds.sizes["sample"])]


def test_a_source_is_a_frozen_description(case, tmp_path):
    source, _ = case
    assert isinstance(source, lazyds.Source) and pickle.loads(pickle.dumps(source)) == source
    with pytest.raises(dataclasses.FrozenInstanceError):
        source.path = "other"
    missing = dataclasses.replace(source, path=tmp_path / "missing")
    for use in (lazyds.open, lazyds.materialize):
        with pytest.raises(lazyds.LazydsError, match="missing"):
            use(missing)


def test_opening_is_lazy(case, monkeypatch):
    monkeypatch.setattr(blocks, "read_block", lambda block: pytest.fail("a block was read"))
    ds = lazyds.open(case[0])
    assert all(dask.is_dask_collection(each) for each in ds.data_vars.values())
    assert "sample: 9" in repr(ds) and "sample" in ds._repr_html_()


@pytest.mark.slow
def test_every_route_gives_the_same_values_and_dtypes(case):
    source, expected = case
    ds = lazyds.open(source, chunks=4)
    routes = [
        ds,
        pickle.loads(pickle.dumps(ds)),
        lazyds.open(source, chunks=None),
        xr.open_dataset(source, engine="lazyds"),
        xr.open_dataset(source, engine="lazyds", chunks={}),
    ]
    for compression in (None, "zstd"):
        cached = lazyds.materialize(source, compression=compression, shard_bytes=700)
        assert where(lazyds.materialize(ds, compression=compression, shard_bytes=700)) == where(
            cached
        )
        routes += [
            cached,
            xr.open_zarr(where(cached)),
            xr.open_dataset(where(cached), engine="lazyds"),
        ]
        for name in (name for name in ds.variables if ds[name].dtype.kind != "T"):
            store = {"driver": "file", "path": str(where(cached) / name)}
            array = tensorstore.open({"driver": "zarr3", "kvstore": store}).result()
            np.testing.assert_array_equal(array.read().result(), ds[name].values, strict=True)
    for route in routes:
        assert_same(samples(route), expected)
        xr.testing.assert_equal(route, ds)


@pytest.mark.slow
def test_views_and_their_caches(case):
    source, expected = case
    ds, rows = lazyds.open(source), [8, 0, 3, 3]
    for view in (lazyds.select(ds, rows), ds.isel(sample=rows)):
        assert_same(samples(view), expected, rows)
        assert_same(samples(lazyds.materialize(view)), expected, rows)
    assert_same(samples(lazyds.concat([lazyds.select(ds, rows), ds])), expected, [*rows, *range(9)])


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.slow
def test_workers_read_every_source_after_the_parent_has(tmp_path, method):
    """All cases share one loader, since starting a worker takes seconds."""
    torch, adapters = pytest.importorskip("torch"), pytest.importorskip("lazyds.torch")
    maps, streams, oracles = [], [], []
    for make in CASES:
        (tmp_path / make.__name__).mkdir()
        source, expected = make(tmp_path / make.__name__)
        ds = (
            lazyds.open(source).compute(scheduler="threads") if make is own else lazyds.open(source)
        )
        for each in (ds, lazyds.materialize(source)):
            for in_memory in (False, True):
                options = {"in_memory": in_memory, "decode": None, "transform": lambda item: item}
                maps.append(adapters.MapDataset(each, **options))
                assert_same([maps[-1][0]], expected, [0])
                oracles.append(expected)
            streams.append(adapters.StreamDataset(each, 1, shuffle=False, **options))
    options = {"num_workers": 2, "multiprocessing_context": method, "batch_size": None}
    items = list(torch.utils.data.DataLoader(torch.utils.data.ConcatDataset(maps), **options))
    for number, expected in enumerate(oracles):
        assert_same(items[9 * number :][:9], expected)
    batches = torch.utils.data.DataLoader(torch.utils.data.ChainDataset(streams), **options)
    direct = [batch for stream in streams for batch in stream]
    assert sorted(map(repr, batches)) == sorted(map(repr, direct))


@pytest.mark.slow
def test_the_main_job(shared_data, tmp_path):
    photos = sorted((shared_data / "photos").iterdir())
    members = {f"class{n // 50}/{path.name}": path.read_bytes() for n, path in enumerate(photos)}
    write_tar(tmp_path / "photos.tar", members)
    with h5py.File(shared_data / "hdf5/test_catvnoncat.h5") as file:
        cats = {name: file[name][...] for name in ("test_set_x", "test_set_y")}
    pixels = np.stack([resized(content, 32) for content in members.values()])
    jobs = [
        (
            lazyds.Images(tmp_path / "photos.tar", size=32),
            {"image": pixels, "label": np.arange(200) // 50},
        ),
        (lazyds.HDF5(shared_data / "hdf5/test_catvnoncat.h5"), cats),
    ]
    for source, expected in jobs:
        stock = xr.open_zarr(where(lazyds.materialize(source)))
        for name, values in expected.items():
            np.testing.assert_array_equal(stock[name].values, values, strict=True)
    torch, adapters = pytest.importorskip("torch"), pytest.importorskip("lazyds.torch")
    for source, expected in jobs:
        images, labels = (torch.from_numpy(values) for values in expected.values())
        for in_memory in (False, True):
            torch.manual_seed(0)
            model = torch.nn.Linear(images[0].numel(), 4)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.003)

            def loss(x, y, model=model):
                return torch.nn.functional.cross_entropy(model(x.flatten(1) / 255 - 0.5), y)

            before = loss(images, labels).item()
            options = {"keys": list(expected), "as_tuple": True, "in_memory": in_memory}
            items = adapters.MapDataset(lazyds.materialize(source), **options)
            for batch in torch.utils.data.DataLoader(items, 10, shuffle=True):
                optimizer.zero_grad()
                loss(*batch).backward()
                optimizer.step()
            assert loss(images, labels).item() < before


@dataclass(frozen=True)
class Counted:
    """A user's source whose two variables share the work of each block."""

    calls: str

    def identify(self, workspace):
        return lazyds.Identity("counted", [])

    def read(self, workspace):
        def load(block):
            with open(self.calls, "a") as file:
                file.write(".")
            return block

        values = da.arange(400, chunks=100).map_blocks(load, meta=np.empty(0, int))
        return xr.Dataset({"x": ("sample", values), "y": ("sample", values + 1)})


@pytest.mark.parametrize("rows", [None, slice(None, None, -1)])
def test_a_source_of_dask_arrays_builds_in_one_graph(tmp_path, rows):
    ds = lazyds.open(Counted(str(tmp_path / "calls")))
    cached = lazyds.materialize(lazyds.select(ds, rows) if rows else ds, shard_bytes=200)
    assert cached.y.values.tolist() == list(range(1, 401))[rows or slice(None)]
    assert (tmp_path / "calls").read_text() == "." * 4


@pytest.mark.slow
def test_a_source_is_on_the_fast_path_unless_it_gives_dask_arrays(tmp_path, monkeypatch):
    adapters = pytest.importorskip("lazyds.torch")
    ds = lazyds.open(Counted(str(tmp_path / "calls")))
    for view in (ds, lazyds.concat([lazyds.select(ds, [1]), ds])):
        with pytest.warns(lazyds.LazydsWarning, match="through dask"):
            adapters.MapDataset(view)
    monkeypatch.chdir(tmp_path)
    manual = {"lazyds": lazyds, "xr": xr, "__name__": __name__}
    exec(blocks_of(ROOT / "docs/sources.md", "python")[-1], manual)
    monkeypatch.setattr(da.Array, "compute", None)
    assert adapters.MapDataset(lazyds.open(manual["Npy"]("rows.npy")))[3]["x"].tolist() == [1] * 4
