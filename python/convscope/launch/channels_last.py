"""Switches a running job to channels-last and back, between its steps."""

from __future__ import annotations

import gc

import torch

LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _can_convert(weight: torch.Tensor) -> bool:
    """A part of a larger buffer, as under FSDP, must stay where it is."""
    if weight.dim() not in LAYOUTS or weight.is_meta or weight.layout != torch.strided:
        return False
    return weight.untyped_storage().nbytes() == weight.nbytes


class ChannelsLast:
    """Does what `model.to(memory_format=...)` would have done, to every model in the process.

    Gradients and the optimizers' state follow their weights, as they would have from the start.
    """

    def __init__(self) -> None:
        # By type(), since isinstance would set off objects that load lazily.
        objects = gc.get_objects()
        weights = [o for o in objects if type(o) is torch.nn.Parameter and _can_convert(o)]
        self._optimizers = [o for o in objects if issubclass(type(o), torch.optim.Optimizer)]
        self._weights = [(weight, weight.stride()) for weight in weights]
        self.dimensions = {weight.dim() for weight in weights}
        self.differs = not all(w.is_contiguous(memory_format=LAYOUTS[w.dim()]) for w in weights)

    def switch(self, on: bool) -> None:
        for weight, own_strides in self._weights:
            layout = LAYOUTS[weight.dim()]
            converted = torch.empty(weight.shape, device="meta", memory_format=layout)
            strides = converted.stride() if on else own_strides
            states = [getattr(optimizer, "state", {}).get(weight) for optimizer in self._optimizers]
            kept = [value for state in states if state for value in state.values()]
            for tensor in (weight, weight.grad, *kept):
                if not isinstance(tensor, torch.Tensor) or tensor.shape != weight.shape:
                    continue
                if tensor.stride() != strides:
                    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                        tensor.data = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
