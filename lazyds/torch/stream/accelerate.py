"""What Hugging Face Accelerate expects of a loader. Only a prepared loader imports it."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any


def called_from(module: str) -> bool:
    """Whether a function of this module is among the callers."""
    return any(each.f_globals.get("__name__") == module for each, _ in traceback.walk_stack(None))


class AcceleratePass:
    """A pass as Accelerate sees it. `accumulate` and `gather_for_metrics` ask for its attributes.

    Attributes:
        end_of_dataloader: Whether the loop has the last batch.
        remainder: How many rows of all ranks' last batches are not padding, or 0 if none is.
    """

    def __init__(self, remainder: int) -> None:
        import accelerate  # type: ignore[import-untyped]

        self._accelerate, self._device = accelerate, accelerate.PartialState().device
        self.end_of_dataloader, self.remainder = False, remainder

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Be Accelerate's active loader."""
        state = self._accelerate.state.GradientState()
        state.dataloader_references = [*state.dataloader_references, self]
        try:
            yield
        finally:
            state.dataloader_references = [x for x in state.dataloader_references if x is not self]

    def on_device(self, batch: Any, non_blocking: bool) -> Any:
        return self._accelerate.utils.send_to_device(batch, self._device, non_blocking)
