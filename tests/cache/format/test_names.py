"""Names and text that a cache cannot store are refused before any work."""

import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lazyds
from lazyds.cache import inventory
from lazyds.cache.format import metadata
from lazyds.storage.store import LocalStore


def named(name):
    return xr.Dataset({name: ("sample", [1, 2])})


@pytest.mark.parametrize(
    "name", ["x" * 256, "é" * 128, "blocks.tmp", "Zarr.json", "caf\udce9", "a\\b", "a\0", ".."]
)
def test_a_name_that_no_folder_can_have(name, cache_dir):
    with pytest.raises(lazyds.DatasetError, match=r"cannot name a Zarr array.*keys="):
        lazyds.materialize(named(name))
    assert not list(cache_dir.rglob("c.*"))


def test_the_names_of_a_ragged_variables_coordinates_count_too(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x" * 250, (2,), h5py.vlen_dtype("u1"))[0] = [1, 2]
    with pytest.raises(lazyds.DatasetError, match="longer than 255 bytes"):
        lazyds.materialize(tmp_path / "a.h5")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows fewer names")
@pytest.mark.parametrize("name", ["x" * 255, "a\nb", "other.tmp", "__x", ".zarray", "c.0", "a*"])
def test_an_odd_name_is_stored_and_pruned(name, cache_dir):
    cached = lazyds.materialize(named(name))
    assert cached[name].values.tolist() == [1, 2]
    lazyds.verify(cached)
    inventory.prune(LocalStore(str(cache_dir)), max_size=0)
    assert not list(cache_dir.rglob("c.0"))


def test_names_that_windows_refuses(monkeypatch):
    monkeypatch.setattr(metadata.sys, "platform", "win32")
    found = [n for n in ("a:b", "NUL", "aux.x", "x.", "console", "a.b") if metadata._unfit_name(n)]
    assert found == ["a:b", "NUL", "aux.x", "x."]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("dtype", [object, str])
def test_text_with_a_lone_surrogate(dtype, chunked):
    # Where pandas keeps text in Arrow, xarray cannot even make this dataset.
    with pd.option_context("mode.string_storage", "python"):
        ds = xr.Dataset({"t": ("sample", np.array(["fine", "caf\udce9"], dtype))})
        with pytest.raises(lazyds.DatasetError, match=r"'t'.*surrogate.*caf\\udce9"):
            lazyds.materialize(ds.chunk(sample=1) if chunked else ds)
