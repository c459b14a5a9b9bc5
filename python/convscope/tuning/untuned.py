"""What a running job still lacks picks for, and which of that is worth tuning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from convscope.picks.file import Pick, is_finished
from convscope.picks.nearby import Lenders, scaled_us
from convscope.results.problem_files import Job
from convscope.values.families import FEW_SIZES, by_family, spanning
from convscope.values.problem import canonical

# Tuning starts when the untuned problems take more than the first share of the convolutions' time,
# and goes on until they take less than the second. The gap keeps the next run from starting again
# over a problem that lay on the border.
SHARE_TO_START, SHARE_TO_LEAVE = 0.02, 0.01


@dataclass(frozen=True)
class Need:
    """One size that keeps coming back, or the sizes of one family that come and go."""

    jobs: list[Job]
    sizes_vary: bool = False

    def to_time(self) -> list[Job]:
        by_size = {job.problem.input: job for job in self.jobs}
        return [by_size[size] for size in spanning(list(by_size))]

    def typical(self) -> Job:
        return sorted(self.jobs, key=lambda job: math.prod(job.problem.input))[len(self.jobs) // 2]


def combined(earlier: Sequence[Job], later: Sequence[Job]) -> list[Job]:
    jobs = {job.problem: job for job in earlier}
    for job in later:
        other = jobs.get(job.problem, Job(job.problem, 0))
        jobs[job.problem] = Job(job.problem, job.calls + other.calls, job.rows + other.rows)
    return list(jobs.values())


def needs_of(earlier: Sequence[Job], later: Sequence[Job], known: Sequence[Pick]) -> list[Need]:
    """From two looks at the job. A size that both saw gets its own pick, unless there are many."""
    finished = list(filter(is_finished, known))
    tuned, lenders = {canonical(pick.problem) for pick in finished}, Lenders(finished)
    twice = {job.problem for job in earlier} & {job.problem for job in later}
    needs = []
    for family in by_family(combined(earlier, later), lambda job: job.problem).values():
        steady = twice if len(family) <= FEW_SIZES else set()
        needs += [Need([j]) for j in family if j.problem in steady and j.problem not in tuned]
        if far := [j for j in family if j.problem not in steady and not lenders.nearest(j.problem)]:
            needs.append(Need(far, sizes_vary=True))
    return needs


class Scales:
    """Estimates a job's time from whatever was timed at or near its size."""

    def __init__(self, known: Sequence[Pick]) -> None:
        self._timed = Lenders(known)

    def can_weigh(self, job: Job) -> bool:
        return self._timed.nearest(job.problem) is not None

    def _time_us(self, job: Job, like: Job) -> float:
        found = self._timed.nearest(job.problem) or self._timed.nearest(like.problem)
        if found is None or found.pick.time_us is None:
            return job.weight_us()
        return job.calls * scaled_us(found.pick.time_us, found.pick.problem, job.problem)

    def heavy(self, needs: Sequence[Need], jobs: Sequence[Job]) -> list[Need]:
        """Those worth tuning, the heaviest first. `jobs` are all that the needs are part of."""
        times = {job.problem: self._time_us(job, job) for job in jobs}
        for need in needs:
            like = need.typical()
            times |= {job.problem: self._time_us(job, like) for job in need.jobs}
        weights = [(sum(times[job.problem] for job in need.jobs), need) for need in needs]
        total, untuned = sum(times.values()), sum(weight for weight, _ in weights)
        if untuned <= SHARE_TO_START * total:
            return []
        chosen = []
        for weight, need in sorted(weights, key=lambda pair: -pair[0]):
            if untuned > SHARE_TO_LEAVE * total:
                chosen.append(need)
                untuned -= weight
        return chosen
