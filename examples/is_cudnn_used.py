"""Is my torch using cuDNN at all, and what does it gain over cudnn.enabled=False?"""

import torch
from torch import nn

import convscope

model = nn.ModuleDict(
    {
        "stem": nn.Conv2d(3, 64, 7, stride=2, padding=3),
        "dense": nn.Conv2d(64, 64, 3, padding=1),
        "depthwise": nn.Conv2d(64, 64, 3, padding=1, groups=64),
        "pointwise": nn.Conv2d(64, 128, 1),
    }
).cuda()

x = torch.randn(32, 3, 112, 112, device="cuda")
with convscope.record(model) as recording, torch.no_grad():
    for layer in model.values():
        x = layer(x)

print(f"{'layer':<11}{'backend':<18}{'as it ran':>12}{'without cuDNN':>16}")
for row in recording:
    # `native` is the kernel that PyTorch runs with cudnn.enabled = False.
    found = convscope.find(row.problem, algorithms=[row.algorithm or "native", "native"])
    times = {str(candidate.id): candidate.time_us or 0 for candidate in found}
    ran, native = times[row.algorithm or "native"], times["native"]
    print(f"{row.layer:<11}{row.backend:<18}{ran:>9.1f} us{native:>13.1f} us  {native / ran:.1f}x")
