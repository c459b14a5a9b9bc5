"""Advise: measures a recording's problems under each change that a user could make."""

from __future__ import annotations

import random
import time

from convscope.bench import client
from convscope.errors import Error, InputError
from convscope.progress import progress
from convscope.tasks import what_if
from convscope.tasks.advisor import Advisor
from convscope.tasks.compare import same_setup
from convscope.values.advice import Advice
from convscope.values.problem_files import workload
from convscope.values.recording import Recording
from convscope.values.units import positive

BUDGET = 300.0


def advise(recording: Recording, budget: float = BUDGET, device: object = None) -> Advice:
    """Past `budget` seconds, the problems measured so far stand for the rest."""
    deadline = time.monotonic() + positive("budget", budget)
    work = workload(recording, cpu_rows=client.device_index(device) == client.CPU)
    if work.observed_on is None:
        raise InputError("Advice needs an observed recording, and this one is a prediction.")
    jobs = random.Random(0).sample(
        work.jobs, len(work.jobs)
    )  # so that any first part is a fair sample
    measured: list[what_if.Measured] = []
    notes = list(work.notes)
    with client.borrow(device) as worker:
        picks_hold = same_setup(work.observed_on, worker.environment)
        for job in progress(jobs, "Measuring"):
            if measured and time.monotonic() > deadline:
                break
            with worker.alone_on_device():
                if result := what_if.measure(worker, job, picks_hold):
                    measured.append(result)
    if not measured:
        raise Error("None of the recording's problems could be run. `convscope find` shows why.")
    if len(measured) < len(jobs):
        notes.append(
            f"{len(measured)} of {len(jobs)} problems were measured, "
            "and the figures scaled up by work."
        )
    if not picks_hold and worker.device != client.CPU:
        notes.append(
            f"The recording was made on {work.observed_on}; the advice is for this machine."
        )
    advisor = Advisor(jobs, measured, max(recording.steps, 1))
    return Advice(worker.environment, advisor.step_us, advisor.findings(), notes)
