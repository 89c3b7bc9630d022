"""The ways in which people write preprocessing. Each is edited, and must then get another key.

Every edit changes one row in the middle, so that the spot check cannot be what notices it.
"""

import importlib
import re
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import lazyds
from tests.making import numbered, where

PRELUDE = """
import dataclasses, enum, functools, json, os, pathlib, types
import dask, dask.array as da, lazyds, numpy as np, pandas as pd, xarray as xr

def put(batch, k):
    return {"y": np.where(batch["id"] == 55, k, 0)}

def derive(ds):
    return lazyds.map_batches(f, ds, batch_size=2, outputs={"y": ("i8", ())})

def rows(value):
    return xr.Dataset({"y": ("sample", da.from_delayed(value, (100,), "i8"))})
"""
CONFIG = {"config.py": "K = @"}
HELPER = "def f(batch): return {'y': (batch['id'] == 55) * @}"
TABLE = {"tables/a.csv": "y\n" + "0\n" * 55 + "@\n" + "0\n" * 44}

# The main module's code, and other files. `@` is the number that is edited.
WAYS = {
    "constant": ("f = lambda b: put(b, @)", {}),
    "global": ("K = @\nf = lambda b: put(b, K)", {}),
    "default": ("def f(b, k=@): return put(b, k)", {}),
    "keyword default": ("def f(b, *, k=@): return put(b, k)", {}),
    "closure": ("f = (lambda k: lambda b: put(b, k))(@)", {}),
    "partial": ("f = functools.partial(put, k=@)", {}),
    "helper": ("def k(): return @\nf = lambda b: put(b, k())", {}),
    "cached helper": ("@functools.cache\ndef k(): return @\nf = lambda b: put(b, k())", {}),
    "function attribute": ("def f(b): return put(b, f.k)\nf.k = @", {}),
    "helper's attribute": ("def g(): pass\ng.k = @\nf = lambda b: put(b, g.k)", {}),
    "base class": (
        "class A:\n  def k(s): return @\nclass B(A):\n  def __call__(s, b): return put(b, s.k())\n"
        "f = B()",
        {},
    ),
    "bound method": ("class A:\n  k = @\n  def f(s, b): return put(b, s.k)\nf = A().f", {}),
    "slots": (
        "class A:\n  __slots__ = 'k',\n  def __call__(s, b): return put(b, s.k)\nf = A(); f.k = @",
        {},
    ),
    "dataclass": (
        "@dataclasses.dataclass\nclass C:\n  k: int\nc = C(@)\nf = lambda b: put(b, c.k)",
        {},
    ),
    "enum": ("class E(enum.Enum):\n  K = @\nf = lambda b: put(b, E.K.value)", {}),
    "namespace": ("c = types.SimpleNamespace(k=@)\nf = lambda b: put(b, c.k)", {}),
    "dot-dict": (
        "class D(dict): __getattr__ = dict.__getitem__\nc = D(k=@)\nf = lambda b: put(b, c.k)",
        {},
    ),
    "loose dot-dict": (
        "class D(dict): __getattr__ = dict.get\nc = D(k=@)\nf = lambda b: put(b, c.k)",
        {},
    ),
    "record array": (
        "c = np.array([(@, 0)], [('k', 'O'), ('t', 'M8[s]')])\nf = lambda b: put(b, c['k'][0])",
        {},
    ),
    "data frame": ("c = pd.DataFrame({'k': [@]})\nf = lambda b: put(b, c.k[0])", {}),
    "module": ("import config\nf = lambda b: put(b, config.K)", CONFIG),
    "module as an argument": (
        "import config\nf = functools.partial(lambda b, c: put(b, c.K), c=config)",
        CONFIG,
    ),
    "module as a default": ("import config\ndef f(b, c=config): return put(b, c.K)", CONFIG),
    "module handed on": (
        "import config\ndef g(b, c): return put(b, c.K)\nf = lambda b: g(b, config)",
        CONFIG,
    ),
    "module as an attribute": (
        "import config\nclass A:\n  def __call__(s, b): return put(b, s.c.K)\n"
        "f = A(); f.c = config",
        CONFIG,
    ),
    "module in a dict": ("import config\nc = {0: config}\nf = lambda b: put(b, c[0].K)", CONFIG),
    "getattr": ("import config\nf = lambda b: put(b, getattr(config, 'k'.upper()))", CONFIG),
    "import inside": ("def f(b):\n  import config\n  return put(b, config.K)", CONFIG),
    "from-import inside": (
        "def f(b):\n  from own.deep import config\n  return put(b, config.K)",
        {"own/__init__.py": "", "own/deep/__init__.py": "", "own/deep/config.py": "K = @"},
    ),
    "a standard module's name": ("from wave import f", {"wave.py": HELPER}),
    "a folder named -packages": (
        "import sys; sys.path.insert(0, os.path.abspath('my-packages'))\nfrom own import f",
        {"my-packages/own.py": HELPER.replace("@", "K") + "\nK = @"},
    ),
    "accessor": (
        "@xr.register_dataarray_accessor('own')\nclass A:\n  def __init__(s, a): pass\n"
        "  def k(s): return @\nf = lambda b: put(b, xr.DataArray(0).own.k())",
        {},
    ),
    "setup": (
        "import config\nload = functools.partial(lambda c: c.K, config)\n"
        "derive = lambda ds: lazyds.map_batches(put, ds, setup=load)",
        CONFIG,
    ),
    "file": ("f = lambda b: put(b, json.load(open('k.json')))", {"k.json": "@"}),
    "file without a suffix": ("f = lambda b: put(b, int(open('k').read()))", {"k": "@"}),
    "computed path": (
        "f = lambda b: put(b, int(pathlib.Path(f'conf/{0}.txt').read_text()))",
        {"conf/0.txt": "@"},
    ),
    "folder": (
        "derive = lambda ds: rows(dask.delayed(pd.read_csv)("
        "dask.delayed(os.path.join)('tables', 'a.csv')).y.values)",
        TABLE,
    ),
    "pattern": (
        "import glob\nderive = lambda ds: rows(dask.delayed(np.loadtxt)("
        "dask.delayed(glob.glob)('tables/*.csv')[0], int, skiprows=1))",
        TABLE,
    ),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Writes a project with some number, and materializes it as a new process would."""
    ds = lazyds.open(numbered(tmp_path / "a.h5"))
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(xr.DataArray, "own", None, raising=False)
    monkeypatch.delitem(sys.modules, "wave", raising=False)

    def forget():
        for name, module in list(sys.modules.items()):
            if str(project) in str(vars(module).get("__file__") if module else ""):
                del sys.modules[name]
        importlib.invalidate_caches()

    def run(code, files, number, **options):
        for name, text in {"project.py": PRELUDE + code, **files}.items():
            text = re.sub("@(?![a-z])", str(number), text)
            if not (path := project / name).exists() or path.read_text() != text:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
        forget()
        return lazyds.materialize(importlib.import_module("project").derive(ds), **options)

    yield run
    forget()


@pytest.mark.filterwarnings("ignore:registration of accessor")
@pytest.mark.parametrize("way", WAYS)
def test_an_edit_gives_another_cache_and_none_gives_a_hit(way, run):
    first, again, edited = (run(*WAYS[way], number) for number in (2, 2, 3))
    assert (first.y.values[55], edited.y.values[55]) == (2, 3)
    assert where(first) == where(again) and where(first).parent != where(edited).parent


def test_what_no_code_names_in_a_module_does_not_count(run):
    code, _ = WAYS["module as an argument"]
    files = {"config.py": "import threading\nK, OTHER, lock = 1, @, threading.Lock()"}
    assert where(run(code, files, 2)) == where(run(code, files, 3))


@pytest.mark.parametrize(
    ("code", "files"),
    [
        ("def f(b): return put(b, f.k[0])\nf.k = np.array([@])", {}),
        (WAYS["module as a default"][0], {"config.py": "import numpy\nK = numpy.array(@)"}),
        WAYS["folder"],
    ],
)
def test_a_version_does_not_stand_in_for_data_however_it_is_reached(code, files, run):
    assert [run(code, files, number, version=1).y.values[55] for number in (2, 3)] == [2, 3]


def test_a_url_that_is_given_to_a_reader_is_never_a_quiet_hit(run):
    fsspec = pytest.importorskip("fsspec")
    code = "derive = lambda ds: rows(dask.delayed(pd.read_csv)('memory://t.csv').y.values)"
    for number in (2, 3):
        fsspec.filesystem("memory").pipe("t.csv", b"y\n" + b"%d\n" % number * 100)
        with pytest.warns(lazyds.LazydsWarning, match="data read from memory://t.csv"):
            assert run(code, {}, 0).y.values[55] == number


@pytest.mark.parametrize("as_array", [True, False])
def test_a_path_that_is_data_counts_as_its_text(tmp_path, as_array):
    for name in ("cat/1.png", "cat/2.png", "dog/3.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for _ in range(2):
        paths = [str(path) for path in sorted(tmp_path.glob("*/*.png"))]
        listed = da.from_delayed(dask.delayed(np.array)(paths, object), (3,), object)
        values = da.from_array(np.array(paths, object), 3) if as_array else listed
        cached = lazyds.materialize(xr.Dataset({"path": ("sample", values)}))
        assert cached.path.values.tolist() == paths
        for path in tmp_path.glob("cat/2.png"):
            path.rename(tmp_path / "dog/2.png")


def test_an_object_that_raises_when_it_is_looked_at_gets_the_usual_warning(tmp_path):
    torch = pytest.importorskip("torch")
    ds = lazyds.open(numbered(tmp_path / "a.h5"))
    lazy, conjugate = torch.nn.LazyLinear(2), torch.ones(2, dtype=torch.complex64).conj()
    derived = lazyds.map_batches(lambda b: lazy and {"y": b["id"]}, ds)
    with pytest.warns(lazyds.LazydsWarning, match="UninitializedParameter.*version="):
        lazyds.materialize(derived)
    assert len({where(lazyds.materialize(derived, version=1)) for _ in "ab"}) == 1
    derived = lazyds.map_batches(lambda b: {"y": b["id"] * len(conjugate)}, ds)
    assert len({where(lazyds.materialize(derived)) for _ in "ab"}) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Compilation requested")
@pytest.mark.parametrize("decorator", ["njit", "vectorize"])
def test_a_compiled_function_counts_by_its_python(decorator, run):
    pytest.importorskip("numba")
    code = f"import numba\n@numba.{decorator}\ndef g(x): return x * @\nf = lambda b: put(b, g(1))"
    first, again, edited = (run(code, {}, number) for number in (2, 2, 3))
    assert where(first) == where(again) and edited.y.values[55] == 3
