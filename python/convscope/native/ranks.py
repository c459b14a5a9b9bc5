"""Which rank this process is, and sharing work among the ranks of a torch.distributed job."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from convscope.progress import say
from convscope.values import schema

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

# Ranks wait for the slowest one's whole tune.
WAIT = datetime.timedelta(hours=24)


# A rank's number and the count of ranks, innermost launcher first: srun may start either other one.
TORCH_VARIABLES = ("RANK", "WORLD_SIZE")
MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)

_adopted: int | None = None


def _rank_in(rank_name: str, size_name: str) -> int | None:
    rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
    return int(rank) if size.isdecimal() and int(size) > 1 and rank.isdecimal() else None


def _slurm_rank() -> int | None:
    """A batch script also counts as task 0 of its job's many, though it runs alone."""
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _rank_in("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH"
    return None if is_batch_script else _rank_in("SLURM_PROCID", "SLURM_NTASKS")


def adopt(rank: int) -> None:
    """For a rank that the environment does not give, or gives wrongly since it is a parent's."""
    global _adopted
    _adopted = rank


def launched_rank() -> int | None:
    """This process's rank, or None if it is alone."""
    given = (_rank_in(*names) for names in (TORCH_VARIABLES, *MPI_VARIABLES))
    return next((rank for rank in (_adopted, *given, _slurm_rank()) if rank is not None), None)


def torchrun_rank() -> int | None:
    """Only torchrun vouches that the other ranks run this same command.

    A job's shells have RANK and WORLD_SIZE too, and their MASTER_PORT is the job's own.
    """
    return _rank_in(*TORCH_VARIABLES) if "TORCHELASTIC_RUN_ID" in os.environ else None


class Ranks:
    """With no group, this process is the only rank."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self._group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    def exchange(self, mine: T, kind: type[T]) -> list[T]:
        """Every rank's value, by rank. It travels as JSON: the object collectives use pickle."""
        if self._group is None:
            return [mine]
        import torch
        import torch.distributed as dist

        def gather(part: torch.Tensor) -> list[torch.Tensor]:
            everyone = [torch.empty_like(part) for _ in range(self.size)]
            dist.all_gather(everyone, part, group=self._group)
            return everyone

        text = json.dumps(schema.to_data(mine)).encode()
        longest = int(max(gather(torch.tensor([len(text)], device="cpu"))))
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        parts = [json.loads(part.numpy().tobytes()) for part in gather(padded)]
        return [schema.from_data(kind, data, f"rank {rank}") for rank, data in enumerate(parts)]


@contextlib.contextmanager
def joined(enabled: bool) -> Iterator[Ranks]:
    """All ranks, on a gloo group of their own so that the job's traffic is not touched."""
    if enabled and "torch" in sys.modules:
        import torch.distributed as dist

        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            group = dist.new_group(backend="gloo", timeout=WAIT)
            assert isinstance(group, dist.ProcessGroup)  # every rank is a member
            try:
                yield Ranks(group)
            finally:
                dist.destroy_process_group(group)
            return
    yield Ranks()


@contextlib.contextmanager
def process_group_if_launched() -> Iterator[None]:
    """For the command line, where no script has set torch.distributed up."""
    if torchrun_rank() is None:
        if launched_rank() is not None:
            say("this process tunes alone; only ranks that torchrun starts share the work")
        yield
        return
    import torch.distributed as dist

    dist.init_process_group("gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
