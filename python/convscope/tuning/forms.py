"""The forms in which compiled code will ask for an eager job's convolutions.

These rules are Inductor's (`convolution` in kernel/conv.py, `decide_layout_opt` in graph.py):

- On a GPU it takes the bias out, and its gradient too. On the CPU it leaves them in.
- It may convert every 2-D convolution of a graph to channels-last. It does not with dynamic shapes.
  Nor, on a GPU, in a training graph that has a grouped or a narrowing layer, or only small ones.
- Otherwise a tensor keeps the strides that it has in eager mode.

Nobody knows yet where the graphs will break, so a layout is left out only if none could have it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from convscope.results.problem_files import Job
from convscope.values.problem import FULL_ALIGNMENT, LAYOUTS, Problem, canonical
from convscope.values.words import FUSED

SMALL_CHANNELS = 64


def _keeps_training_contiguous(problem: Problem) -> bool:
    outputs, inputs, height = problem.weight[:3]
    return (problem.groups > 1 and inputs > 1) or (2 * outputs <= inputs and height > 1)


def _fits_both_layouts(problem: Problem) -> bool:
    """Then PyTorch goes by the strides of axes of size 1, which a compiler is free to change."""
    return len(problem.input) > 3 and math.prod(problem.input[2:]) == 1


class CompiledForms:
    def __init__(self, jobs: Iterable[Job], *, on_cpu: bool) -> None:
        self._on_cpu, self._given = on_cpu, list(jobs)
        # A list of problems says just what is wanted, and compiled rows are in their form already.
        eager = (
            (job, [row for row in job.rows if not row.compiled and row.backend != FUSED])
            for job in self._given
        )
        self._eager = [
            Job(j.problem, sum(r.calls for r in rows), rows) for j, rows in eager if rows
        ]
        widths = (max(job.problem.weight[:2]) for job in self._given)
        self._all_small = max(widths, default=0) <= SMALL_CHANNELS

    def kept(self, problem: Problem) -> Problem:
        """In a graph that keeps eager's layouts."""
        return canonical(problem if self._on_cpu else problem.replace(bias=False))

    def converted(self, problem: Problem) -> Problem:
        """In one that goes channels-last wherever it may."""
        never = problem.pass_ != "forward" and not self._on_cpu
        never &= self._all_small or _keeps_training_contiguous(problem)
        if never or len(problem.input) != 4 or problem.layout == "channels_last":
            return self.kept(problem)
        return self.kept(problem).replace(layout="channels_last", alignment=FULL_ALIGNMENT)

    def _of(self, problem: Problem) -> Iterator[Problem]:
        yield from (self.kept(problem), self.converted(problem))
        if _fits_both_layouts(problem):
            yield from (self.kept(problem).replace(layout=layout) for layout in LAYOUTS)

    def step(self, form_of: Callable[[Problem], Problem]) -> list[Job]:
        """The eager calls, as `kept` or `converted` has them."""
        return [Job(form_of(job.problem), job.calls, job.rows) for job in self._eager]

    def jobs(self) -> list[Job]:
        """One for each form that is not among the given problems."""
        given, forms = {canonical(job.problem) for job in self._given}, dict[Problem, Job]()
        for job in self._eager:
            for problem in dict.fromkeys(p for p in self._of(job.problem) if p not in given):
                form = forms.setdefault(problem, Job(problem, 0, eager=Job(job.problem)))
                form.calls += job.calls
                form.rows += job.rows
                if problem.layout == job.problem.layout:  # whose search says the most about it
                    form.eager = Job(job.problem)
        return list(forms.values())
