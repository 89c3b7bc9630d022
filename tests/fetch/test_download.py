import base64
import logging
import os
import pickle
import shutil
import subprocess
import sys
import traceback

import pytest

from lazyds.errors import ChecksumError, LazydsError, LazydsWarning, MissingFileError, SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.storage import retry, web_options
from tests.fetch.parts import (
    DATA,
    OTHER,
    PACKED,
    checksum,
    content,
    digest,
    fetch,
    killed,
    payloads,
    rewrite,
    together,
    wait_for,
)
from tests.http_server import Fault, serve

SUM = checksum(DATA)


@pytest.fixture
def url(server):
    return server.url("data.h5")


def ranges(server):
    return [request.range for request in server.gets]


def downloads(server):
    """The requests for content, without those that only ask for the version."""
    return [each for each in ranges(server) if each != "bytes=0-0"]


def test_a_declared_download_happens_once_and_then_works_offline(server, url):
    assert content(fetch(url, SUM)) == DATA
    server.stop()
    assert content(fetch(url, SUM)) == DATA
    assert digest(url, SUM).size == len(DATA)
    assert len(server.requests) == 1


@pytest.mark.slow
def test_http_needs_no_optional_package(url):
    program = (
        "import sys; sys.modules.update(aiohttp=None, requests=None)\n"
        "from lazyds.fetch.workspace import Workspace\n"
        "w = Workspace(); print(w.fetch(*w.find(sys.argv[1])).stamp.size)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program, url])) == len(DATA)


def test_dropped_connections_resume_for_as_long_as_they_gain(server, url):
    server.fail(*[Fault(cut_after=10_000)] * 20, Fault(status=503), Fault(hang_up=True))
    assert content(fetch(url, SUM)) == DATA
    offsets = [*range(10_000, 200_001, 10_000), 200_000, 200_000]
    assert ranges(server) == [None, *(f"bytes={offset}-" for offset in offsets)]


def test_a_silent_server_times_out_and_resumes(server, url, monkeypatch):
    monkeypatch.setattr(web_options, "SILENCE_SECONDS", 0.3)
    server.fail(Fault(stall_after=1000))
    assert content(fetch(url, SUM)) == DATA
    assert ranges(server)[-1] == "bytes=1000-"


def test_a_server_that_ignores_ranges_starts_again(server, url):
    server.ranges = False
    server.fail(Fault(), Fault(cut_after=10_000), Fault(cut_after=20_000))
    assert content(fetch(url)) == DATA


@pytest.mark.parametrize("fault", [Fault(status=500), Fault(status=408), Fault(cut_after=0)])
def test_retries_back_off_and_end(server, url, monkeypatch, fault):
    monkeypatch.setattr(retry, "PAUSES", (1, 4, 16))
    pauses = []
    monkeypatch.setattr(retry, "time", type("Clock", (), {"sleep": pauses.append}))
    server.always = fault
    with pytest.raises(SourceError, match=r"Cannot download .*data\.h5.*try again"):
        fetch(url, SUM)
    assert len(server.gets) == 4
    assert 0.5 <= pauses[0] < pauses[1] < pauses[2] <= 16


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [(404, MissingFileError, "does not exist"), (403, SourceError, "403.*credentials")],
)
@pytest.mark.parametrize("declared", [None, SUM])
def test_a_refusal_is_not_retried(server, url, status, error, cause, declared):
    server.always = Fault(status=status)
    with pytest.raises(error, match=cause):
        fetch(url, declared)
    assert len(server.requests) == 1


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("declared", ["checksum", "unpacked_checksum"])
def test_wrong_bytes_get_one_more_try(server, url, packed, declared):
    served = PACKED if packed else DATA
    (server.folder / "data.h5").write_bytes(served)
    server.fail(Fault(wrong_bytes=True))
    sums = (checksum(served), None) if declared == "checksum" else (None, SUM)
    assert content(fetch(url, *sums)) == DATA
    assert ranges(server) == [None, None]


@pytest.mark.parametrize("declared", [(checksum(OTHER), None), (None, checksum(OTHER))])
def test_a_mismatch_names_both_digests_and_keeps_nothing(server, url, cache_dir, declared):
    with pytest.raises(ChecksumError, match=f"expected {checksum(OTHER)}, but found {SUM}"):
        fetch(url, *declared)
    assert ranges(server) == [None, None]
    assert not payloads(cache_dir)


