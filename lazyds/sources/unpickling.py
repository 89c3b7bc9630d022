"""Reading pickles of plain data and byte arrays, without running any code that they name."""

import pickle
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from lazyds.errors import SourceError
from lazyds.progress import printable


def unpickle(file: IO[bytes], label: str) -> Any:
    """Containers, numbers, text, bytes and `PickledArray`s. Python 2's strings come as Latin-1."""
    try:
        return _Unpickler(file, encoding="latin-1").load()
    except _Refused as refused:
        raise SourceError(
            f"{label} is a pickle that asks for {printable(str(refused))}, and lazyds runs no code "
            "from a file. Save it again as plain dicts, lists, numbers and strings."
        ) from None
    except Exception as error:
        # A damaged pickle raises whatever its stray opcodes happen to trip.
        raise SourceError(
            f"{label} is not a whole pickle ({printable(str(error)) or type(error).__name__}). "
            "Download or save it again."
        ) from error


class _Record:
    """Stands in for a NumPy class, and only keeps what the pickle hands it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class PickledArray(_Record):
    """A NumPy array, still in pieces. NumPy itself would trust them, pointers included."""

    def values(self, label: str) -> np.ndarray[Any, Any]:
        """The array, if it holds whole numbers."""
        try:
            if self.state is None:
                data, described, shape, order = self.arguments
            else:
                _, shape, described, fortran, data = self.state
                order = "F" if fortran else "C"
            dtype = np.dtype(described.state[1] + described.arguments[0])
            if dtype.kind not in "iu":
                raise TypeError(dtype)
            raw = data.encode("latin-1") if isinstance(data, str) else data
            return np.frombuffer(raw, dtype).reshape(shape, order=order)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SourceError(
                f"{label} holds an array that is damaged, or not of whole numbers. Download or "
                "save it again."
            ) from error


class _Refused(Exception):
    pass


def _stand_in(make: Callable[..., object]) -> Callable[..., object]:
    # A pickle can set attributes on what it is given, so each gets a function of its own.
    return lambda *arguments: make(*arguments)


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Record,
    "numpy.ndarray": _Record,
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy.core.numeric._frombuffer": PickledArray,
    # How Python 3 writes bytes in protocols 0 to 2.
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin-1"),
    "collections.OrderedDict": dict,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> Any:
        wanted = f"{module}.{name}"
        make = _STAND_INS.get(wanted.replace("numpy._core.", "numpy.core."))
        if make is None:
            raise _Refused(wanted)
        return _stand_in(make)
