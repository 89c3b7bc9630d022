"""Trying again, with back-off, what a network may fail at only for a moment."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from lazyds.errors import LazydsError

logger = logging.getLogger("lazyds")

ATTEMPTS = 6
FIRST_DELAY_SECONDS = 0.2
T = TypeVar("T")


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


def retrying(action: Callable[[], T], what: str) -> T:
    """What `action` returns, once it does. `what` is for the log, and holds no credential."""
    for attempt in range(ATTEMPTS - 1):
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            # Only the error's type is logged: its text may quote a signed URL.
            logger.info("%s failed (%s); trying again", what, type(error).__name__)
            time.sleep(FIRST_DELAY_SECONDS * 2**attempt)
    return action()
