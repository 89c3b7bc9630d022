"""Trying again, with back-off, what a network may fail at only for a moment."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from lazyds.errors import LazydsError, SourceError
from lazyds.progress import log

# The waits between tries. A try that gets further than any before starts them afresh.
PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
T = TypeVar("T")


class Interrupted(Exception):
    """A failure that may pass. Its message holds no credential."""


def is_transient(error: BaseException) -> bool:
    """Whether another try could end differently.

    Each client library has its own errors for a dropped connection, so this lists the lasting ones.
    """
    status = getattr(error, "status", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status in (408, 429)
    lasting = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError)
    mistakes = (LazydsError, ImportError, TypeError, ValueError)
    return isinstance(error, Exception) and not isinstance(error, lasting + mistakes)


def retrying(
    action: Callable[[], T], what: str, remedy: str, reached: Callable[[], int] = lambda: 0
) -> T:
    """Try again while `action` is `Interrupted`, and for as long as what `reached` gives grows."""
    pauses, mark = list(PAUSES), reached()
    while True:
        try:
            return action()
        except Interrupted as error:
            if reached() > mark:
                pauses, mark = list(PAUSES), reached()
            if not pauses:
                raise SourceError(f"Cannot {what}: {error}. {remedy}") from None
            log(f"Could not {what} ({error}); trying again")
        # Not the global generator: ranks seed that alike, and users expect it left alone.
        time.sleep(pauses.pop(0) * random.SystemRandom().uniform(0.5, 1))
