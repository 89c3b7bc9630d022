import gzip
import logging
import os
import pickle
import shutil
import stat
import sys
from pathlib import Path

import pytest

from lazyds.errors import CacheError, ChecksumError, MissingFileError, SourceError
from lazyds.fetch.workspace import FileDigest, Workspace
from lazyds.storage.stages import MARKER
from tests.fetch.parts import (
    DATA,
    OTHER,
    PACKED,
    checksum,
    content,
    digest,
    fetch,
    payloads,
    rewrite,
    snapshot,
)

DECLARATIONS = [
    (checksum(PACKED), None),
    (None, checksum(DATA)),
    (checksum(PACKED), checksum(DATA, "sha1")),
]


@pytest.fixture
def archive(tmp_path):
    path = tmp_path / "qm9.hdf5.gz"
    path.write_bytes(PACKED)
    return path


@pytest.mark.parametrize("declared", DECLARATIONS)
@pytest.mark.parametrize("path", ["gone.h5.gz", "http://127.0.0.1:1/gone.h5.gz"])
def test_a_declared_digest_needs_nothing(path, declared, cache_dir, hashed):
    found = digest(path, *declared)
    assert (found.checksum, found.size) == (declared[0] or declared[1], None)
    assert not hashed
    assert not list(cache_dir.iterdir())


def test_a_file_is_hashed_once_for_each_state(tmp_path, cache_dir, hashed):
    path = tmp_path / "data.h5"
    path.write_bytes(DATA)
    assert content(fetch(path)) == DATA
    assert not hashed
    assert digest(path) == FileDigest("data.h5", len(DATA), checksum(DATA, "sha256"))
    before = snapshot(cache_dir)
    assert digest(path).checksum == checksum(DATA, "sha256")
    assert (sum(hashed), snapshot(cache_dir)) == (len(DATA), before)
    rewrite(path, OTHER)
    assert digest(path).checksum == checksum(OTHER, "sha256")


def test_the_digest_of_an_archive_unpacks_nothing(archive, cache_dir):
    assert digest(archive) == FileDigest(archive.name, len(PACKED), checksum(PACKED, "sha256"))
    assert not payloads(cache_dir)


@pytest.mark.parametrize("declared", [(None, None), DECLARATIONS[0], DECLARATIONS[2]])
@pytest.mark.parametrize("remote", [False, True])
def test_a_digest_is_complete_after_a_fetch(archive, server, remote, declared):
    path = server.url(archive.name) if remote else archive
    fetch(path, *declared)
    inner = FileDigest("qm9.hdf5", len(DATA), declared[1] or checksum(DATA, "sha256"))
    outer = declared[0] or checksum(PACKED, "sha256")
    assert digest(path, *declared) == FileDigest(archive.name, len(PACKED), outer, inner)


@pytest.mark.parametrize("name", ["qm9.hdf5.gz", "data.h5"])
@pytest.mark.parametrize("remote", [False, True])
def test_an_unpacked_checksum_alone_identifies_the_content(archive, server, remote, name):
    path = server.url(name) if remote else archive.with_name(name)
    assert content(fetch(path, None, checksum(DATA))) == DATA
    expected = FileDigest(name.removesuffix(".gz"), len(DATA), checksum(DATA))
    assert digest(path, None, checksum(DATA)) == expected


@pytest.mark.parametrize("declared", [(None, None), *DECLARATIONS])
@pytest.mark.parametrize("remote", [False, True])
def test_a_second_fetch_hashes_and_writes_nothing(
    archive, server, cache_dir, hashed, remote, declared
):
    path = server.url(archive.name) if remote else str(archive)
    first = fetch(path, *declared)
    assert sum(hashed) <= len(PACKED) + len(DATA)
    before, _ = snapshot(cache_dir), hashed.clear()
    workspace = pickle.loads(pickle.dumps(Workspace()))
    (file,) = workspace.find(path, *declared)
    assert workspace.fetch(file) == workspace.at_hand(file) == workspace.seen[first.path] == first
    assert (first.label, content(first)) == (path, DATA)
    assert (hashed, snapshot(cache_dir)) == ([], before)


@pytest.mark.parametrize("declared", DECLARATIONS)
def test_the_unpacked_file_outlives_a_declared_archive(archive, declared):
    fetch(archive, *declared)
    archive.unlink()
    assert content(fetch(archive, *declared)) == DATA
    with pytest.raises(MissingFileError):
        fetch(archive)


def test_what_gunzip_left_serves_only_on_its_checksum(archive, cache_dir):
    declared = DECLARATIONS[2]
    archive.with_suffix("").write_bytes(DATA)
    assert fetch(archive, *declared).path == str(archive.with_suffix(""))
    assert digest(archive, *declared).unpacked.size == len(DATA)
    assert not payloads(cache_dir)
    rewrite(archive.with_suffix(""), OTHER)
    assert content(fetch(archive, *declared)) == DATA


def test_an_edited_archive_is_unpacked_again(archive):
    old = fetch(archive)
    rewrite(archive, gzip.compress(OTHER))
    assert (content(fetch(archive)), content(old)) == (OTHER, DATA)


