import os

import pytest

import lazyds
from lazyds.storage import retry, web_options
from lazyds.storage.remote import RemoteStore
from tests.http_server import Fault, serve
from tests.making import run_python

pytest.importorskip("aiohttp")


@pytest.fixture
def server(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    with serve(tmp_path) as server:
        yield server


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_the_parent_reads_on_after_a_forked_child_has_read(server):
    code = """
        import gc, os, sys
        from lazyds.storage import retry, web_options
        from lazyds.storage.remote import RemoteStore
        web_options.SILENCE_SECONDS, retry.PAUSES = 20, ()
        store = RemoteStore(sys.argv[1])
        store.read("file")
        if not os.fork():
            gc.collect()
            os._exit(store.read("file") != b"content")
        print(os.wait()[1], store.read("file").decode())
    """
    assert run_python(code, server.url()) == "0 content"
    assert len(server.gets) == 3


def test_a_server_that_falls_silent_is_asked_again_and_then_given_up(server, monkeypatch):
    monkeypatch.setattr(web_options, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(retry, "PAUSES", (0,))
    store = RemoteStore(server.url())
    server.fail(Fault(stall_after=1))
    assert store.read_ranges([("file", 1, 4)]) == [b"ont"]
    server.always = Fault(stall_after=1)
    with pytest.raises(lazyds.CacheError, match=r"Cannot reach .*/file.*Timeout"):
        store.read("file")
