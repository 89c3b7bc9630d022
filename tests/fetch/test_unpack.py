import bz2
import gzip
import lzma
import shutil
import signal
from pathlib import Path

import pytest

from lazyds.errors import CacheError, SourceError
from lazyds.fetch import unpack
from tests.fetch.parts import DATA, PACKED, content, fetch, payloads, together


class Zstd:
    """As the `zstd` command writes it, with a checksum."""

    @staticmethod
    def compress(data):
        options = {unpack.zstd.CompressionParameter.checksum_flag: 1}
        return unpack.zstd.compress(data, options=options)


each_format = pytest.mark.parametrize("module", [gzip, bz2, lzma, Zstd])
SMALL = DATA[:20_000]


@pytest.fixture
def saved(tmp_path):
    def save(packed, name="data.bin"):
        (tmp_path / name).write_bytes(packed)
        return tmp_path / name

    return save


@each_format
def test_all_streams_come_out_whatever_the_name(saved, module):
    parts = [DATA[:100_000], b"", bytes(3 << 20), SMALL]
    packed = b"".join(module.compress(part) + bytes(4) for part in parts) + bytes(70_000)
    assert content(fetch(saved(packed))) == b"".join(parts)


@pytest.mark.parametrize("plain", [b"", DATA], ids=["empty", "full"])
def test_a_plain_file_named_gz_is_read_in_place(saved, plain):
    path = saved(plain, "data.h5.gz")
    assert fetch(path).path == str(path)


@pytest.mark.parametrize("name", ["iso-8859.tar.gz", "longlink.tar.gz", "wds_sample.tgz"])
def test_real_archives(shared_data, name):
    path = shared_data / "tars" / name
    unpacked = fetch(path)
    assert content(unpacked) == gzip.decompress(path.read_bytes())
    assert Path(unpacked.path).suffix == ".tar"


@each_format
@pytest.mark.parametrize("lost", [1, 10_000])
def test_a_cut_archive_is_an_error_with_its_offset(saved, cache_dir, module, lost):
    packed = module.compress(SMALL)[:-lost]
    with pytest.raises(SourceError, match=f"data.bin is cut short.* byte {len(packed)}"):
        fetch(saved(packed))
    assert not payloads(cache_dir)


@each_format
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_damaged_second_stream_is_not_taken_for_the_end(saved, module, offset):
    first = module.compress(SMALL)
    second = bytearray(first)
    second[offset] ^= 0x55
    with pytest.raises(SourceError, match=r"data.bin is (a damaged|cut short)"):
        fetch(saved(first + second))


@pytest.mark.parametrize("name", ["a.tar.zst", "a.tzst"])
def test_zstd_with_frames_to_skip_and_a_long_window(saved, name):
    compressor = unpack.zstd.ZstdCompressor(
        options={unpack.zstd.CompressionParameter.window_log: 28}
    )
    skipped = b"\x50\x2a\x4d\x18\x04\0\0\0size"
    unpacked = fetch(saved(skipped + compressor.compress(SMALL) + compressor.flush(), name))
    assert content(unpacked) == SMALL
    assert Path(unpacked.path).name == "a.tar"


def test_a_bomb_is_refused_early_unless_allowed(saved, cache_dir, monkeypatch, hashed):
    monkeypatch.setattr(unpack, "GRACE_BYTES", 2 << 20)
    path = saved(gzip.compress(bytes(1 << 20)) * 30)
    with pytest.raises(SourceError, match=r"more than the limit.*LAZYDS_MAX_UNPACKED_BYTES"):
        fetch(path)
    assert sum(hashed) < 16 << 20
    assert not payloads(cache_dir)
    monkeypatch.setenv("LAZYDS_MAX_UNPACKED_BYTES", "4e7")
    assert fetch(path).stamp.size == 30 << 20


def test_a_large_bomb_is_refused_on_its_first_part(saved, monkeypatch, hashed):
    monkeypatch.setattr(unpack, "GRACE_BYTES", 2 << 20)
    path = saved(bz2.compress(bytes(1 << 20)) * 20_000)
    with pytest.raises(SourceError, match="more than the limit"):
        fetch(path)
    assert sum(hashed) < 200 << 20


def test_the_limit_is_exact_where_it_is_chosen(saved, monkeypatch):
    monkeypatch.setenv("LAZYDS_MAX_UNPACKED_BYTES", str(len(DATA) - 1))
    with pytest.raises(SourceError, match="more than the limit"):
        fetch(saved(PACKED))
    monkeypatch.setenv("LAZYDS_MAX_UNPACKED_BYTES", "lots")
    with pytest.raises(SourceError, match="number of bytes"):
        fetch(saved(PACKED))
    monkeypatch.setenv("LAZYDS_MAX_UNPACKED_BYTES", str(len(DATA)))
    assert content(fetch(saved(PACKED))) == DATA


def test_what_cannot_fit_is_refused_at_once(saved, server, cache_dir, monkeypatch):
    usage = shutil.disk_usage(cache_dir)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    for path in (saved(PACKED), server.url("data.h5")):
        with pytest.raises(CacheError, match="only 100kB free"):
            fetch(path)
    assert not payloads(cache_dir)


def fetch_with_little_room(path, cache_dir):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return fetch(path, cache_dir=cache_dir)


@pytest.mark.parametrize("remote", [False, True])
def test_a_disk_that_fills_up_leaves_nothing_trusted(saved, server, cache_dir, remote):
    pytest.importorskip("resource")
    path = server.url("data.h5") if remote else saved(PACKED)
    with pytest.raises(CacheError, match=r"Cannot write.*lazyds prune"):
        together(1, fetch_with_little_room, path, cache_dir)
    assert content(fetch(path)) == DATA
    assert len(payloads(cache_dir)) == 1
