"""Why do my first timings look 200 times too fast?"""

import time

import torch

import convscope

conv = torch.nn.Conv2d(256, 256, 3, padding=1, bias=False).cuda().requires_grad_(False)
x = torch.randn(256, 256, 112, 112, device="cuda")
with convscope.record() as recording:
    conv(x)
torch.cuda.synchronize()

marks = [time.perf_counter()]
for _ in range(400):
    conv(x)
    marks.append(time.perf_counter())
torch.cuda.synchronize()
end = time.perf_counter()

print(f"host clock, first 20 calls: {1e6 * (marks[20] - marks[0]) / 20:8.1f} us a call")
print(f"host clock, last 20 calls:  {1e6 * (marks[400] - marks[380]) / 20:8.1f} us a call")
print(f"host clock, synchronised:   {1e6 * (end - marks[0]) / 400:8.1f} us a call\n")
print(convscope.find(recording[0].problem, algorithms=recording[0].algorithm))
