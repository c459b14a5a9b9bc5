"""An ordinary training loop, which knows nothing of convscope: convscope explain train.py"""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.expand = nn.Conv2d(channels, 4 * channels, 1, bias=False)
        self.depthwise = nn.Conv2d(4 * channels, 4 * channels, 5, padding=2, groups=4 * channels)
        self.project = nn.Conv2d(4 * channels, channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change: torch.Tensor = self.norm(self.project(self.depthwise(self.expand(x)).relu()))
        return x + change


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 4, stride=4)
        self.early = nn.Sequential(*(Block(32) for _ in range(3)))
        self.down = nn.Conv2d(32, 96, 3, stride=2, padding=1)
        self.late = nn.Sequential(*(Block(96) for _ in range(4)))
        self.head = nn.Linear(96, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.head(
            self.late(self.down(self.early(self.stem(x)))).mean((2, 3))
        )
        return scores


on_gpu = torch.cuda.is_available()
device, batch, size = ("cuda", 128, 224) if on_gpu else ("cpu", 2, 64)
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
images = torch.randn(batch, 3, size, size, device=device)
labels = torch.randint(10, (batch,), device=device)

for _ in range(1000):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
        loss = nn.functional.cross_entropy(model(images), labels)
    torch.autograd.backward(loss)
    optimizer.step()
