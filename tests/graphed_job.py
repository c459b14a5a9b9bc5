"""The rest of a job, which captures a step and replays it for ever. The CPU only pretends to."""

import time

import torch

import pretended_gpu
from convscope.native import extension
from workloads import captured


def go_on(device):
    model, x = torch.nn.Conv2d(64, 64, 3).to(device), torch.randn(1, 64, 4, 4, device=device)
    step = torch.no_grad()(lambda: model(x))
    if device == "cuda":
        graph = captured(step, warmup=1)
        while True:
            graph.replay()
    step()
    pretended_gpu.capture(setattr)
    seconds = 0.02 if extension.module.open_rules() else 0.002
    while True:
        step()
        time.sleep(seconds)
