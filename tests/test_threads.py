import os
import signal
import threading
import time
from functools import partial

import pytest

from lazyds.threads import cached_property, map_with_idle_threads, read_ahead, usable_cores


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


def number_and_thread(number):
    time.sleep(0.01)
    return number, threading.get_ident()


def test_idle_threads_share_the_last_job_and_each_number_is_done_once():
    calls = []
    job = partial(map_with_idle_threads, lambda n: calls.append(n) or number_and_thread(n), 60)
    (results,) = read_ahead([job], 3, 4)
    numbers, threads = zip(*results, strict=True)
    assert list(numbers) == sorted(calls) == list(range(60))
    assert 1 < len(set(threads)) <= 3


def test_idle_threads_leave_earlier_jobs_alone():
    job = partial(map_with_idle_threads, number_and_thread, 10)
    results = read_ahead([job, job], 3, 0)
    assert len({thread for _, thread in next(results)}) == 1
    results.close()
    assert {thread for _, thread in job()} == {threading.get_ident()}


def test_the_first_error_of_a_shared_job_is_raised_though_a_later_one_came_sooner():
    def work(number):
        time.sleep(0.01)
        if number in (10, 59):
            raise ValueError(f"number {number}")

    with pytest.raises(ValueError, match="number 10"):
        list(read_ahead([partial(map_with_idle_threads, work, 60)], 3, 4))
