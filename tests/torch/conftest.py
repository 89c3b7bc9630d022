import importlib.util

import pytest

import lazyds
from tests.making import numbered

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*test_*.py"]


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    """A cache of 100 rows in several shards, whose row i holds i."""
    folder = tmp_path_factory.mktemp("hundred")
    return lazyds.materialize(numbered(folder / "a.h5"), cache_dir=folder, shard_bytes=400)
