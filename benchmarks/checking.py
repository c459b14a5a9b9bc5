"""What record(check=True) costs, and its false alarms: python benchmarks/checking.py [NAME...]

The networks get ready side by side, and then each has the GPU alone for 21 steps. With
--false-alarms it checks them with tuned picks instead, and three more under loss scaling.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch.amp.grad_scaler import GradScaler

import convscope
import workloads
from common import STEPS_PAST_FINGERPRINTS, Work, interleaved, seconds
from convscope.blocks.recorder import Recorder
from forked import Figures, Forked, show
from zoo import Job

# Every row is sampled once in 50 calls, and rows take turns, so any run of steps pays its share.
ROUNDS, STEPS = 2, 3
# No more networks than this fit in a GPU's memory at once.
warming_up = multiprocessing.get_context("fork").Semaphore(2)


def verdicts(label: str, step: Work, steps: int = 2) -> convscope.Recording:
    with convscope.record(check=True) as recording:
        seconds(step, steps)
    counts = Counter(row.check.verdict if row.check else row.unchecked for row in recording)
    errors = [row.check.error or 0 for row in recording if row.check]
    picked = sum(row.chosen == "pick" for row in recording)
    print(f"{label}: {dict(counts)}, largest error {max(errors, default=0):.3g}, {picked} picked")
    print(*recording.summary()[2:], sep="\n", flush=True)
    return recording


def checked(recorder: Recorder, step: Work, steps: int) -> float:
    """A recorder that is opened again goes on, so that its rows are new only once."""
    recorder.native.open()
    elapsed = seconds(step, steps)
    recorder.native.close()
    return elapsed


def cost(name: str, _: Path) -> Iterator[Figures]:
    step = workloads.build(name).step
    early, late = Recorder(check=True), Recorder(check=True)
    one = torch.ones(1, 1, 1, device="cuda")
    checked(late, lambda: torch.conv1d(one, one), STEPS_PAST_FINGERPRINTS)  # which compiles, too
    with warming_up:
        seconds(step)
        torch.cuda.empty_cache()
    yield {}

    seconds(step)
    checked(late, step, 1)
    first = checked(early, step, 1)
    samples = interleaved(
        {
            "plain": partial(seconds, step, STEPS),
            "with fingerprints": partial(checked, early, step, STEPS),
            "afterwards": partial(checked, late, step, STEPS),
        },
        ROUNDS,
    )
    rows, plain = early.recording(), samples.pop("plain")
    itself = convscope.diff(rows, rows).agreement
    assert itself and itself.uncompared == (0, 0), "some calls got no fingerprints"
    assert not any(row.fingerprints for row in late.recording().convolutions[1:])
    yield {
        "plain step, ms": 1000 * min(plain),
        "first checked step / plain": first / min(plain),
        **{f"{side} / plain": sum(times) / sum(plain) for side, times in samples.items()},
        "rows": len(rows),
        "rows that are ok": sum(bool(row.check and row.check.verdict == "ok") for row in rows),
        "largest error, thousandths": 1000 * max(r.check.error or 0 for r in rows if r.check),
    }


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


def false_alarms(names: list[str]) -> None:
    for name in names or workloads.NETWORKS:
        step = workloads.build(name).step
        recording = verdicts(f"{name}, stock", step)
        torch.cuda.empty_cache()
        with convscope.apply(convscope.tune(recording)):
            verdicts(f"{name}, with picks", step)
    for name in () if names else ("resnet50", "mobilenet_v2", "unet3d"):
        loss_scaling(name)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--false-alarms", action="store_true")
    options = parser.parse_args()
    if options.false_alarms:
        return false_alarms(options.names)
    with tempfile.TemporaryDirectory() as folder:
        names = options.names or workloads.NETWORKS
        jobs = {name: Forked(cost, name, Path(folder), Path(folder)) for name in names}
        for name in [name for name, job in jobs.items() if job.gets_ready()]:
            show(name, jobs[name].figures())


if __name__ == "__main__":
    main()
