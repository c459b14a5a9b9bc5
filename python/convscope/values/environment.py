"""Where a result came from."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hardware:
    """What a GPU's ceilings are derived from. For a MIG slice, its share.

    architecture: 90 for sm_90.
    multiprocessors, mhz: how many it has, and their top clock.
    gbps: its memory's bandwidth in GB/s, from the clock and the width of the bus.
    """

    architecture: int
    multiprocessors: int
    mhz: int
    gbps: int


@dataclass(frozen=True)
class Environment:
    """Where a result came from. A field is None where it is not known.

    gpu: the model's name; "cpu" for work timed on the CPU; None if no GPU took part.
    cudnn: its version as cuDNN numbers it, 91900 for 9.19.0.
    torch, cuda, convscope: versions, as text.
    hardware: the GPU's, where it was at hand.
    cpu: in a checked recording, its model, and any variable that limits its instructions.
    """

    gpu: str | None = None
    cudnn: int | None = None
    torch: str | None = None
    cuda: str | None = None
    convscope: str | None = None
    hardware: Hardware | None = None
    cpu: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        parts = ["the CPU" if self.gpu in (None, "cpu") else str(self.gpu)]
        if self.cudnn:
            parts.append(f"cuDNN {cudnn_version_text(self.cudnn)}")
        if self.torch:
            parts.append(f"torch {self.torch}")
        return ", ".join(parts)


def same_engines(recorded: Environment | None, here: Environment) -> bool:
    """Whether an engine number from the one means the same in the other."""
    return recorded is not None and (recorded.gpu or "cpu", recorded.cudnn) == (
        here.gpu,
        here.cudnn,
    )


def cudnn_version_text(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
