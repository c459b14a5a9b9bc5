"""Why does Conv1d's time not grow steadily with its size?"""

import itertools

import torch

import convscope

torch.backends.cudnn.deterministic = True
INPUTS = ((256, 77, 126), (211, 77, 137), (512, 77, 221))

print(f"{'input':<12}{'k':>2}{'out':>5}{'forward':>17}{'data':>17}{'filter':>17}{'total us':>10}")
for shape, size, outputs in itertools.product(INPUTS, (2, 3, 4), (50, 80, 100, 120, 150)):
    conv = torch.nn.Conv1d(77, outputs, size).cuda()
    with convscope.record() as recording:
        conv(torch.randn(shape, device="cuda", requires_grad=True)).sum().backward()
    cells, total = [], 0.0
    for row in recording:
        found = convscope.find(row.problem, algorithms=row.algorithm)[0]
        cells.append(f"{found.id.without_knobs} {found.time_us:6.1f}")
        total += found.time_us or 0
    print(
        f"{'x'.join(map(str, shape)):<12}{size:>2}{outputs:>5}"
        f"{''.join(c.rjust(17) for c in cells)}{total:>10.1f}"
    )
