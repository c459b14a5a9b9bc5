"""Advise, the measuring mode of explain: times a recording's problems under each change."""

from __future__ import annotations

import os
import random
import time

from convscope.advice.measuring import measure
from convscope.bench import client
from convscope.bench.turns import watched_turn
from convscope.errors import Error, InputError
from convscope.native.neighbours import BUSY_NOTE
from convscope.progress import progress
from convscope.results.advice import Advice
from convscope.results.analysis.commands import Commands
from convscope.results.analysis.measurements import Measured, Measurements
from convscope.results.analysis.remedies import findings_of, variants_of
from convscope.results.problem_files import workload
from convscope.results.recording import Recording
from convscope.values import defaults, files
from convscope.values.device import CPU
from convscope.values.environment import same_engines
from convscope.values.table import Interrupted
from convscope.values.units import positive


def advise(
    recording: Recording | files.PathLike,
    *,
    budget: float = defaults.ADVISE_SECONDS,
    device: object = None,
) -> Advice:
    """Measures what each change to a recorded program would save of its convolutions' time.

    Past `budget` seconds, or after Ctrl-C, the problems measured so far stand for the rest.
    """
    deadline = time.monotonic() + positive("budget", budget)
    commands = Commands(recording="RECORDING")
    if isinstance(recording, str | os.PathLike):
        commands = Commands(recording=os.fspath(recording))
        recording = Recording.load(recording)
    if not isinstance(recording, Recording):
        raise InputError(f"advise takes a recording or its file, not {type(recording).__name__}.")
    work = workload(recording, cpu_rows=client.device_index(device) == CPU)
    if work.observed_on is None:
        raise InputError("Advice needs an observed recording, and this one is a prediction.")
    # Shuffled, so that any first part is a fair sample.
    jobs = random.Random(0).sample(work.jobs, len(work.jobs))
    measured: list[Measured] = []
    notes, interrupted = list(work.notes), False
    troubles: list[str] = []
    with client.borrow(device) as worker:
        picks_hold = same_engines(work.observed_on, worker.environment)
        try:
            for job in progress(jobs, "Measuring"):
                if measured and time.monotonic() > deadline:
                    break
                with watched_turn(worker.uuid, troubles):
                    if result := measure(worker, job, variants_of(job.problem), picks_hold):
                        measured.append(result)
        except KeyboardInterrupt:
            if not measured:
                raise
            interrupted = True
    if not measured:
        raise Error("None of the recording's problems could be run. `convscope find` shows why.")
    if troubles:
        notes.append(BUSY_NOTE)
    if len(measured) < len(jobs):
        notes.append(
            f"{len(measured)} of {len(jobs)} problems were measured, "
            "and the figures scaled up by work."
        )
    if not picks_hold and worker.device != CPU:
        notes.append(
            f"The recording was made on {work.observed_on}; the advice is for this machine."
        )
    sample = Measurements(jobs, measured, max(recording.steps, 1))
    advice = Advice(worker.environment, sample.step_us, findings_of(sample, commands), notes)
    if interrupted:
        raise Interrupted(advice)
    return advice
