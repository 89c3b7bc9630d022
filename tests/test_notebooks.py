"""The notebooks, and lazyds as it behaves in a real Jupyter kernel."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import textwrap
from html.parser import HTMLParser
from pathlib import Path

import h5py
import numpy as np
import pytest

import lazyds

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
PICTURES = {"explore": 6, "forecast": 3, "preprocess": 3, "resume": 2}
TRAINING = {"forecast", "resume"}
HAS_TORCH = importlib.util.find_spec("torch") is not None
needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="needs torch")


class Kernel:
    """Runs cells as a user does, and gives their outputs."""

    def __init__(self, client):
        self.client = client

    def run(self, source, *, fails=False):
        from nbformat.v4 import new_code_cell

        cells = self.client.nb.cells
        tags = ["raises-exception"] if fails else []
        cells.append(new_code_cell(textwrap.dedent(source), metadata={"tags": tags}))
        return self.client.execute_cell(cells[-1], len(cells) - 1).outputs

    def value(self, expression):
        return json.loads(printed(self.run(f"print(json.dumps({expression}))"), "stdout"))


def printed(outputs, stream):
    return "".join(each.text for each in outputs if each.get("name") == stream)


def shown(outputs, kind):
    return [each.data[kind] for each in outputs if kind in each.get("data", {})]


@contextlib.contextmanager
def started(folder, notebook=None):
    """A kernel in a copy of the notebooks' folder, with a user's settings and not the suite's."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    shutil.copytree(NOTEBOOKS, folder / "work")
    (folder / "temp").mkdir()
    env = {k: v for k, v in os.environ.items() if k not in ("LAZYDS_PROGRESS", "MPLBACKEND")}
    env.update(LAZYDS_CACHE=str(folder / "cache"), IPYTHONDIR=str(folder / "ipython"))
    if notebook:
        env["TMPDIR"] = str(folder / "temp")
    content = nbformat.read(notebook, 4) if notebook else nbformat.v4.new_notebook()
    client = nbclient.NotebookClient(content, kernel_name="python3", timeout=200)
    with client.setup_kernel(cwd=str(folder / "work"), env=env):
        yield client


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with started(tmp_path_factory.mktemp("kernel")) as client:
        kernel = Kernel(client)
        kernel.run("""
            import gc, json, os, warnings
            import h5py, made_up, numpy as np, psutil
            import lazyds

            warnings.simplefilter("error", lazyds.LazydsWarning)
            made_up.write_shapes("shapes.tar", 24)
            made_up.write_rings("rings.h5")
            with h5py.File("rows.h5", "w") as file:
                file["x"] = np.arange(32)
                file.create_dataset("packed", data=np.ones((32, 4)), compression="gzip")
        """)
        yield kernel


def test_every_notebook_is_listed_and_stored_with_small_outputs():
    assert {path.stem for path in NOTEBOOKS.glob("*.ipynb")} == set(PICTURES)
    for path in NOTEBOOKS.glob("*.ipynb"):
        remedy = f"Run docs/tools/refresh.py {path.stem}"
        cells = [c for c in json.loads(path.read_bytes())["cells"] if c["cell_type"] == "code"]
        assert [c["execution_count"] for c in cells] == list(range(1, len(cells) + 1)), remedy
        outputs = [each for cell in cells for each in cell["outputs"]]
        pictures = [each.get("data", {}).pop("image/png", None) for each in outputs]
        assert sum(map(bool, pictures)) == PICTURES[path.stem], remedy
        assert not re.search(r"/(tmp|home|root|Users|var)/|text/html", str(outputs)), remedy
        assert path.stat().st_size < 250_000, remedy


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_torch] * (name in TRAINING)) for name in PICTURES]
)
@pytest.mark.slow
def test_a_notebook_runs_and_leaves_nothing_behind(name, tmp_path):
    with started(tmp_path, NOTEBOOKS / f"{name}.ipynb") as client:
        for number, cell in enumerate(client.nb.cells):
            client.execute_cell(cell, number)
        has_torch = Kernel(client).run("import sys; print('torch' in sys.modules)")
    assert printed(has_torch, "stdout").strip() == str(name in TRAINING)
    outputs = [each for cell in client.nb.cells for each in cell.get("outputs", [])]
    assert len(shown(outputs, "image/png")) == PICTURES[name]
    assert "LazydsWarning" not in printed(outputs, "stderr")
    assert set(os.listdir(tmp_path / "work")) - set(os.listdir(NOTEBOOKS)) <= {"__pycache__"}
    assert not (tmp_path / "cache").exists()
    assert not list((tmp_path / "temp").rglob("shapes*"))
    assert not list((tmp_path / "temp").rglob("weather*"))


