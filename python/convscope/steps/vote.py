"""How ranks agree on when a stage of timing ends, though their sizes and clocks differ.

`explain` ends each rank after its last stage, and one that left early would break the others.
"""

from __future__ import annotations

import time

import torch

from convscope.native import ranks

WAIT_SECONDS = 10.0  # for a rank that runs no convolutions, and so never votes
POLL_SECONDS = 0.0005
YES, NO, ABANDONED = "yes", "no", "abandoned"


class Vote:
    """It goes through the process group's store, and so is no collective of the job's."""

    def __init__(self) -> None:
        self._held = 0
        self._abandoned = False

    def all_agree(self, mine: bool) -> bool:
        """True at once where ranks cannot talk, which leaves each stage its fixed length."""
        if ranks.launched_rank() is None:
            return mine
        distributed = torch.distributed
        if self._abandoned or not (distributed.is_available() and distributed.is_initialized()):
            return True
        store, world = (
            distributed.distributed_c10d._get_default_store(),
            distributed.get_world_size(),
        )
        self._held += 1
        key, deadline = f"convscope/vote/{self._held}", time.monotonic() + WAIT_SECONDS
        # One number counts both the votes and those against.
        tally = store.add(key, 1 if mine else 1 + (world + 1))
        while tally % (world + 1) < world and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            tally = store.add(key, 0)
        against, votes = divmod(tally, world + 1)
        seen = ABANDONED if votes < world else NO if against else YES
        result = store.compare_set(f"{key}/result", "", seen).decode()  # the first word stands
        self._abandoned = result == ABANDONED
        return result != NO
