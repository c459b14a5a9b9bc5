"""Opening 5,000-row HTML pages. Needs chromium, but no GPU or torch: python benchmarks/page.py

Opening is from the start of navigation until the first frame with the table and the plot has been
drawn, in a fresh headless Chromium. The whole process, with the browser's own start, a screenshot
and its exit, is given beside it. The values on the pages are made up.
"""

from __future__ import annotations

import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from convscope.results.candidates import Candidate
from convscope.results.comparison import Choice, Compared, Comparison
from convscope.results.recording import Recording
from convscope.rows.kernels import Kernel
from convscope.rows.row import Convolution, Trial
from convscope.values.environment import Environment
from convscope.values.ids import AlgorithmId
from convscope.values.problem import PASSES, Problem
from convscope.values.words import Chosen, KernelKind, Status

ROWS = 5000
CANDIDATES = 40
REPEATS = 5
ENVIRONMENT = Environment("NVIDIA H200", 91900, "2.11.0")
# A task queued from an animation frame runs once that frame has been laid out and painted.
STOPWATCH = """<script>requestAnimationFrame(() => setTimeout(() => console.log(
  `drew ${document.querySelectorAll("#rows tr").length} rows at ${performance.now()} ms`)));
</script>"""


def made_up(rows: int) -> tuple[Recording, Comparison]:
    rng = random.Random(0)
    recording, comparison = Recording(ENVIRONMENT), Comparison(ENVIRONMENT)
    for index in range(rows):
        stage = index // 9 % 4
        layer = f"layer{stage + 1}.{index // 36}.conv{index // 3 % 3 + 1}"
        channels, size, kernel = 64 << stage, 56 >> stage, (1, 3, 1)[index // 3 % 3]
        problem = Problem(
            (64, channels, size, size),
            (channels, channels, kernel, kernel),
            padding=kernel // 2,
            dtype="bfloat16",
            pass_=PASSES[index % 3],
        )
        candidates = [
            Candidate(
                AlgorithmId(
                    f"eng{engine}_k2={rng.randrange(12)}_k13=1_k18=0_k25=1_k27={rng.randrange(9)}_k28=1"
                ),
                workspace=rng.choice([0, int(2 ** rng.uniform(10, 29))]),
                status=Status.OK,
                time_us=20 * kernel * (1 + rng.expovariate(0.4)),
            )
            for engine in rng.sample(range(80), CANDIDATES)
        ]
        candidates.sort(key=lambda candidate: candidate.time_us or 0)
        places = {"heuristic": 4, "benchmark": 1, "best_cudnn": 0, "fastest": 0}
        choices = {k: Choice(candidates[i].id, candidates[i].time_us) for k, i in places.items()}
        comparison.results.append(Compared(problem, 100, [layer], choices, candidates=candidates))
        kernels = (
            Kernel("nchwToNhwcKernel", KernelKind.LAYOUT, 2, rng.uniform(5, 20)),
            Kernel("implicit_convolve_sgemm", KernelKind.CONVOLUTION, 1, 60.0 * kernel),
        )
        recording.convolutions.append(
            Convolution(
                layer,
                problem,
                "cudnn",
                AlgorithmId(candidates[0].id),
                100,
                Chosen.AUTOTUNED,
                workspace=candidates[0].workspace,
                trials=tuple(Trial(c.id, c.workspace, c.time_us) for c in candidates),
                device_us=sum(kernel.time_us for kernel in kernels),
                kernels=kernels,
            )
        )
    return recording, comparison


def timed(*command: str | Path) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return time.perf_counter() - start, done.stderr


def open_seconds(chromium: str, page: Path, has_rows: bool = True) -> tuple[float, float]:
    """The medians for opening the page, and for the whole process."""
    with page.open("a") as file:
        file.write(STOPWATCH)
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-logging=stderr",
        "--window-size=1440,900",
        f"--user-data-dir={page.with_name('profile')}",
        f"--screenshot={page.with_suffix('.png')}",
    ]
    openings, wholes = [], []
    for _ in range(REPEATS):
        whole, log = timed(chromium, *flags, page.as_uri())
        drawn = re.search(r"drew (\d+) rows at ([\d.]+) ms", log)
        if not drawn or bool(int(drawn[1])) != has_rows:
            sys.exit(f"The page was not drawn:\n{log}")
        openings.append(float(drawn[2]) / 1000)
        wholes.append(whole)
    return statistics.median(openings), statistics.median(wholes)


def show(name: str, value: float) -> None:
    print(f"{name:<64}{value:>10.3f}", flush=True)


def main() -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        sys.exit("This benchmark needs chromium on PATH.")
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "page.html")
        page.write_text("<!doctype html>")
        show("empty page: whole process, s", open_seconds(chromium, page, has_rows=False)[1])
        recording, comparison = made_up(ROWS)
        for name, save in (("recording", recording.save), ("comparison", comparison.save)):
            save(saved := Path(folder, f"{name}.json"))
            writing, _ = timed(sys.executable, "-m", "convscope", "report", saved, "-o", page)
            show(f"{name}: convscope report -o, s", writing)
            show(f"{name}: page, MB", page.stat().st_size / 1e6)
            opening, whole = open_seconds(chromium, page)
            label = f"{name}: opening {ROWS:,} rows of {CANDIDATES} candidates, s"
            show(label, opening)
            show(f"{name}: whole process, s", whole)


if __name__ == "__main__":
    main()
