"""Times what it would cost to ban the nondeterministic algorithms that `diff` has found."""

from __future__ import annotations

from dataclasses import replace

from convscope.bench import client
from convscope.bench.remote import RemoteBench
from convscope.bench.turns import watched_turn
from convscope.errors import Error
from convscope.native.neighbours import BUSY_NOTE
from convscope.progress import progress
from convscope.results.divergence import ComparedCall
from convscope.results.problem_files import Job, workload
from convscope.results.recording import Recording
from convscope.search.observing import fill_in_times, observe, recorded_choice
from convscope.search.search import Search
from convscope.values.environment import same_engines
from convscope.values.units import plural, show_duration
from convscope.values.words import Note


def _times_us(worker: client.Worker, job: Job) -> tuple[float, float] | None:
    """Of one call, as it ran and under the ban, which leaves what determinism would."""
    recorded = recorded_choice(job)
    if not recorded:
        return None
    fill_in_times(Search(RemoteBench(worker, job)), [recorded], rounds=2)
    strict = replace(job, problem=job.problem.replace(deterministic=True))
    search = Search(RemoteBench(worker, strict))
    instead = observe(search, benchmark=False)
    fill_in_times(search, [instead], rounds=2)
    return (recorded.time_us, instead.time_us) if recorded.time_us and instead.time_us else None


def cost_of_ban(recording: Recording, varying: list[ComparedCall]) -> list[str]:
    """In words. `varying` are calls of this recording."""
    wanted = {(call.layer, call.problem, call.algorithm) for call in varying}
    rows = [row for row in recording if (row.layer, row.problem, row.algorithm) in wanted]
    noted = [row for row in rows if Note.NONDETERMINISTIC in row.notes]
    if not noted:
        return ["Nothing was measured, since there is no ban on `nondeterministic` to time."]
    before = after = 0.0
    left_out = len(rows) - len(noted)
    troubles: list[str] = []
    with client.borrow(None) as worker:
        if not same_engines(recording.environment, worker.environment):
            raise Error(
                f"--measure needs the GPU model and cuDNN of the first recording, which is from "
                f"{recording.environment}. This is {worker.environment}."
            )
        for job in progress(workload(replace(recording, convolutions=noted)).jobs, "Measuring"):
            with watched_turn(worker.uuid, troubles):
                times = _times_us(worker, job)
            if not times:
                left_out += len(job.rows)
                continue
            before += times[0] * job.calls / max(recording.steps, 1)
            after += times[1] * job.calls / max(recording.steps, 1)
    if not before:
        raise Error("None of those problems could be timed. `convscope find` shows why.")
    change = f"costs {show_duration(after - before)}" if after > before else "costs nothing"
    return [
        f"Measured, the ban {change}: those passes take {show_duration(before)} a step now, and "
        f"{show_duration(after)} with it.",
        *([f"That leaves out {plural(left_out, 'row')}."] if left_out else []),
        *([BUSY_NOTE] if troubles else []),
    ]
