"""Long work says how far it is, and waits for its turn on the device."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import pytest

from convscope import progress
from convscope.bench import turns
from convscope.bench.protocol import OutOfTime


def test_off_a_terminal_progress_is_a_line_now_and_then(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    for item in progress.progress("abc", "Waiting"):
        said = ""
        while item == "b" and "Waiting: 1 of 3" not in (said := said + capsys.readouterr().err):
            time.sleep(0.01)
        assert said.startswith("convscope: Waiting") == (item == "b")


def test_processes_take_turns_whatever_their_tmpdir_and_say_so(tmp_path):
    name = f"test-{os.getpid()}"
    code = f"from convscope.bench.turns import turn_on\nwith turn_on({name!r}): print('mine')"
    with turns.turn_on(name):
        other = subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | {"TMPDIR": str(tmp_path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert "taking turns" in other.stderr.readline() and other.poll() is None
    assert other.communicate()[0] == "mine\n"


def test_the_one_who_waits_goes_next_unless_its_time_runs_out():
    name, order = f"test-{os.getpid()}-order", []

    def take(who):
        with turns.turn_on(name):
            order.append(who)

    waiter = threading.Thread(target=take, args=("waiter",))
    with turns.turn_on(name):
        with pytest.raises(OutOfTime), turns.turn_on(name, deadline=time.monotonic()):
            pass
        waiter.start()
        time.sleep(0.5)
    take("holder")
    waiter.join()
    assert order == ["waiter", "holder"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_turn():
    name = f"test-{os.getpid()}-fork"
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    try:
        with turns.turn_on(name):
            child.start()
        with turns.turn_on(name, deadline=time.monotonic() + 30):
            assert child.is_alive()
    finally:
        child.kill()
