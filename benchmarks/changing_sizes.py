"""`explain` on RetinaNet with eight image sizes, against the script's own steady step.

python benchmarks/changing_sizes.py FOLDER [CASE ...]

A case is train or infer, a dash, and cycle, random or endless, where no size comes twice. With
`+picks` after it, `explain --picks` is run too. All jobs load together, and then stand still until
it is their turn, so that nothing else runs while one is timed. The script alone has a turn before
`explain` and one after, since a shared host's speed drifts.
"""

from __future__ import annotations

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

CASES = ("train-cycle", "infer-random")
SIZES = [(480, 640), (512, 672), (544, 736), (608, 800), (640, 864), (704, 928), (768, 1024)]
SIZES += [(800, 1088)]
OWN_SECONDS, TUNING_SECONDS = 3.0, 4
MOST_TRACED_STEPS = 16
READY, EXPLAIN = "ready", ("-m", "convscope", "explain")
LOG_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
SCRIPT = str(Path(__file__).resolve())


def sizes_in(order: str) -> Iterator[tuple[int, int]]:
    draws = random.Random(1)
    if order == "endless":
        sides = range(320, 992, 32)
        grid = [(height, width) for height in sides for width in sides]
        return iter(draws.sample(grid, len(grid)))
    if order == "cycle":
        return itertools.cycle(SIZES)
    return (draws.choice(SIZES) for _ in itertools.count())


def job(case: str, side: str) -> None:
    """Logs each step's size and milliseconds. On its own, it takes two turns and ends."""
    import torch
    from torchvision.models.detection import retinanet_resnet50_fpn

    mode, order = case.split("-")
    device, shrink = ("cuda", 1) if torch.cuda.is_available() else ("cpu", 16)
    model = retinanet_resnet50_fpn(weights=None, weights_backbone=None)
    model.to(device).train(mode == "train")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    target = {"boxes": torch.tensor([[4.0, 4, 24, 24]]), "labels": torch.tensor([1])}
    targets = [{name: tensor.to(device) for name, tensor in target.items()}] * 2

    def step_seconds(size: tuple[int, int]) -> float:
        start, (height, width) = time.perf_counter(), (length // shrink for length in size)
        model.transform.min_size, model.transform.max_size = (min(height, width),), 4096
        images = [torch.rand(3, height, width, device=device) for _ in targets]
        if mode == "train":
            loss = torch.stack([*model(images, targets).values()]).sum()
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            loss.item()
        else:
            with torch.no_grad():
                model(images)[0]["scores"].sum().item()
        return time.perf_counter() - start

    if side == "own":  # start-up is no part of its answer
        for size in SIZES[:1] if order == "endless" else SIZES:
            step_seconds(size)
    log, sizes = os.open(f"{case}.{side}.steps", LOG_FLAGS, 0o644), sizes_in(order)
    for _ in range(2):
        print(READY, flush=True)
        sys.stdin.readline()
        deadline = time.time() + OWN_SECONDS
        for size in sizes:
            os.write(log, b"%dx%d %.2f\n" % (*size, 1e3 * step_seconds(size)))
            if side == "own" and time.time() > deadline:
                break
    os._exit(0)


def start(case: str, side: str, *lead: str) -> subprocess.Popen[str]:
    command = [sys.executable, *lead, SCRIPT, "--job", case, side]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def wait_until_ready(process: subprocess.Popen[str]) -> None:
    assert process.stdout and READY in map(str.strip, process.stdout), "the job failed to start"


def step_ms(case: str, side: str, steps: int | None = None) -> float:
    """The mean over the sizes, without each one's first step unless there is no other."""
    by_size = defaultdict(list)
    for size, ms in map(str.split, Path(f"{case}.{side}.steps").read_text().splitlines()[1:steps]):
        by_size[size].append(float(ms))
    return statistics.fmean(statistics.median(times[1:] or times) for times in by_size.values())


def compare(case: str) -> None:
    saved = json.loads(Path(f"{case}.json").read_text())
    if not saved["step"]:
        return
    ours, own = saved["step"]["wall_us"] / 1e3, step_ms(case, "own")
    # The same process's own clock, which tells an error of ours from a host that wanders.
    same = step_ms(case, "explain", saved["steps"] - MOST_TRACED_STEPS)
    print(
        f"own step {own:.1f} ms, explain {ours:.1f} ms after {saved['steps']} steps, "
        f"ratio {ours / own:.3f}; by the explained script's own clock {same:.1f} ms",
        flush=True,
    )


def try_picks(case: str) -> None:
    picks = f"{case}.picks.json"
    tune = ("tune", f"{case}.json", "--budget", str(TUNING_SECONDS), "-o", picks)
    subprocess.run([sys.executable, "-m", "convscope", *tune], capture_output=True, check=True)
    explained = start(case, "picks", *EXPLAIN, "--picks", picks)
    print(f"== {case} --picks", explained.communicate("\n")[0], sep="\n", flush=True)


def main(folder: str, *names: str) -> None:
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    jobs = {
        case: (start(case, "own"), start(case, "explain", *EXPLAIN, "-o", f"{case}.json"))
        for case in (name.removesuffix("+picks") for name in names or CASES)
    }
    for process in itertools.chain(*jobs.values()):
        wait_until_ready(process)
    for case, (own, explained) in jobs.items():
        print(file=own.stdin, flush=True)
        wait_until_ready(own)
        print(f"== {case}", explained.communicate("\n")[0], sep="\n")
        own.communicate("\n")
        compare(case)
    for name in names:
        if name.endswith("+picks"):
            try_picks(name.removesuffix("+picks"))


if __name__ == "__main__":
    if sys.argv[1] == "--job":
        job(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
