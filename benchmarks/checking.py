"""False alarms of record(check=True), and its cost: python benchmarks/checking.py [NAME...]"""

from __future__ import annotations

import sys
from collections import Counter

import torch
from torch.amp.grad_scaler import GradScaler

import convscope
import workloads
from common import Work, interleaved, report, seconds
from convscope.blocks.recorder import Recorder
from zoo import Job

# Every row is sampled once in 50 calls, and rows take turns, so any run of steps pays its share.
ROUNDS, STEPS = 3, 4


def verdicts(label: str, step: Work, steps: int = 2) -> convscope.Recording:
    with convscope.record(check=True) as recording:
        seconds(step, steps)
    counts = Counter(row.check.verdict if row.check else row.unchecked for row in recording)
    errors = [row.check.error or 0 for row in recording if row.check]
    picked = sum(row.chosen == "pick" for row in recording)
    print(f"{label}: {dict(counts)}, largest error {max(errors, default=0):.3g}, {picked} picked")
    print(*recording.summary()[2:], sep="\n", flush=True)
    return recording


def cost(name: str, step: Work) -> None:
    whole = Recorder(check=True)  # one recording, so that rows are new only once
    recorder = whole.native

    def checked() -> float:
        recorder.open()
        elapsed = seconds(step, STEPS)
        recorder.close()
        return elapsed

    recorder.open()
    first = seconds(step)
    recorder.close()
    samples = interleaved({"plain": lambda: seconds(step, STEPS), "checked": checked}, ROUNDS)
    assert all(row.check for row in whole.recording()), "some rows were not checked"
    report(f"{name}: plain step, ms", 1000 * min(samples["plain"]))
    report(f"{name}: first checked step / plain", first / min(samples["plain"]))
    report(f"{name}: checked / plain", sum(samples["checked"]) / sum(samples["plain"]))


def loss_scaling(name: str, steps: int = 16) -> None:
    """The scale starts far too high, so the first steps overflow."""
    job, scaler = Job(name, batch=32), GradScaler("cuda", 2.0**26)

    def step() -> None:
        job.optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = job.model(job.batch).float().square().mean()
        torch.autograd.backward(scaler.scale(loss))
        scaler.step(job.optimizer)
        scaler.update()

    verdicts(f"{name}, float16 with a GradScaler", step, steps)


def main() -> None:
    for name in sys.argv[1:] or workloads.NETWORKS:
        step = workloads.build(name).step
        recording = verdicts(f"{name}, stock", step)
        cost(name, step)
        torch.cuda.empty_cache()
        with convscope.apply(convscope.tune(recording)):
            verdicts(f"{name}, with picks", step)
    for name in () if sys.argv[1:] else ("resnet50", "mobilenet_v2", "unet3d"):
        loss_scaling(name)


if __name__ == "__main__":
    main()
