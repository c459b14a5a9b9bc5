"""Tune: a pick for every problem of a workload."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from typing import TYPE_CHECKING, cast

from convscope.bench import client
from convscope.errors import InputError
from convscope.native import ranks
from convscope.native.flags import tf32_is_overridden
from convscope.native.picks import Lookup, predicted_saving, saving_in_a_step
from convscope.picks.file import (
    Pick,
    Picks,
    load_if_present,
    section_for,
    warn_of_notes,
)
from convscope.results.problem_files import Job, Source, Workload, workload
from convscope.search.efforts import EFFORTS, Options
from convscope.tuning.account import SHORTFALLS, Fate, account_of
from convscope.tuning.attempt import SharedDevice
from convscope.tuning.forms import CompiledForms
from convscope.tuning.output import Output
from convscope.tuning.sharing import tell_of_failure, tune_together
from convscope.values import defaults, files
from convscope.values.device import CPU
from convscope.values.problem import choice, runnable
from convscope.values.units import counted, parse_bytes, positive

if TYPE_CHECKING:
    from torch import nn

# Kept back from a budget, to stop a kernel that is still running and to save.
CLOSING_SECONDS, MOST_CLOSING_SHARE = 1.5, 0.1
LARGEST_BATCH = 2**20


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
    on_cpu = client.device_index(device) == CPU
    work = workload(source, cpu_rows=on_cpu, may_be_empty=True)
    for job in work.jobs:
        runnable(job.problem)
    return _without_tf32(work) if tf32_is_overridden() else work, device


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
            tell_of_failure(group, error)
            raise
        store = Output(SharedDevice(worker, deadline), options, known, output)
        forms = CompiledForms([] if eager_only else work.jobs, on_cpu=worker.device == CPU)
        both = dataclasses.replace(work, jobs=[*work.jobs, *forms.jobs()])
        picks, fates, of_forms = tune_together(store, both, group)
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
