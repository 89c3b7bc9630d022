"""Workers that hold old code, that have resources, or that were forked."""

import importlib
import multiprocessing
import os
import pickle
import sys

import cloudpickle
import dask
import pytest
import xarray as xr

import lazyds
from tests.making import numbered, run_python

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow

WAYS = {
    "code": "def f(b): return {'y': b['id'] * @}",
    "helper": "def k(): return @\ndef f(b): return {'y': b['id'] * k()}",
    "global": "K = dict(k=@)\ndef f(b): return {'y': b['id'] * K['k']}",
    "class": "class F:\n  k = @\n  def __call__(s, b): return {'y': b['id'] * s.k}\nf = F()",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder that this process and a cluster import from."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        options = {"threads_per_worker": 1, "dashboard_address": None, "resources": {"GPU": 1}}
        with distributed.Client(host="127.0.0.1", n_workers=1, **options) as client:
            yield folder, client


@pytest.fixture
def ds(tmp_path):
    return lazyds.open(numbered(tmp_path / "a.h5"))


def load(project, name, code):
    (project[0] / f"{name}.py").write_text(code)
    importlib.invalidate_caches()
    project[1].run(importlib.invalidate_caches)
    sys.modules.pop(name, None)
    return importlib.import_module(name)


def build(module, ds, **options):
    return lazyds.materialize(lazyds.map_batches(module.f, ds), **options).y.values[1]


@pytest.mark.parametrize("way", WAYS)
def test_a_worker_with_an_old_import_builds_nothing(project, ds, way):
    assert build(load(project, f"prep_{way}", WAYS[way].replace("@", "2")), ds) == 2
    edited = load(project, f"prep_{way}", WAYS[way].replace("@", "100"))
    for options in ({}, {"force": True}, {"version": 2}):
        with pytest.raises(lazyds.DatasetError, match=rf"prep_{way}\..*Restart the workers"):
            build(edited, ds, **options)
    project[1].run(lambda name: sys.modules.pop(name) and None, f"prep_{way}")
    assert build(edited, ds) == build(edited, ds, version=2) == 100


def test_shards_are_not_kept_if_a_worker_turns_out_stale(project, ds, cache_dir):
    code = """
def k(): return 2
def f(b):
    import distributed
    try:
        distributed.get_worker()
    except ValueError:
        return {"y": b["id"]}
    k.__code__ = (lambda: 3).__code__
    return {"y": b["id"] * k()}
"""
    with pytest.raises(lazyds.DatasetError, match="Restart the workers"):
        build(load(project, "prep_late", code), ds)
    assert not list(cache_dir.rglob("y"))


def test_values_that_differ_without_an_edit(project, ds):
    code = """
import os
_model, _seen = None, {}
SCALE = 2
def f(b):
    global _model
    _model = _model or 1
    _seen[os.getpid()] = 1
    return {"y": b["id"] * SCALE}
DEVICE = os.getpid()
def g(b): return {"y": b["id"] + 0 * DEVICE}
"""
    module = load(project, "prep_state", code)
    os.utime(module.__file__, (1e9, 1e9))
    assert build(module, ds) == build(module, ds, force=True) == 2
    module.SCALE = 3
    with pytest.raises(lazyds.DatasetError, match=r"prep_state\.SCALE"):
        build(module, ds)
    module.f = module.g
    with pytest.warns(lazyds.LazydsWarning, match=r"own value of prep_state\.DEVICE"):
        assert build(module, ds) == 1


def test_annotations_reach_the_workers(project, ds):
    def resources(block):
        worker = distributed.get_worker()
        task = worker.state.tasks[worker.get_current_task()]
        return block * 0 + (task.resource_restrictions or {}).get("GPU", 0)

    with dask.annotate(resources={"GPU": 1}):
        marked = ds.id.data.map_blocks(resources, dtype="f8")
        mapped = lazyds.map_batches(
            lambda b: {"y": resources(b["id"])}, ds, outputs={"y": ("f8", ())}
        )
    plain = (marked + 1).map_blocks(resources, dtype="f8")
    both = xr.Dataset({"marked": ("sample", marked), "plain": ("sample", plain), "y": mapped.y})
    # A copy has the same names for other layers, so that a join has to rename them.
    twin = pickle.loads(cloudpickle.dumps(both))
    for each in (both, lazyds.concat([both, both]), lazyds.concat([both, twin])):
        cached = lazyds.materialize(each, version=1)
        assert [cached[name].values[-1] for name in both] == [1, 0, 1]


FORKING = """
    import multiprocessing, sys, lazyds, xarray as xr
    def work(size):
        derived = xr.Dataset({"x": ("sample", range(size))}).chunk(2).map_blocks(lambda b: b * 2)
        for _ in range(2):
            lazyds.verify(lazyds.materialize(derived))
    if sys.argv[1] == "cluster":
        import distributed
        client = distributed.Client(n_workers=1, dashboard_address=None,
                                    host="127.0.0.1")
    work(10)
    child = multiprocessing.get_context("fork").Process(target=work, args=(20,), daemon=True)
    child.start()
    child.join(60)
    print(child.exitcode)
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("parent", ["threads", "cluster"])
def test_a_forked_child_builds_after_its_parent_has(parent):
    assert run_python(FORKING, parent) == "0"
