"""From a table's columns to arrays. Types and shapes come from all rows, so that splits agree."""

import datetime
import decimal
import itertools
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lazyds.convert.columns import conform
from lazyds.errors import SourceError, warn
from lazyds.model.batches import Values
from lazyds.model.column import TEXT, Array
from lazyds.model.runs import Rows, expand_runs, offsets_of
from lazyds.progress import printable
from lazyds.sources.tables.numbers import is_huge
from lazyds.sources.tables.raw_table import RawTable
from lazyds.sources.tables.spelling import spelt_values
from lazyds.sources.wording import counted

_KINDS: dict[str, Any] = {
    "text": str,
    "a truth value": bool | np.bool_,
    "a time": datetime.date | np.datetime64,
    "a number": int | float | np.number | decimal.Decimal,
    "a list": list | tuple | np.ndarray,
    "an object": Mapping,
}
_DEEPEST = 16


def column_variables(raw: RawTable, heading: str, rows: Rows) -> Iterator[tuple[str, Values]]:
    """Some rows of a column, as variables by name. Objects give one for each of their fields."""
    cells = spelt_values(raw, heading) if raw.separator else raw.cells(heading)
    yield from _Cells(raw, heading, cells, np.arange(len(cells))).variables(rows)


def is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and value != value
    return is_nan or value is None or value is pd.NA or value is pd.NaT


