"""Each call in docs/layouts.md reads files of the layout that it is given for.

Every layout here has six samples, and a misreading gives another number or a warning.
"""

import contextlib
import gzip
import io
import json
import pickle
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
import zarr
from numcodecs import Zstd
from PIL import Image

import lazyds
from tests.http_server import serve
from tests.making import write_h5
from tests.sources.images.making import picture, saved, tar_bytes, write_zip

PAGE = (Path(__file__).parent.parent / "docs/layouts.md").read_text("utf-8")
CALLS = re.findall(r"^\| .+ \| `(.+?)`", PAGE, re.MULTILINE)
SIX = range(6)
JPEG, MASK = picture(format="JPEG"), saved(Image.new("P", (12, 9), 0))
CLASSES = {f"{('cat', 'dog')[n % 2]}/{n}.jpg": JPEG for n in SIX}


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def written(save, values):
    save(content := io.BytesIO(), values)
    return content.getvalue()


def shards(stem, fields):
    members = [{f"{n}.{end}": each for end, each in fields.items()} for n in SIX]
    halves = (members[0] | members[1] | members[2], members[3] | members[4] | members[5])
    return {f"{stem}-{n:03}.tar": tar_bytes(half) for n, half in enumerate(halves)}


def write_images():
    for folder in ("train", "pets/train", "pets/test", "scraped"):
        write({f"{folder}/{name}": JPEG for name in CLASSES})
    write({f"tiny/train/n0{n % 2}/images/{n}.jpg": JPEG for n in SIX})
    write({f"photos/{n}.jpg": JPEG for n in SIX})
    by_class = {
        f"{name}.tar": tar_bytes({f"{name}{n}.jpg": JPEG for n in range(3)}) for name in "ab"
    }
    write({f"classes/{name}": content for name, content in by_class.items()})
    write(shards("wds", {"jpg": JPEG, "cls": b"1"}) | shards("unlabelled", {"jpg": JPEG}))
    batch = {"data": np.zeros((6, 3072), "u1"), "labels": list(SIX)}
    cifar = dict.fromkeys(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))], batch)
    cifar["batches.meta"] = {"label_names": list("abcdefghij")}
    cifar = {f"cifar-10-batches-py/{name}": pickle.dumps(each) for name, each in cifar.items()}
    write(
        {
            "train.tar.zst": Zstd().encode(tar_bytes(CLASSES)),
            "ILSVRC2012_img_train.tar": tar_bytes(by_class),
            "labels.csv": "file,label\n" + "".join(f"{n}.jpg,{'ab'[n % 2]}\n" for n in SIX),
            "classes.txt": "dog\ncat\n",
            "scraped/cat/cut.jpg": JPEG[:200],
            "cifar-10-python.tar.gz": tar_bytes(cifar, "w:gz"),
        }
    )
    write_zip(Path("train.zip"), CLASSES)


def write_samples():
    images, masks = {f"{n}.jpg": JPEG for n in SIX}, {f"{n}.png": MASK for n in SIX}
    for folder, files in (("images", images), ("masks", masks)):
        write({f"streets/{folder}/{name}": content for name, content in files.items()})
        write_zip(Path(f"{folder}.zip"), files)
    write({f"streets/boxes/{n}.npy": written(np.save, np.ones((n, 4))) for n in SIX})
    write(shards("seg", {"jpg": JPEG, "seg.png": MASK, "npy": written(np.save, np.ones((9, 12)))}))
    fields = {"input.jpg": JPEG, "output.cls": b"7"}
    write({"named.tar": tar_bytes({f"{n}.{end}": fields[end] for n in SIX for end in fields})})
    bands = written(tifffile.imwrite, np.ones((13, 8, 8), "u2"))
    write_zip(Path("bands.zip"), {f"forest/{n}.tif": bands for n in SIX})


def write_tables():
    table = pd.DataFrame({"file": [f"{n}.jpg" for n in SIX]})
    table.assign(age=SIX).to_csv("ages.csv", index=False)
    table.assign(smiling=1, hat=0, bald=0).to_csv("attributes.csv", index=False)
    table.assign(tags="3 7").to_csv("tags.csv", index=False)
    pd.concat([table, table[:2]]).assign(x=1, y=2).to_csv("boxes.csv", index=False)
    rows = ({"file_name": f"{n}.jpg", "objects": {"bbox": [[0, 0, 8, 8]] * n}} for n in SIX)
    write({"metadata.jsonl": "\n".join(map(json.dumps, rows))})


