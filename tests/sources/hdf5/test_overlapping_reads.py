"""HDF5 crashes on a compound with text once the handle that first opened it has closed.

Each test has a process of its own, for that to kill.
"""

import h5py
import numpy as np
import pytest

from tests.making import run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    dtype = [("number", "i4"), ("text", h5py.string_dtype())]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["record/table"] = np.array([(n, str(n)) for n in range(50)], dtype)
    return tmp_path / "a.h5"


def test_a_read_outlasts_one_that_began_before_it(path):
    code = """
        import contextlib, sys
        from lazyds.sources.hdf5.handles import opened
        from lazyds.storage.local import LocalFile

        file, earlier = LocalFile.at(sys.argv[1]), contextlib.ExitStack()
        first = earlier.enter_context(opened(file))["record/table"]
        with opened(file) as root:
            second = root["record/table"]
            earlier.close()
            print(second[7]["text"].decode())
    """
    assert run_python(code, path, MALLOC_PERTURB_="165") == "7"


@pytest.mark.parametrize("source", ["HDF5", "Records"])
@pytest.mark.parametrize("beside", ["read", "open_again", "use_h5py"])
def test_threads_read_beside_other_work_on_the_file(path, source, beside):
    code = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        import h5py, lazyds

        def read():
            return text.values.ravel().tolist() == list(map(str, range(50)))

        def open_again():
            return lazyds.open(source).sizes == ds.sizes

        def use_h5py():
            with h5py.File(sys.argv[1]) as file:
                table = file["record/table"]
                return all(table[n]["text"] == b"%d" % n for n in range(5))

        source = getattr(lazyds, sys.argv[2])(sys.argv[1])
        ds = lazyds.open(source)
        (text,) = (ds[name] for name in ds if name.endswith("text"))
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(3) as pool:
            reads = pool.map(lambda _: read(), range(200))
            others = [globals()[sys.argv[3]]() for _ in range(50)]
            print(all(reads), all(others))
    """
    assert run_python(code, path, source, beside, MALLOC_PERTURB_="165") == "True True"
