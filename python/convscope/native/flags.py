"""torch's flags that change what runs."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from convscope.native import versions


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
        backends = versions.backends()
        matmul = backends.cuda.matmul
        return cls(
            cudnn_enabled=backends.cudnn.enabled,
            depthwise_kernel=versions.depthwise_kernel(),
            mkldnn_enabled=backends.mkldnn.enabled,
            matmul_precision=versions.matmul_precision(),
            fp16_reduction=matmul.allow_fp16_reduced_precision_reduction,
            bf16_reduction=matmul.allow_bf16_reduced_precision_reduction,
        )

    def impose(self) -> None:
        """For a process of our own."""
        backends = versions.backends()
        backends.cudnn.enabled = self.cudnn_enabled
        versions.set_depthwise_kernel(self.depthwise_kernel)
        backends.mkldnn.enabled = self.mkldnn_enabled
        versions.set_matmul_precision(self.matmul_precision)
        backends.cuda.matmul.allow_fp16_reduced_precision_reduction = self.fp16_reduction
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction = self.bf16_reduction


def tf32_is_overridden() -> bool:
    """As in csrc/core/problem.h."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def impose_precision(*, deterministic: bool, allow_tf32: bool) -> None:
    """The flags that a Problem holds. Likewise for a process of our own."""
    versions.backends().cudnn.deterministic = deterministic
    versions.set_conv_precision("tf32" if allow_tf32 else "ieee")
