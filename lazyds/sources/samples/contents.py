"""From the bytes of a sample's file to an array, a number or text, or just to their form."""

import functools
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lazyds.convert.columns import plain_dtype
from lazyds.errors import LazydsError, SourceError
from lazyds.imaging.masks import decode_mask
from lazyds.imaging.tiff import TIFF_MAGIC
from lazyds.model.column import Array
from lazyds.progress import printable
from lazyds.sources.archives.zip_reading import BadMemberError
from lazyds.sources.npy import NPY_MAGIC, parse_header
from lazyds.sources.tables.numbers import whole_number

# Enough for the header of a PNG, and of any `.npy` file without named fields.
HEAD_BYTES = 1024
MAX_TIFF_BYTES = 2 << 30
_PNG_MAGIC, _PNG_DEPTH_AT = b"\x89PNG", 24


class ArrayForm(NamedTuple):
    """The shape and the dtype of one file's array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def decode_text(data: memoryview, name: str) -> str:
    with _explained(name, "UTF-8 text"):
        return str(data, "utf-8-sig")


def decode_int(data: memoryview, name: str) -> int:
    with _explained(name, "a whole number"):
        text = str(data, "utf-8-sig")
        if (number := whole_number(text)) is None:
            raise ValueError(f"it says {text[:40]!r}. To keep such words, make its kind 'text'")
        return number


def is_npy(data: memoryview) -> bool:
    return data[: len(NPY_MAGIC)] == NPY_MAGIC


def is_png(data: memoryview) -> bool:
    return data[: len(_PNG_MAGIC)] == _PNG_MAGIC and len(data) > _PNG_DEPTH_AT


def mask_dtype(data: memoryview, name: str) -> np.dtype[Any]:
    """The dtype that `decode_mask` would give. Of a PNG, the head will do."""
    if is_png(data):
        return np.dtype(np.uint16 if data[_PNG_DEPTH_AT] > 8 else np.uint8)
    return decode_mask(data, name=name).dtype


def array_form(data: memoryview, size: int, name: str) -> ArrayForm:
    """What `decode_array` would give. Of a `.npy` file of `size` bytes, the head will do."""
    with _explained(name, "an array"):
        if is_npy(data):
            form = _npy_layout(data, size)[0]
        else:
            with _tiff_series(data, name) as series:
                form = ArrayForm(series.shape, series.dtype)
        return form._replace(dtype=plain_dtype(form.dtype))


def decode_array(data: memoryview, name: str) -> Array:
    """The values of a `.npy` file or a TIFF. They may be a view of `data`."""
    with _explained(name, "an array"):
        if is_npy(data):
            form, order, offset = _npy_layout(data, len(data))
            values: Array = np.ndarray(form.shape, form.dtype, data[offset:], order=order)
        else:
            with _tiff_series(data, name) as series:
                values = series.asarray(maxworkers=1)
        return np.asarray(values, plain_dtype(values.dtype))


def _npy_layout(data: memoryview, size: int) -> tuple[ArrayForm, Any, int]:
    """A `.npy` file's stored form, its order, and where its values start."""
    length_bytes = 2 if data[6] == 1 else 4
    offset = 8 + length_bytes + int.from_bytes(data[8 : 8 + length_bytes], "little")
    if offset > size:
        raise ValueError("it is cut short in its header")
    if offset > HEAD_BYTES:
        raise ValueError("its header is damaged, or lists many named fields. Save a plain array")
    form, order = _npy_header(bytes(data[:offset]))
    if size < (needed := offset + math.prod(form.shape) * form.dtype.itemsize):
        raise ValueError(f"it is cut short: it has {size:,} bytes, and its shape takes {needed:,}")
    return form, order, offset


# NumPy parses a header as Python, which costs more than reading a small array.
@functools.lru_cache(4096)
def _npy_header(header: bytes) -> tuple[ArrayForm, Any]:
    _, shape, is_fortran, dtype = parse_header(io.BytesIO(header))
    if dtype.hasobject:
        raise ValueError("it holds Python objects, and lazyds never unpickles. Save numbers or str")
    if dtype.kind == "V" or dtype.char in "gG":
        raise ValueError(f"its type, {dtype}, has no place in Zarr. Save plain numbers or str")
    if min(shape, default=0) < 0:
        raise ValueError(f"its header is damaged, and gives the shape {shape}")
    return ArrayForm(shape, dtype), "F" if is_fortran else "C"


@contextmanager
def _tiff_series(data: memoryview, name: str) -> Iterator[Any]:
    """The pages that `tifffile.imread` reads, if they are all there."""
    if bytes(data[:4]) not in TIFF_MAGIC:
        raise ValueError(
            "it is neither a .npy file nor a TIFF. The kind 'mask' keeps the values of a grey "
            "PNG, and 'bytes' any file as it is"
            if len(data)
            else "the file is empty"
        )
    try:
        import tifffile
    except ImportError as error:
        raise _not_installed(name, "tifffile") from error
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if not file.series:
            raise ValueError("it is cut short or damaged, and has no pages")
        series, *others = file.series
        _check_whole(series, others, file, len(data))
        try:
            yield series
        except (ValueError, ImportError, NotImplementedError) as error:
            # This is no fault of the file, so it must not be skipped as one.
            if "imagecodecs" in str(error) and not _has_codecs():
                raise _not_installed(name, "imagecodecs") from error
            raise


def _check_whole(series: Any, others: list[Any], file: Any, size: int) -> None:
    """tifffile makes zeros of the pages that it does not find."""
    if series.nbytes > MAX_TIFF_BYTES:
        raise ValueError(
            f"it would decode to {series.nbytes:,} bytes, and the limit is {MAX_TIFF_BYTES:,}. "
            "Cut it into tiles"
        )
    if any((each.shape, each.dtype) == (series.shape, series.dtype) for each in others):
        raise ValueError("it holds several separate arrays of one shape. Save them as one stack")
    for page in series.pages:
        if page is None or page.parent is not file:
            raise ValueError("some of its pages are missing, or lie in other files")
        spans = zip(page.dataoffsets, page.databytecounts, strict=True)
        if any(offset + count > size for offset, count in spans):
            raise ValueError("it is cut short")


def _has_codecs() -> bool:
    try:
        import imagecodecs  # noqa: F401
    except ImportError:
        return False
    return True


def _not_installed(name: str, package: str) -> SourceError:
    return SourceError(
        f"Reading {printable(name)} as an array takes {package}. Install lazyds with its 'tiff' "
        "extra."
    )


@contextmanager
def _explained(name: str, expected: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, LazydsError):
        raise
    except Exception as error:
        # The readers raise whatever a damaged file happens to trip.
        raise BadMemberError(
            f"Cannot read {printable(name)} as {expected}: "
            f"{printable(str(error)) or type(error).__name__}. Replace it, or leave its sample "
            'out with on_error="skip".'
        ) from error
