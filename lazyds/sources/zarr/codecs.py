"""How one array is stored, and from the bytes of a chunk to its values.

zarr-python parses the metadata. The common codecs are called through numcodecs, which spares each
chunk a trip through an event loop, and zarr-python decodes the chunks of all others.
"""

import functools
import json
import math
import struct
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import google_crc32c
import numcodecs
import numpy as np
import zarr
from zarr.buffer import cpu

from lazyds.model.column import Array

Step: TypeAlias = Callable[[Any], Any]
_SHARDING = "sharding_indexed"
_TEXT_CODECS = ("vlen-utf8", "vlen-bytes")
_CRC_BYTES = 4
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class ChunkFormat:
    """An array's grid and codecs. Making one raises whatever zarr-python does for bad metadata.

    Attributes:
        chunk_shape: What is decoded at once.
        per_file: How many chunks a file holds along each axis.
        index_span: Where a shard's index is. `None` if each file is one chunk.
        fill: What absent chunks hold, as an array of no dimensions.
    """

    def __init__(self, document: dict[str, Any]) -> None:
        if "pickle" in _codec_names(document):
            raise TypeError("it holds pickled objects, and lazyds never unpickles")
        if document.get("dtype") == "|O" and _codec_names(document).isdisjoint(_TEXT_CODECS):
            raise TypeError("it holds Python objects, and neither plain numbers nor text")
        array = _open(document)
        self.shape: tuple[int, ...] = array.shape
        self.dtype: np.dtype[Any] = array.dtype
        self.fill_value: Any = array.fill_value
        self.file_name = array.metadata.encode_chunk_key
        file_shape = self.chunk_shape = tuple(array.shards or array.chunks)
        self.index_span: tuple[int, int] | None = None
        self._index_crcs = 0
        codecs = [_named(each) for each in document.get("codecs", ())]
        if len(codecs) == 1 and codecs[0]["name"] == _SHARDING:
            codecs = self._read_inside_shards(codecs)
        if 0 in self.chunk_shape and 0 not in self.shape:
            raise ValueError("its chunks are empty")
        pairs = zip(file_shape, self.chunk_shape, strict=True)
        self.per_file = tuple(whole // max(1, each) for whole, each in pairs)
        self.fill = np.zeros((), self.dtype)
        if self.fill_value is not None:
            self.fill[()] = self.fill_value
        elif self.dtype.kind in "OmM":
            self.fill[()] = b"" if self.dtype.kind == "O" else "NaT"
        # Set where a chunk is just C-ordered values through one codec, which can decode in place.
        self._sole_codec: Any = None
        steps = self._steps_v3(codecs) if codecs else self._steps_v2(array)
        self._steps = steps or [self._through_zarr(document, codecs)]

    def decode(self, content: bytes, room: Array | None = None) -> Array:
        """A whole chunk, which may be read-only and in any byte order.

        It is `room` itself, if that is given and the codec could fill it, which spares a copy.
        """
        # A codec leaves the rest of a buffer as it is, so the chunk must say that it fills it.
        if (
            room is not None
            and self._fits(room)
            and _decoded_size(self._sole_codec, content) == room.nbytes
        ):
            self._sole_codec.decode(content, room.reshape(-1).view(np.uint8))
            return room
        values: Any = content
        for step in self._steps:
            values = step(values)
        return np.asarray(values)

    def decode_index(self, content: bytes) -> Array:
        """The offset and the length of each of a shard's chunks."""
        for _ in range(self._index_crcs):
            content = _without_crc(content)
        return np.frombuffer(content, "<u8").reshape(*self.per_file, 2)

    def _fits(self, room: Array) -> bool:
        is_alike = (room.shape, room.dtype) == (self.chunk_shape, self.dtype)
        return self._sole_codec is not None and is_alike and room.flags.c_contiguous

    def _read_inside_shards(self, codecs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Make a shard's inner chunks the unit of reading, and give their codecs.

        With an unusual kind of index nothing changes, and zarr-python decodes whole shards.
        """
        options = codecs[0]["configuration"]
        first, *rest = map(_named, options["index_codecs"])
        if first["configuration"].get("endian") == "big" or first["name"] != "bytes":
            return codecs
        if any(each["name"] != "crc32c" for each in rest):
            return codecs
        count = math.prod(self.chunk_shape) // math.prod(options["chunk_shape"])
        size = 16 * count + _CRC_BYTES * len(rest)
        self.index_span = 0 if options.get("index_location") == "start" else -size, size
        self.chunk_shape, self._index_crcs = tuple(options["chunk_shape"]), len(rest)
        return [_named(each) for each in options["codecs"]]

    def _steps_v2(self, array: Any) -> list[Step] | None:
        if self.dtype.hasobject:
            return None
        codecs = [*array.filters, *array.compressors]
        shaped = functools.partial(_shaped, self.dtype, self.chunk_shape, array.metadata.order)
        if len(codecs) == 1 and array.metadata.order == "C":
            self._sole_codec = codecs[0]
        return [*map(_decoder, reversed(codecs)), shaped]

    def _steps_v3(self, codecs: list[dict[str, Any]]) -> list[Step] | None:
        steps: list[Step] = []
        shape = self.chunk_shape
        for codec in codecs:
            name, options = codec["name"], codec["configuration"]
            if name == "transpose":
                shape = tuple(shape[axis] for axis in options["order"])
                steps.append(functools.partial(np.transpose, axes=np.argsort(options["order"])))
            elif name == "bytes" and self.dtype.kind in "biufcmM":
                dtype = self.dtype.newbyteorder(">" if options.get("endian") == "big" else "<")
                steps.append(functools.partial(_shaped, dtype, shape, "C"))
            elif name == "crc32c":
                steps.append(_without_crc)
            elif name in ("zstd", "blosc", "gzip"):
                # Each of these says in its stream all that decoding needs.
                steps.append(_decoder(numcodecs.get_codec({"id": name})))
            else:
                return None
        first, *rest = codecs
        if first["configuration"].get("endian", "little") == sys.byteorder and (
            [each["name"] for each in rest] in (["zstd"], ["blosc"])
        ):
            self._sole_codec = numcodecs.get_codec({"id": rest[0]["name"]})
        return steps[::-1]

    def _through_zarr(self, document: dict[str, Any], codecs: list[dict[str, Any]]) -> Step:
        """Read a chunk as an array of its own."""
        alone = document | {"shape": self.chunk_shape}
        if codecs:
            grid = {"name": "regular", "configuration": {"chunk_shape": self.chunk_shape}}
            alone |= {"chunk_grid": grid, "codecs": [_as_written(each) for each in codecs]}
        array, name = _open(alone), self.file_name((0,) * len(self.shape))

        def decode(content: bytes) -> Any:
            store = zarr.storage.MemoryStore({name: cpu.Buffer.from_bytes(content)})
            chunk = zarr.Array(zarr.AsyncArray(array.metadata, zarr.storage.StorePath(store)))
            return np.asarray(chunk[...], self.dtype)

        return decode


@functools.lru_cache(256)
def format_of(document: str) -> ChunkFormat:
    """The format that some JSON describes. Each task of a cluster asks for it again."""
    return ChunkFormat(json.loads(document))


def _open(document: dict[str, Any]) -> Any:
    version = document["zarr_format"]
    content = cpu.Buffer.from_bytes(json.dumps(document).encode())
    store = zarr.storage.MemoryStore({"zarr.json" if version == 3 else ".zarray": content})
    with warnings.catch_warnings():
        # That a codec is not in the specification is news only for whoever writes.
        warnings.simplefilter("ignore", UserWarning)
        return zarr.open_array(store, mode="r", zarr_format=version)


def _named(codec: str | dict[str, Any]) -> dict[str, Any]:
    return {"configuration": {}} | ({"name": codec} if isinstance(codec, str) else codec)


def _as_written(codec: dict[str, Any]) -> dict[str, Any]:
    keeps = codec["configuration"] or codec["name"].startswith(("numcodecs.", "vlen"))
    return codec if keeps else {"name": codec["name"]}


def _codec_names(value: Any) -> set[str]:
    """Each name and id at any depth of some metadata, without its namespace."""
    if isinstance(value, dict):
        own = {str(value.get(key)).rpartition(".")[2] for key in ("id", "name")}
        return own | _codec_names([each for key, each in value.items() if key != "data_type"])
    return set().union(*map(_codec_names, value)) if isinstance(value, list) else set()


def _decoder(codec: Any) -> Step:
    def blosc(content: Any) -> Any:
        # Blosc trusts its header, and would read past the end of a chunk that was cut short.
        view = memoryview(content).cast("B")
        if len(view) < max(16, int.from_bytes(view[12:16], "little")):
            raise ValueError("it is cut short")
        return codec.decode(content)

    return blosc if codec.codec_id == "blosc" else codec.decode


def _decoded_size(codec: Any, content: bytes) -> int | None:
    """How many bytes a chunk's header says that it decodes to, if it is whole and says."""
    if codec.codec_id == "blosc" and len(content) >= 16:
        size, _, stored = struct.unpack_from("<III", content, 4)
        return size if stored == len(content) else None
    # A frame without a dictionary, as RFC 8878 describes it in section 3.1.1.1.
    if codec.codec_id == "zstd" and len(content) >= 16 and content[:4] == _ZSTD_MAGIC:
        flags = content[4]
        start, width = 5 if flags & 0x20 else 6, 1 << (flags >> 6)
        if width > 1 and not flags & 0x03:
            return int.from_bytes(content[start : start + width], "little") + 256 * (width == 2)
    return None


def _shaped(dtype: np.dtype[Any], shape: tuple[int, ...], order: Any, content: Any) -> Array:
    raw = content if isinstance(content, np.ndarray) else np.frombuffer(content, np.uint8)
    if raw.nbytes != (size := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"it holds {raw.nbytes} bytes, and not {size}")
    return raw.reshape(-1, order="A").view(dtype).reshape(shape, order=order)


def _without_crc(content: Any) -> bytes:
    body = bytes(memoryview(content)[:-_CRC_BYTES])
    if google_crc32c.value(body).to_bytes(_CRC_BYTES, "little") != bytes(content[-_CRC_BYTES:]):
        raise ValueError("it fails its checksum")
    return body