@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        ((checksum(OTHER), None), checksum(PACKED)),
        ((None, checksum(OTHER)), checksum(DATA)),
        ((checksum(PACKED), checksum(OTHER)), checksum(DATA)),
    ],
)
@pytest.mark.parametrize("unpacked_earlier", [False, True])
def test_a_wrong_checksum_names_both(archive, declared, actual, unpacked_earlier):
    if unpacked_earlier:
        fetch(archive, checksum(PACKED))
    for _ in range(2):
        with pytest.raises(ChecksumError, match=f"qm9.*expected {checksum(OTHER)}.* {actual}"):
            fetch(archive, *declared)
    assert archive.read_bytes() == PACKED


@pytest.mark.parametrize("spoil", [lambda path: rewrite(path, OTHER), os.remove])
def test_a_spoilt_stage_is_made_again_from_the_one_before(archive, server, cache_dir, spoil):
    asked = (server.url(archive.name), checksum(PACKED))
    spoil(fetch(*asked).path)
    unpacked = fetch(*asked)
    assert (content(unpacked), len(server.gets)) == (DATA, 1)
    (download,) = payloads(cache_dir / "stages" / "download")
    spoil(download)
    assert (content(fetch(*asked)), len(server.gets)) == (DATA, 1)
    spoil(unpacked.path)
    assert (content(fetch(*asked)), len(server.gets)) == (DATA, 2)
    assert len(payloads(cache_dir)) == 2


def test_a_copied_stage_is_checked_once_and_kept(archive, cache_dir, tmp_path, hashed):
    fetch(archive, checksum(PACKED))
    archive.unlink()
    copy = shutil.copytree(cache_dir, tmp_path / "copy")
    hashed.clear()
    for _ in range(2):
        assert content(fetch(archive, checksum(PACKED), cache_dir=copy)) == DATA
    assert sum(hashed) == len(DATA)


def test_at_hand_does_no_work(archive, server, cache_dir, hashed):
    workspace, plain = Workspace(), archive.with_name("data.h5")
    for path, declared in [
        (archive, None),
        (plain, checksum(DATA)),
        (server.url("data.h5"), checksum(DATA)),
        (server.url("data.h5"), None),
        ("gone.h5", None),
    ]:
        assert workspace.at_hand(*workspace.find(path, declared)) is None
    assert content(workspace.at_hand(*workspace.find(plain))) == DATA
    assert not hashed
    assert not list(cache_dir.iterdir())


def test_a_workspace_keeps_to_the_files_that_it_first_found(archive):
    workspace, pattern = Workspace(), archive.with_name("*.gz")
    (file,) = workspace.find(pattern)
    unpacked = workspace.fetch(file)
    assert set(workspace.paths()) == {str(archive), unpacked.path}
    archive.with_name("added.gz").touch()
    assert workspace.find(pattern) == [file]
    rewrite(archive, gzip.compress(OTHER))
    with pytest.raises(SourceError, match="has changed"):
        workspace.seen[str(archive)].check()


def test_a_witnessed_state_may_not_change():
    workspace = Workspace()
    workspace.witness("a")
    token = workspace.token()
    workspace.witness("a")
    assert workspace.token() == token != Workspace().token()
    workspace.witness("b", of="labels")
    with pytest.raises(SourceError, match="have changed"):
        workspace.witness("b")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.h5")
    for action in (fetch, digest):
        with pytest.raises(SourceError, match="is a pipe"):
            action(tmp_path / "a.h5")


def test_a_folder_cannot_be_fetched(tmp_path):
    for action in (fetch, digest):
        with pytest.raises(SourceError, match="is a folder"):
            action(tmp_path)


def test_a_cache_folder_that_cannot_be_written_stops_only_unpacking(archive, hashed):
    workspace = Workspace(archive / "cache")
    (file,) = workspace.find(archive)
    assert workspace.digest(file) == workspace.digest(file)
    assert sum(hashed) == len(PACKED)
    with pytest.raises(CacheError, match=r"Cannot write.*cache_dir="):
        workspace.fetch(file)


def test_stages_are_named_marked_and_logged(archive, server, cache_dir, caplog):
    caplog.set_level(logging.INFO, "lazyds")
    url = server.url(archive.name)
    assert Path(fetch(url, checksum(PACKED)).path).name == "qm9.hdf5"
    fetch(url, checksum(PACKED))
    stages = sorted(cache_dir.glob("stages/*/*"))
    names = [(stage.parent.name, stage.name[:-33]) for stage in stages]
    assert names == [("download", "qm9.hdf5.gz"), ("unpacked", "qm9.hdf5")]
    assert all((stage / MARKER).exists() for stage in stages)
    assert caplog.messages == [
        f"Downloading {url}",
        f"Unpacking {url} (gzip)",
        f"Reusing the unpacked content of {url}",
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no umask")
def test_stages_honour_the_umask(archive, server, cache_dir):
    old = os.umask(0o002)
    try:
        fetch(server.url(archive.name))
        fetch(archive)
    finally:
        os.umask(old)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in cache_dir.rglob("*")}
    assert modes == {(True, 0o775), (False, 0o664)}
