"""Where the arrays of a `.npy` or `.npz` file lie, and reading them there."""

import contextlib
import functools
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, TypeAlias

import numpy as np

from lazyds.convert.columns import plain_dtype
from lazyds.errors import SourceError
from lazyds.fetch.unpack import UnpackLimits
from lazyds.fetch.workspace import Workspace
from lazyds.model.column import Array, Column
from lazyds.model.crops import Shape, crop_array
from lazyds.model.runs import Rows
from lazyds.progress import progress
from lazyds.sources.arrays.stored import ArrayFile, StoredArray
from lazyds.sources.dtypes import decode_strings, leaves
from lazyds.sources.variable_names import collision, variable_name
from lazyds.storage.checksums import BLOCK_BYTES
from lazyds.storage.local import LocalFile

NPY_MAGIC = b"\x93NUMPY"
_AGAIN = "It is damaged or cut short. Copy or download it again."
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


@dataclass(frozen=True)
class _Header:
    """What precedes an array's values, which start at `offset` of its `.npy` bytes."""

    label: str
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    offset: int
    is_utf8: bool

    def field_name(self, stored: str) -> str:
        """NumPy's public header readers take all text for Latin-1, which version 3 is not."""
        with contextlib.suppress(UnicodeError):
            stored = stored.encode("latin-1").decode() if self.is_utf8 else stored
        return variable_name(stored)


# Gives the file that holds an array's bytes, and its header there. It may have to unpack them.
_Locate: TypeAlias = Callable[[], tuple[LocalFile, _Header]]


class NpyFileColumn(Column):
    """An array, or one field of it. It is mapped for each read, so that nothing stays open."""

    def __init__(self, file: LocalFile, header: _Header, field: tuple[str, ...], axis: int) -> None:
        self.file, self.header, self.field, self.axis = file, header, field, axis
        values = self._arranged(np.broadcast_to(np.zeros((), header.dtype), header.shape))
        self.shape, self.dtype = values.shape, plain_dtype(values.dtype)

    def take(self, rows: Rows) -> Array:
        return self._copy(lambda values: values[rows])

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        return self._copy(lambda values: crop_array(values, rows, corners, shape))

    def read(self, start: int, stop: int) -> Array:
        return self._copy(lambda values: values[start:stop])

    def load(self) -> Array:
        return self._copy(lambda values: values[...])

    def _arranged(self, values: Array) -> Array:
        for name in self.field:
            values = values[name]
        return np.moveaxis(values, self.axis, 0) if self.axis else values

    def _copy(self, choose: Callable[[Array], Array]) -> Array:
        header = self.header
        values: Array
        with self.file.open() as handle:
            # Touching a map past the end of a file that was cut kills the process.
            self.file.check()
            if math.prod(header.shape) * header.dtype.itemsize:
                order = "F" if header.is_fortran else "C"
                values = np.memmap(handle, header.dtype, "r", header.offset, header.shape, order)  # type: ignore[call-overload]
            else:
                values = np.zeros(header.shape, header.dtype)
            values = choose(self._arranged(np.asarray(values)))
            if values.dtype.kind == "S":
                return decode_strings(values, header.label)
            return np.require(values, self.dtype, ["C", "O", "W"])


def describe_file(workspace: Workspace, file: LocalFile, chosen: bool) -> ArrayFile:
    """A file's arrays. One that is pickled is an error, unless `keys` may leave it out."""
    arrays: dict[str, StoredArray] = {}
    left_out = {}
    for key, header, locate in _members(workspace, file):
        if header.dtype.hasobject:
            why = "it holds Python objects, and lazyds never unpickles"
            if not chosen:
                raise SourceError(
                    f"{header.label} cannot be read: {why}. Save it again as numbers or str, or "
                    "leave it out with keys=."
                )
            left_out[key] = why
            continue
        for field, inner, dtype in leaves(header.dtype):
            name, shape = ".".join([key, *map(header.field_name, field)]), (*header.shape, *inner)
            if dtype.kind == "V" or dtype.char in "gG":
                left_out[name] = f"its type, {dtype}, has no place in Zarr"
                continue
            column = functools.partial(_column, locate, field)
            array = StoredArray(
                header.label, shape, plain_dtype(dtype), {}, (None,) * len(shape), column
            )
            if arrays.setdefault(name, array) is not array:
                raise collision(name, arrays[name].label, array.label)
    return ArrayFile(file.label, arrays, left_out=left_out)


