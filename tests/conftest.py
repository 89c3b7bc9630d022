import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from lazyds.storage import checksums
from tests.s3 import emulator, endpoint, real_server, s3  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ.update(
    LAZYDS_PROGRESS="0",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_EC2_METADATA_DISABLED="true",
    MPLBACKEND="Agg",
)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Each test's own default cache folder, apart from its `tmp_path`."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LAZYDS_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real files, which are other people's and so not in the repository."""
    if not os.environ.get("LAZYDS_TEST_DATA"):
        pytest.skip("LAZYDS_TEST_DATA is not set")
    return Path(os.environ["LAZYDS_TEST_DATA"]).resolve()


@pytest.fixture
def hashed(monkeypatch):
    """The size of each block that is hashed."""
    sizes, update = [], checksums.Hasher.update

    def counting(self, block):
        sizes.append(len(block))
        update(self, block)

    monkeypatch.setattr(checksums.Hasher, "update", counting)
    return sizes
