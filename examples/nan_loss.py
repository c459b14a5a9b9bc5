"""My loss is NaN, or differs on this GPU. Which layer is it?"""

import torch
from torch import nn

import convscope

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), nn.Conv2d(32, 8, 3))
model.to(device, torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]
power = torch.rand(32, 4, 112, 112, device=device) + 0.01

with torch.no_grad(), convscope.record(model, check=True) as recording:
    for step in range(1, 5):
        if step == 3:
            power[5, 1, 40, 40] = 0  # silence, whose logarithm is -Inf
        print(f"step {step}: loss {model(power.log().half()).float().square().mean():.4f}")
print("", *recording.summary()[1:], sep="\n")
