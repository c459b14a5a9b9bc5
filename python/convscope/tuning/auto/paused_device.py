"""auto's Device: every request waits for a pause in which the job leaves the device alone.

A search goes on from one pause to the next. In between, the worker holds none of its tensors.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator

import torch

from convscope.bench import wire
from convscope.bench.client import Worker
from convscope.bench.protocol import Failed, OutOfTime
from convscope.bench.remote import RemoteBench
from convscope.bench.turns import turn_on
from convscope.native import extension
from convscope.native.neighbours import BUSY, watch_on
from convscope.results.problem_files import Job
from convscope.tuning.attempt import Disturbed
from convscope.tuning.auto.pauses import Pauses
from convscope.values.device import CPU
from convscope.values.units import show_bytes
from convscope.values.words import Status

# A check may take three times this, which is still within the longest pause.
PATIENCE_SECONDS = 10.0
# The worker is started this long before a pause is due, while the job runs.
START_LEAD_SECONDS = 10.0
# While no step begins it is kept from leaving, but not for ever.
KEEP_WARM_SECONDS, LONGEST_WAIT_SECONDS = wire.IDLE_SECONDS / 3, 300.0
# What the worker keeps between pauses, and the room that the job must still have to grow.
WORKER_BYTES, SPARE_BYTES = 2**30, 2**31
# Other threads have this long to reach the start of their own steps, where they are held too.
QUIET_SECONDS, LONGEST_SETTLING_SECONDS = 0.02, 1.0
BUSY_RETRY_SECONDS = 2.0
MOST_LOST_WORKERS = 6
MOST_DISTURBANCES = 3  # in a row
# Looking for other work on the GPU can take a whole pause, so one in this many does.
PAUSES_FOR_EACH_LOOK = 10


class GivingUp(Exception):
    """Nothing more can be tuned in this job. The message says why."""


class PausedDevice:
    """For the tuner's thread."""

    def __init__(self, pauses: Pauses, device: int, complain: Callable[[str], None]) -> None:
        self._pauses, self._complain = pauses, complain
        self.worker = Worker(device)
        self._pause: contextlib.ExitStack | None = None  # while the job is held
        self.deadline, self.patience = math.inf, PATIENCE_SECONDS
        self._calls = self._lost_workers = self._disturbances = self._opened = 0
        self.gpu_is_busy = False

    def _hold_job(self) -> None:
        waits = 0
        while not self._pauses.begin(KEEP_WARM_SECONDS):
            waits += 1
            if waits * KEEP_WARM_SECONDS < LONGEST_WAIT_SECONDS:
                self.worker.release()
            if waits.bit_count() == 1:  # ever more seldom, since the steps may just be long
                self._pauses.look_afresh()

    def _let_it_settle(self) -> None:
        deadline, self._calls = time.monotonic() + LONGEST_SETTLING_SECONDS, -1
        while self._calls != self._pauses.calls() and time.monotonic() < deadline:
            self._calls = self._pauses.calls()
            time.sleep(QUIET_SECONDS)

    def _wait_for_gpu(self) -> None:
        """The only calls to CUDA, since outside a pause the job may be capturing a graph."""
        if extension.module.capture_is_running():
            raise GivingUp("another thread of the job captures a CUDA graph during its pauses")
        if (device := self.worker.device) == CPU:
            return
        torch.cuda.set_device(device)  # for this thread, or it would start a context on GPU 0
        torch.cuda.synchronize(device)
        free = torch.cuda.mem_get_info(device)[0]
        if free < SPARE_BYTES + (0 if self.worker.is_ready() else WORKER_BYTES):
            raise GivingUp(f"only {show_bytes(free)} of the GPU's memory is free")

    def _try_to_open(self) -> None:
        pauses, worker = self._pauses, self.worker
        pauses.wait_until_due(0 if worker.is_ready() else START_LEAD_SECONDS)
        is_due = worker.is_ready()
        self._hold_job()
        with contextlib.ExitStack() as turn, contextlib.suppress(OutOfTime):
            turn.callback(pauses.end)
            self._let_it_settle()
            self._wait_for_gpu()
            if not pauses.is_held():
                pauses.sleep(0)  # unless auto() has ended
                raise GivingUp("the GPU never fell idle, as when it waits for another rank")
            pauses.start_clock()
            if is_due and worker.is_ready():
                turn.enter_context(turn_on(worker.uuid, deadline=0))
                if self._opened % PAUSES_FOR_EACH_LOOK == 0:
                    self.gpu_is_busy = watch_on(worker.uuid).is_busy()
                self._opened += 1
                self._pause = turn.pop_all()
                return
        if worker.is_ready():  # another process is timing on this device
            pauses.sleep(BUSY_RETRY_SECONDS)
        elif cause := worker.unnoticed_death():
            pauses.sleep(0)  # unless auto() has ended, and killed it
            self.count_loss(cause)
        worker.ensure_running()

    def open(self) -> None:
        """Returns in a pause that has time left, with the worker ready."""
        self._check_stillness()
        if self._pause and (self._pauses.is_used_up() or not self.worker.is_ready()):
            self.close()
        while not self._pause:
            self._try_to_open()

    def _check_stillness(self) -> None:
        """Raises Disturbed unless the job has stood still since this pause began."""
        if self._pause and (not self._pauses.is_held() or self._pauses.calls() != self._calls):
            self.close()
            self._pauses.sleep(0)  # unless it is because auto() has ended
            self._disturbances += 1
            if self._disturbances == MOST_DISTURBANCES:
                raise GivingUp("other threads of the job convolve during its pauses")
            raise Disturbed

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """It may span many pauses. The last stays open for the next turn."""
        yield
        self._check_stillness()
        self._disturbances = 0

    def bench(self, job: Job) -> RemoteBench:
        self.open()  # so that the flags are those of a step's start
        return PausedBench(self, job)

    def close(self) -> None:
        turn, self._pause = self._pause, None
        if turn:
            with turn:
                self.worker.release()

    def count_loss(self, cause: str) -> None:
        self._lost_workers += 1
        if self._lost_workers >= MOST_LOST_WORKERS:
            raise GivingUp(f"its worker was lost {self._lost_workers} times: {cause}")
        self._complain(f"its worker is replaced, and the job goes on: {cause}.")


class PausedBench(RemoteBench):
    def __init__(self, device: PausedDevice, job: Job) -> None:
        super().__init__(device.worker, job)
        self._device = device

    def ask_once(self, request: wire.Ask, patience: float) -> bytes:
        self._device.open()
        if self._device.gpu_is_busy:
            self._note(BUSY)
        try:
            return super().ask_once(request, patience)
        except Failed as failure:
            if failure.status in (Status.CRASHED, Status.HUNG):
                self._device.count_loss(failure.detail)
            raise
