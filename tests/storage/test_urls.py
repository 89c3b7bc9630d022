import pytest

from lazyds.storage.urls import redact


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@example.org/a.h5?sig=pw#x", "https://example.org/a.h5"),
        ("https://me:p@[w]@example.org:8/a.h5", "https://example.org:8/a.h5"),
        ("ftp://me:p/w?x@example.org/a.h5", "ftp://example.org/a.h5"),
        ("zip://a.h5::http://me:pw@example.org/z.zip?t=pw", "zip://a.h5::http://example.org/z.zip"),
        ("http://example.org:80/a@2x.h5", "http://example.org:80/a@2x.h5"),
        ("s3://bucket/what?#1.h5", "s3://bucket/what?#1.h5"),
        ("/data/me:x@y?.h5", "/data/me:x@y?.h5"),
    ],
)
def test_redact_takes_credentials_and_nothing_else(url, shown):
    assert redact(url) == shown
