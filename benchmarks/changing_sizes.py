"""`explain` on RetinaNet with eight image sizes, against the script's own steady step.

python benchmarks/changing_sizes.py FOLDER [CASE ...]

A case is train or infer, a dash, and cycle, random or endless, where no size comes twice. With
`+picks` after it, `explain --picks` is run too. All jobs start together and take the GPU in turn.
"""

from __future__ import annotations

import fcntl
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CASES = ("train-cycle+picks", "infer-random")
SIZES = [(480, 640), (512, 672), (544, 736), (608, 800), (640, 864), (704, 928), (768, 1024)]
SIZES += [(800, 1088)]
OWN_STEPS, TUNING_SECONDS = 48, 4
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


def job(case: str, steps: int, log: str) -> None:
    """Logs each step's size and milliseconds."""
    import torch
    from torchvision.models.detection import retinanet_resnet50_fpn

    mode, order = case.split("-")
    device, shrink = ("cuda", 1) if torch.cuda.is_available() else ("cpu", 16)
    model = retinanet_resnet50_fpn(weights=None, weights_backbone=None)
    model.to(device).train(mode == "train")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    target = {"boxes": torch.tensor([[4.0, 4, 24, 24]]), "labels": torch.tensor([1])}
    targets = [{name: tensor.to(device) for name, tensor in target.items()}] * 2
    lock = os.open("gpu.lock", os.O_CREAT)  # held until the process ends
    fcntl.flock(lock, fcntl.LOCK_EX)
    Path(log).write_text("")
    for size in itertools.islice(sizes_in(order), steps):
        start, (height, width) = time.perf_counter(), (side // shrink for side in size)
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
        ms = 1e3 * (time.perf_counter() - start)
        with open(log, "a") as file:
            print(f"{height}x{width} {ms:.2f}", file=file)
    os._exit(0)


def python(*arguments: str) -> str:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    return done.stdout + (done.stderr[-1500:] if done.returncode else "")


def explain(case: str, *options: str) -> str:
    log = f"{case}.{'picks' if '--picks' in options else 'explain'}.steps"
    return python("-m", "convscope", "explain", *options, SCRIPT, "--job", case, "100000", log)


def own_step_ms(case: str) -> float:
    """The mean over the sizes, without each one's first step unless there is no other."""
    log = f"{case}.own.steps"
    print(end=python(SCRIPT, "--job", case, str(OWN_STEPS // (2 if "endless" in case else 1)), log))
    by_size = defaultdict(list)
    for size, ms in map(str.split, Path(log).read_text().splitlines()[1:]):
        by_size[size].append(float(ms))
    return statistics.fmean(statistics.median(times[1:] or times) for times in by_size.values())


def measure(name: str) -> None:
    case, _, with_picks = name.partition("+")
    with ThreadPoolExecutor() as pool:
        own = pool.submit(own_step_ms, case)
        lines = [explain(case, "-o", f"{case}.json")]
        saved = json.loads(Path(f"{case}.json").read_text())
        if step := saved["step"]:
            ours = step["wall_us"] / 1e3
            lines.append(
                f"own step {own.result():.1f} ms, explain {ours:.1f} ms after {saved['steps']} "
                f"steps, ratio {ours / own.result():.3f}"
            )
    print(f"== {case}", *lines, sep="\n", flush=True)
    if with_picks:
        picks = f"{case}.picks.json"
        with open("gpu.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            tune = ("tune", f"{case}.json", "--budget", str(TUNING_SECONDS), "-o", picks)
            python("-m", "convscope", *tune)
        print(f"== {case} --picks", explain(case, "--picks", picks), sep="\n", flush=True)


def main(folder: str, *cases: str) -> None:
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    with ThreadPoolExecutor(len(cases or CASES)) as pool:
        list(pool.map(measure, cases or CASES))


if __name__ == "__main__":
    if sys.argv[1] == "--job":
        job(sys.argv[2], int(sys.argv[3]), sys.argv[4])
    main(*sys.argv[1:])