def fetch_in(cache_dir, *asked):
    return fetch(*asked, cache_dir=cache_dir)


def kill_midway(server, cache_dir, *asked):
    server.fail(*([] if asked[1] else [Fault()]), Fault(stall_after=100_000))
    with killed(fetch_in, cache_dir, *asked):
        wait_for(lambda: [path.stat().st_size for path in payloads(cache_dir)] == [100_000])
    server.requests.clear()


@pytest.mark.parametrize("declared", [None, SUM])
@pytest.mark.slow
def test_a_killed_download_resumes_in_a_later_run(server, url, cache_dir, declared):
    kill_midway(server, cache_dir, url, declared)
    assert content(fetch(url, declared)) == DATA
    assert downloads(server) == ["bytes=99999-"]
    assert len(payloads(cache_dir)) == 1


def test_a_damaged_part_is_not_trusted(server, url, cache_dir):
    kill_midway(server, cache_dir, url, SUM)
    rewrite(*payloads(cache_dir), OTHER[:100_000])
    assert content(fetch(url, SUM)) == DATA
    assert ranges(server) == ["bytes=99999-", None]


def test_a_download_that_gave_up_resumes_unless_forced(server, url):
    for force, expected in [(False, "bytes=999-"), (True, None)]:
        server.fail(Fault(cut_after=1000), *[Fault(status=503)] * len(retry.PAUSES))
        with pytest.raises(SourceError, match="503"):
            fetch(url, SUM, force_download=True)
        assert content(fetch(url, SUM, force_download=force)) == DATA
        assert ranges(server)[-1] == expected


@pytest.mark.parametrize("new", [OTHER, OTHER[:500]], ids=["equal", "shorter"])
def test_two_versions_never_mix(server, url, monkeypatch, new):
    def replace(seconds):
        (server.folder / "data.h5").write_bytes(new)
        os.utime(server.folder / "data.h5", (1e9, 1e9))

    monkeypatch.setattr(retry, "time", type("Clock", (), {"sleep": replace}))
    server.if_range = False
    server.fail(Fault(), Fault(cut_after=1000))
    assert content(fetch(url)) == new
    assert digest(url).checksum == checksum(new, "sha256")


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
@pytest.mark.slow
def test_an_undeclared_url_follows_the_server(server, url, validator):
    server.validators, server.head = (validator,), False
    old = fetch(url)
    assert fetch(url) == old
    (server.folder / "data.h5").write_bytes(OTHER)
    assert digest(url).checksum == checksum(OTHER, "sha256")
    assert (content(fetch(url)), content(old)) == (OTHER, DATA)
    assert downloads(server) == [None, None]


def test_a_query_tells_files_apart_unless_it_is_a_signature(server, url):
    for query in ["id=1&X-Amz-Signature=a", "id=1&X-Amz-Signature=b", "id=2&X-Amz-Signature=b"]:
        fetch(f"{url}?{query}")
    asked = [request.query for request in server.gets if not request.range]
    assert asked == ["id=1&X-Amz-Signature=a", "id=2&X-Amz-Signature=b"]


def test_without_validators_each_run_downloads_and_says_why(server, url):
    server.validators = ()
    for served in (DATA, OTHER):
        rewrite(server.folder / "data.h5", served)
        workspace = Workspace()
        (file,) = workspace.find(url)
        with pytest.warns(LazydsWarning, match=f"declare checksum='{checksum(served, 'sha256')}'"):
            assert workspace.digest(file).checksum == checksum(served, "sha256")
        assert content(workspace.fetch(file)) == served
    assert downloads(server) == [None, None]


def test_an_undeclared_url_is_not_trusted_offline(server, url):
    fetch(url)
    server.stop()
    with pytest.raises(SourceError, match="declare checksum= to work offline"):
        digest(url)


def test_a_file_of_unknown_length_needs_a_checksum(server, url):
    server.lengths = False
    with pytest.raises(SourceError, match="cut download would go unnoticed"):
        fetch(url)
    server.fail(Fault(cut_after=1000))
    assert content(fetch(url, SUM)) == DATA


