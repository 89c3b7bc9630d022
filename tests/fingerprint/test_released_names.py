"""Keys, stream states and splits as release 66b0c78 gave them. Never change a value here.

Users have caches and checkpoints that are found by these.
"""

import functools
import operator
import pkgutil
import sys
from dataclasses import dataclass, replace

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds import HDF5, Images, Records, concat, map_batches, select
from lazyds.cache.keys import source_recipe
from lazyds.fingerprint.released_names import RELEASED
from lazyds.recipes.modelforge.recipe import Modelforge
from tests.test_format_1 import entry

MD5 = "md5:" + "0" * 32


def opened(name):
    return lazyds.open(entry(name))


def doubled(ds):
    return ds.assign(x=ds.x * 2)


@dataclass(frozen=True)
class Counting:
    """A user's source that is read through dask."""

    def identify(self, workspace):
        return lazyds.Identity("counting", [], options={"rows": 12})

    def read(self, workspace):
        return xr.Dataset({"x": ("sample", da.arange(12, chunks=5))})


def widths(batch, scale=1):
    return {"width": [image.shape[2] * scale for image in batch["image"]]}


def holding(*held):
    """A function that holds some of lazyds's own functions, classes and objects."""
    return functools.partial(operator.call, functools.partial(_first, held))


def _first(held, batch):
    return batch


def mapped(function, name="fixed", **options):
    return map_batches(function, opened(name), batch_size=5, **options)


DERIVED = {
    "arithmetic": (lambda: doubled(opened("fixed")), None),
    "rows": (lambda: select(opened("fixed"), [7, 1, 1]), None),
    "rows of arithmetic": (lambda: select(doubled(opened("fixed")), [1, 2, 9]), None),
    "ragged rows": (lambda: select(opened("ragged"), [7, 1, 4]), None),
    "concat": (lambda: concat([opened("fixed"), select(opened("fixed"), [3])]), None),
    "concat of arithmetic": (lambda: concat([opened("fixed"), doubled(opened("fixed"))]), None),
    "without dask": (lambda: lazyds.open(entry("fixed"), chunks=None).chunk(sample=5), None),
    "own source": (lambda: lazyds.open(Counting()), None),
    "rows of own source": (lambda: select(lazyds.open(Counting()), [7, 1]), None),
    "arithmetic on own source": (lambda: doubled(lazyds.open(Counting())), None),
    "map_batches": (lambda: mapped(dict, keys=["x", "text"]), None),
    "map_batches of images": (lambda: mapped(widths, "encoded", setup=int), "1"),
}
KEYS = {
    "arithmetic": "c0f10fed66e5b02d9c1d90b52501ca3f",
    "rows": "95c1443104ea82ca8b6faaf69f1da87e",
    "rows of arithmetic": "e8de288d8e22b25a381ec81f62f361c0",
    "ragged rows": "53601a5017553a1cbb5c9993da5753fa",
    "concat": "bf04435efbf026a0568160f552a12538",
    "concat of arithmetic": "85b24004c40b01b07131f77efa7b826b",
    "without dask": "f37f0e153d81442253cabd992aa06fce",
    "own source": "02d07be45428df5ea6a965e91bb34d3a",
    "rows of own source": "0bd8e130830d044ab7745c88a6fc4918",
    "arithmetic on own source": "33e412a21ace4a069d1802ccd60f4942",
    "map_batches": "313910345fe8b9d1a4ed5007ed097944",
    "map_batches of images": "c0fdb95e94318a27293a4b64df38cd32",
    "held": "aa1e2b4be219098baf039ec6e42e1f67",
    "hdf5": "36e3496683dc06205a1c2557ae29aae7",
    "records": "5b81fbb1c1717a14af36bb51a785f422",
    "images": "a93195741136db6359b1931b187223b2",
    "cifar": "618011d065d2d163c102664be57bcf1b",
    "modelforge": "2acac1c5da930e5f22728b28b38421aa",
    "split": [[0, 1, 6, 12, 13, 14], [1, 3, 6, 12, 13, 14], [0, 1, 2, 3, 12, 13]],
}


@pytest.mark.parametrize("name", DERIVED)
def test_derived_keys(name):
    make, version = DERIVED[name]
    assert lazyds.materialize(make(), version=version).attrs["lazyds"]["key"] == KEYS[name]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the key covers bytecode")
def test_the_key_of_a_function_that_holds_lazyds_objects():
    sources = HDF5("a.h5"), Records("a.h5"), Images("a.tar"), lazyds.CIFAR("a.tar")
    public = [getattr(lazyds, name) for name in RELEASED_NAMES.split()]
    ds = mapped(holding(public, sources), keys=["x"])
    assert lazyds.materialize(ds).attrs["lazyds"]["key"] == KEYS["held"]