def _column(locate: _Locate, field: tuple[str, ...], axis: int) -> Column:
    file, header = locate()
    return NpyFileColumn(file, header, field, axis)


def _members(workspace: Workspace, file: LocalFile) -> Iterator[tuple[str, _Header, _Locate]]:
    """Each array's name and header, and the call that locates its values."""
    with file.open() as handle:
        if handle.read(len(NPY_MAGIC)) == NPY_MAGIC:
            handle.seek(0)
            header = _header(handle, file.label, file.stamp.size)
            yield "data", header, lambda: (file, header)
            return
        try:
            with zipfile.ZipFile(handle) as archive:
                for member in archive.infolist():
                    if not member.filename.endswith(".npy"):
                        continue
                    with archive.open(member) as content:
                        label = f"{member.filename[:-4]!r} in {file.label}"
                        header = _header(content, label, member.file_size)
                    locate = functools.partial(_in_zip, workspace, file, member, header)
                    yield variable_name(member.filename[:-4]), header, functools.cache(locate)
        except _ZIP_ERRORS as error:
            raise SourceError(
                f"{file.label} is not a whole .npy or .npz file ({error}). Copy it again, or save "
                "it with numpy.save."
            ) from error


def parse_header(content: IO[bytes]) -> tuple[tuple[int, int], Shape, bool, np.dtype[Any]]:
    """A `.npy` file's version and shape, whether it is in Fortran order, and its dtype."""
    npy = np.lib.format
    version = npy.read_magic(content)
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    return version, *read(content)


def _header(content: IO[bytes], label: str, size: int) -> _Header:
    try:
        version, shape, is_fortran, dtype = parse_header(content)
    except (ValueError, SyntaxError, TokenError) as error:
        raise SourceError(f"{label} has no valid header ({error}). {_AGAIN}") from error
    needed = content.tell() + math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and (size < needed or min(shape, default=0) < 0):
        raise SourceError(
            f"{label} has {size} bytes, but its shape {shape} takes {needed}. {_AGAIN}"
        )
    return _Header(label, shape, is_fortran, dtype, content.tell(), version >= (3, 0))


def _in_zip(
    workspace: Workspace, file: LocalFile, member: zipfile.ZipInfo, header: _Header
) -> tuple[LocalFile, _Header]:
    """A stored member's place, or a compressed one's unpacked copy. Its CRC is checked once."""
    key = [file.path, file.stamp, member.header_offset]
    if member.compress_type == zipfile.ZIP_STORED:
        workspace.remember(
            "crc", member.filename, key, lambda: sum(map(len, _blocks(file, member)))
        )
        file.read_into([(member.header_offset + 26, memoryview(lengths := bytearray(4)))])
        start = member.header_offset + 30 + sum(struct.unpack("<HH", lengths))
        return file, replace(header, offset=start + header.offset)

    def unpack(folder: Path) -> None:
        UnpackLimits(file, folder).check(file.stamp.size, member.file_size)
        with (folder / "array.npy").open("xb") as output:
            output.writelines(_blocks(file, member))

    folder = workspace.stage("unpacked", member.filename, key, unpack)
    return workspace.watch(str(folder / "array.npy"), header.label), header


def _blocks(file: LocalFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    label = f"{member.filename} in {file.label}"
    try:
        with (
            file.open() as handle,
            zipfile.ZipFile(handle) as archive,
            archive.open(member) as content,
            progress(f"Checking {label}", member.file_size) as advance,
        ):
            while block := content.read(BLOCK_BYTES):
                advance(len(block))
                yield block
    except _ZIP_ERRORS as error:
        raise SourceError(f"{label} cannot be read: {error}. {_AGAIN}") from error
