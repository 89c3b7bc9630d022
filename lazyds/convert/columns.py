"""Columns for variables that lazyds cannot read directly: edited ones, and other libraries'."""

import contextlib
import datetime
from typing import Any

import cloudpickle
import dask.array as da
import numpy as np
import xarray as xr
from dask.base import optimize

from lazyds.errors import DatasetError
from lazyds.model.column import TEXT, Array, Column, ContentRoot
from lazyds.model.provenance import Provenance
from lazyds.model.runs import Rows
from lazyds.threads import cached_property


def plain_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that lazyds gives such values: one type for all text, and native byte order."""
    return TEXT if dtype.kind in "OSUT" else dtype.newbyteorder("=")


def conform(
    values: Any, name: str, dtype: np.dtype[Any], shape: tuple[int, ...] | None = None
) -> Array:
    """Computed values as a column gives them. Dask takes shapes and dtypes on trust; we do not."""
    array = np.asarray(values)
    if shape not in (None, array.shape):
        raise DatasetError(
            f"A block of {name!r} was declared with shape {shape} but came out as {array.shape}. "
            "Declare its true chunks or output sizes, and give every row one shape."
        )
    if dtype == TEXT and array.dtype.kind in "OSU":
        return _text(array, name)
    if plain_dtype(array.dtype) != dtype and not np.can_cast(array.dtype, dtype):
        raise DatasetError(
            f"{name!r} was declared as {dtype} but came out as {array.dtype}. Declare its true "
            f"dtype, or add .astype('{array.dtype}') to the step that gives it."
        )
    return np.asarray(array, dtype, order="C")


def _text(array: Array, name: str) -> Array:
    try:
        if array.dtype.kind == "U":
            # What NumPy cannot cast is left to the slow way, which finds the string at fault.
            with contextlib.suppress(TypeError, UnicodeEncodeError):
                return np.asarray(array, TEXT, order="C")
        return np.array(list(map(_own_text, array.flat)), TEXT).reshape(array.shape)
    except UnicodeEncodeError as error:
        raise DatasetError(
            f"{name!r} holds text with a lone surrogate, which UTF-8 cannot store: "
            f"{error.object[max(0, error.start - 40) : error.end]!a}. A file name that is not "
            "UTF-8 has them. Escape it with text.encode(errors='backslashreplace').decode()."
        ) from None
    except (TypeError, UnicodeDecodeError) as error:
        raise DatasetError(
            f"{name!r} holds objects that are not all text, which Zarr cannot store. "
            + _remedy(name, array.flat[0])
        ) from error


def _own_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    # NumPy leaves a UTF-8 copy in each other string that it reads, which would double the user's.
    return str.__str__(value) if str.isascii(value) else str.encode(value).decode()


def _remedy(name: str, example: object) -> str:
    if isinstance(example, tuple):
        return f"If it is the index that `stack` made, remove it with ds.reset_index({name!r})."
    if isinstance(example, datetime.date):
        return "Convert times to datetime64, and those with a zone by pandas's tz_convert(None)."
    return "Convert them to numbers or to str and fill any missing ones, or drop the variable."


class DaskColumn(Column):
    """A dask array that is not one of ours, or no longer is. Slow to read, and never wrong."""

    uses_dask = True
    # Only computing could tell, which making a view must not do. Builds and streams find out.
    string_bytes = 0

    def __init__(self, array: da.Array, name: str) -> None:
        self.array, self.name = array, name
        self.shape, self.dtype = array.shape, plain_dtype(array.dtype)

    def take(self, rows: Rows) -> Array:
        if not len(rows):
            return self.empty(0)
        distinct, inverse = np.unique(rows, return_inverse=True)
        return self._compute(self.array[distinct])[inverse]

    def read(self, start: int, stop: int) -> Array:
        return self._compute(self.array[start:stop]).copy()

    def load(self) -> Array:
        return self._compute(self.array).copy()

    def part(self, start: int, stop: int) -> Column:
        return DaskColumn(optimize(self.array[start:stop])[0], self.name)

    @cached_property
    def provenance(self) -> Provenance:
        return GraphRoot(self)

    def _compute(self, array: da.Array) -> Array:
        # A forked worker inherits dask's thread pool without its threads, and would hang on it.
        return conform(array.compute(scheduler="synchronous"), self.name, self.dtype, array.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        # Graphs hold lambdas and notebook functions, which plain pickle cannot carry.
        return _unpickle, (cloudpickle.dumps(self.array), self.name)


def _unpickle(array: bytes, name: str) -> DaskColumn:
    return DaskColumn(cloudpickle.loads(array), name)


class GraphRoot(ContentRoot):
    """The root of a dask array. Under windows, keys hash its graph and need not compute it."""

    def __init__(self, column: DaskColumn) -> None:
        super().__init__(column)
        self.column = column


class VariableRoot(ContentRoot):
    """The root of a variable without dask, which may be able to tell what files it reads."""

    def __init__(self, column: "XarrayColumn") -> None:
        super().__init__(column)
        self.variable, self.name = column.variable, column.name


class XarrayColumn(Column):
    """A variable without dask: one in memory, or one that an xarray backend reads on demand."""

    def __init__(self, variable: xr.Variable, name: str) -> None:
        self.variable, self.name = variable, name
        self.shape = variable.shape

    @cached_property
    def dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        # pandas has dtypes of its own, which only its values translate.
        declared: object = self.variable.dtype
        return plain_dtype(
            declared if isinstance(declared, np.dtype) else self.variable.values.dtype
        )

    def take(self, rows: Rows) -> Array:
        # pandas gives the values of an index read-only.
        return np.require(self._values(self.variable[rows]), requirements="W")

    def read(self, start: int, stop: int) -> Array:
        return self._values(self.variable[start:stop]).copy()

    def load(self) -> Array:
        return self._values(self.variable).copy()

    def part(self, start: int, stop: int) -> Column:
        return XarrayColumn(self.variable[start:stop], self.name)

    @cached_property
    def provenance(self) -> Provenance:
        return VariableRoot(self)

    def _values(self, variable: xr.Variable) -> Array:
        return conform(variable.values, self.name, self.dtype, variable.shape)
