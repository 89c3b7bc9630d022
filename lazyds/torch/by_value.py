"""Sending a user's transform to worker processes."""

from collections.abc import Callable
from typing import Any

import cloudpickle

from lazyds.errors import DatasetError


class ByValue:
    """A user's callable that pickles by value, so that lambdas and notebook code reach workers."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise TypeError(
                f"A transform must be callable, and {function!r} is not. lazyds's own "
                "augmentations go in augment=."
            )
        self.function = function

    def __call__(self, value: Any) -> Any:
        return self.function(value)

    def __getstate__(self) -> bytes:
        try:
            return bytes(cloudpickle.dumps(self.function))
        except Exception as error:
            raise DatasetError(
                f"The transform {self.function!r} cannot be sent to worker processes: {error}. "
                "Make what it holds inside it on first use, or use num_workers=0."
            ) from error

    def __setstate__(self, state: bytes) -> None:
        self.function = cloudpickle.loads(state)
