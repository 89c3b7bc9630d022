"""Files that a computation names, but that are not its input."""

import json
import logging
import types

import numpy as np
import pytest
import xarray as xr

import lazyds
from tests.making import where


def stored(function):
    ds = xr.Dataset({"x": ("sample", np.arange(4))})
    return lazyds.materialize(lazyds.map_batches(lambda batch: {"y": function(batch["x"])}, ds))


@pytest.fixture
def log_file(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    handler = logging.FileHandler(tmp_path / "run.log")
    logging.getLogger().addHandler(handler)
    yield str(tmp_path / "run.log")
    logging.getLogger().removeHandler(handler)
    handler.close()


def test_a_log_is_no_input(tmp_path, log_file):
    config = types.SimpleNamespace(folder=str(tmp_path), log=log_file)

    def scaled(x):
        return x * np.load(f"{config.folder}/k.npy")

    np.save(tmp_path / "k.npy", 2)
    assert where(stored(scaled)) == where(stored(scaled))
    np.save(tmp_path / "k.npy", 3)
    changed = stored(scaled)
    assert changed.y.values[1] == 3
    assert changed.attrs["lazyds"]["reason"].startswith(f"files changed in {tmp_path.name!r}")


def test_parsing_text_is_not_reading_a_folder(tmp_path):
    config = types.SimpleNamespace(outputs=str(tmp_path), factor="2")

    def scaled(x):
        return x * json.loads(config.factor)

    first = stored(scaled)
    (tmp_path / "checkpoint").touch()
    assert where(stored(scaled)) == where(first)
