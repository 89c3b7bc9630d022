import sys

import psutil
import pytest

from lazyds.cache.read import paging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bulk reads need huge pages")


def test_a_variable_is_read_in_bulk_only_once_that_pays_and_while_it_fits(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=100 << 30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(paging, "disk_activity", lambda: (0, 0))
    small, large, too_large = (paging.Paging(size << 30) for size in (1, 34, 60))
    assert [each.in_bulk for each in (small, large, too_large)] == [True, False, False]
    for each in (large, too_large):
        each.review(5 << 30, list)
    assert large.in_bulk and not too_large.in_bulk
    monkeypatch.setattr(paging, "disk_activity", lambda: (100_000, 0))
    for _ in range(2):
        large.review(6 << 30, list)
        assert not large.in_bulk
