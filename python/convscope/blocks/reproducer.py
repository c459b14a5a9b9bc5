"""One convolution, against float64. It needs only PyTorch, and exits 1 if the result is wrong.

It reads tensors.safetensors from its own folder, or else makes up the values.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch


def saved_tensors(dtype: torch.dtype) -> dict[str, torch.Tensor]:
    path = Path(__file__).with_name("tensors.safetensors")
    if not path.exists():
        print("The tensors were not saved, so these are random.")
        return {}
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    del header["__metadata__"]
    body = torch.frombuffer(data, dtype=torch.uint8, offset=start)
    return {
        name: body[slice(*entry["data_offsets"])].view(dtype).view(entry["shape"])
        for name, entry in header.items()
    }


def placed(tensor: torch.Tensor, call: dict[str, Any], alignment: int) -> torch.Tensor:
    """In the job's layout, at an address as aligned as the job's."""
    last = 1 if call["layout"] == "channels_last" and tensor.dim() > 1 else -1
    offset = alignment % 32 // tensor.element_size()
    memory = torch.empty(offset + tensor.numel(), dtype=tensor.dtype, device=call["device"])
    return memory[offset:].view(tensor.movedim(last, -1).shape).movedim(-1, last).copy_(tensor)


def convolve(call: dict[str, Any], tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    x, w, rest = tensors["input"], tensors["weight"], [call[name] for name in names]
    if call["pass"] == "forward":
        return torch.convolution(x, w, tensors.get("bias"), *rest)
    data = call["pass"] == "backward_data"
    gradients: list[torch.Tensor] = torch.ops.aten.convolution_backward(
        tensors["grad_output"], x, w, None, *rest, [data, not data, False]
    )
    return gradients[0 if data else 1]


def main(call: dict[str, Any]) -> int:
    backends: Any = torch.backends
    for name in ("enabled", "benchmark", "deterministic", "allow_tf32"):
        setattr(backends.cudnn, name, call[name])
    backends.mkldnn.enabled = call["mkldnn"]
    torch.manual_seed(0)
    dtype = getattr(torch, call["dtype"])
    values = {
        name: torch.randn(call[name]).to(dtype) for name in ("input", "weight", "grad_output")
    }
    values |= saved_tensors(dtype)
    tensors = {
        name: placed(t, call, call["alignments"].get(name, 32)) for name, t in values.items()
    }
    result = convolve(call, tensors).double()

    backends.cudnn.enabled = False
    truth = convolve(
        call, {name: t.to(call["device"], torch.float64) for name, t in values.items()}
    )
    finite, should_be = result.isfinite(), truth.to(dtype).isfinite()
    made, lost = int((should_be & ~finite).sum()), int((finite & ~should_be).sum())
    both = finite & should_be
    error = float(((result - truth)[both].norm() / truth[both].norm()).nan_to_num(0))
    where = torch.cuda.get_device_name() if result.is_cuda else "the CPU"
    print(f"torch {torch.__version__}, cuDNN {backends.cudnn.version()}, {where}")
    print(f"Relative error against float64: {error:.3g}. NaN or Inf made up: {made}; lost: {lost}.")
    return int(error > call["limit"] or made > 0 or lost > 0)
