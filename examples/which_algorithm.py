"""Which algorithms exist, and which one runs at each iteration?"""

import torch

import convscope

torch.backends.cudnn.benchmark = True
conv = torch.nn.Conv2d(64, 64, 3, padding=1).cuda()

with convscope.record(follow="calls") as recording, torch.no_grad():
    for batch in (32, 32, 20):  # the last batch of an epoch is a new problem
        conv(torch.randn(batch, 64, 56, 56, device="cuda"))

found = convscope.find(recording[0].problem)
print(f"{len(found)} candidates. The fastest, and those that the autotuner tried:")
tried = {trial.algorithm: trial.pytorch_us for trial in recording[0].trials}
for place, candidate in enumerate(found, 1):
    if candidate.time_us and (place <= 3 or candidate.id in tried):
        trial = f"trial {tried[candidate.id]:.1f} us" if tried.get(candidate.id) else "not tried"
        mark = "  <- PyTorch's pick" * (candidate.id == recording[0].algorithm)
        print(f"{place:>3} {candidate.id:<44}{candidate.time_us:>7.1f} us  {trial}{mark}")
