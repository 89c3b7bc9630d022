"""The rules for HTTP, which hold alike for each way of reading."""

import email.utils
import os
import ssl
import time
import uuid

import pytest

from lazyds.errors import LazydsError
from lazyds.sources.zarr.remote import RemoteFiles
from lazyds.storage.remote import RemoteStore
from lazyds.storage.remote_file import RemoteFile
from tests.fetch.parts import DATA, checksum, content, fetch
from tests.http_server import Fault, serve
from tests.s3 import gateway

WAYS = {
    "download": lambda url, options: content(
        fetch(url + "data.h5", checksum(DATA), storage_options=options, force_download=True)
    )[5:50],
    "file": lambda url, options: RemoteFile.at(url + "data.h5", options).read(5, 50),
    "cache": lambda url, options: RemoteStore(url, options).read_ranges([("data.h5", 5, 50)])[0],
    "metadata": lambda url, options: RemoteStore(url, options).read("data.h5")[5:50],
    "zarr": lambda url, options: RemoteFiles(url, options).read("data.h5", (5, 45)),
}


@pytest.fixture(params=WAYS)
def read(request, monkeypatch):
    """Reads `data.h5` in the folder at a URL, and checks what came."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def checked(url, options=None):
        assert WAYS[request.param](url, options) == DATA[5:50]

    return checked


def test_a_server_is_left_alone_for_as_long_as_it_asks(server, read, pauses):
    later = email.utils.formatdate(time.time() + 2000, usegmt=True)
    server.fail(
        Fault(429, {"Retry-After": "300"}),
        Fault(503, {"Retry-After": later}),
        Fault(429, {"RateLimit": '"resolvers";r=0;t=55'}),
        Fault(503, {"Retry-After": "soon"}),
    )
    read(server.url())
    assert [round(pause - 0.1) for pause in pauses[::2]] == [300, 55]
    assert 1500 < pauses[1] < 2001 and pauses[3] <= 2


def test_a_rate_limit_without_a_time_is_given_five_minutes(server, read, pauses):
    server.always = Fault(429)
    with pytest.raises(LazydsError, match="429"):
        read(server.url())
    assert 300 < sum(pauses) < 660


def test_a_wait_of_hours_is_refused_at_once(server, read, pauses):
    server.always = Fault(429, {"Retry-After": "7200"})
    with pytest.raises(LazydsError, match=r"429.*asks to wait 7200 s"):
        read(server.url())
    assert not pauses


def test_a_silent_server_is_asked_again(server, read):
    server.fail(Fault(stall_after=0))
    read(server.url(), {"timeout": 0.1})
    assert server.stalled.is_set() and len(server.gets) > 1


def test_headers_stay_with_their_server_and_no_range_is_compressed(server, read):
    options = {"headers": {"X-Key": "a"}, "client_kwargs": {"headers": {"X-Other": "b"}}}
    with serve(server.folder) as other:
        server.redirects = {"/old/data.h5": "/data.h5", "/data.h5": other.url("data.h5")}
        read(server.url("old/"), options)
    assert {(each.headers["X-Key"], each.headers["X-Other"]) for each in server.gets} == {
        ("a", "b")
    }
    assert {(each.headers["X-Key"], each.headers["X-Other"]) for each in other.gets} == {
        (None, None)
    }
    assert {each.headers["Accept-Encoding"] for each in server.gets + other.gets} == {"identity"}


def test_the_proxy_variables_are_obeyed(server, read, monkeypatch):
    with gateway(server.url()) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url().replace("://", "://me:p%40ss@"))
        read(server.url())
        assert len(proxy.gets) == len(server.gets)
        assert proxy.gets[0].headers["Proxy-Authorization"] == "Basic bWU6cEBzcw=="
        proxy.requests.clear()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        read(server.url())
        assert not proxy.requests
        read(server.url(), {"proxy": proxy.url()})
        assert proxy.requests


def test_tls_is_checked_and_goes_through_a_proxy(server, read, authority, monkeypatch):
    path, context = authority
    with serve(server.folder, tls=context) as secure, gateway(secure.url()) as proxy:
        with pytest.raises(LazydsError, match=r"certificate verify failed.*SSL_CERT_FILE"):
            read(secure.url())
        assert len(secure.connections) == 1
        read(secure.url(), {"ssl": ssl.create_default_context(cafile=path)})
        with pytest.warns(match="Unverified"):
            read(secure.url(), {"ssl": False})
        monkeypatch.setenv("SSL_CERT_FILE", path)
        read(secure.url())
        # Each step of a redirect takes the way of its own scheme.
        monkeypatch.setenv("https_proxy", proxy.url())
        server.redirects = {"/data.h5": secure.url("data.h5")}
        read(server.url())
        assert {each.method for each in proxy.requests} == {"CONNECT"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_options_that_were_written_for_aiohttp(server, read):
    aiohttp = pytest.importorskip("aiohttp")
    session = {"auth": aiohttp.BasicAuth("me", "pass"), "cookies": {"a": "1"}, "trust_env": True}
    session["timeout"] = aiohttp.ClientTimeout(total=0.3)
    server.authorization = "Basic bWU6cGFzcw=="
    read(server.url(), {"http": {"client_kwargs": session, "params": {"k": "v"}, "block_size": 0}})
    assert {(each.query, each.headers["Cookie"]) for each in server.gets} == {("k=v", "a=1")}


def test_a_client_of_the_users_own_still_reads_a_cache(server):
    aiohttp = pytest.importorskip("aiohttp")

    async def get_client(**options):
        return aiohttp.ClientSession(headers={"X-Own": "yes"}, **options)

    store = RemoteStore(server.url(), {"get_client": get_client})
    assert store.read_ranges([("data.h5", 5, 9), ("data.h5", 1, 2)]) == [DATA[5:9], DATA[1:2]]
    assert {each.headers["X-Own"] for each in server.gets} == {"yes"}


def test_listings_keep_to_the_same_rules(server, monkeypatch):
    pytest.importorskip("aiohttp")
    (server.folder / "a #1").touch()
    with serve(server.folder) as other, gateway(server.url()) as proxy:
        folder = uuid.uuid4().hex
        server.redirects = {f"/{folder}": other.url()}
        store = RemoteStore(server.url(folder), {"headers": {"X-Key": "a"}})
        assert store.names() == ["a #1", "data.h5"]
        assert [each.headers["X-Key"] for each in server.gets + other.gets] == ["a", None]
        monkeypatch.setenv("http_proxy", proxy.url())
        monkeypatch.setenv("no_proxy", "")
        assert RemoteStore(server.url()).names() == ["a #1", "data.h5"] and proxy.requests
