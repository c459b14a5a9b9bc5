"""Starts the worker, keeps it warm, and replaces it when a candidate crashes or hangs it."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator

import msgspec

from convscope.bench import own_python, wire
from convscope.bench.protocol import Failed, ShortOfMemory, decode, encode
from convscope.errors import Error
from convscope.native import build, extension, recipe
from convscope.values.device import CPU, parse_device
from convscope.values.environment import Environment
from convscope.values.problem import Problem, as_text_fields
from convscope.values.words import Status

COMMAND = own_python.command("convscope.bench.server")
START_SECONDS = 300.0  # importing torch from a cold network drive is slow
RELEASE_SECONDS = 60.0
KILL_SECONDS = 10.0
# A worker is retired this long before it would leave by itself, which could pass for a crash.
IDLE_MARGIN_SECONDS = 5.0

# These change what PyTorch and cuDNN do, and are read once. A worker is replaced when they change.
STEERING_VARIABLES = ("CUDNN_", "TORCH_CUDNN_", "NVIDIA_TF32_", "TORCH_ALLOW_TF32_", "CUBLAS_")
# Only the default allocator keeps the statistics that a route's memory is measured by.
ALLOCATOR_VARIABLES = (
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
)

SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}
_REPLIES = msgspec.json.Decoder(wire.Reply)

# A fork on another thread, such as a data loader's, would inherit the worker's ends of the pipes.
# Then neither its start nor its death would ever be seen.
_starting = threading.Lock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


def _steering() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.startswith(STEERING_VARIABLES)}


def device_index(device: object) -> int:
    """Where it names none, the current GPU, or else the rank's own."""
    if (index := parse_device(device)) is not None:
        return index
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    if rank := int(local) if (local := os.environ.get("LOCAL_RANK", "")).isdecimal() else 0:
        import torch as imported

        return rank % max(imported.cuda.device_count(), 1)
    return 0


class Worker:
    """One thread at a time may use it: see `borrow`."""

    environment: Environment
    uuid: str  # the device's

    def __init__(self, device: int) -> None:
        self.device = device
        self.lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._last_used = 0.0
        self._started_with: dict[str, str] = {}
        self.borrowers = 0
        self._is_exclusive = False
        self.start_seconds = 0.0  # what the last start took

    def is_ready(self) -> bool:
        fresh = time.monotonic() - self._last_used < wire.IDLE_SECONDS - IDLE_MARGIN_SECONDS
        return fresh and self._process is not None and self._process.poll() is None

    def ensure_running(self) -> None:
        if self.is_ready():
            return
        self.stop()
        self._started_with = _steering()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        with _starting, contextlib.ExitStack() as stack:
            self._channel, far_end = socket.socketpair()
            stack.enter_context(far_end)
            self._replies = self._channel.makefile("rb")
            self._process = subprocess.Popen(
                [*COMMAND, *map(str, (far_end.fileno(), self.device, os.getpid()))],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env={
                    **{k: v for k, v in os.environ.items() if k not in ALLOCATOR_VARIABLES},
                    "PYTHONPATH": own_python.search_path(),
                },
                start_new_session=True,  # Ctrl-C is the parent's business
            )
        try:
            build.built(recipe.EXTENSION)  # here, so that the user sees the progress
            started = time.monotonic()
            greeting = decode(self.exchange(wire.Hello(), START_SECONDS), wire.Greeting)
        except BaseException as error:
            self.stop()
            if isinstance(error, Failed):
                raise Error(f"The worker process did not start: {error.detail}") from None
            raise
        self.environment, self.uuid = greeting.environment, greeting.uuid
        self.policy_doubts, self._is_exclusive = greeting.policy_doubts, greeting.exclusive
        self.start_seconds = time.monotonic() - started

    def retire_if_outdated(self) -> None:
        if self._started_with != _steering():
            self.stop()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(KILL_SECONDS)
        for resource in (self._replies, self._channel, self._log):
            resource.close()

    def interrupt(self) -> None:
        """The one method for another thread. A request that is under way fails as a crash."""
        if process := self._process:
            process.kill()

    def unnoticed_death(self) -> str | None:
        """The cause, if it died between requests. Leaving when idle is no death."""
        return self._cause_of_death() if self._process and self._process.poll() else None

    def _cause_of_death(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_SECONDS)
        code = self._process.returncode or 0
        if code < 0:
            return f"the worker died of {SIGNAL_NAMES.get(-code, f'signal {-code}')}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 500))
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the worker exited with status {code}. {last_words}".strip()

    def exchange(self, request: wire.Request, seconds: float) -> bytes:
        """The result, as JSON. The worker must be running."""
        try:
            self._channel.settimeout(max(seconds, 0.01))
            self._channel.sendall(encode(request) + b"\n", socket.MSG_NOSIGNAL)
            line = self._replies.readline()
        except TimeoutError:
            self.stop()
            raise Failed(Status.HUNG, f"it did not finish in {seconds:.3g} s") from None
        except ConnectionError:
            line = b""
        except BaseException:
            self.stop()  # its reply would be taken for the next request's
            raise
        self._last_used = time.monotonic()
        if line.endswith(b"\n"):
            reply = _REPLIES.decode(line)
        else:
            reply = wire.Failure(Status.CRASHED, self._cause_of_death(), short_of_memory=False)
        if isinstance(reply, wire.Answer):
            return bytes(reply.result)
        if isinstance(reply, wire.Breakdown):
            raise Error(reply.message)
        if reply.status == Status.CRASHED:
            self.stop()
        raise (
            ShortOfMemory(reply.detail)
            if reply.short_of_memory
            else Failed(reply.status, reply.detail)
        )

    def prepare(self, problems: Iterable[tuple[Problem, tuple[str, ...]]]) -> None:
        """Only saves time, so the searches that follow are left to meet any failure."""
        if self.device != CPU and self.is_ready():
            with contextlib.suppress(Failed):
                self.exchange(
                    wire.Prepare([(as_text_fields(p), without) for p, without in problems]),
                    RELEASE_SECONDS,
                )

    def release(self) -> None:
        if self._is_exclusive and not self.borrowers:  # kept warm, it would lock the job out
            self.stop()
        elif self._process and self._process.poll() is None:
            with contextlib.suppress(Failed):
                self.exchange(wire.Release(), RELEASE_SECONDS)


_workers: dict[tuple[int, int], Worker] = {}  # by process too: a forked child needs its own


@contextlib.contextmanager
def borrow(device: object) -> Iterator[Worker]:
    """A running worker for this device. Its tensors are freed when the block ends."""
    index = device_index(device)
    worker = _workers.setdefault((os.getpid(), index), Worker(index))
    with worker.lock:
        worker.retire_if_outdated()
        worker.ensure_running()
        worker.borrowers += 1
        try:
            extension.warn_of(worker.policy_doubts)
            yield worker
        finally:
            worker.borrowers -= 1
            worker.release()


@atexit.register
def stop_all() -> None:
    for (owner, _), worker in list(_workers.items()):
        if owner == os.getpid():
            worker.stop()
