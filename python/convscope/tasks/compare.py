"""Compare: PyTorch's picks, cuDNN's and ours, for the heaviest problems first."""

from __future__ import annotations

import dataclasses
import math
import os
import time

from convscope.bench import client
from convscope.bench.remote import timing_bench
from convscope.progress import progress, say
from convscope.results.comparison import Compared, Comparison, Unfinished
from convscope.results.problem_files import Job, Source, Workload, workload
from convscope.search.comparer import fill_in_choices
from convscope.search.observing import recorded_choice
from convscope.search.search import Search
from convscope.tasks.find import COLD_NOTE
from convscope.values import defaults, files
from convscope.values.device import CPU
from convscope.values.environment import same_engines
from convscope.values.problem import runnable
from convscope.values.table import Interrupted, printable
from convscope.values.units import counted, parse_bytes, positive, show_us

# Saving takes no more than about this share of the time, however large the file grows.
SHARE_FOR_SAVING = 0.05


class _Progress:
    """The results so far, by each job's place in the source, and the file that keeps them."""

    def __init__(
        self, start: Comparison, jobs: list[Job], options: Unfinished, output: files.PathLike | None
    ) -> None:
        self.done: dict[int, Compared] = {}
        self._start, self._jobs, self._options, self._output = start, jobs, options, output
        self._save_after = 0.0
        if output is not None and os.path.isfile(output) and os.path.getsize(output):
            self._resume(Comparison.load(output))

    def _resume(self, earlier: Comparison) -> None:
        """A finished file is measured afresh: people compare again to see what has changed."""
        options = earlier.unfinished and dataclasses.replace(earlier.unfinished, remaining=0)
        if (options, earlier.environment) != (self._options, self._start.environment):
            return
        known = {result.problem: result for result in earlier}
        for place, job in enumerate(self._jobs):
            if result := known.get(job.problem):
                self.done[place] = dataclasses.replace(result, calls=job.calls, layers=job.layers())
        say(f"{self._output} has {len(self.done)} of {len(self._jobs)} problems; going on with it")

    def comparison(self) -> Comparison:
        remaining = len(self._jobs) - len(self.done)
        return dataclasses.replace(
            self._start,
            results=[result for _, result in sorted(self.done.items())],
            unfinished=dataclasses.replace(self._options, remaining=remaining)
            if remaining
            else None,
        )

    def save(self, if_due: bool = False) -> None:
        start = time.monotonic()
        if self._output is None or not self.done or (if_due and start < self._save_after):
            return
        self.comparison().save(self._output)
        self._save_after = start + (time.monotonic() - start) / SHARE_FOR_SAVING


def _in_brief(result: Compared) -> str:
    fastest = result.choices.get("fastest")
    return (
        f"{result.label()} {result.problem}: {show_us(result.time_us('heuristic'))} us with "
        f"benchmark off, {show_us(result.time_us('benchmark'))} on, "
        + (f"{show_us(fastest.time_us)} by {fastest.algorithm}" if fastest else "and nothing ran")
    ).strip()


def compare(
    source: Source | Workload,
    *,
    device: object = None,
    repeat: int = 1,
    cold: bool = False,
    time_limit: float = defaults.COMPARE_SECONDS,
    max_workspace: int | str | None = None,
    hang_timeout: float = defaults.HANG_SECONDS,
    budget: float | None = None,
    output: files.PathLike | None = None,
    follow: bool = False,
) -> Comparison:
    """Compares the ways of choosing an algorithm, for a problem, a list, a file or a recording.

    `repeat` runs PyTorch's autotuner that many times, to show how often it changes its mind.
    `time_limit` is for each problem's candidates. The heaviest problems go first, and none is
    started after `budget` seconds. `output` is saved as results come, and resumed from if it is
    unfinished. `follow` prints a line for each to stderr. After Ctrl-C, the KeyboardInterrupt has
    the part that was done as `finished`.

    All of it runs in a worker process, so the caller's flags and plan cache are untouched.
    """
    deadline = time.monotonic() + (math.inf if budget is None else positive("budget", budget))
    work = workload(source, cpu_rows=client.device_index(device) == CPU)
    options = Unfinished(0, counted("repeat", repeat), bool(cold), parse_bytes(max_workspace))
    positive("time_limit", time_limit)
    positive("hang_timeout", hang_timeout)
    for job in work.jobs:
        runnable(job.problem)
    if output is not None:
        files.check_replaceable(output, "comparison")

    with client.borrow(device) as worker:
        start = Comparison(worker.environment, [*work.notes, *([COLD_NOTE] if cold else [])])
        picks_hold = same_engines(work.observed_on, worker.environment)
        if work.observed_on and not picks_hold and any(job.algorithms() for job in work.jobs):
            start.notes.append(
                f"The recording was made on {work.observed_on}. Its engine numbers mean nothing "
                "here, so its picks are left out."
            )
        so_far = _Progress(start, work.jobs, options, output)
        waiting = [(place, job) for place, job in enumerate(work.jobs) if place not in so_far.done]
        waiting.sort(key=lambda entry: -entry[1].weight_us())
        try:
            for count, (place, job) in enumerate(progress(waiting, "Comparing")):
                if count and time.monotonic() > deadline:
                    break
                result = Compared(job.problem, job.calls, job.layers())
                if picks_hold and (choice := recorded_choice(job)):
                    result.choices["recorded"] = choice
                with timing_bench(worker, job, hang_timeout) as bench:
                    search = Search(bench, options.max_workspace, options.cold)
                    seconds = min(time_limit, max(deadline - time.monotonic(), 1))
                    fill_in_choices(search, result, repeat=repeat, time_limit=seconds)
                result.notes += search.remarks()
                so_far.done[place] = result
                so_far.save(if_due=True)
                if follow and len(work.jobs) > 1:
                    say(printable(_in_brief(result)))
        except KeyboardInterrupt:
            raise Interrupted(so_far.comparison()) from None
        finally:
            so_far.save()
    return so_far.comparison()
