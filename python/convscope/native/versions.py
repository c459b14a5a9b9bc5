"""What differs between torch versions. The rest of the Python is written against these.

From 2.9 each operator has an `fp32_precision`. Once a script has set one, reading the older
`allow_tf32` can raise, so that is used only where there is nothing else.
"""

from __future__ import annotations

from typing import Any


def backends() -> Any:
    """torch makes these attributes at run time, so they have no types."""
    import torch

    return torch.backends


def _has_precisions() -> bool:
    return hasattr(backends().cudnn, "conv")


def conv_precision() -> str:
    """Of float32 in cuDNN: "tf32", "ieee", or "none" if nothing has been said."""
    cudnn = backends().cudnn
    if _has_precisions():
        return str(cudnn.conv.fp32_precision)
    return "tf32" if cudnn.allow_tf32 else "ieee"


def set_conv_precision(precision: str) -> None:
    if _has_precisions():
        backends().cudnn.conv.fp32_precision = precision
    else:
        backends().cudnn.allow_tf32 = precision == "tf32"


def matmul_precision() -> str:
    """Of float32 in cuBLAS, in the same words."""
    matmul = backends().cuda.matmul
    if _has_precisions():
        return str(matmul.fp32_precision)
    return "tf32" if matmul.allow_tf32 else "none"


def set_matmul_precision(precision: str) -> None:
    if _has_precisions():
        backends().cuda.matmul.fp32_precision = precision
    else:
        backends().cuda.matmul.allow_tf32 = precision == "tf32"


def depthwise_kernel() -> str:
    """Up to 2.11 there is no such flag."""
    return str(getattr(backends().cudnn, "depthwise_kernel", "auto"))


def set_depthwise_kernel(kernel: str) -> None:
    if hasattr(backends().cudnn, "depthwise_kernel"):
        backends().cudnn.depthwise_kernel = kernel
