import logging
import traceback
import zipfile

import fsspec
import pytest

from lazyds.errors import MissingFileError, SourceError
from lazyds.fetch.workspace import Workspace
from tests.fetch.parts import DATA, OTHER, PACKED, checksum, content, digest, fetch


@pytest.fixture(scope="module")
def s3():
    """A client of a real S3 server, which lazyds knows nothing of, and the options to reach it."""
    pytest.importorskip("s3fs")
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
    client.create_bucket(Bucket="sources")
    yield client, {"endpoint_url": endpoint, "key": "hunter2key", "secret": "hunter2secret"}
    server.stop()


@pytest.mark.slow
def test_s3_sources_are_listed_downloaded_and_never_stale(s3, cache_dir, caplog):
    caplog.set_level(logging.INFO, "lazyds")
    client, options = s3
    for name in ["10.h5.gz", "2.h5.gz", "._2.h5.gz"]:
        client.put_object(Bucket="sources", Key=f"set/{name}", Body=PACKED)

    def contents(options):
        workspace = Workspace(storage_options=options)
        files = workspace.find("s3://sources/set/*.gz")
        return [(file.name, content(workspace.fetch(file))) for file in files]

    assert contents(options) == [("2.h5.gz", DATA), ("10.h5.gz", DATA)]
    client.put_object(Bucket="sources", Key="set/2.h5.gz", Body=OTHER)
    client.put_object(Bucket="sources", Key="set/3.h5.gz", Body=b"new")
    assert contents({"s3": options}) == [
        ("2.h5.gz", OTHER),
        ("3.h5.gz", b"new"),
        ("10.h5.gz", DATA),
    ]
    assert caplog.messages.count("Downloading s3://sources/set/10.h5.gz") == 1
    kept = [(path, path.is_file() and path.read_bytes()) for path in cache_dir.rglob("*")]
    assert "hunter2" not in caplog.text + repr(kept)


def test_s3_errors_are_explained(s3):
    client, options = s3
    client.put_object(Bucket="sources", Key="folder/a.h5", Body=b"a")
    with pytest.raises(MissingFileError, match=r"s3://sources/gone\.h5"):
        fetch("s3://sources/gone.h5", storage_options=options)
    with pytest.raises(SourceError, match=r"is a folder.*pattern"):
        fetch("s3://sources/folder", storage_options=options)


def test_files_inside_a_zip(tmp_path):
    for members in [{"a.h5": DATA, "b.h5": OTHER}, {"a.h5": OTHER, "b.h5": DATA}]:
        with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
            for name, member in members.items():
                archive.writestr(name, member)
        workspace = Workspace()
        files = workspace.find(f"zip://*.h5::{tmp_path / 'set.zip'}")
        assert {file.name: content(workspace.fetch(file)) for file in files} == members


def test_an_unknown_protocol_is_explained():
    with pytest.raises(SourceError, match=r"Cannot read nosuch://a/b\.h5.*Check the URL"):
        digest("nosuch://a/b.h5")


@pytest.fixture
def flaky():
    """A file system whose reads stop after 100,000 bytes, with an error that quotes its token."""

    class File(fsspec.spec.AbstractBufferedFile):
        def read(self, length=-1):
            if len(DATA) > self.tell() >= Flaky.starts[-1] + 100_000 * Flaky.up:
                raise ConnectionError(f"lost {self.fs.storage_options['token']}")
            block = DATA[self.tell() : self.tell() + 50_000]
            self.loc += len(block)
            return block

        def seek(self, offset):
            Flaky.starts.append(offset)
            return super().seek(offset)

    class Flaky(fsspec.AbstractFileSystem):
        protocol, starts, up = "flaky", [0], True

        def info(self, path):
            return {"type": "file", "size": len(DATA), "mtime": 1}

        def open(self, path, mode):
            return File(self, path, mode)

    fsspec.register_implementation("flaky", Flaky, clobber=True)
    return Flaky


def test_other_protocols_resume_and_keep_their_options_private(flaky, caplog):
    caplog.set_level(logging.INFO, "lazyds")
    options = {"token": "hunter2"}
    flaky.up = False
    with pytest.raises(SourceError, match=r"lost \*\*\*") as caught:
        fetch("flaky://data.h5", checksum(DATA), storage_options=options)
    flaky.up = True
    assert content(fetch("flaky://data.h5", checksum(DATA), storage_options=options)) == DATA
    assert flaky.starts == [0, 100_000, 200_000]
    assert "hunter2" not in caplog.text + "".join(traceback.format_exception(caught.value))
