"""Several ranges from one thread keep to the rules that `test_web` checks for one."""

import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazyds.errors import CacheError
from lazyds.storage.range_requests import RangeRequests
from lazyds.storage.remote import RemoteStore
from tests.fetch.parts import DATA
from tests.http_server import Fault, serve
from tests.s3 import gateway


def read(url, options=None, count=4, first=0):
    spans = [(first + 100 * n, first + 101 * n + 1) for n in range(count)]
    pieces = RemoteStore(url, options).read_ranges([("data.h5", *span) for span in spans])
    assert pieces == [DATA[start:stop] for start, stop in spans]


def test_the_plain_case_takes_no_thread_for_a_request_and_keeps_its_connections(
    server, monkeypatch
):
    monkeypatch.delattr(RangeRequests, "_from_web")
    for first in (0, 7):
        read(server.url(), {"headers": {"X-Key": "a"}, "params": {"k": "v"}}, 50, first)
    assert (len(server.gets), len(server.connections)) == (100, 32)
    sent = {(e.query, e.headers["X-Key"], e.headers["Accept-Encoding"]) for e in server.gets}
    assert sent == {("k=v", "a", "identity")}


def test_threads_share_a_bounded_number_of_connections(server):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda first: read(server.url(), count=32, first=first), range(8)))
    assert len(server.connections) <= 64 + 32


@pytest.mark.parametrize(
    "fault",
    [Fault(503), Fault(hang_up=True), Fault(cut_after=0), Fault(stall_after=0)],
    ids=["busy", "hang-up", "cut", "silent"],
)
def test_no_answer_is_taken_for_another_requests_after_a_failure(server, fault):
    server.fail(fault)
    for first in (0, 3):
        read(server.url(), {"timeout": 0.3}, first=first)


def test_a_server_is_left_alone_for_as_long_as_it_asks(server, pauses):
    server.fail(Fault(429, {"Retry-After": "300"}))
    read(server.url())
    assert list(map(int, pauses)) == [300] and len(server.gets) == 5


def test_the_missing_file_is_named_and_ranges_past_the_end_are_short(server):
    store, size = RemoteStore(server.url()), len(DATA)
    ranges = [("data.h5", size - 2, size + 9), ("data.h5", size, size + 9)]
    assert store.read_ranges(ranges) == [DATA[-2:], b""]
    with pytest.raises(FileNotFoundError, match="absent"):
        store.read_ranges([*ranges, ("absent", 0, 1)])


def test_redirects_and_proxies(server, monkeypatch):
    with serve(server.folder) as other, gateway(server.url()) as proxy:
        server.redirects = {"/data.h5": other.url("data.h5")}
        for _ in range(2):
            read(server.url(), {"headers": {"X-Key": "a"}})
        assert [each.headers["X-Key"] for each in other.gets] == [None] * 8
        assert len(server.gets) == 4 + 8
        server.redirects = {}
        read(server.url(), {"proxy": proxy.url()})
        assert len(proxy.gets) == 4


def test_tls_is_checked(server, authority, monkeypatch):
    monkeypatch.delattr(RangeRequests, "_from_web")
    with serve(server.folder, tls=authority[1]) as secure:
        with pytest.raises(CacheError, match=r"certificate verify failed.*SSL_CERT_FILE"):
            read(secure.url())
        assert not secure.requests
        read(secure.url(), {"ssl": ssl.create_default_context(cafile=authority[0])})
        monkeypatch.setenv("SSL_CERT_FILE", authority[0])
        read(secure.url())


def test_a_range_is_given_before_the_last_is_asked_for_and_the_rest_can_be_left(server):
    pieces = RemoteStore(server.url()).arriving_ranges(
        [("data.h5", n, n + 9) for n in range(99)], 36
    )
    assert next(pieces) == (0, DATA[:9]) and len(server.gets) <= 9
    pieces.close()
    read(server.url(), count=64, first=5)


def test_each_range_arrives_once_under_its_own_number_after_a_failure(server):
    server.fail(Fault(503))
    pieces = RemoteStore(server.url()).arriving_ranges(
        [("data.h5", n, n + 9) for n in range(40)], 36
    )
    assert sorted(pieces) == [(n, DATA[n : n + 9]) for n in range(40)]
    assert len(server.gets) == 41


def test_outside_the_plain_case_no_more_is_fetched_than_fits(server):
    with gateway(server.url()) as proxy:
        store = RemoteStore(server.url(), {"proxy": proxy.url()})
        pieces = store.arriving_ranges([("data.h5", n, n + 9) for n in range(10)], 36)
        for n in range(10):
            assert next(pieces) == (n, DATA[n : n + 9])
            assert len(proxy.gets) == min(10, n // 4 * 4 + 4)
