"""The findings that take more than a sum of savings. Pure arithmetic on measurements and rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from convscope.results.advice import Finding
from convscope.results.analysis.measurements import Measurements, was_autotuned
from convscope.rows.row import Convolution, layer_label
from convscope.rows.startup import arrival_share
from convscope.values.units import show_bytes, show_duration
from convscope.values.words import Chosen

# The autotuner's picks change from run to run, so a thin margin may be gone next time.
WORTHWHILE_FOR_BENCHMARK = 0.02
NAMED_LAYERS = 3
TEST_EDIT = "convscope explain SCRIPT, before and after"


def layers_of(rows: Iterable[Convolution]) -> str:
    names = [*{str(r.problem) if r.layer is None else layer_label(r): None for r in rows}]
    more = len(names) - NAMED_LAYERS
    return ", ".join(names[:NAMED_LAYERS]) + (f" and {more} more" if more > 0 else "")


def benchmark(sample: Measurements) -> Iterator[Finding]:
    """The autotuner's saving against its cost, which recurs if new problems keep arriving."""
    saving, steps = sample.per_step(lambda m: m.heuristic - m.benchmark), sample.steps
    each_tuning = sum(m.tuning_us for m in sample.measured) / len(sample.measured)
    half = (steps + 1) // 2
    firsts = [min(row.first_step for row in job.rows) for job in sample.jobs]
    late = sum(first > half for first in firsts) if arrival_share(firsts, steps) else 0
    arrivals = late / (steps - half) if late else 0.0
    upfront, net = each_tuning * (len(sample.jobs) - late), saving - arrivals * each_tuning
    worth_it = net > WORTHWHILE_FOR_BENCHMARK * sample.step_us
    figures = {"tuning_us": upfront, "kernel_saving_us": saving, "new_problems_per_step": arrivals}
    text = (
        f"benchmark=True is {'' if worth_it else 'not '}worth it: it "
        f"{'saves' if saving >= 0 else 'costs'} the convolutions {show_duration(abs(saving))} "
        f"a step after {show_duration(upfront)} of tuning"
    )
    if arrivals:
        upkeep = show_duration(arrivals * each_tuning)
        text += f", and {arrivals:.1f} new problems a step cost {upkeep} more"
    if worth_it:
        figures["break_even_steps"] = math.ceil(upfront / net)
        text += f". It breaks even after {figures['break_even_steps']:,} steps"
    figures["worth_it"] = float(worth_it)
    text += ". Record more steps to see whether new shapes keep arriving." if steps < 4 else "."
    is_on = any(map(was_autotuned, sample.rows))
    if sample.matters(-net) if is_on else worth_it:
        edit = f"torch.backends.cudnn.benchmark = {not is_on}"
        yield Finding("benchmark", text, abs(net), edit, figures, TEST_EDIT)
    else:
        yield Finding("benchmark", text, figures=figures)


def price_of_determinism(sample: Measurements) -> Iterator[Finding]:
    if not any(job.problem.deterministic for job in sample.jobs):
        cost = -sample.per_step(lambda m: m.variant_saving("deterministic"))
        amount = f"{show_duration(cost)} a step" if sample.matters(cost) else "nothing measurable"
        text = f"Turning determinism on would cost the convolutions {amount}."
        yield Finding("determinism", text, -cost)


def remarks(rows: list[Convolution]) -> Iterator[Finding]:
    """What the recording shows by itself."""
    untuned = [row for row in rows if row.chosen == Chosen.HEURISTIC and not row.trials]
    if stale := [row for row in untuned if row.benchmark_calls and row.backend == "cudnn"]:
        text = (
            f"benchmark was turned on after PyTorch had cached a pick for {layers_of(stale)}, "
            "so it changed nothing there. Set it before the first convolution."
        )
        yield Finding("stale_flag", text)
    if kept := [row for row in rows if row.trials and row.benchmark_calls < row.calls]:
        text = f"benchmark was turned off, but its picks stayed for {layers_of(kept)}."
        yield Finding("stale_flag", text)
    if missed := [row for row in rows if not row.backend.startswith(("cudnn", "route"))]:
        backends = ", ".join(dict.fromkeys(row.backend for row in missed))
        yield Finding("misses_cudnn", f"These run on {backends}, not cuDNN: {layers_of(missed)}.")
    if hungry := sorted((r for r in rows if r.workspace), key=lambda r: -(r.workspace or 0)):
        listed = ", ".join(
            f"{layer_label(r)} {r.problem.pass_} ({show_bytes(r.workspace)})"
            for r in hungry[:NAMED_LAYERS]
        )
        yield Finding("workspace", f"Most workspace: {listed}. `run --max-workspace` caps it.")
