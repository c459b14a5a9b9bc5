"""tune's Device: it takes turns with other processes, and has a budget."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from convscope.bench.client import Worker
from convscope.bench.remote import RemoteBench
from convscope.bench.turns import turn_on
from convscope.results.problem_files import Job
from convscope.values import defaults


@dataclass
class SharedDevice:
    worker: Worker
    deadline: float
    patience: float = defaults.HANG_SECONDS

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The wait is another process's time, and moves the deadline."""
        asked_at, was_ready = time.monotonic(), self.worker.is_ready()
        with turn_on(self.worker.uuid):
            if was_ready:  # and may have left, idle, during the wait
                self.worker.ensure_running()
            self.deadline += time.monotonic() - asked_at
            yield

    def bench(self, job: Job) -> RemoteBench:
        return RemoteBench(self.worker, job)
