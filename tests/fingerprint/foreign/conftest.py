import time

import pytest

from lazyds.fingerprint.foreign import handles


@pytest.fixture
def old_files(monkeypatch):
    """Every file counts as older than the process, which spares a test the start of another."""
    monkeypatch.setattr(handles, "_start_time", lambda: time.time() + 3600)
