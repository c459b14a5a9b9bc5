"""Tune: a pick for every problem of a workload, with the work dealt out among a job's ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from convscope.bench import client
from convscope.errors import Error, InputError
from convscope.native import ranks
from convscope.native.flags import tf32_is_overridden
from convscope.native.picks import Lookup, predicted_saving, saving_in_a_step
from convscope.picks.file import (
    Pick,
    Picks,
    Section,
    load_if_present,
    merge,
    section_for,
    warn_of_notes,
)
from convscope.results.problem_files import Job, Source, Workload, workload
from convscope.search.efforts import EFFORTS, Options
from convscope.tuning.account import SHORTFALLS, Fate, account_of
from convscope.tuning.attempt import SharedDevice
from convscope.tuning.forms import CompiledForms
from convscope.tuning.output import Output
from convscope.tuning.plan import Task, tasks_of
from convscope.values import defaults, files
from convscope.values.environment import Environment, same_engines
from convscope.values.problem import Problem, choice, runnable
from convscope.values.table import Interrupted
from convscope.values.units import counted, parse_bytes, positive

if TYPE_CHECKING:
    from torch import nn

# Kept back from a budget, to stop a kernel that is still running and to save.
CLOSING_SECONDS, MOST_CLOSING_SHARE = 1.5, 0.1
LARGEST_BATCH = 2**20


@dataclass
class _Wants:
    """What a rank tells the others first. One that has failed says so, or they would wait."""

    environment: Environment = field(default_factory=Environment)
    jobs: list[Job] = field(default_factory=list)
    error: str | None = None


@dataclass
class _Report:
    """And at the end."""

    known: list[Section] = field(default_factory=list)
    new: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fates: dict[str, Fate] = field(default_factory=dict)  # by _account_key
    given: list[str] = field(default_factory=list)  # the other keys are those of compiled forms
    error: str | None = None


def _account_key(store: Output, problem: Problem) -> str:
    """The same on all ranks that share the problem's pick."""
    return f"{store.environment.gpu} {store.environment.cudnn} {problem.replace(name='').to_dict()}"


def _my_tasks(wants: list[_Wants], rank: int, store: Output) -> tuple[list[Task], list[Task]]:
    """The heaviest problems first, dealt out among the ranks that have this GPU and cuDNN.

    Then the forms for compiled code, each of which goes where its origin is searched.
    """
    mine = wants[rank].environment
    peers = [peer for peer, theirs in enumerate(wants) if same_engines(theirs.environment, mine)]
    jobs: dict[Problem, Job] = {}
    for given in (job for peer in peers for job in wants[peer].jobs):
        key, batch = store.key(given.problem), given.problem.input[0]
        job = jobs.setdefault(key, Job(key, calls=0, origin=given.origin))
        job.origin = given.origin and job.origin
        if batch > job.problem.input[0]:  # a pick for any batch is timed at the largest
            job.problem = key.replace(input=given.problem.input)
        job.calls += given.calls
        job.rows += given.rows
    asked = tasks_of([job for job in jobs.values() if not job.origin], store.options_for)
    forms = tasks_of([job for job in jobs.values() if job.origin], store.options_for)
    turns = {job.problem: turn for turn, task in enumerate(asked) for job in task.jobs}

    def is_mine(turn: int, task: Task) -> bool:
        if origin := task.jobs[0].origin:
            turn = turns.get(store.key(origin.problem), turn)
        return peers[turn % len(peers)] == rank

    return (
        [task for turn, task in enumerate(asked) if is_mine(turn, task)],
        [task for turn, task in enumerate(forms) if is_mine(turn, task)],
    )


def _unfinished_jobs(work: Workload, store: Output) -> list[Job]:
    jobs = [job for job in work.jobs if not store.is_finished(job)]
    if same_engines(work.observed_on, store.environment):
        return jobs
    # What ran elsewhere says nothing of what the job runs here.
    return [
        dataclasses.replace(job, rows=[dataclasses.replace(r, algorithm=None) for r in job.rows])
        for job in jobs
    ]


def _without_tf32(work: Workload) -> Workload:
    """Under NVIDIA_TF32_OVERRIDE=0, that is what is timed here and what a job's calls match."""
    jobs = [
        Job(job.problem.replace(allow_tf32=False), job.calls, job.rows)
        if job.problem.dtype == "float32"
        else job
        for job in work.jobs
    ]
    if jobs == work.jobs:
        return work
    note = "NVIDIA_TF32_OVERRIDE is 0, so the float32 picks are for jobs with TF32 off."
    return dataclasses.replace(work, jobs=jobs, notes=[*work.notes, note])


def _work_and_device(
    source: Source | Workload | nn.Module, inputs: object, device: object
) -> tuple[Workload, object]:
    if hasattr(source, "named_modules"):
        from convscope.tasks import models

        if inputs is None:
            raise InputError("Tuning a model needs example inputs: tune(model, inputs=x).")
        model = cast("nn.Module", source)
        device = models.device_of(model, inputs) if device is None else device
        source = models.record_untouched(model, inputs)
    on_cpu = client.device_index(device) == client.CPU
    work = workload(source, cpu_rows=on_cpu, may_be_empty=True)
    for job in work.jobs:
        runnable(job.problem)
    return _without_tf32(work) if tf32_is_overridden() else work, device


def _merged(reports: list[_Report]) -> Picks:
    picks = Picks()
    merge(picks, *(section for report in reports for section in report.known))
    merge(picks, *(section for report in reports for section in report.new if section.picks))
    picks.notes = [note for report in reports for note in report.notes]
    return picks


