import os
import threading
import time
from pathlib import Path

import pytest

from lazyds.storage import lease as leases
from lazyds.storage.lease import lease, live_leases
from lazyds.storage.store import LocalStore
from tests.fetch.parts import killed, together, wait_for

ELSEWHERE = "00000000-1-1-00000000.lease"


@pytest.fixture
def folder(tmp_path):
    return LocalStore(str(tmp_path))


def count(folder):
    for _ in range(3):
        with lease(folder, "counting"):
            counter = Path(folder.path("counter"))
            value = int(counter.read_text())
            time.sleep(0.005)
            counter.write_text(str(value + 1))


def hold(folder):
    with lease(folder, "holding"):
        folder.touch("held")
        time.sleep(120)


def test_processes_take_turns(folder, tmp_path):
    (tmp_path / "counter").write_text("0")
    together(6, count, folder)
    assert (tmp_path / "counter").read_text() == "18"
    assert folder.names() == ["counter"]


def test_a_killed_holder_does_not_block(folder):
    with killed(hold, folder):
        wait_for(lambda: "held" in folder.names())
        (dead,) = live_leases(folder)
    assert dead in folder.names()
    with lease(folder, "going on"):
        assert dead not in folder.names()


def test_a_holder_on_another_host_is_waited_for_until_it_expires(folder, monkeypatch, caplog):
    monkeypatch.setattr(leases, "_ANNOUNCE_SECONDS", 0)
    folder.touch(ELSEWHERE)
    entered = threading.Event()

    def enter():
        with lease(folder, "unpacking qm9"):
            entered.set()

    thread = threading.Thread(target=enter, daemon=True)
    thread.start()
    wait_for(lambda: "waiting for another process that is unpacking qm9" in caplog.text)
    assert ELSEWHERE in caplog.text
    assert not entered.is_set()
    os.utime(folder.path(ELSEWHERE), (time.time() - leases.EXPIRY_SECONDS - 1,) * 2)
    thread.join(60)
    assert entered.is_set()
    assert folder.names() == []


def test_a_reused_process_number_is_no_holder(folder):
    with lease(folder, "looking"):
        host, pid, born, rest = live_leases(folder)[0].split("-")
    folder.touch(f"{host}-{pid}-{int(born) - 100}-{rest}")
    assert live_leases(folder) == []


def test_a_holder_keeps_its_lease_fresh_and_drops_it_on_failure(folder, monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt), lease(folder, "working"):
        path = folder.path(*live_leases(folder))
        os.utime(path, (1, 1))
        wait_for(lambda: os.stat(path).st_mtime > 1)
        raise KeyboardInterrupt
    assert folder.names() == []
