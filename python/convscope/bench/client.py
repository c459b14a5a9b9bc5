"""Starts the worker, keeps it warm, and replaces it when a candidate crashes or hangs it."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

import filelock

from convscope.bench.protocol import IDLE_SECONDS, Failed
from convscope.errors import Error, InputError
from convscope.native import build, recipe
from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.problem import Problem

COMMAND = [sys.executable, "-m", "convscope.bench.server"]
START_SECONDS = 300.0  # importing torch from a cold network drive is slow
REQUEST_SECONDS = 60.0
KILL_SECONDS = 10.0
CPU = -1


def device_index(device: object) -> int:
    """From None, a number, "cuda:1", "cpu" or a torch.device."""
    text = "cuda" if device is None else str(device).strip().lower()
    if text == "cpu":
        return CPU
    if match := re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", text):
        return int(match[1])
    if text != "cuda":
        raise InputError(f"{device!r} is not a device. Give a GPU's number, cuda:N or cpu.")
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    if rank := int(os.environ.get("LOCAL_RANK") or 0):
        import torch as imported

        return rank % max(imported.cuda.device_count(), 1)
    return 0


class Worker:
    """One thread at a time may use it: see `borrow`."""

    environment: Environment

    def __init__(self, device: int) -> None:
        self.device = device
        self.lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._last_used = 0.0
        self.start_seconds = 0.0  # what the last start took

    def is_ready(self) -> bool:
        # It is retired well before it would leave by itself, which could pass for a crash.
        fresh = time.monotonic() - self._last_used < IDLE_SECONDS - 5
        return fresh and self._process is not None and self._process.poll() is None

    def ensure_running(self) -> None:
        if self.is_ready():
            return
        self.stop()
        started = time.monotonic()
        self._channel, far_end = socket.socketpair()
        self._replies = self._channel.makefile("rb")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        with far_end:
            self._process = subprocess.Popen(
                [*COMMAND, *map(str, (far_end.fileno(), self.device, os.getpid()))],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                    "PYTHONSAFEPATH": "1",
                },
                start_new_session=True,  # Ctrl-C is the parent's business
            )
        try:
            build.built(recipe.EXTENSION)  # here, so that the user sees the progress
            hello = self._exchange("hello", None, {}, START_SECONDS)
        except BaseException as error:
            self.stop()
            if isinstance(error, Failed):
                raise Error(f"The worker process did not start: {error.detail}") from None
            raise
        self.environment = schema.from_data(Environment, hello["environment"], "environment")
        self._uuid = hello["uuid"]
        self.start_seconds = time.monotonic() - started

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(KILL_SECONDS)
        for resource in (self._replies, self._channel, self._log):
            resource.close()

    def _cause_of_death(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_SECONDS)
        code = self._process.returncode or 0
        if code < 0:
            return f"the worker died of {signal.Signals(-code).name}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 500))
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the worker exited with status {code}. {last_words}".strip()

    def _exchange(
        self, operation: str, problem: Problem | None, arguments: dict[str, Any], seconds: float
    ) -> Any:
        request = {
            "operation": operation,
            "problem": problem and problem.to_dict(),
            "arguments": arguments,
        }
        try:
            self._channel.settimeout(max(seconds, 0.01))
            self._channel.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
            line = self._replies.readline()
        except TimeoutError:
            self.stop()
            raise Failed("hung", f"it did not finish in {seconds:.3g} s") from None
        except ConnectionError:
            line = b""
        except BaseException:
            self.stop()  # its reply would be taken for the next request's
            raise
        self._last_used = time.monotonic()
        complete = line.endswith(b"\n")
        reply = (
            json.loads(line)
            if complete
            else {"status": "crashed", "detail": self._cause_of_death()}
        )
        if "result" in reply:
            return reply["result"]
        if reply["status"] == "error":
            raise Error(reply["detail"])
        if reply["status"] == "crashed":
            self.stop()
        raise Failed(reply["status"], reply["detail"])

    def call(
        self,
        operation: str,
        problem: Problem | None = None,
        seconds: float = REQUEST_SECONDS,
        **arguments: Any,
    ) -> Any:
        self.ensure_running()
        return self._exchange(operation, problem, arguments, seconds)

    def release(self) -> None:
        if self._process and self._process.poll() is None:
            with contextlib.suppress(Failed):
                self._exchange("release", None, {}, REQUEST_SECONDS)

    @contextlib.contextmanager
    def alone_on_device(self) -> Iterator[None]:
        """Keeps other convscope processes, such as ranks on one GPU, from timing meanwhile."""
        name = f"convscope-{os.getuid()}-{self._uuid}.lock"
        with filelock.FileLock(os.path.join(tempfile.gettempdir(), name)):
            yield


_workers: dict[tuple[int, int], Worker] = {}  # by process too: a forked child needs its own


@contextlib.contextmanager
def borrow(device: object) -> Iterator[Worker]:
    """A running worker for this device. Its tensors are freed when the block ends."""
    index = device_index(device)
    worker = _workers.setdefault((os.getpid(), index), Worker(index))
    with worker.lock:
        worker.ensure_running()
        try:
            yield worker
        finally:
            worker.release()


@atexit.register
def stop_all() -> None:
    for (owner, _), worker in list(_workers.items()):
        if owner == os.getpid():
            worker.stop()
