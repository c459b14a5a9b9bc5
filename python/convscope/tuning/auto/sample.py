"""A sample recording of a few of a job's steps, to learn what it runs now."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass

import torch

from convscope.blocks.recorder import Recorder
from convscope.results.problem_files import Job, workload
from convscope.results.recording import Recording
from convscope.rows.row import Convolution
from convscope.tuning.auto.pauses import Pauses
from convscope.values.problem import Problem, is_depthwise
from convscope.values.words import Chosen

STEPS = 10
MOST_ROWS = 20_000  # for a job whose steps cannot be told apart
POLL_SECONDS = 0.1
FIRST_PATIENCE_SECONDS = 3.0  # for a step to end; it doubles, since steps may just be long


@dataclass(frozen=True)
class Sample:
    """Of the device that does the most: its `name`, and how torch spells it."""

    device: str
    name: str
    jobs: list[Job]
    steps: int
    replays: bool = False  # some of its calls came from CUDA graphs


def combined(earlier: list[Job], later: list[Job]) -> tuple[list[Job], set[Problem]]:
    """The jobs of two samples, and the passing problems, which only one of them saw."""
    jobs = {job.problem: job for job in earlier}
    passing = jobs.keys() ^ {job.problem for job in later}
    for job in later:
        other = jobs.get(job.problem, Job(job.problem, 0))
        jobs[job.problem] = Job(job.problem, job.calls + other.calls, job.rows + other.rows)
    return list(jobs.values()), passing


def _is_ours_to_choose(row: Convolution) -> bool:
    """What wins with cuDNN switched off must not reach the other jobs that share the cache."""
    problem = row.problem
    heeds_flag = is_depthwise(problem) and (problem.dtype, problem.layout) == (
        "float16",
        "contiguous",
    )
    is_steered = heeds_flag and row.depthwise_kernel != "auto"
    return row.chosen not in (Chosen.FORCED, Chosen.FALLBACK) and (
        row.device == "cpu" or (row.cudnn_enabled and not is_steered)
    )


def _summed_up(recording: Recording) -> Sample | None:
    calls: Counter[str] = Counter()
    for row in recording:
        calls[row.device or "cpu"] += row.calls
    device = max(calls, key=lambda name: (name != "cpu", calls[name]), default=None)
    if device is None:
        return None
    name = "cpu" if device == "cpu" else torch.cuda.get_device_name(device)
    rows = [row for row in recording if row.device == device and _is_ours_to_choose(row)]
    jobs = workload(dataclasses.replace(recording, convolutions=rows), may_be_empty=True).jobs
    return Sample(device, name, jobs, recording.steps, any(row.replayed_calls for row in rows))


class Sampler:
    """It watches from the moment that it is made, and again from each `start`."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self._recorder = Recorder(steps=STEPS)
        self._recorder.open()

    def finish(self, pauses: Pauses) -> Sample | None:
        """Waits for the steps. Raises Stopped."""
        patience, waited, steps = FIRST_PATIENCE_SECONDS, 0.0, 1
        while not (native := self._recorder.native).finished() and native.row_count() < MOST_ROWS:
            pauses.sleep(POLL_SECONDS)
            waited += POLL_SECONDS if native.row_count() else 0
            if waited < patience:
                continue
            before, steps, waited = steps, self._recorder.snapshot().steps, 0.0
            if steps <= before:  # the call that was taken for a step's first may never recur
                native.close()
                self.start()
                pauses.look_afresh()
                patience, steps = 2 * patience, 1
        return self.cut_short()

    def cut_short(self) -> Sample | None:
        self._recorder.native.close()
        return _summed_up(self._recorder.recording())
