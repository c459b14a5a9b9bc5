"""A small training job under auto(), with the waits shortened. Its arguments are NAME=VALUE."""

import contextlib
import os
import random
import sys
import time

import torch

import convscope
import forked_python
from convscope.bench import client
from convscope.picks.cache import PickCache
from convscope.tuning.auto import block, paused_device, pauses, sample, thread, untuned

given = {"device": "cpu", "share": "0.9"} | dict(a.split("=") for a in sys.argv[1:])
pauses.PAUSE_SECONDS, pauses.EARNED_SECONDS, paused_device.BUSY_RETRY_SECONDS = 0.2, 0.4, 0.05
thread.SHORTEST_REST_SECONDS = thread.LONGEST_REST_SECONDS = sample.POLL_SECONDS = 0.02
thread.REST_FOR_EACH_SECOND = thread.SECONDS_BETWEEN_SWAPS = 0
sample.FIRST_PATIENCE_SECONDS = 0.5
untuned.SHARE_TO_START = untuned.SHARE_TO_LEAVE = 0  # or one disturbed time makes the others light
if "turns" not in given:  # auto never queues, so beside other tests its turn would seldom come
    paused_device.turn_on = lambda *_, **__: contextlib.nullcontext()
client.COMMAND = forked_python.worker()
if "worker" in given:
    client.COMMAND = [*forked_python.command(), given["worker"]]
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
    deadline = time.monotonic() + 200
    while not is_done():
        assert time.monotonic() < deadline
        for _ in range(10):
            step()


def _count_looks(*arguments, real=thread.Tuning._look_and_tune):
    looks.append(real(*arguments))
    return looks[-1]


def _note_the_end(*arguments, real=block._Auto._tune):
    real(*arguments)
    ended.append(True)


looks, ended = [], []  # whether each look found work, and whether tuning has given up
thread.Tuning._look_and_tune, block._Auto._tune = _count_looks, _note_the_end


def train_until_idle():
    """Until several looks in a row have found nothing to tune."""
    start = len(looks)
    train_until(lambda: looks[start:][-3:] == [False] * 3)


def auto():
    return convscope.auto(share=float(given["share"]))


if __name__ == "__main__":
    print(os.getpid(), flush=True)
    auto()
    train_until(lambda: chosen() == ["pick"] * PROBLEMS)
    print(*chosen())
