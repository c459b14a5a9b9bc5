"""Where a result came from."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Environment:
    gpu: str | None = None  # "cpu" for work timed on the CPU; None if no GPU took part
    cudnn: int | None = None
    torch: str | None = None
    cuda: str | None = None
    convscope: str | None = None

    def __str__(self) -> str:
        parts = ["the CPU" if self.gpu in (None, "cpu") else str(self.gpu)]
        if self.cudnn:
            parts.append(f"cuDNN {cudnn_version_text(self.cudnn)}")
        if self.torch:
            parts.append(f"torch {self.torch}")
        return ", ".join(parts)


def cudnn_version_text(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
