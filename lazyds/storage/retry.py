"""Trying again, with back-off, what a network may fail at only for a moment."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from lazyds.errors import SourceError
from lazyds.progress import log, logger, printable

# The waits between tries. A try that gets further than any before starts them afresh.
PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
# Further waits for a server that limits its rate, in multiples of the last of those. Together
# they outlast five minutes, which is the window in which Hugging Face counts requests.
_RATE_LIMITED_PAUSES = (2, 4, 8, 8, 8, 16, 16, 16)
# A server that asks for more patience than this, in all, is given up at once.
MOST_RETRY_AFTER_SECONDS = 3600.0
_ANNOUNCED_SECONDS = 10.0
T = TypeVar("T")


class Interrupted(Exception):
    """A transient failure, which is worth another try. Its message holds no credential.

    Attributes:
        rate_limited: Whether the server said that it gets too many requests.
        retry_after: The seconds that it asked to be left alone for, or 0.
    """

    def __init__(self, cause: str, rate_limited: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.rate_limited, self.retry_after = rate_limited, retry_after


def retrying(
    action: Callable[[], T], what: str, remedy: str, reached: Callable[[], int] = lambda: 0
) -> T:
    """Try again while `action` is `Interrupted`, and for as long as what `reached` gives grows."""
    tries, waited, mark = 0, 0.0, reached()
    while True:
        try:
            return action()
        except Interrupted as error:
            if reached() > mark:
                tries, waited, mark = 0, 0.0, reached()
            pauses = list(PAUSES)
            if error.rate_limited and PAUSES:
                pauses += [PAUSES[-1] * times for times in _RATE_LIMITED_PAUSES]
            if tries >= len(pauses):
                raise SourceError(f"Cannot {what}: {error}. {remedy}") from None
            if (waited := waited + error.retry_after) > MOST_RETRY_AFTER_SECONDS:
                raise SourceError(
                    f"Cannot {what}: {error}, and asks to wait {error.retry_after:.0f} s. Try "
                    "again then."
                ) from None
            # Not the global generator: ranks seed that alike, and users expect it left alone.
            jitter = random.SystemRandom().uniform(0.5, 1)
            pause = error.retry_after + jitter * (PAUSES[0] if error.retry_after else pauses[tries])
            message = f"Could not {what} ({error}); trying again"
            if pause > _ANNOUNCED_SECONDS:
                logger.warning("lazyds: %s in %.0f s", printable(message), pause)
            else:
                log(message)
        time.sleep(pause)
        tries += 1
