"""My output depends on the batch size. Why, and how do I stop it?"""

import warnings

import torch
from torch import nn

import convscope

warnings.filterwarnings("ignore", "convscope")  # the table repeats them
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(64, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 1))
model.to(device).requires_grad_(False)
x = torch.randn(32, 64, 14, 14, device=device)

with convscope.record(model) as alone:
    one = model(x[:1])
with convscope.record(model) as together:
    many = model(x)
print(f"stock: largest difference {(one - many[:1]).abs().max():.2g}\n")
print(convscope.diff(alone, together), end="\n\n")

picks = convscope.tune(together, batch_invariant=True, device=device)
print(picks, end="\n\n")
with convscope.apply(picks):
    print(f"with picks: largest difference {(model(x[:1]) - model(x)[:1]).abs().max():.2g}")
