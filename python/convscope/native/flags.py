"""torch's flags that change what runs, and how its versions differ in them."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flags:
    cudnn_enabled: bool = True
    depthwise_kernel: str = "auto"
    mkldnn_enabled: bool = True
    matmul_precision: str = "none"
    fp16_reduction: bool = True  # whether a product may be reduced in that type
    bf16_reduction: bool = True

    @classmethod
    def current(cls) -> Flags:
        """This does not import torch: until someone else does, its flags are the defaults."""
        if "torch" not in sys.modules:
            return cls()
        backends = _backends()
        matmul = backends.cuda.matmul
        return cls(
            cudnn_enabled=backends.cudnn.enabled,
            depthwise_kernel=getattr(backends.cudnn, "depthwise_kernel", cls.depthwise_kernel),
            mkldnn_enabled=backends.mkldnn.enabled,
            matmul_precision=matmul.fp32_precision,
            fp16_reduction=matmul.allow_fp16_reduced_precision_reduction,
            bf16_reduction=matmul.allow_bf16_reduced_precision_reduction,
        )

    def impose(self) -> None:
        """For a process of our own."""
        backends = _backends()
        backends.cudnn.enabled = self.cudnn_enabled
        if hasattr(backends.cudnn, "depthwise_kernel"):  # it is newer than torch 2.11
            backends.cudnn.depthwise_kernel = self.depthwise_kernel
        backends.mkldnn.enabled = self.mkldnn_enabled
        backends.cuda.matmul.fp32_precision = self.matmul_precision
        backends.cuda.matmul.allow_fp16_reduced_precision_reduction = self.fp16_reduction
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction = self.bf16_reduction


def impose_precision(*, deterministic: bool, allow_tf32: bool) -> None:
    """The flags that a Problem holds. Likewise for a process of our own."""
    cudnn = _backends().cudnn
    cudnn.deterministic = deterministic
    cudnn.conv.fp32_precision = "tf32" if allow_tf32 else "ieee"


def _backends() -> Any:
    """torch makes these attributes at run time, so they have no types."""
    import torch

    return torch.backends
