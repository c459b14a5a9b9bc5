"""What a script under `explain` starts ends with it, and nothing else does."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from convscope.launch.kept_script import KeptScript

# A child, a grandchild, an orphan in a session of its own, and one that is stopped.
FAMILY = """
cd "$0"
sleep 100 & echo $! >> pids
sh -c 'sleep 100 & echo $! >> pids; wait' &
setsid sh -c 'sleep 100 & echo $! >> pids'
sleep 100 & kill -STOP $!; echo $! >> pids
"""


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def family_in(folder, count=4):
    pids = folder / "pids"
    until(lambda: pids.exists() and len(pids.read_text().split()) == count)
    return [Path("/proc", pid) for pid in pids.read_text().split()]


@pytest.mark.parametrize(("end", "status"), [("exit 3", 3), ("wait", -signal.SIGTERM)])
def test_all_that_the_script_started_ends(tmp_path, end, status):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        script = KeptScript(["/bin/sh", "-c", FAMILY + end, str(tmp_path)], dict(os.environ))
        family = family_in(tmp_path)
        if status < 0:
            with pytest.raises(subprocess.TimeoutExpired):
                script.wait(0.01)
            script.terminate()
        assert script.wait() == status and all(map(Path.exists, family))
        script.close(outright=[bystander.pid])
        assert not any(map(Path.exists, family)) and bystander.poll() is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_whole_group_leaves_nothing(tmp_path, number):
    stubborn = "(trap '' TERM INT; exec sleep 100) & echo $! >> pids; wait"
    command = ["/bin/sh", "-c", FAMILY + stubborn, str(tmp_path)]
    code = "import os, signal; from convscope.launch.kept_script import KeptScript\n"
    # A background job starts with it ignored, and would wait for every sleep to end.
    code += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += f"KeptScript({command}, dict(os.environ)).wait()"
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True) as explain:
        family = family_in(tmp_path, 5)
        os.killpg(explain.pid, number)
    until(lambda: not any(map(Path.exists, family)))
