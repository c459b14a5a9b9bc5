"""A program written against the first release, commit 4accec6. It must keep working, unchanged.

It runs in an empty folder, with no GPU, and prints the keys of every command's JSON.
"""

import contextlib
import dataclasses
import io
import json
import pathlib
import subprocess
import sys

import torch

import convscope
from convscope import Error, InputError, Picks, Problem, Recording
from convscope.cli.main import main

model, x = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 1)), torch.ones(2, 2, 4, 4)
problem = Problem((2, 2, 4, 4), (4, 2, 1, 1), 1, 0, 1, 1, False, 0, torch.float32, pass_="forward")
assert Problem.from_dict(problem.to_dict()) == dataclasses.replace(problem, name="a") == problem
assert problem.replace(stride=2).output == (2, 4, 2, 2) and issubclass(InputError, Error)

with (
    convscope.record(model, follow=False, steps=5, seconds=600, nvtx=False) as recording,
    convscope.ban(
        "fft", max_workspace="1GiB", model=model, layers="0", passes="all", fallback=True
    ),
    convscope.force("route:matmul", model=model, layers=["0"], problems=[problem], check=False),
):
    model(x).sum().backward()
row = recording[0]
assert (row.layer, row.problem, row.algorithm, row.calls) == ("0", problem, "route:matmul", 1)
assert f"{row.chosen} {recording.basis} {[row.chosen]}" == "forced observed ['forced']"
assert json.dumps([row.chosen, row.algorithm]) == '["forced", "route:matmul"]'
assert recording.problems()[problem] == 1 and recording.to_csv().startswith("layer,")
recording.save("run.json")
assert Recording.load("run.json") == recording

limits = {
    "device": "cpu",
    "cold": False,
    "time_limit": 60,
    "max_workspace": None,
    "hang_timeout": 60,
}
found = convscope.find(problem, algorithms=["native"], **limits)
assert (found.best.id, found[0].status, found.basis) == ("native", "ok", "measured")
assert convscope.candidates(problem, gpu="h200", engines=True, device=None).predicted[:3] == "eng"
(compared,) = comparison = convscope.compare(problem, repeat=1, **limits)
assert compared.time_us("fastest") > 0 and compared.choices["heuristic"].algorithm == "native"
comparison.save("comparison.json")
picks = convscope.tune(
    recording,
    inputs=None,
    output="picks.json",
    budget=600,
    effort="normal",
    max_workspace=None,
    routes=True,
    allow_nan_spread=False,
    cuda_graphs=False,
    device="cpu",
    distributed=False,
)
assert {pick.source for pick in Picks.load("picks.json")} == {
    "tune effort=normal"
} and not picks.notes
with convscope.apply(picks, model=model, strict=False) as applied:
    model(x[:1])
assert applied.unseen == [problem.replace(input=(1, 2, 4, 4))]


def keys(value, place):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, place)}
    if not isinstance(value, dict) or place.endswith(("ranks", "benchmark_picks", "figures")):
        return set()
    return {
        key for name in value for key in {f"{place}.{name}", *keys(value[name], f"{place}.{name}")}
    }


FLAGS = """--input 2,2,4,4 --weight 4,2,1,1 --stride 1 --padding 0 --dilation 1 --groups 1
    --dtype fp32 --output-padding 0 --layout contiguous --alignment 32 --deterministic
    --no-tf32 --pass forward"""
TIMING = "--device cpu --cold --time-limit 60 --max-workspace 1GiB --hang-timeout 60"
pathlib.Path("job.py").write_text("import torch; torch.nn.Conv2d(2, 4, 1)(torch.ones(2, 2, 4, 4))")
RUN = """run -o job.json -q --steps 3 --seconds 600 --nvtx --follow --force native
    --ban fft --fallback --max-workspace 1GiB --passes forward --picks picks.json job.py"""
subprocess.run([sys.executable, "-m", "convscope", *RUN.split()], check=True)
pathlib.Path("net.py").write_text("import torch; make = lambda: torch.nn.Conv2d(2, 4, 3)")
seen = set()
for command in (
    f"list {FLAGS} --gpu h200 --engines",
    f"find {FLAGS} {TIMING} --algorithm native",
    f"compare --problems run.json {TIMING} --repeat 1 -o again.json",
    f"sweep {FLAGS} --vary batch=1,2 --benchmark --device cpu -o sweep.json --plot sweep.html",
    "tune run.json -o more.json --budget 600 --effort high --cudnn-only --cuda-graphs --device cpu",
    "advise run.json --budget 600 --device cpu",
    "model net:make --input 2,2,4,4 --inference --steps 1 --gpu h200 -o model.json",
    "report job.json",
    "diff run.json job.json",
):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main([*command.split(), "--json"])
        except SystemExit as end:
            assert end.code == 0, command
    seen |= keys(json.loads(output.getvalue()), command.split()[0])
print(*sorted(seen), sep="\n")
