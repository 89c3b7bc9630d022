import ssl
import types

import pytest

from lazyds.storage import retry
from tests.fetch.conftest import server, short_pauses  # noqa: F401

_PAUSES = retry.PAUSES


@pytest.fixture
def authority(tmp_path):
    """The file of a new authority's certificate, and a server's context that it has signed."""
    authority = pytest.importorskip("trustme").CA()
    authority.cert_pem.write_to_path(path := str(tmp_path / "authority.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return path, context


@pytest.fixture
def pauses(monkeypatch):
    """The waits between tries, at their real lengths, none of which is taken."""
    waits = []
    monkeypatch.setattr(retry, "PAUSES", _PAUSES)
    monkeypatch.setattr(retry, "time", types.SimpleNamespace(sleep=waits.append))
    return waits
