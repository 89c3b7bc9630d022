import sys

import numpy as np
import pytest

from lazyds.cache.read import paging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bulk reads need huge pages")


def test_a_variable_is_read_in_bulk_only_once_that_pays_and_while_it_fits(monkeypatch):
    monkeypatch.setattr(paging, "usable_memory", lambda: 100 << 30)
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


def test_all_of_each_stretch_is_asked_for_in_requests_that_linux_does_not_cut(monkeypatch):
    asked = []
    monkeypatch.setattr(paging, "advise", lambda at, size, _: asked.append((at >> 10, size >> 10)))
    paging.will_need(np.array([0, 50, 1000]) << 10, np.array([50, 50, 250]) << 10)
    assert asked == [(0, 100), (1000, 120), (1120, 120), (1240, 10)]