OPENING = """
    sources = [
        lazyds.HDF5("rows.h5"), lazyds.Images("shapes.tar"), lazyds.Records("rings.h5")
    ]
    datasets = [lazyds.open(each) for each in sources]
    datasets += [lazyds.materialize(each) for each in sources]
    samples = [lazyds.sample(each, 3) for each in datasets]
    rebuilt = lazyds.materialize(sources[0], force=True)
    total = rebuilt.x.sum().compute()
    lazyds.show(datasets[1], n=1)
"""
LOADING = """
    from lazyds.torch import MapDataset, StreamDataset

    for ds in datasets[:4]:
        for in_memory in (False, True):
            item = MapDataset(ds, in_memory=in_memory)[0]
            stream = StreamDataset(ds, 1, in_memory=in_memory, threads=2)
            for batch in stream:
                break
    # Sending it to a worker is what moves it into shared memory.
    from multiprocessing.reduction import ForkingPickler
    sent = ForkingPickler.loads(ForkingPickler.dumps(MapDataset(datasets[0], in_memory=True)))
"""
HELD = """
    def held():
        gc.collect()
        me = psutil.Process()
        # Other programs use /dev/shm too, so only what this process has mapped is counted.
        maps = [each.path for each in me.memory_maps(False)] if psutil.LINUX else []
        return {
            "files": me.num_handles() if psutil.WINDOWS else me.num_fds(),
            "threads": me.num_threads(),
            "shared": sum(path.startswith("/dev/shm") for path in maps),
            "mapped": sum(path.startswith(os.path.dirname(os.getcwd())) for path in maps),
        }
"""


@pytest.mark.slow
def test_rerunning_a_cell_leaks_nothing(kernel):
    kernel.run(HELD)
    counts = []
    for reruns in (5, 10):
        for _ in range(reruns):
            outputs = kernel.run(OPENING + LOADING * HAS_TORCH)
            assert len(shown(outputs, "image/png")) == 1
        counts.append(kernel.value("held()"))
    early, late = counts
    # Dask's and Zarr's pools start their threads as needed, up to a limit.
    assert late.pop("threads") <= early.pop("threads") + 4
    assert all(late[name] <= early[name] for name in early), counts


def interrupted(kernel, source):
    outputs = kernel.run(source, fails=True)
    return [each.ename for each in outputs if "ename" in each] == ["KeyboardInterrupt"]


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
@pytest.mark.slow
def test_an_interrupted_build_runs_again(kernel):
    kernel.run("""
        import signal

        def slow(batch):
            if batch["x"][0] == 16 and os.path.exists("interrupt"):
                os.remove("interrupt")
                os.kill(os.getpid(), signal.SIGINT)
            return {"y": -batch["x"]}

        open("interrupt", "w").close()
        negated = lazyds.map_batches(slow, lazyds.open("rows.h5"), batch_size=4)
    """)
    cell = "result = lazyds.materialize(negated)"
    assert interrupted(kernel, cell)
    kernel.run(cell)
    assert kernel.value("result.y.values.tolist()") == list(-np.arange(32))


@needs_torch
def test_an_interrupted_loop_leaves_no_threads_and_runs_again(kernel):
    kernel.run("""
        import signal, threading
        from lazyds.torch import StreamDataset

        stream = StreamDataset(lazyds.open("rows.h5"), 1, transform=dict, threads=2)
        before = set(threading.enumerate())
    """)
    assert interrupted(kernel, "for batch in stream: signal.raise_signal(signal.SIGINT)")
    assert kernel.value("[each.name for each in set(threading.enumerate()) - before]") == []
    assert kernel.value("sorted(batch['x'].item() for batch in stream)") == list(range(32))


@needs_torch
@pytest.mark.slow
def test_functions_of_the_notebook_are_transforms_under_spawn(kernel):
    kernel.run("""
        from torch.utils.data import DataLoader
        from lazyds.torch import MapDataset, StreamDataset

        OFFSET = 100

        def helper(x):
            return x + OFFSET

        def shift(item):
            return item | {"x": helper(item["x"]), "pid": os.getpid()}

        def spawned(dataset, **options):
            loader = DataLoader(dataset, num_workers=1, multiprocessing_context="spawn", **options)
            batches = list(loader)
            assert all(np.all(np.asarray(batch["pid"]) != os.getpid()) for batch in batches)
            return [x for batch in batches for x in batch["x"].tolist()]

        ds = lazyds.open(lazyds.HDF5("rows.h5"))
        double = lambda each: each | {"x": 2 * each["x"]}
    """)
    # One worker serves all of a kind, since each has to import torch afresh.
    kernel.run("""
        maps = MapDataset(ds, transform=shift) + MapDataset(
            ds, transform=lambda item: shift(double(item)), in_memory=True
        )
        streams = StreamDataset(
            ds, 8, shuffle=False, transform=shift, batch_transform=double
        ) + StreamDataset(ds, 8, shuffle=False, transform=double, batch_transform=shift)
    """)
    rows = np.arange(32)
    assert kernel.value("spawned(maps, batch_size=8)") == [*(rows + 100), *(2 * rows + 100)]
    assert kernel.value("spawned(streams, batch_size=None)") == [
        *(2 * (rows + 100)),
        *(2 * rows + 100),
    ]


