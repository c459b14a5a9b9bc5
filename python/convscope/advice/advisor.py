"""From measurements to advice. Pure arithmetic, so it can be tested on made-up timings."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from convscope.advice.what_if import Measured, was_autotuned
from convscope.results.advice import Finding
from convscope.results.problem_files import Job
from convscope.rows.row import Convolution, layer_label
from convscope.rows.startup import arrival_share
from convscope.values.problem import Problem, flops
from convscope.values.units import show_bytes, show_duration
from convscope.values.words import Chosen

# A smaller share of convolution time is within what separate timings can tell apart.
WORTHWHILE = 0.01
# The autotuner's picks change from run to run, so a thin margin may be gone next time.
WORTHWHILE_FOR_BENCHMARK = 0.02
NAMED_LAYERS = 3
TEST_PICKS = "convscope explain --picks picks.json SCRIPT"
TEST_LAYOUT = "convscope explain --channels-last SCRIPT"
TEST_EDIT = "convscope explain SCRIPT, before and after"
TUNE_AND_RUN = "convscope tune RECORDING{} -o picks.json; convscope run --picks picks.json SCRIPT"


def _layers(rows: Iterable[Convolution]) -> str:
    names = list(
        dict.fromkeys(
            layer_label(row) if row.layer is not None else str(row.problem) for row in rows
        )
    )
    more = len(names) - NAMED_LAYERS
    return ", ".join(names[:NAMED_LAYERS]) + (f" and {more} more" if more > 0 else "")


def is_linear(problem: Problem) -> bool:
    plain = problem.groups == 1 and not problem.transposed and not any(problem.padding)
    return plain and problem.weight[2:] == problem.stride and set(problem.dilation) == {1}


@dataclass
class Advisor:
    jobs: list[Job]
    measured: list[Measured]
    steps: int

    def _per_step(self, each: Callable[[Measured], float]) -> float:
        """Scaled up by work, if only some problems were measured."""
        done = sum(m.job.calls * flops(m.job.problem) for m in self.measured)
        scale = sum(job.calls * flops(job.problem) for job in self.jobs) / done
        return scale * sum(m.job.calls * each(m) for m in self.measured) / self.steps

    @property
    def step_us(self) -> float:
        return self._per_step(lambda m: m.current + sum(m.copies.values()))

    def _rows(self) -> list[Convolution]:
        return [row for job in self.jobs for row in job.rows]

    def _offer(
        self, topic: str, saving: float, *, gain: str, no_gain: str, change: str | None, test: str
    ) -> Finding:
        """What touches other operators has no `change`: timing convolutions cannot justify it."""
        if saving > WORTHWHILE * self.step_us:
            return Finding(topic, gain, saving, change, test=test)
        cost = (
            f" It would cost them {show_duration(-saving)} a step."
            if -saving > WORTHWHILE * self.step_us
            else ""
        )
        return Finding(topic, no_gain + cost, saving)

    def benchmark(self) -> Finding:
        saving = self._per_step(lambda m: m.heuristic - m.benchmark)
        each_tuning = sum(m.tuning_us for m in self.measured) / len(self.measured)
        half = (self.steps + 1) // 2
        firsts = [min(row.first_step for row in job.rows) for job in self.jobs]
        late = sum(first > half for first in firsts) if arrival_share(firsts, self.steps) else 0
        arrivals = late / (self.steps - half) if late else 0.0
        upfront, net = each_tuning * (len(self.jobs) - late), saving - arrivals * each_tuning
        figures = {
            "tuning_us": upfront,
            "kernel_saving_us": saving,
            "new_problems_per_step": arrivals,
        }
        worth_it = net > WORTHWHILE_FOR_BENCHMARK * self.step_us
        verb = "saves" if saving >= 0 else "costs"
        effect = f"{verb} the convolutions {show_duration(abs(saving))} a step"
        text = f"it {effect} after {show_duration(upfront)} of tuning"
        if arrivals:
            upkeep = show_duration(arrivals * each_tuning)
            text += f", and {arrivals:.1f} new problems a step cost {upkeep} more"
        if worth_it:
            figures["break_even_steps"] = math.ceil(upfront / net)
            text += f". It breaks even after {figures['break_even_steps']:,} steps"
        figures["worth_it"] = float(worth_it)
        text = f"benchmark=True is {'' if worth_it else 'not '}worth it: {text}."
        if self.steps < 4:
            text += " Record more steps to see whether new shapes keep arriving."
        is_on = any(map(was_autotuned, self._rows()))
        if worth_it and not is_on:
            return Finding(
                "benchmark",
                text,
                net,
                "torch.backends.cudnn.benchmark = True",
                figures,
                test=TEST_EDIT,
            )
        if is_on and -net > WORTHWHILE * self.step_us:
            return Finding(
                "benchmark",
                text,
                -net,
                "torch.backends.cudnn.benchmark = False",
                figures,
                test=TEST_EDIT,
            )
        return Finding("benchmark", text, None, None, figures)

    def stale_flag(self) -> Iterator[Finding]:
        def never_tuned(row: Convolution) -> bool:
            return row.chosen == Chosen.HEURISTIC and row.benchmark_calls > 0 and not row.trials

        if stale := [row for row in self._rows() if never_tuned(row) and row.backend == "cudnn"]:
            text = (
                f"benchmark was turned on after PyTorch had cached a pick for "
                f"{_layers(stale)}, so it changed nothing there. "
                "Set it before the first convolution."
            )
            yield Finding("stale_flag", text)
        if kept := [row for row in self._rows() if row.trials and row.benchmark_calls < row.calls]:
            text = f"benchmark was turned off, but its picks stayed for {_layers(kept)}."
            yield Finding("stale_flag", text)

    def _variant_saving(
        self, name: str, applies: Callable[[Measured], bool] = lambda m: True
    ) -> float:
        return self._per_step(
            lambda m: m.heuristic - m.variants.get(name, m.heuristic) if applies(m) else 0
        )

    def channels_last(self) -> Iterator[Finding]:
        def copies_spared(m: Measured) -> float:
            # Afterwards every weight is channels-last, and nothing is copied back to contiguous.
            moved = "channels_last" in m.variants
            return sum(
                us
                for tensor, us in m.copies.items()
                if moved or (tensor == "weight" and len(m.job.problem.input) > 3)
            )

        if any("channels_last" in m.variants or copies_spared(m) for m in self.measured):
            yield self._offer(
                "channels_last",
                self._variant_saving("channels_last") + self._per_step(copies_spared),
                gain="The convolutions alone are faster in the other layout. Other layers can "
                "lose more than that, so change nothing until the step is timed.",
                no_gain="The convolutions would gain nothing from channels_last.",
                change=None,
                test=TEST_LAYOUT,
            )

    def half_precision(self) -> Iterator[Finding]:
        if any("half_precision" in m.variants for m in self.measured):
            yield self._offer(
                "half_precision",
                self._variant_saving("half_precision"),
                gain="The convolutions alone are faster in bfloat16, as under torch.autocast. "
                "That changes the numerics and adds casts, so time the step with it.",
                no_gain="The convolutions would gain nothing from bfloat16.",
                change=None,
                test=TEST_EDIT,
            )

    def determinism(self) -> Finding:
        if any(job.problem.deterministic for job in self.jobs):
            return self._offer(
                "determinism",
                self._variant_saving("determinism", lambda m: m.job.problem.deterministic),
                gain="Give up determinism, if you can do without it.",
                change="torch.backends.cudnn.deterministic = False; "
                "torch.use_deterministic_algorithms(False)",
                no_gain="Determinism is on, and costs the convolutions nothing measurable.",
                test=TEST_EDIT,
            )
        cost = -self._variant_saving("determinism")
        amount = (
            f"{show_duration(cost)} a step"
            if cost > WORTHWHILE * self.step_us
            else "nothing measurable"
        )
        return Finding(
            "determinism", f"Turning determinism on would cost the convolutions {amount}.", -cost
        )

    def tuning(self) -> Iterator[Finding]:
        yield self._offer(
            "engines",
            self._per_step(lambda m: m.current - m.best_engine),
            gain="Run the fastest cuDNN engine for each problem.",
            no_gain="No cuDNN engine is measurably faster than those that ran.",
            change=TUNE_AND_RUN.format(" --cudnn-only"),
            test=TEST_PICKS,
        )

        def route_gain(m: Measured) -> float:
            return max(m.best_engine - (m.best_route or math.inf), 0)

        routed = sorted(
            filter(route_gain, self.measured), key=lambda m: -m.job.calls * route_gain(m)
        )
        names = ", ".join(dict.fromkeys(m.route.without_inner for m in routed if m.route))
        yield self._offer(
            "routes",
            self._per_step(route_gain),
            gain=f"Beyond the best engines, take other routes ({names}) "
            f"for {_layers(r for m in routed for r in m.job.rows)}.",
            no_gain="No other route is measurably faster than cuDNN's best.",
            change=TUNE_AND_RUN.format(""),
            test=TEST_PICKS,
        )
        linear = [m for m in routed if m.route == "route:matmul" and is_linear(m.job.problem)]
        saving = self._per_step(lambda m: m.current - (m.best_route or 0) if m in linear else 0)
        if saving > WORTHWHILE * self.step_us:
            weight = linear[0].job.problem.weight
            yield Finding(
                "linear",
                f"{_layers(r for m in linear for r in m.job.rows)}: this layer is a Linear "
                "over patches that do not overlap. Writing it as one is the permanent fix.",
                saving,
                f"nn.Linear({math.prod(weight[1:])}, {weight[0]}) on the flattened patches",
                test=TEST_EDIT,
            )

    def inventory(self) -> Iterator[Finding]:
        rows = self._rows()
        if missed := [row for row in rows if not row.backend.startswith(("cudnn", "route"))]:
            backends = ", ".join(dict.fromkeys(row.backend for row in missed))
            yield Finding("misses_cudnn", f"These run on {backends}, not cuDNN: {_layers(missed)}.")
        hungry = sorted(
            (row for row in rows if row.workspace), key=lambda row: -(row.workspace or 0)
        )
        if hungry:
            listed = ", ".join(
                f"{layer_label(r)} {r.problem.pass_} ({show_bytes(r.workspace)})"
                for r in hungry[:NAMED_LAYERS]
            )
            yield Finding("workspace", f"Most workspace: {listed}. `run --max-workspace` caps it.")

    def findings(self) -> list[Finding]:
        found = [
            self.benchmark(),
            *self.stale_flag(),
            *self.channels_last(),
            *self.half_precision(),
        ]
        found += [self.determinism(), *self.tuning(), *self.inventory()]
        return sorted(found, key=lambda f: (not f.change, -(f.saving_us or 0) if f.test else 0))
