"""A program that stands between `explain` and its script, and ends what the script leaves behind.

Orphans come to it instead of to init, whatever their session. So its descendants are exactly what
the script started. It imports only the standard library. `kept_script.py` is the other end of its
socket, and the sweep begins when that closes, even if `explain` was killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 5.0  # between SIGTERM and SIGKILL, and again for those that even that cannot end
POLL_SECONDS = 0.05
# torch_shm_manager frees the shared memory of clients that have died, and then leaves by itself.
CLEANER = "torch_shm_manag"


def _descendants() -> dict[int, str]:
    """With their names. Parents come first, so that no shell goes on to its next command."""
    children: dict[int, list[tuple[int, str]]] = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            status = Path("/proc", pid, "stat").read_text(errors="replace")
            name, _, rest = status.partition("(")[2].rpartition(")")
            children.setdefault(int(rest.split()[1]), []).append((int(pid), name))
    found = children.pop(os.getpid(), [])
    for parent, _ in found:
        found += children.pop(parent, [])
    return dict(found)


def _send(pid: int, *numbers: int) -> None:
    with contextlib.suppress(OSError):
        for number in numbers:
            os.kill(pid, number)


def _reap(script: int, line: socket.socket, script_ended: threading.Event) -> None:
    """Returns once there is no descendant."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == script and not script_ended.is_set():
                script_ended.set()
                with contextlib.suppress(OSError):
                    line.send(str(os.waitstatus_to_exitcode(status)).encode())


def _sweep(reaper: threading.Thread, outright: list[int]) -> None:
    for pid, name in _descendants().items():
        if name != CLEANER:
            _send(pid, signal.SIGKILL if pid in outright else signal.SIGTERM, signal.SIGCONT)
    reaper.join(GRACE_SECONDS)
    deadline = time.monotonic() + GRACE_SECONDS
    while reaper.is_alive() and time.monotonic() < deadline:
        for pid in _descendants():
            _send(pid, signal.SIGKILL)
        reaper.join(POLL_SECONDS)


def keep(line: socket.socket) -> None:
    """Reads lines of JSON: the command, then signals for the script or a list of those to kill."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    line.set_inheritable(False)
    orders = map(json.loads, line.makefile("rb"))
    command, environment = next(orders)
    script = os.posix_spawn(command[0], command, environment, setsigmask=mask)
    os.setpgid(0, 0)  # the script stays in the terminal's group, and a kill of that spares us
    script_ended, outright = threading.Event(), []
    reaper = threading.Thread(target=_reap, args=(script, line, script_ended), daemon=True)
    reaper.start()
    with contextlib.suppress(OSError):
        for order in orders:
            if isinstance(order, list):
                outright = order
            elif not script_ended.is_set():
                _send(script, order)
    _sweep(reaper, outright)


if __name__ == "__main__":
    keep(socket.socket(fileno=int(sys.argv[1])))