@dataclass(frozen=True)
class _Cells:
    """A column, a field of its objects, or the items of its lists.

    Attributes:
        owners: The table's row that each value is in.
        counts: How many values each row has, once they are the items of lists.
    """

    raw: RawTable
    name: str
    values: Any
    owners: Rows
    counts: Rows | None = None
    depth: int = 0

    def variables(self, rows: Rows) -> Iterator[tuple[str, Values]]:
        kind = self._kind()
        if kind == "an object":
            objects: list[Mapping[Any, Any]] = [
                {} if is_blank(each) else each for each in self.values
            ]
            for key in dict.fromkeys(itertools.chain.from_iterable(objects)):
                values = [each.get(key) for each in objects]
                yield from self._inner(name=f"{self.name}_{key}", values=values).variables(rows)
        elif kind == "a list" and self.counts is None:
            self._report(np.fromiter(map(is_blank, self.values), bool), rows, "have no items")
            items, counts = self._items()
            yield from replace(items, counts=counts).variables(rows)
        elif self.counts is None:
            yield self.name, Values(self._array(rows, kind))
        else:
            chosen = expand_runs(offsets_of(self.counts)[rows], self.counts[rows])
            yield self.name, Values(self._array(chosen, kind), self.counts[rows])

    def _kind(self) -> str | None:
        """What all the values are. `None` if there are none, or they have a dtype already."""
        if isinstance(self.values, np.ndarray) or _numpy_dtype(self.values) is not None:
            return None
        firsts: dict[type, int] = {}
        for at, value in enumerate(self.values):
            if type(value) not in firsts and not is_blank(value):
                firsts[type(value)] = at
        kinds: dict[str, int] = {}
        for each, at in firsts.items():
            kind = next((name for name, types in _KINDS.items() if issubclass(each, types)), None)
            if kind is None:
                raise self._refusal(at, f"of type {each.__name__}", "Convert it to numbers or text")
            kinds.setdefault(kind, at)
        if len(kinds) > 1:
            (one, first), (other, at) = list(kinds.items())[:2]
            place = self.raw.place(self.owners[first])
            found = f"{other}, but {one} in {place}, {self._shown(first)}"
            raise self._refusal(at, found, "Give all its cells one type")
        return next(iter(kinds), None)

    def _items(self) -> tuple["_Cells", Rows]:
        """The items of all the lists end to end, and how many each list has."""
        lists: list[Any] = [() if is_blank(each) else each for each in self.values]
        try:
            counts = np.fromiter(map(len, lists), np.int64, len(lists))
        except TypeError:
            at = next(at for at, each in enumerate(lists) if getattr(each, "ndim", 1) == 0)
            raise self._refusal(at, "an array without axes", "Convert it with .item()") from None
        filled = [each for each in lists if len(each)]
        are_arrays = all(isinstance(e, np.ndarray) and e.dtype.kind in "biufc" for e in filled)
        if are_arrays and len({each.shape[1:] for each in filled}) == 1:
            items: Any = np.concatenate(filled)
        else:
            items = list(itertools.chain.from_iterable(filled))
        return self._inner(values=items, owners=np.repeat(self.owners, counts)), counts

    def _array(self, chosen: Rows, kind: str | None) -> Array:
        """The chosen values, which all have one shape."""
        if isinstance(self.values, np.ndarray):
            return self.values[chosen]
        if kind == "an object":
            raise self._refusal(0, "an object in a list of lists", "Flatten it")
        if kind == "a list":
            items, counts = self._items()
            if len(odd := np.flatnonzero(counts != counts[0])):
                found = (
                    f"an inner list of {counts[odd[0]]}, but one of {counts[0]} in "
                    f"{self.raw.place(self.owners[0])}"
                )
                raise self._refusal(odd[0], found, "Only the outer list may vary: pad the others")
            flat = items._array(expand_runs(chosen * counts[0], counts[chosen]), items._kind())
            return flat.reshape(len(chosen), counts[0], *flat.shape[1:])
        if (dtype := _numpy_dtype(self.values)) is not None:
            blank = self.values.isna().to_numpy()
            array = np.zeros(len(blank), dtype)
            array[~blank] = self.values[~blank].to_numpy(dtype)
        else:
            blank = np.fromiter(map(is_blank, self.values), bool, len(self.values))
            present = self._scalars(list(itertools.compress(self.values, ~blank)), kind)
            array = np.zeros(len(blank), present.dtype)
            array[~blank] = present
        array = array[chosen]
        if blank[chosen].any() and array.dtype != TEXT:
            array = self._as_floats(array, chosen) if array.dtype.kind in "biu" else array
            array[blank[chosen]] = "NaT" if array.dtype.kind in "mM" else np.nan
        self._report(blank, chosen, "are empty text" if array.dtype == TEXT else "are NaN")
        return array

    def _as_floats(self, whole: Array, chosen: Rows) -> Array:
        """Whole numbers in a type that has NaN for the gaps, unless that would change one."""
        floats = whole.astype(np.float64)
        for at in np.flatnonzero(np.abs(floats) >= 2**53):
            if int(floats[at]) != int(whole[at]):
                found = "a whole number that float64 would round, in a column with empty cells"
                raise self._refusal(int(chosen[at]), found, "Fill those in")
        return floats

    def _scalars(self, values: list[Any], kind: str | None) -> Array:
        if kind == "text":
            return conform(np.array(values, object), self.name, TEXT)
        if kind == "a time":
            return np.asarray(pd.to_datetime(values, utc=True).tz_localize(None))
        array = np.array(values)
        if array.dtype.kind in "fO" and array.size:
            # NumPy rounds a whole number that fits no integer type.
            for at, value in enumerate(self.values):
                if isinstance(value, int) and abs(value) >= 2**63:
                    raise self._refusal(at, "a number of over 63 bits", "Write it as text")
        return array.astype(np.float64) if array.dtype.hasobject else array

    def _inner(self, **changes: Any) -> "_Cells":
        if self.depth == _DEEPEST:
            raise self._refusal(0, f"nested over {_DEEPEST} deep", "Flatten it")
        return replace(self, depth=self.depth + 1, **changes)

    def _report(self, blank: Array, chosen: Rows, outcome: str) -> None:
        if len(found := np.unique(self.owners[chosen[blank[chosen]]])):
            warn(
                f"{printable(self.raw.label)} has no {self.name!r} in "
                f"{counted(len(found), 'row')}, first in {self.raw.place(found[0])}. Those "
                f"{outcome}. Fill them in, or delete the rows and pass on_missing='skip'."
            )

    def _shown(self, at: int) -> str:
        value = next(itertools.islice(self.values, at, None))
        return "a value" if is_huge(value) else printable(reprlib.repr(value))

    def _refusal(self, at: int, found: str, remedy: str) -> SourceError:
        return SourceError(
            f"{self.raw.label} has {self._shown(at)} for {self.name!r} in "
            f"{self.raw.place(self.owners[at])}, which is {found}. {remedy}, or leave the "
            "column out with columns=."
        )


def _numpy_dtype(values: Sequence[Any]) -> np.dtype[Any] | None:
    """The dtype of a DataFrame's column of numbers or plain times, be it nullable or not."""
    dtype = getattr(values, "dtype", None)
    dtype = getattr(dtype, "numpy_dtype", dtype)
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "biufcmM" else None
