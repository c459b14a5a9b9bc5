"""The layer names of a model that the user hands to a block."""

from __future__ import annotations

from typing import TYPE_CHECKING

from convscope.errors import InputError

if TYPE_CHECKING:
    from torch import nn


class ModelNames:
    """Holds the modules, so that their addresses stay theirs while the block is open."""

    def __init__(self, model: nn.Module | None) -> None:
        import torch

        from convscope.native import layers

        if model is not None and not isinstance(model, torch.nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        self.modules = [] if model is None else layers.named_modules(model)
        self.convolutions = {
            name: m for name, m in self.modules if isinstance(m, layers.CONVOLUTIONS)
        }

    def by_address(self) -> dict[int, str]:
        names = {id(module): name for name, module in self.modules}
        # The parameters name a backward whose forward ran outside every block.
        for name, module in self.convolutions.items():
            for parameter in module.parameters():
                names.setdefault(parameter._cdata, name)
        return names