@pytest.mark.parametrize(
    "derived",
    [
        "lazyds.map_batches(lambda batch: {'x': scale(batch['x'])}, rows)",
        "rows.map_blocks(scale)",
        "xr.apply_ufunc(scale, rows, dask='parallelized')",
    ],
)
@pytest.mark.slow
def test_a_redefined_function_is_a_hit_and_an_edited_one_is_not(kernel, derived):
    def build(factor, offset):
        kernel.run(f"""
            import xarray as xr

            OFFSET = {offset}

            def scale(x):
                return x * {factor} + OFFSET

            rows = lazyds.open(lazyds.HDF5("rows.h5", keys=["x"]))
            result = lazyds.materialize({derived})
        """)
        assert kernel.value("result.x.values.tolist()") == list(np.arange(32) * factor + offset)
        return kernel.value("result.encoding['source']")

    first = build(2, 0)
    assert build(2, 0) == first
    assert len({first, build(3, 0), build(2, 1)}) == 3
    assert build(2, 0) == first


def test_the_progress_bar_appears_and_can_be_turned_off(kernel):
    def reported(option=""):
        outputs = kernel.run(f"built = lazyds.materialize('rows.h5', force=True, {option})")
        assert all(each.output_type == "stream" for each in outputs)
        return printed(outputs, "stderr") + printed(outputs, "stdout")

    bar = reported()
    assert "\rBuilding rows: 100%" in bar
    assert bar.count("\n") == 1
    assert reported("progress=False") == ""
    kernel.run("%env LAZYDS_PROGRESS=0")
    try:
        assert reported() == ""
        assert "100%" in reported("progress=True")
    finally:
        kernel.run("del os.environ['LAZYDS_PROGRESS']")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("opener", ["open", "materialize"])
def test_names_with_markup_are_text_in_the_html_repr(kernel, opener):
    kernel.run("""
        import tarfile

        with tarfile.open("shapes.tar") as old, tarfile.open("marked.tar", "w") as new:
            for member in old.getmembers()[:2]:
                content = old.extractfile(member)
                member.name = f"<blink>class/<marquee>{member.offset}.jpg"
                new.addfile(member, content)
        with h5py.File("marked.h5", "w") as file:
            file["<blink>key"] = np.zeros((2, 3))
            file["<blink>key"].attrs["<marquee>attr"] = "<marquee>value"
    """)
    for expression, names in [
        (f"lazyds.{opener}('marked.tar')", ["<blink>class"]),
        (f"lazyds.{opener}('marked.tar').compute()", ["<blink>class/<marquee>0.jpg"]),
        (f"lazyds.{opener}('marked.h5')", ["<blink>key", "<marquee>attr", "<marquee>value"]),
    ]:
        (page,) = map(Page, shown(kernel.run(expression), "text/html"))
        assert not page.tags & {"blink", "marquee"}
        assert all(name in page.text for name in names)


def assert_small_and_unread(ds):
    assert len(ds.__dask_graph__()) < 5000
    text, html = repr(ds), ds._repr_html_()
    assert "sample: 1000000" in text
    assert len(text.splitlines()) < 25
    assert len(text) < 2000
    assert len(html) < 100_000
    # The files are gone, so a repr that read them would have failed as this does.
    with pytest.raises((lazyds.LazydsError, FileNotFoundError)):
        ds.label[-1].compute()


@pytest.mark.slow
def test_a_million_samples_have_few_tasks_and_a_short_repr_that_reads_nothing(tmp_path):
    path, count = tmp_path / "million.h5", 1_000_000
    with h5py.File(path, "w") as file:
        # Never written, so its 150 GB take no room.
        file.create_dataset("image", (count, 3, 224, 224), "u1", chunks=(1, 3, 224, 224))
        file.create_dataset("point", data=np.ones((count, 3), "u1"), chunks=(100, 3))
        file["label"] = np.arange(count, dtype="i4")
    source = lazyds.open(lazyds.HDF5(path))
    cached = lazyds.materialize(lazyds.HDF5(path, keys=["point", "label"]))
    source.close()
    cached.close()
    path.unlink()
    shutil.rmtree(cached.encoding["source"])
    assert_small_and_unread(source)
    assert_small_and_unread(cached)
