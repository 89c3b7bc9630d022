import os
import pickle
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyds.errors import MissingFileError, SourceError
from lazyds.storage import remote_file
from lazyds.storage.remote_file import RemoteFile
from tests.fetch.parts import DATA, OTHER
from tests.http_server import Fault
from tests.making import run_python


@pytest.fixture(params=["http", "memory", "zip"])
def place(request, server):
    """The URL of a file that holds `DATA`, and a function that replaces its content."""
    path, name = server.folder / "data.h5", f"memory://{uuid.uuid4().hex}"

    def put(content):
        path.write_bytes(content)
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9 * (content != DATA)))
        fsspec.filesystem("memory").pipe(name, content)
        with zipfile.ZipFile(server.folder / "a.zip", "w") as archive:
            archive.writestr("data.h5", content)

    put(DATA)
    zipped = f"zip://data.h5::{server.folder / 'a.zip'}"
    yield {"http": server.url("data.h5"), "memory": name, "zip": zipped}[request.param], put
    fsspec.filesystem("memory").rm(name)


def read(file, spans):
    rooms = [(start, memoryview(bytearray(length))) for start, length in spans]
    file.read_into(iter(rooms))
    return [bytes(room) for _, room in rooms]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, len(DATA) - 30_000), st.integers(0, 30_000)), max_size=9))
def test_any_ranges_give_the_files_bytes(place, monkeypatch, spans):
    for name, size in {
        "_GAP_BYTES": 5000,
        "_REQUEST_BYTES": 20_000,
        "_ROUND_BYTES": 50_000,
    }.items():
        monkeypatch.setattr(remote_file, name, size)
    file = pickle.loads(pickle.dumps(RemoteFile.at(place[0])))
    assert read(file, spans) == [DATA[start : start + length] for start, length in spans]


@pytest.mark.parametrize("new", [OTHER, OTHER[:500], OTHER * 2], ids=["equal", "short", "long"])
def test_a_file_that_changes_raises(place, new):
    url, put = place
    file = RemoteFile.at(url)
    assert file.read(len(DATA) - 5, len(DATA) + 5) == DATA[-5:]
    put(new)
    for action in (lambda: file.read(1000, 1010), file.check):
        with pytest.raises(SourceError, match=r"has changed since.*Open it again"):
            action()


def test_close_ranges_share_a_request_and_a_connection(server):
    file, values = RemoteFile.at(server.url("data.h5")), np.empty((2, 3), "<u4")
    file.read_into([(1000, values.data), (8, memoryview(bytearray(2)))])
    file.read(200_000, 200_004)
    assert values.tobytes() == DATA[1000:1024]
    assert [each.range[6:] for each in server.gets] == ["0-0", "8-1023", "200000-200003"]
    assert len(server.connections) == 1


def test_only_failed_requests_are_made_again(server):
    file, spans = RemoteFile.at(server.url("data.h5")), [(n * 50_000, 100) for n in range(4)]
    server.fail(Fault(status=503), Fault(cut_after=10), Fault(hang_up=True))
    assert read(file, spans) == [DATA[start:][:100] for start, _ in spans]
    assert len(server.gets) == 1 + 4 + 3


def test_what_cannot_be_read_safely_is_refused(server):
    url = server.url("big") + "?token=hunter2"
    with pytest.raises(MissingFileError, match="big does not exist"):
        RemoteFile.at(url)
    (server.folder / "big").write_bytes(DATA * 3)
    file = RemoteFile.at(url)
    assert "hunter2" not in repr(file)
    with pytest.raises(SourceError, match=f"ends before byte {file.size + 1}"):
        read(file, [(file.size - 1, 2)])
    server.ranges = False
    for action in (lambda: file.read(5, 10), lambda: RemoteFile.at(url)):
        with pytest.raises(SourceError, match=r"big ignores ranges.*download"):
            action()
    server.ranges, server.validators = True, ()
    with pytest.raises(SourceError, match=r"no ETag or time.*download"):
        RemoteFile.at(url)


def test_an_empty_file(server):
    (server.folder / "empty").touch()
    assert RemoteFile.at(server.url("empty")).read(0, 10) == b""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_a_parent_and_its_forked_children_read_at_once(server):
    code = """
        import gc, os, sys
        from lazyds.storage.remote_file import RemoteFile
        file, data = RemoteFile.at(sys.argv[1]), open(sys.argv[2], "rb").read()

        def reads_rightly(first):
            rooms = [(at, memoryview(bytearray(9))) for at in range(first, 200_000, 40_000)]
            file.read_into(rooms)
            return all(room == data[at : at + 9] for at, room in rooms)

        assert reads_rightly(0)
        for child in (1, 2):
            if not os.fork():
                gc.collect()
                os._exit(not all(reads_rightly(100 * child + n) for n in range(5)))
        print(all(map(reads_rightly, range(5))), os.wait()[1], os.wait()[1], reads_rightly(7))
    """
    assert (
        run_python(code, server.url("data.h5"), str(server.folder / "data.h5")) == "True 0 0 True"
    )
