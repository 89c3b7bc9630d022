import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("torch")

from benchmarks import samples
from benchmarks.contenders import CONTENDERS, open_memmap
from benchmarks.trials import Reader
from benchmarks.workloads import WrongDataError, workloads


@pytest.mark.slow
def test_the_comparison_runs(tmp_path):
    saved = tmp_path / "results.json"
    options = "--quick --warm --rounds 1 --workers 0 --workloads 3k --only lazyds,memmap,h5py"
    command = [sys.executable, "-m", "benchmarks", *options.split(), "--json", saved]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)

    assert done.returncode == 0, (done.stdout, done.stderr)
    results = json.loads(saved.read_text())["results"]
    names = {each["contender"] for each in results if each["first"] and each["later"]}
    assert names >= {"lazyds-stream", "lazyds-map", "lazyds-memory", "memmap", "h5py"}


FAULTS = {
    "do not belong": lambda batches: [{**b, "value": b["value"].roll(1, 0)} for b in batches],
    "twice": lambda batches: [batches[0]] * len(batches),
    "missing": lambda batches: batches[:-1],
    "stored order": lambda batches: [{**batches[0], "label": np.arange(256)}],
}


@pytest.mark.parametrize("name", ["3k", "ragged"])
@pytest.mark.parametrize("message", FAULTS)
def test_the_check_catches_wrong_data(tmp_path, name, message):
    workload = workloads(tmp_path, quick=True)[name]
    workload.generate([])
    honest = next(each for each in CONTENDERS if each.name == "memmap")

    def open_faulty(*args):
        return lambda epoch: FAULTS[message](list(open_memmap(*args)(epoch)))

    Reader(honest, workload, 0).check(box=float("inf"))
    with pytest.raises(WrongDataError, match=message):
        Reader(replace(honest, open=open_faulty), workload, 0).check(box=float("inf"))


@pytest.mark.slow
def test_the_growth_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.growth", "--quick", "--only", "look"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert done.returncode == 0, (done.stdout, done.stderr)
    (fetched,) = (line for line in done.stdout.splitlines() if ": rows fetched, HTTP" in line)
    assert "met" in fetched


@pytest.mark.slow
def test_the_samples_benchmark_runs(tmp_path):
    assert samples.open_and_read(samples.write_shards(tmp_path / "shards", 5), tmp_path, 500) > 0


@pytest.mark.slow
def test_the_windows_benchmark_runs():
    options = ["--quick", "--rounds", "1", "--only", "patches,steps"]
    command = [sys.executable, "-m", "benchmarks.windows", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert done.returncode == 0, (done.stdout, done.stderr)
    assert "patches / memory map" in done.stdout


@pytest.mark.slow
def test_the_masks_benchmark_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torchvision")
    from benchmarks import masks

    Image.linear_gradient("L").rotate(90).convert("RGB").save(tmp_path / "ramp.jpg")
    monkeypatch.setattr(sys, "argv", ["masks", "--quick", "--photos", str(tmp_path)])
    monkeypatch.setattr(masks.harness, "cores", lambda: 1)
    masks.main()

    assert "MapDataset, a cache, times the faster torchvision" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_the_gil_benchmark_tells_a_loop_from_a_hash():
    command = [sys.executable, "-m", "benchmarks.gil", "--quick", "--only", "zarr"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert done.returncode == 0, (done.stdout, done.stderr)
    loop, _, hashing = map(float, re.findall(r"% +\| +([\d.]+)%", done.stdout))
    assert loop > 50 > hashing
    assert len(re.findall(r"zarr +\| (stream|MapDataset) .*%", done.stdout)) == 2
