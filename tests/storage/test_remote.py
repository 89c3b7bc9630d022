"""Object stores as they misbehave: behind a gateway, in front of a real server or the emulator."""

import threading
import uuid

import fsspec
import pytest

import lazyds
from lazyds.storage import lease
from lazyds.storage.remote import RemoteStore
from lazyds.storage.remote_file import RemoteFile
from tests.fetch.parts import DATA, OTHER, content, fetch, wait_for
from tests.making import numbered
from tests.s3 import SECRET, gateway, on_both_servers


@pytest.fixture
def front(s3, endpoint):
    """The gateway, and the arguments that put a cache behind it."""
    remote = s3[1]
    with gateway(endpoint) as server:
        options = remote["storage_options"] | {"endpoint_url": server.url()}
        yield server, remote | {"storage_options": options}


def store_of(remote):
    return RemoteStore(remote["cache_dir"], remote["storage_options"])


@on_both_servers
@pytest.mark.slow
def test_what_the_servers_do_by_themselves(s3, tmp_path):
    fs, remote = s3
    store, options = store_of(remote), remote["storage_options"]
    assert store.create("a #?%", b"first") and not store.create("a #?%", b"second")
    assert store.read_ranges([("a #?%", 1, 3), ("a #?%", 3, 99)]) == [b"ir", b"st"]

    for name in ("b/gone/c", "b/kept/c"):
        store.touch(name)
    store.remove("b/gone/c")
    store.remove_empty_folders()
    # As when another process writes there between the listing and the deletion.
    store._remove_one("b/kept")
    assert store.child("b").names() == ["kept"] and store.read("b/kept/c") == b""

    fs.pipe(url := f"{store.location}/data.h5", DATA)
    file = RemoteFile.at(url, options)
    assert file.read(5, 50) == DATA[5:50]
    for new in (OTHER, b"short"):
        fs.pipe(url, new)
        with pytest.raises(lazyds.SourceError, match="has changed"):
            file.read(500, 550)


@pytest.mark.slow
def test_a_wrong_bucket_or_secret_gets_the_stores_own_reason(front, tmp_path):
    server, remote = front
    source = numbered(tmp_path / "a.h5", 4)
    # SeaweedFS makes a bucket when it is first written to.
    for status, code in ((404, "NoSuchBucket"), (403, "SignatureDoesNotMatch")):
        server.refuse = lambda request, answer=(status, code, {}): answer
        with pytest.raises(lazyds.CacheError, match=f"{status} {code}: Told {code}") as caught:
            lazyds.materialize(source, **remote)
        assert "space" not in str(caught.value) and SECRET not in str(caught.value)


@pytest.mark.slow
def test_a_real_server_checks_the_secret(real_server, tmp_path):
    options = {"endpoint_url": real_server, "key": "testing", "secret": "hunter2"}
    with pytest.raises(lazyds.CacheError, match=r"SignatureDoesNotMatch.*Check the credentials"):
        lazyds.materialize(
            numbered(tmp_path / "a.h5", 4), cache_dir="s3://bucket/a", storage_options=options
        )


@pytest.mark.slow
def test_a_store_without_conditional_put_publishes_and_one_that_lists_nothing_is_read(
    front, tmp_path
):
    server, remote = front
    server.refuse = lambda each: each.headers["If-None-Match"] and (501, "NotImplemented", {})
    source = numbered(tmp_path / "a.h5", 4)
    url = lazyds.materialize(source, **remote).encoding["source"]
    assert [each.status for each in server.requests].count(501) == 1
    assert store_of(remote).create("a", b"1") and not store_of(remote).create("a", b"2")

    def hiding(request):
        return ("list-type" in request.query or request.status == 404) and (403, "AccessDenied", {})

    server.refuse = hiding
    assert lazyds.materialize(source, **remote).encoding["source"] == url
    ds = lazyds.open(url.rpartition("/")[0], storage_options=remote["storage_options"])
    assert ds.id.values.tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_s3_is_waited_for_as_told_and_asked_32_things_at_once(front, pauses):
    server, remote = front
    remote["storage_options"]["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    store = store_of(remote)
    store.create("a", DATA)
    refusals = [(429, "TooManyRequests", {"Retry-After": "120"})]
    server.refuse = lambda request: refusals and refusals.pop()
    assert store.read_ranges([("a", 0, 3)]) == [DATA[:3]]
    assert list(map(int, pauses)) == [120]

    together = threading.Barrier(32, timeout=10)
    server.refuse = lambda request: not request.status and together.wait() is None
    pieces = store.read_ranges([("a", n, n + 1) for n in range(32)])
    assert b"".join(pieces) == DATA[:32] and not together.broken


@pytest.mark.slow
def test_s3_over_tls(s3, endpoint, authority, tmp_path):
    fs, remote = s3
    fs.pipe(url := f"{remote['cache_dir']}/data.h5", DATA)
    with gateway(endpoint, authority[1]) as server:
        options = remote["storage_options"] | {"endpoint_url": server.url()}
        once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
        with pytest.raises(lazyds.SourceError, match="certificate verify failed"):
            RemoteFile.at(url, options | once)
        options["client_kwargs"] = {"verify": authority[0]}
        assert RemoteFile.at(url, options).read(5, 50) == DATA[5:50]
        assert content(fetch(url, storage_options=options)) == DATA


def test_a_lease_outlives_a_failed_heartbeat(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.001)
    store, beats = RemoteStore(f"memory://{uuid.uuid4().hex}"), []

    def failing(self, path, value):
        beats.append(path)
        raise PermissionError("the token is being renewed")

    with lease.lease(store, "testing"):
        monkeypatch.setattr(type(fsspec.filesystem("memory")), "pipe_file", failing)
        wait_for(lambda: len(beats) > 2)
    assert store.names() == []


def test_a_file_system_that_is_not_async_is_asked_32_things_at_once_and_no_more_bytes():
    together, fetched, owners = threading.Barrier(32, timeout=10), [], set()

    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            together.wait()
            fetched.append(end - start)
            owners.add(id(self.fs))
            return DATA[start:end]

    class Plain(fsspec.AbstractFileSystem):
        protocol = "plain"

        def _open(self, path, mode, **options):
            return File(self, path, mode, size=len(DATA), **options)

    fsspec.register_implementation("plain", Plain, clobber=True)
    pieces = RemoteStore("plain://a").read_ranges([("b", n, n + 1) for n in range(32)])
    assert b"".join(pieces) == DATA[:32] and fetched == [1] * 32
    # FTP and others hold one connection, which two threads must not share.
    assert len(owners) == 32
