import pytest

from lazyds.sources.zarr.codecs import ChunkFormat
from lazyds.sources.zarr.files import FolderFiles


@pytest.fixture
def calls(monkeypatch):
    """For each way of touching a folder's files, the names that it has been given."""
    found = {"read": [], "states": [], "digest": [], "names": []}

    def spy(method):
        real = getattr(FolderFiles, method)

        def counted(self, name, *rest, **named):
            found[method].extend([name] if isinstance(name, str) else name)
            return real(self, name, *rest, **named)

        monkeypatch.setattr(FolderFiles, method, counted)

    for method in found:
        spy(method)
    return found


@pytest.fixture
def decoded(monkeypatch):
    """The bytes of each chunk that has been decoded."""
    found, real = [], ChunkFormat.decode

    def counted(self, content, room=None):
        found.append(content)
        return real(self, content, room)

    monkeypatch.setattr(ChunkFormat, "decode", counted)
    return found