def test_an_empty_file_with_an_untidy_name(server):
    (server.folder / "my dätä.h5").touch()
    assert content(fetch(server.url() + "my dätä.h5")) == b""


@pytest.mark.parametrize("declared", [None, checksum(PACKED)])
def test_force_download_redoes_all_once_and_spares_readers(
    server, url, cache_dir, declared, caplog
):
    (server.folder / "data.h5").write_bytes(PACKED)
    old = fetch(url, declared)
    caplog.set_level(logging.INFO, "lazyds")
    workspace = Workspace(force_download=True)
    (file,) = workspace.find(url, declared)
    for _ in range(2):
        workspace.digest(file)
        assert content(workspace.fetch(file)) == content(old) == DATA
        workspace = pickle.loads(pickle.dumps(workspace))
    assert downloads(server) == [None, None]
    assert sum(message.startswith("Unpacking") for message in caplog.messages) == 1
    assert len(payloads(cache_dir)) == 2


def test_force_download_finds_a_change_that_the_server_hides(server, url):
    workspace = Workspace()
    (file,) = workspace.find(url)
    old = workspace.fetch(file)
    rewrite(server.folder / "data.h5", OTHER)
    assert content(fetch(url, force_download=True)) == content(fetch(url)) == OTHER
    assert (content(old), workspace.digest(file).checksum) == (DATA, checksum(DATA, "sha256"))


def test_a_pruned_download_is_not_needed_again(server, url, cache_dir):
    (server.folder / "data.h5").write_bytes(PACKED)
    fetch(url, checksum(PACKED))
    shutil.rmtree(cache_dir / "stages" / "download")
    assert (content(fetch(url, checksum(PACKED))), len(server.gets)) == (DATA, 1)


@pytest.mark.parametrize("leases", [True, False])
@pytest.mark.parametrize("declared", [None, checksum(PACKED)])
@pytest.mark.slow
def test_eight_processes_get_one_file(server, url, cache_dir, declared, leases):
    (server.folder / "data.h5").write_bytes(PACKED)
    server.latency = 0.05
    files = together(8, fetch_in, cache_dir, url, declared, leases=leases)
    assert len(set(files)) == 1
    assert content(files[0]) == content(fetch(url, declared)) == DATA
    assert len(payloads(cache_dir)) == 2
    assert not list(cache_dir.rglob("*.tmp"))
    assert downloads(server) == [None] or not leases


def test_credentials_follow_redirects_on_one_server_only(server, url):
    server.authorization = "Basic " + base64.b64encode(b"me:p@ss").decode()
    options = {"headers": {"X-Key": "secret"}}
    with serve(server.folder) as other:
        server.redirects = {"/old.h5": "/moved.h5", "/moved.h5": other.url("data.h5")}
        other.fail(Fault(cut_after=1000))
        start = server.url("old.h5").replace("://", "://me:p%40ss@")
        assert content(fetch(start, SUM, storage_options=options)) == DATA
    assert {request.headers["X-Key"] for request in server.gets} == {"secret"}
    assert ranges(other) == [None, "bytes=1000-"]
    assert not any(each.headers["X-Key"] or each.headers["Authorization"] for each in other.gets)


def test_a_redirect_loop_ends(server):
    server.redirects = {"/loop.h5": "/loop.h5"}
    with pytest.raises(SourceError, match="302"):
        fetch(server.url("loop.h5"), SUM)


@pytest.mark.parametrize(
    "fault",
    [None, Fault(status=403), Fault(status=404), Fault(hang_up=True), Fault(wrong_bytes=True)],
)
@pytest.mark.parametrize("declared", [None, SUM])
def test_no_credential_is_kept_or_shown(server, url, cache_dir, caplog, fault, declared):
    caplog.set_level(logging.DEBUG, "lazyds")
    server.always = fault
    signed = url.replace("://", "://hunter2:hunter2@") + "?token=hunter2"
    options = {"headers": {"X-Key": "hunter2"}}
    try:
        shown = repr(
            [action(signed, declared, storage_options=options) for action in (fetch, digest)]
        )
    except LazydsError as error:
        shown = "".join(traceback.format_exception(error))
    assert url in shown
    kept = [(path, path.is_file() and path.read_bytes()) for path in cache_dir.rglob("*")]
    assert "hunter2" not in shown + caplog.text + repr(kept)
