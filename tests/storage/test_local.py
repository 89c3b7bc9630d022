import os
from types import SimpleNamespace

import pytest

import lazyds
from lazyds.storage import local
from tests.making import numbered
from tests.sources.images.making import pictures


@pytest.fixture
def like_windows(monkeypatch):
    """From Python 3.12, its `stat` has the time of creation as ctime, and its `fstat` does not."""
    real = local.Stamp.of.__func__
    opened = []
    fstat = os.fstat

    def noting(descriptor):
        opened.append(status := fstat(descriptor))
        return status

    def of(cls, status):
        fields = {name: getattr(status, name) for name in ("st_size", "st_mtime_ns", "st_ino")}
        ctime = status.st_ctime_ns if any(status is each for each in opened) else 1
        return real(cls, SimpleNamespace(**fields, st_ctime_ns=ctime, st_birthtime_ns=1))

    monkeypatch.setattr(os, "fstat", noting)
    monkeypatch.setattr(local.Stamp, "of", classmethod(of))
    monkeypatch.setattr(local, "_ON_WINDOWS", True)


def test_sources_open_where_stat_and_fstat_disagree_on_ctime(tmp_path, like_windows):
    ds = lazyds.open(numbered(tmp_path / "a.h5", 5))
    assert ds.id.values.tolist() == [0, 1, 2, 3, 4]
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/1.png").write_bytes(dict(pictures(["1.png"]))["1.png"])
    assert lazyds.open(lazyds.Images(tmp_path / "cat", size=4)).image.values.shape[0] == 1
    numbered(tmp_path / "a.h5", 6)
    with pytest.raises(lazyds.SourceError, match="has changed"):
        ds.id.compute()
