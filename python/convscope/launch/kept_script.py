"""A script whose descendants end with it. `keeper.py` sees to that."""

from __future__ import annotations

import contextlib
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import TextIO

KEEPER = Path(__file__).with_name("keeper.py")
STATUS_BYTES = 16


class KeptScript:
    """`wait`, `terminate` and `kill` are as Popen's, and concern the script alone."""

    def __init__(
        self, command: list[str], environment: dict[str, str], stdout: TextIO | None = None
    ) -> None:
        self.args = command
        self._status: int | None = None
        self._line, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            keeper = [sys.executable, "-I", "-S", str(KEEPER), str(theirs.fileno())]
            self._keeper = subprocess.Popen(keeper, stdout=stdout, close_fds=False)
        self._tell([command, environment])

    def _tell(self, order: object) -> None:
        with contextlib.suppress(OSError):
            self._line.sendall(f"{json.dumps(order)}\n".encode())

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            self._line.settimeout(timeout)
            try:
                self._status = int(self._line.recv(STATUS_BYTES))
            except TimeoutError:
                raise subprocess.TimeoutExpired(self.args, timeout or 0) from None
            except (OSError, ValueError):  # someone has killed the keeper
                self._status = self._keeper.wait()
        return self._status

    def terminate(self) -> None:
        self._tell(signal.SIGTERM)

    def kill(self) -> None:
        self._tell(signal.SIGKILL)

    def release(self) -> None:
        """Lets whatever is left run on."""
        self._keeper.kill()
        self._keeper.wait()

    def close(self, outright: list[int]) -> None:
        """Ends all that is left, by SIGTERM first unless its process id is among `outright`."""
        self._tell(outright)
        self._line.close()
        self._keeper.wait()
