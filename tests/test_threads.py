import os
import signal
import threading

import pytest

from lazyds.threads import cached_property, read_ahead, usable_cores


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_a_property_is_computed_does_not_hang():
    class Slow:
        def __init__(self, pause):
            self.pause = pause

        @cached_property
        def value(self):
            self.pause()
            return 7

    inside, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: Slow(lambda: (inside.set(), done.wait())).value)
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(Slow(int).value)
    status = os.waitpid(child, 0)[1]
    done.set()
    thread.join()
    assert os.waitstatus_to_exitcode(status) == 7


def test_read_ahead_keeps_the_order_and_its_distance():
    given = []
    results = read_ahead((given.append(n) or (lambda n=n: n) for n in range(9)), 2, 3)
    assert (next(results), len(given)) == (0, 4)
    assert list(results) == list(range(1, 9))


def test_the_cores_are_those_of_this_process(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 5, 9}, raising=False)
    assert (usable_cores(), usable_cores(2)) == (3, 2)
