"""Sharing work among the ranks of a torch.distributed job."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from convscope.values import schema

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

# Ranks wait for the slowest one's whole tune.
WAIT = datetime.timedelta(hours=24)


def launched_rank() -> int | None:
    """This process's rank, if torchrun started several."""
    size, rank = os.environ.get("WORLD_SIZE", ""), os.environ.get("RANK", "")
    return int(rank) if size.isdecimal() and int(size) > 1 and rank.isdecimal() else None


def path_for_rank(path: Path) -> Path:
    rank = launched_rank()
    return path if rank is None else path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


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
    started = "torch" in sys.modules or launched_rank() is not None
    if enabled and started:
        import torch.distributed as dist

        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            group = dist.new_group(backend="gloo", timeout=WAIT)
            try:
                yield Ranks(group)
            finally:
                dist.destroy_process_group(group)
            return
    yield Ranks()


@contextlib.contextmanager
def process_group_if_launched() -> Iterator[None]:
    """For the command line, where no script has set torch.distributed up."""
    if launched_rank() is None:
        yield
        return
    import torch.distributed as dist

    dist.init_process_group("gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