def _tune_together(
    store: Output, work: Workload, group: ranks.Ranks
) -> tuple[Picks, list[Fate], list[Fate]]:
    """With the fates of the given problems, and those of the forms for compiled code."""
    wants = group.exchange(_Wants(store.environment, _unfinished_jobs(work, store)), _Wants)
    if failure := next((theirs.error for theirs in wants if theirs.error), None):
        raise Error(failure)
    report = _Report(known=store.known.environments, notes=store.notes)
    try:
        store.tune(*_my_tasks(wants, group.rank, store))
    except Error as error:
        report.error = str(error)
    except KeyboardInterrupt:
        raise Interrupted(_merged([dataclasses.replace(report, new=[store.section()])])) from None
    report.new = [store.section()]
    fates = {store.key(job.problem): Fate.EARLIER for job in work.jobs} | store.fates
    report.fates = {_account_key(store, problem): fate for problem, fate in fates.items()}
    report.given = [_account_key(store, store.key(j.problem)) for j in work.jobs if not j.origin]
    reports = group.exchange(report, _Report)
    if failure := next((theirs.error for theirs in reports if theirs.error), None):
        raise Error(failure)
    picks = _merged(reports)
    if group.size > 1 and store.path is not None:
        picks.save(store.path)  # ranks on other hosts have files of their own
    # A rank reports what it left to another as tuned before, and the other knows better.
    told = [entry for theirs in reports for entry in theirs.fates.items()]
    known = dict(sorted(told, key=lambda entry: entry[1] != Fate.EARLIER))
    given = [known.pop(key) for key in {key for theirs in reports for key in theirs.given}]
    return picks, given, list(known.values())


def _compiled_saving(forms: CompiledForms, steps: int, picks: list[Pick]) -> str:
    lookup, steps_as = Lookup(picks), (forms.step(forms.kept), forms.step(forms.converted))
    kept, converted = (saving_in_a_step(jobs, steps, lookup) for jobs in steps_as)
    if kept == converted:
        return f"Once compiled, that is {kept}."
    return f"Once compiled, that is {kept}, or {converted} if Inductor goes channels-last."


def tune(
    source: Source | Workload | nn.Module,
    *,
    inputs: object = None,
    output: files.PathLike | None = None,
    budget: float | None = None,
    effort: str = defaults.EFFORT,
    max_workspace: int | str | None = None,
    routes: bool = True,
    allow_nan_spread: bool = False,
    cuda_graphs: bool = False,
    eager_only: bool = False,
    batch_invariant: bool = False,
    max_batch: int | None = None,
    device: object = None,
    distributed: bool = True,
) -> Picks:
    """Picks an algorithm for each problem of a recording, a file, a list, or a model with `inputs`.

    `output` is a picks file that is merged into as tuning goes, and resumed from. `budget` is in
    seconds, not counting waits for another process's turn on the GPU.
    `effort` is normal, high (every listed candidate) or max (knobs too). `routes=False`
    keeps to cuDNN; `allow_nan_spread` admits FFT and the other routes that spread a NaN;
    `cuda_graphs` leaves host time out of account. `device` defaults to a model's own.
    `batch_invariant` gives each forward the fastest algorithm under which a sample has the same
    bits at every position and batch size up to `max_batch`, usually 64. It holds at any batch.
    An eager recording or a model also gets picks for the forms that compiled code will ask for,
    with no bias and in channels-last, unless `eager_only` is true.
    Of a layer with many sizes, the normal effort times a few that span the range.
    In a torch.distributed job every rank must call this, unless `distributed` is false.
    """
    seconds = math.inf if budget is None else positive("budget", budget)
    deadline = time.monotonic() + seconds - min(CLOSING_SECONDS, MOST_CLOSING_SHARE * seconds)
    options = Options(
        effort=EFFORTS[choice("effort", effort, list(EFFORTS))],
        max_workspace=parse_bytes(max_workspace),
        routes=bool(routes),
        allow_nan_spread=bool(allow_nan_spread),
        cuda_graphs=bool(cuda_graphs),
        batch_invariant=bool(batch_invariant),
        max_batch=None if max_batch is None else counted("max_batch", max_batch),
    )
    if max_batch is not None and not (batch_invariant and 2 <= max_batch <= LARGEST_BATCH):
        raise InputError(f"max_batch goes with batch_invariant, from 2 to {LARGEST_BATCH:,}.")
    with ranks.joined(distributed) as group, contextlib.ExitStack() as stack:
        try:
            work, device = _work_and_device(source, inputs, device)
            if output is not None:
                files.check_replaceable(output, "picks")
            known = Picks() if output is None else load_if_present(output)
            if not work.jobs and group.size == 1:
                return known
            worker = stack.enter_context(client.borrow(device))
        except Exception as error:
            group.exchange(_Wants(error=f"Rank {group.rank} cannot tune: {error}"), _Wants)
            raise
        store = Output(SharedDevice(worker, deadline), options, known, output)
        forms = CompiledForms([] if eager_only else work.jobs, on_cpu=worker.device == client.CPU)
        both = dataclasses.replace(work, jobs=[*work.jobs, *forms.jobs()])
        picks, fates, of_forms = _tune_together(store, both, group)
    account, all_fates = account_of(fates, of_forms), {*fates, *of_forms}
    picks.account = account if fates else None
    warn_of_notes([*picks.notes, account] if SHORTFALLS & all_fates else picks.notes)
    picks.notes = work.notes + picks.notes
    here = section_for(picks, worker.environment.gpu, worker.environment.cudnn)
    if work.steps and here and not batch_invariant and Fate.BUSY not in all_fates:
        saving = predicted_saving(work.jobs, work.steps, here.picks)
        if both.jobs[len(work.jobs) :]:
            saving += " " + _compiled_saving(forms, work.steps, here.picks)
        picks.saving = f"{saving} `convscope explain --picks` measures it on the step."
    return picks
