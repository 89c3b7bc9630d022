"""Small datasets whose right values are plain to see, and ways to look at caches."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import h5py
import numpy as np

import lazyds


def write_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def numbered(path, size=100, width=4, classes=5):
    """A source whose row i holds i, sorted by class."""
    ids = np.arange(size)
    rows = np.repeat(ids[:, None], width, 1).astype("f4")
    return lazyds.HDF5(write_h5(path, id=ids, x=rows, label=ids * classes // max(1, size)))


def ragged_rows(sample):
    """What sample i of `ragged` holds: i % 5 rows, so some hold none."""
    return np.full((sample % 5, 3), sample, "f4") + np.arange(sample % 5, dtype="f4")[:, None] / 8


def ragged(path, ids=range(20)):
    """A source with `id` and the ragged `points`."""
    with h5py.File(path, "w") as file:
        for sample in ids:
            file[f"r{sample:04}/id"] = sample
            file[f"r{sample:04}/points"] = ragged_rows(sample)
    return lazyds.Records(path)


def assert_ragged(ds, ids):
    """By start and count alone, as a reader without lazyds would."""
    dim = ds.points.dims[0]
    values, starts, counts = (ds[n].values for n in ("points", f"{dim}_start", f"{dim}_count"))
    assert ds.id.values.ravel().tolist() == list(ids)
    for sample, start, count in zip(ids, starts, counts, strict=True):
        np.testing.assert_array_equal(values[start : start + count], ragged_rows(sample))


def where(cached):
    return Path(cached.encoding["source"])


def shard_files(cached, name):
    return sorted((where(cached) / name).glob("c*"), key=lambda p: int(p.name.split(".")[1]))


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


def start_python(code, *args, **env):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=os.environ | env)


def output_of(process):
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    return out.strip()


def run_python(code, *args, **env):
    return output_of(start_python(code, *args, **env))
