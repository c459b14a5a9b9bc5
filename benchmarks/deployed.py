"""An export of hifigan, in a C++ program and in Python: python benchmarks/deployed.py PART FOLDER

prepare  exports the model and compiles deployed.cpp. Nothing is timed.
tune     records the program, and tunes that.
gain     times both with and without the picks. Give it the GPU alone.
soak     has sixteen threads of each serve that request under those picks. Nothing is timed.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import convscope
import workloads
from common import interleaved, paired_ratio, report
from convscope.native import build, recipe, toolchain

JIT: Any = torch.jit  # the newest torch has no TorchScript, and needs --aoti
THREADS = 16
WARMUP_STEPS = 4  # TorchScript profiles a graph, and then fuses it
Ask = Callable[[str], list[float]]


class Deployment:
    def __init__(self, folder: Path, device: str, *, aoti: bool) -> None:
        self.folder, self.device, self.aoti = folder.absolute(), device, aoti
        self.export = self.folder / ("hifigan.pt2" if aoti else "hifigan.pt")
        self.dtype = torch.float32 if device == "cpu" else torch.float16
        # Batch and frames. The CPU is only for trying the script.
        self.size = (1, 3) if device == "cpu" else (16, 800)
        self.picks = self.folder / "picks.json"

    def input(self) -> torch.Tensor:
        return torch.randn(*self.size, 80).to(self.device, self.dtype)

    def prepare(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        own, source = toolchain.toolchain().torch_folder, Path(__file__).with_suffix(".cpp")
        flags = [f"-I{own}/include", f"-L{own}/lib", f"-Wl,-rpath,{own}/lib,--no-as-needed"]
        flags += ["-pthread", "-ltorch", "-ltorch_cpu", "-ltorch_cuda", "-lc10"]
        flags.append(f"-o{self.folder}/program")
        with subprocess.Popen([*toolchain.compiler(), "-std=c++20", source, *flags]) as compiling:
            with torch.device(self.device):
                model = workloads.hifigan(workloads.class_of("hifigan")).model.to(self.dtype)
            if self.aoti:
                program = torch.export.export(model, (self.input(),))
                torch._inductor.aoti_compile_and_package(program, package_path=str(self.export))
            else:
                traced = JIT.trace(model, self.input(), check_trace=False)
                traced.save(str(self.export))
        assert compiling.returncode == 0

    def step_in_python(self) -> Callable[[], torch.Tensor]:
        load = torch._inductor.aoti_load_package if self.aoti else JIT.load
        model, x = load(str(self.export)), self.input()
        return torch.no_grad()(lambda: model(x))

    @contextlib.contextmanager
    def program(self, *run: object, **variables: str) -> Iterator[Ask]:
        """Under `convscope run`, if that is given options."""
        words = [self.folder / "program", self.export, self.device, *self.size]
        if run:
            words = [sys.executable, "-m", "convscope", "run", "-q", *run, *words]
        with subprocess.Popen(
            list(map(str, words)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | variables,
        ) as process:

            def ask(request: str) -> list[float]:
                assert process.stdout
                print(request, file=process.stdin, flush=True)
                return list(map(float, process.stdout.readline().split()))

            yield ask
        assert process.returncode == 0, process.returncode

    def tune(self) -> None:
        recording = self.folder / "run.json"
        with self.program("-o", recording) as ask:
            ask(f"time {WARMUP_STEPS}")
        convscope.tune(recording, device=self.device, eager_only=True).save(self.picks)

    def gain(self) -> None:
        picks, after = self.picks, self.folder / "after.json"
        with (
            self.program() as stock,
            self.program("--picks", picks, "--strict", "-o", after) as picked,
        ):
            step = self.step_in_python()

            def in_python(block: contextlib.AbstractContextManager[object]) -> float:
                with block:
                    start = time.perf_counter()
                    step(), step(), step().flatten()[0].item()
                    return 1000 * (time.perf_counter() - start) / 3

            sides = {
                "C++": lambda: stock("time 3")[0],
                "C++ with picks": lambda: picked("time 3")[0],
                "Python": lambda: in_python(contextlib.nullcontext()),
                "Python with picks": lambda: in_python(convscope.apply(picks, strict=True)),
            }
            interleaved(sides, rounds=2)
            samples = interleaved(sides, rounds=5)
        for name, times in samples.items():
            report(f"{name}, ms", statistics.median(times))
        gains = [
            paired_ratio(samples, side, f"{side} with picks").value for side in ("C++", "Python")
        ]
        report("Speed-up in C++", gains[0])
        report("Speed-up in Python", gains[1])
        report("The first over the second", gains[0] / gains[1])
        assert {row.chosen for row in convscope.Recording.load(after)} == {"pick"}

    def _memory(self) -> list[float]:
        resident = int(Path("/proc/self/statm").read_text().split()[1])
        return [resident / 256, torch.cuda.memory_reserved() / 2**20]

    def _serve_in_python(self, picks: Path, seconds: float) -> list[float]:
        applied = convscope.apply(picks).start()
        step, over = self.step_in_python(), threading.Event()
        alone = [step().cpu() for _ in range(WARMUP_STEPS)][-1]
        assert alone.isfinite().all() and alone.any()

        def serve() -> tuple[int, int]:
            requests = unlike = 0
            with torch.cuda.stream(None if self.device == "cpu" else torch.cuda.Stream()):  # type: ignore[no-untyped-call]
                while not over.is_set():
                    requests, unlike = requests + 1, unlike + (not torch.equal(step().cpu(), alone))
            return requests, unlike

        memory = []
        with ThreadPoolExecutor(THREADS) as pool:
            workers = [pool.submit(serve) for _ in range(THREADS)]
            for part in (0.2, 0.8):
                time.sleep(part * seconds)
                memory += self._memory()
            over.set()
        assert applied.share == 1
        return [*memory, *map(sum, zip(*(worker.result() for worker in workers), strict=True))]

    def soak(self, seconds: float) -> None:
        picks = self.picks
        variables = {"LD_PRELOAD": str(build.built(recipe.LIBRARY)), "CONVSCOPE_PICKS": str(picks)}
        with self.program(**variables) as ask, ThreadPoolExecutor(1) as beside:
            ask(f"time {WARMUP_STEPS}")
            in_cpp = beside.submit(ask, f"serve {THREADS} {seconds}")
            figures = {"Python": self._serve_in_python(picks, seconds), "C++": in_cpp.result()}
        names = [
            f"{where} MiB {when}" for when in ("early", "at the end") for where in ("host", "GPU")
        ]
        for side, values in figures.items():
            for name, value in zip(
                [*names, "requests", "unlike one thread's"], values, strict=True
            ):
                report(f"{side}, {name}", value)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=("prepare", "tune", "gain", "soak"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--aoti", action="store_true", help="AOTInductor, and not TorchScript")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=60, help="of the soak")
    options = parser.parse_args()
    if options.aoti and options.part == "soak":
        parser.error("the AOTInductor package is for one request at a time")
    deployment = Deployment(options.folder, options.device, aoti=options.aoti)
    if options.part == "soak":
        deployment.soak(options.seconds)
    else:
        getattr(deployment, options.part)()
