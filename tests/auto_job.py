"""A small training job under auto(), with the waits shortened. Its arguments are NAME=VALUE."""

import os
import random
import sys
import time

import torch

import convscope
from convscope.bench import client
from convscope.picks.cache import PickCache
from convscope.tuning.auto import paused_device, pauses

given = {"device": "cpu", "share": "0.6", "seconds": "200"} | dict(
    a.split("=") for a in sys.argv[1:]
)
pauses.PAUSE_SECONDS, pauses.EARNED_SECONDS, paused_device.BUSY_RETRY_SECONDS = 0.2, 0.4, 0.05
if "worker" in given:
    client.COMMAND[1:] = [given["worker"]]
torch.backends.cudnn.deterministic = "deterministic" in given
torch.manual_seed(0)
width = int(given.get("width", 8))
model = torch.nn.Sequential(torch.nn.Conv2d(3, width, 4, stride=4), torch.nn.Conv2d(width, 8, 1))
model.to(given["device"])
x = torch.randn(4, 3, 32, 32, device=given["device"])
PROBLEMS = 5


def step(x=x):
    model.zero_grad()
    model(x).square().mean().backward()
    time.sleep(0.005)


def chosen():
    with convscope.record() as recording:
        step()
    return [row.chosen for row in recording]


def cached():
    cache = PickCache(convscope.native.build.cache_folder())
    cache.refresh()
    return list(cache.picks())


def state():
    cudnn = torch.backends.cudnn
    flags = cudnn.benchmark, cudnn.deterministic, cudnn.enabled, torch.backends.mkldnn.enabled
    return random.getstate(), torch.get_rng_state().tolist(), flags, dict(os.environ)


def train_until(is_done):
    deadline = time.monotonic() + float(given["seconds"])
    while not is_done() and time.monotonic() < deadline:
        for _ in range(10):
            step()


def auto():
    return convscope.auto(share=float(given["share"]))


if __name__ == "__main__":
    auto()
    train_until(lambda: chosen() == ["pick"] * PROBLEMS)
    print(*chosen())
