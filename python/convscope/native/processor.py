"""What decides which kernels PyTorch runs on the CPU, and so the order of their sums."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA",
    "MKL_ENABLE_INSTRUCTIONS",
    "MKL_CBWR",
)
# A virtual machine may give several generations one name, so the numbers count too.
FIELDS = ("model name", "cpu family", "model", "CPU part")


def describe_cpu() -> str:
    text = ""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as file:
        text = file.read(4096).partition("\n\n")[0]
    known = dict(re.findall(r"^(.*?)\s*: (.*)$", text, re.M))
    words = [known[name] for name in FIELDS if name in known] or [os.uname().machine]
    return " ".join(
        ["/".join(words), *(f"{v}={os.environ[v]}" for v in VARIABLES if v in os.environ)]
    )
