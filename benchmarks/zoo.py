"""The models that the benchmarks and the GPU tests train."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def _stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1),
        nn.BatchNorm3d(outputs),
        nn.ReLU(),
        nn.Conv3d(outputs, outputs, 3, padding=1),
        nn.BatchNorm3d(outputs),
        nn.ReLU(),
    )


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_stage, (1, *widths), widths))
        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.grow = nn.ModuleList(
            nn.ConvTranspose3d(wide, slim, 2, stride=2) for wide, slim in pairs
        )
        self.up = nn.ModuleList(_stage(2 * slim, slim) for _, slim in pairs)
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: torch.Tensor) -> Any:
        skips: list[torch.Tensor] = []
        for stage in self.down:
            skips.append(stage(torch.max_pool3d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, stage in zip(self.grow, self.up, strict=True):
            x = stage(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class Job:
    """A seeded model with its batch. The U-Net takes a sixteenth of the batch, in 64^3 volumes."""

    def __init__(
        self, name: str, batch: int = 64, channels_last: bool = True, half: bool = True
    ) -> None:
        import torchvision

        torch.manual_seed(0)
        volumes = name == "unet3d"
        with torch.device("cuda"):
            self.model = UNet3d() if volumes else torchvision.models.get_model(name)
            self.batch = torch.randn(
                (max(batch // 16, 1), 1, 64, 64, 64) if volumes else (batch, 3, 224, 224)
            )
        if channels_last:
            layout = torch.channels_last_3d if volumes else torch.channels_last
            self.model.to(memory_format=layout)  # type: ignore[call-overload, unused-ignore]
            self.batch = self.batch.to(memory_format=layout)
        self.half = half
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)

    def step(self, batch: torch.Tensor | None = None) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.half):
            loss = self.model(self.batch if batch is None else batch).float().square().mean()
        loss.backward()
        self.optimizer.step()
