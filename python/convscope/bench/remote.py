"""One problem in the worker, with limits on how long anything may take."""

from __future__ import annotations

import math
import time
from typing import Any

from convscope.bench.client import Worker
from convscope.bench.protocol import OUT_OF_TIME, Failed
from convscope.values.problem import Problem


class Bench:
    def __init__(
        self, worker: Worker, problem: Problem, patience: float, deadline: float = math.inf
    ) -> None:
        self.worker = worker
        self.problem = problem
        self.patience = patience  # seconds after which a request counts as hung
        self.deadline = deadline  # on time.monotonic; nothing runs past it

    def call(self, operation: str, **arguments: Any) -> Any:
        restart = 0 if self.worker.is_ready() else self.worker.start_seconds
        if time.monotonic() + restart >= self.deadline:
            raise Failed("skipped", OUT_OF_TIME)
        self.worker.ensure_running()
        left = self.deadline - time.monotonic()
        try:
            return self.worker.call(operation, self.problem, min(self.patience, left), **arguments)
        except Failed as failure:
            if failure.status == "hung" and left < self.patience:
                raise Failed("skipped", OUT_OF_TIME) from None
            raise
