import pytest

from lazyds.storage import retry
from tests.fetch.parts import DATA
from tests.http_server import serve


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0.001,) * len(retry.PAUSES))


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path`, which holds `data.h5`."""
    (tmp_path / "data.h5").write_bytes(DATA)
    with serve(tmp_path) as server:
        yield server
