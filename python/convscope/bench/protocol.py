"""What the worker and its parent both know."""

from __future__ import annotations

# As an algorithm: PyTorch's own call.
PYTORCH = "pytorch"

# An idle worker exits after this long, to give its GPU memory back.
IDLE_SECONDS = 30.0

# An algorithm that takes longer is timed once.
LONGEST_RUN_US = 500_000.0

OUT_OF_TIME = "the time limit was reached"


class Failed(Exception):
    """One request failed. The search may go on with the next."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status  # refused, skipped, crashed or hung
        self.detail = detail
