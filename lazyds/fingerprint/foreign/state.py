"""Hashing a lazy array by what pickling exposes of it, less what differs between openings."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import xarray as xr
import zarr
from fsspec.implementations.local import LocalFileOpener
from fsspec.spec import AbstractBufferedFile
from xarray.backends import FileManager
from zarr.storage import MemoryStore, ZipStore

from lazyds.digests import digest_arrays, digest_json
from lazyds.fingerprint.foreign.chunks import place_of
from lazyds.fingerprint.hashing import Fingerprinter, UnidentifiedError
from lazyds.storage.urls import is_url, redact

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A reader of a file object keeps that object's repr as its file name.
_REPR = re.compile(r"<.*>", re.DOTALL)
_WRITING = re.compile(r"[wax]s?|r\+s?")
# cfgrib notes the minute in which it opened a file, which would make each later one a miss.
OPENED_AT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d(?= GRIB to CDM\+CF via cfgrib)")


class OpeningPrinter(Fingerprinter):
    """Looks into other libraries' arrays, and leaves out their locks and the ids of handles."""

    wrapper_modules = ("",)

    def _text(self, text: str) -> list[str]:
        return super()._text(OPENED_AT.sub("", text))

    def _data(self, value: Any) -> Iterable[str] | None:
        # Its `data` would load it.
        return None if isinstance(value, xr.Variable) else super()._data(value)

    def _instance(self, value: Any) -> Iterable[str]:
        if all(hasattr(type(value), name) for name in ("acquire", "release")):
            return ["lock"]
        if isinstance(value, FileManager) and type(state := value.__getstate__()) is tuple:
            texts = [each for each in state if isinstance(each, str)]
            self._opened_with(texts)
            ids = set(filter(_UUID.fullmatch, texts))
            return [self.of(each) for each in state if not (isinstance(each, str) and each in ids)]
        return super()._instance(value)

    def _opened_with(self, texts: list[str]) -> None:
        """Told of the strings, such as the mode, that a handle is opened with."""


class StatePrinter(OpeningPrinter):
    """Hashes one lazy array: its decoding, its indexing, its reader and that reader's files.

    Args:
        file_digest: Gives the checksum of a local file.
        object_digest: Gives that of an open file of fsspec's.

    Attributes:
        chunked: The Zarr arrays whose chunks are still to be counted.
        has_content: Whether anything was found that the values could come from.
    """

    def __init__(
        self, file_digest: Callable[[str], str], object_digest: Callable[[Any], str]
    ) -> None:
        super().__init__(file_digest, versioned=False)
        self.chunked: list[Any] = []
        self.has_content = False
        self._object_digest = object_digest

    def _text(self, text: str) -> list[str]:
        if is_url(text):
            raise UnidentifiedError(f"data read from {redact(text)}", is_data=True)
        if _REPR.fullmatch(text):
            return ["repr"]
        parts = super()._text(text)
        self.has_content |= text in self.files
        return parts

    def _opened_with(self, texts: list[str]) -> None:
        if any(map(_WRITING.fullmatch, texts)):
            raise UnidentifiedError("a file that is open for writing", is_data=True)

    def _instance(self, value: Any) -> Iterable[str]:
        if isinstance(value, zarr.Array):
            return self._zarr(value)
        if isinstance(value, io.BytesIO | memoryview):
            self.has_content = True
            content = value.getbuffer() if isinstance(value, io.BytesIO) else value
            return ["bytes", digest_arrays([np.frombuffer(content, np.uint8)])]
        if isinstance(value, LocalFileOpener):
            return self._text(os.path.abspath(value.path))
        if isinstance(value, AbstractBufferedFile):
            self.has_content = True
            return ["object", self._object_digest(value)]
        return super()._instance(value)

    def _zarr(self, array: Any) -> list[str]:
        # The metadata in memory decodes the chunks, whatever the store has by now.
        metadata = {k: v for k, v in array.metadata.to_dict().items() if k != "attributes"}
        parts = ["zarr", array.path, digest_json(json.dumps(metadata, default=repr))]
        store, self.has_content = array.store, True
        if place_of(store):
            self.chunked.append(array)
            return parts
        if type(store) is ZipStore and store.read_only:
            self._opened_with([each for each in vars(store).values() if isinstance(each, str)])
            return [*parts, *self._text(os.path.abspath(store.path))]
        if type(store) is MemoryStore:
            return [*parts, self.of(store)]
        raise UnidentifiedError(f"a Zarr array in a {type(store).__name__}", is_data=True)