def write_arrays():
    rows = {"imgs": np.zeros((6, 3, 8, 8), "u1"), "labels": np.arange(6)}
    write({"data.h5.gz": gzip.compress(write_h5(Path("data.h5"), **rows).read_bytes())})
    np.savez("data.npz", **rows)
    write_h5("splits.h5", **{"train/x": np.ones((6, 2)), "test/x": np.ones((4, 2))})
    write_h5("flow.h5", u=np.ones((6, 4, 8)), v=np.ones((6, 4, 8)))
    write_h5("frames.h5", jpeg=np.array([JPEG] * 6))
    write_h5("digits.mat", X=np.ones((784, 6)), y=np.ones((1, 6)))
    sparse = {"data": np.ones(12), "indices": [0, 3] * 6, "indptr": range(0, 13, 2)}
    sparse |= {"shape": [4, 6], "barcodes": np.array([b"ACGT"] * 6)}
    write_h5("counts.h5", **{f"matrix/{name}": each for name, each in sparse.items()})
    write_h5("cells.h5ad", **{f"X/{name}": sparse[name] for name in ("data", "indices", "indptr")})
    with h5py.File("cells.h5ad", "a") as file:
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": [6, 4]})
    for n in SIX:
        write_h5(f"scan-{n}.h5", scan=np.ones((8, 8)), age=n)
        np.save(f"patch-{n}.npy", np.ones((8, 8)))
    days = xr.date_range("2020", periods=6)
    weather = xr.Dataset({"t2m": (("time", "lat"), np.full((6, 4), 280.0))}, {"time": days})
    weather.to_zarr("weather.zarr", zarr_format=2)
    shutil.make_archive("weather.zarr", "zip", "weather.zarr")
    weather.to_netcdf("old.nc", engine="scipy")
    for n in range(2):
        write_h5(f"part-{n}.h5", x=np.ones((3, 2)))
        packing = {"t2m": {"dtype": "i2", "scale_factor": 1 / (n + 1), "_FillValue": -1}}
        month = weather.isel(time=slice(3 * n, 3 * n + 3))
        month.to_netcdf(f"era5-{n}.nc", engine="h5netcdf", encoding=packing)
    pyramid = zarr.open_group("pyramid.zarr", mode="w")
    pyramid["0"], pyramid["1"] = np.ones((6, 8, 8)), np.ones((3, 4, 4))


def write_records():
    def grouped(path, records):
        write_h5(path, **{f"{name}/{key}": v for name, each in records for key, v in each.items()})

    molecules = [("HCl", [1, 17], 4), ("PH3Cl", [15, 1, 1, 1, 17], 2)]
    grouped(
        "molecules.h5",
        [(n, {"atomic_numbers": z, "xyz": np.ones((c, len(z), 3))}) for n, z, c in molecules],
    )
    episodes = [{"actions": np.ones((steps, 7)), "rewards": np.ones(steps)} for steps in (2, 4)]
    grouped("lift.h5", [(f"data/demo_{n}", each) for n, each in enumerate(episodes)])
    for n, each in enumerate(episodes):
        frames = np.array([JPEG] * len(each["actions"]))
        write_h5(f"episode_{n}.h5", **each, **{"cameras/top": frames})
    atoms = [{"atomic_numbers": [1] * (n + 4), "positions": np.ones((n + 4, 3))} for n in SIX]
    grouped("configs.h5", [(f"batch_{n % 2}/config_{n}", atoms[n]) for n in SIX])
    write_h5("waves.h5", **{f"data/trace_{n}": np.ones((50, 3)) for n in SIX})
    clouds = [dict.fromkeys(["points", "colors"], np.ones((n + 1, 3))) for n in SIX]
    grouped("clouds.h5", enumerate(clouds))


def opened():
    """The datasets that the page takes as given."""

    def dataset(shape, *dims):
        return xr.Dataset({"field": (("sample", *dims), np.ones(shape, "u1"))})

    return {
        "ds": lazyds.open("photos"),
        "values": np.ones((6, 2)),
        "weather": dataset(8),
        "demos": dataset(6).rename(field="action").assign(image=dataset(6).field),
        "trajectories": dataset((2, 7), "t"),
        "volume": dataset((32, 65, 66), "y", "x"),
        "scenes": dataset((1, 128, 192), "y", "x"),
        "more_pets": lazyds.select(lazyds.open("train"), slice(3, 6)),
        "pets": lazyds.select(lazyds.open("train"), slice(3)),
        "birds": lazyds.select(lazyds.open("ILSVRC2012_img_train.tar"), slice(3)),
        "cache_path": lazyds.materialize("data.h5", cache_dir="cache").encoding["source"],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts")
    with contextlib.chdir(path), pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAZYDS_CACHE", str(path / "cache"))
        for each in (write_images, write_samples, write_tables, write_arrays, write_records):
            each()
        given = opened()
    with serve(path) as server:
        yield path, server.url(), given


def test_every_row_has_a_call():
    rows = re.findall(r"^\| (?!I have|I want)", PAGE, re.MULTILINE)
    assert len(CALLS) == len(rows) > 40


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_the_call_gives_the_samples(call, folder, monkeypatch):
    path, url, given = folder
    monkeypatch.chdir(path)
    names = {"lazyds": lazyds, "pandas": pd, "xarray": xr, **given}
    made = eval(call.replace("https://example.org/", url), names)
    with pytest.warns(lazyds.LazydsWarning) if '"skip"' in call else contextlib.nullcontext():
        ds = made if isinstance(made, xr.Dataset) else lazyds.open(made)
    assert ds.sizes["sample"] == 6
    assert lazyds.sample(ds, 5)