RELEASED_NAMES = """CIFAR HDF5 CacheError ChecksumError DatasetError Identity Images LazydsError
LazydsWarning MissingFileError Moments Records Source SourceError Workspace channel_stats concat
frechet_distance map_batches materialize moments open sample select show split to_hdf5 verify"""

SOURCES = {
    "hdf5": HDF5("a.h5", checksum=MD5, keys={"y": "g/x"}, group="/g/"),
    "records": Records("a.h5", checksum=MD5, keys=["/a/b"], on_nan="skip", elements=[(6, -9)]),
    "images": Images("a.tar", checksum=MD5, max_side=9, on_error="skip", class_map=["a"]),
    "cifar": lazyds.CIFAR("a.tar", checksum=MD5, validation_fraction=0.1),
    "modelforge": Modelforge("qm9", Records("a.h5", checksum=MD5)),
}


@pytest.mark.parametrize("name", SOURCES)
def test_source_keys(name):
    assert source_recipe(SOURCES[name], lazyds.Workspace()).key == KEYS[name]


@pytest.mark.parametrize("name", RELEASED)
def test_each_name_in_the_table_is_where_it_says(name):
    if name.startswith("lazyds.torch"):
        pytest.importorskip("torch")
    found = pkgutil.resolve_name(name)
    assert name == found.__name__ or name == f"{found.__module__}.{found.__qualname__}"


def test_a_revision_retires_the_caches_of_its_source_alone():
    def revised(number):
        class Counting(globals()["Counting"]):
            def identify(self, workspace):
                return replace(super().identify(workspace), revision=number)

        return lazyds.materialize(Counting()).attrs["lazyds"]

    assert revised(1)["key"] == KEYS["own source"]
    assert revised(2)["key"] != KEYS["own source"]
    assert revised(2)["reason"] == "its reader was revised"


def test_a_split():
    ds = xr.Dataset({"id": ("sample", np.arange(20)), "label": ("sample", np.arange(20) % 2)})
    plain = lazyds.split(ds, [0.7, 0.3], seed=5)[1]
    stratified = lazyds.split(ds, [0.7, 0.3], seed=5, stratify="label")[1]
    grouped = lazyds.split(ds, [0.7, 0.3], seed=5, by=np.arange(20) // 2)[1]
    assert [part.id.values.tolist() for part in (plain, stratified, grouped)] == KEYS["split"]


def backwards():
    return select(opened("fixed"), np.arange(12)[::-1])


STREAMS = {
    "cache": (lambda: opened("fixed"), True),
    "arithmetic": (lambda: doubled(opened("fixed")), True),
    "map_batches": (lambda: mapped(dict, keys=["x"]), True),
    "own source": (lambda: lazyds.open(Counting()), True),
    "blocks of rows": (backwards, "block"),
    "blocks of concat": (lambda: concat([backwards()]), "block"),
}
# What each stream's state was after one batch of epoch 1, and the values that then followed.
STATES = {
    "cache": ("086a20dd7e7317144d7a3d6191707f42", None, [10, 7, 11, 3, 0, 8, 9, 4]),
    "arithmetic": ("f4279705c3637b8d86eb4131033b5788", None, [20, 14, 22, 6, 0, 16, 18, 8]),
    "map_batches": ("673a333402a321f3000063255a23bdb4", None, [10, 7, 11, 3, 0, 8, 9, 4]),
    "own source": ("7a5e28e1b8e82ba4e98e73c7a60a5279", None, [10, 7, 11, 3, 0, 8, 9, 4]),
    "blocks of rows": (
        "364b85f375416e97ad0967c7c69b94e9",
        "4067184 of 1 rows",
        [10, 2, 7, 4, 6, 0, 5, 8],
    ),
    "blocks of concat": (
        "026da595a7f13c0271ceb8af025eb0c7",
        "4067184 of 1 rows",
        [1, 9, 4, 7, 5, 11, 6, 3],
    ),
}


@pytest.mark.filterwarnings("ignore:.*through dask")
@pytest.mark.parametrize("name", STREAMS)
def test_a_saved_stream_state_resumes(name):
    adapters = pytest.importorskip("lazyds.torch")
    (make, shuffle), (data, blocks, rest) = STREAMS[name], STATES[name]
    order = {"samples": 12, "seed": 3, "shuffle": True, "blocks": blocks, "weights": None}
    stream = adapters.StreamDataset(make(), 4, keys=["x"], shuffle=shuffle, seed=3)
    stream.load_state_dict({"version": 1, "data": data, "order": order, "epoch": 1, "position": 4})
    assert [int(row.max()) for batch in stream for row in batch["x"]] == rest
