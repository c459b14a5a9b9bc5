"""Explain: runs a script for a few steps, or reads a file, and says where a step's time goes."""

from __future__ import annotations

import contextlib
import math
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from convscope.advice.separate_runs import BUDGET_SECONDS, in_separate_runs
from convscope.errors import InputError
from convscope.launch import explained_ranks, rank_files
from convscope.launch.kept_script import KeptScript
from convscope.launch.request import TURNS_SUFFIX, ExplainRequest, Request
from convscope.launch.script import Target, prepare
from convscope.native import ranks
from convscope.results.analysis.commands import Commands
from convscope.results.analysis.explainer import explanation_of
from convscope.results.explanation import Explanation
from convscope.results.recording import Recording
from convscope.results.step_test import StepVerdict, Turns, judge
from convscope.values import defaults
from convscope.values.files import check_replaceable
from convscope.values.units import positive

GRACE_SECONDS = 10.0  # for a script that handles SIGTERM itself
LEAVING_SECONDS = 0.5
# A rank that counts its steps differently waits for ever on those that have stopped.
STRAGGLER_SECONDS = 30.0
SIGNALLED = 128  # a shell adds the signal's number to this

Outcome = tuple[Recording, Turns, Path | None, int | None]


@dataclass(frozen=True, kw_only=True)
class ScriptRun:
    """`request` has the rules to test, and `rule_words` says them as they were typed."""

    target: Target
    request: Request
    rule_words: tuple[str, ...] = ()
    channels_last: bool = False
    keep_going: bool = False
    seconds: float | None = None
    test_seconds: float | None = None
    output: Path | None = None
    stdout_is_ours: bool = False
    side: bool | None = None  # see Experiment

    @property
    def change(self) -> str:
        return shlex.join([*self.rule_words, *(["--channels-last"] if self.channels_last else [])])


def explain_file(path: str, *, output: Path | None) -> Explanation:
    recording = Recording.load(path)
    if output:
        recording.save(output)
    return recording._explanation()


def _status_of(script: KeptScript, folder: Path, seconds: float | None) -> int:
    """Ends a script whose ranks have all been timed. Raises TimeoutExpired."""
    deadline, last_call = time.monotonic() + (seconds or math.inf), math.inf
    while (marks := explained_ranks.marks_in(folder)) != {explained_ranks.OVER}:
        if explained_ranks.OVER in marks:
            last_call = min(last_call, time.monotonic() + STRAGGLER_SECONDS)
        if time.monotonic() > last_call:
            break
        with contextlib.suppress(subprocess.TimeoutExpired):
            return script.wait(explained_ranks.POLL_SECONDS)
        if time.monotonic() > deadline:
            raise subprocess.TimeoutExpired(script.args, seconds or 0)
    # One that is itself a rank has ended, or soon will.
    with contextlib.suppress(subprocess.TimeoutExpired):
        return script.wait(LEAVING_SECONDS)
    script.kill()
    script.wait()
    return 0


def _wait_for(script: KeptScript, folder: Path, seconds: float | None) -> int | None:
    """Its exit status, or None if its time ran out."""
    handlers = {
        # A terminal sends Ctrl-C to the script too, and what it has recorded is still of use.
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: script.terminate()),
    }
    try:
        status = _status_of(script, folder, seconds)
        return status if status >= 0 else SIGNALLED - status
    except subprocess.TimeoutExpired:
        script.terminate()
        try:
            script.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            script.kill()
            script.wait()
        return None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _wait_for_ranks(folder: Path) -> None:
    """A script that is itself a rank may end a moment before those that it started."""
    deadline = time.monotonic() + GRACE_SECONDS
    while explained_ranks.RUNNING in explained_ranks.marks_in(folder):
        if time.monotonic() > deadline:
            return
        time.sleep(explained_ranks.POLL_SECONDS)


def _run(run: ScriptRun, folder: Path, may_wait: bool) -> Outcome:
    """The first timed rank's recording and turns, where that was saved, and the status."""
    saved = folder / "recording.json"
    explain = ExplainRequest(
        channels_last=run.channels_last,
        test_seconds=run.test_seconds,
        keep_going=run.keep_going,
        may_wait=may_wait,
        side=run.side,
    )
    request = replace(run.request, output=str(saved), quiet=True, timed=True, explain=explain)
    command, environment = prepare(run.target, request)
    stdout = sys.__stderr__ if run.stdout_is_ours else None
    script = KeptScript(command, environment, stdout)
    try:
        status = _wait_for(script, folder, run.seconds)
        if status == 0:
            _wait_for_ranks(folder)
        if status == 0 and run.keep_going:
            script.release()  # a job that ran to its end may be uploading its checkpoint
    finally:
        # On SIGTERM, a rank may save a half-trained model over a good one.
        script.close(outright=explained_ranks.marked_processes(folder))
    places: dict[tuple[int | None, int], Path] = {}
    places.update(rank_files.written(saved).items())
    places[None, 1] = saved
    found = []
    for place, path in places.items():
        if path.exists():
            recording = Recording.load(path)
            output = run.output if len(recording) else None
            if output := output and rank_files.path_for(output, *place):
                check_replaceable(output, "recording")
                recording.save(output)
            found.append((recording, path, output))
    found.sort(key=lambda entry: (not entry[0].step, not len(entry[0])))
    recording, path, output = found[0] if found else (Recording(), saved, None)
    file = path.with_suffix(TURNS_SUFFIX)
    turns = msgspec.json.decode(file.read_bytes(), type=Turns) if file.exists() else Turns()
    return recording, turns, output, status


def _run_apart(run: ScriptRun, *, may_wait: bool = False) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="convscope-", ignore_cleanup_errors=True) as folder:
        return _run(run, Path(folder), may_wait)


def _test_on_graphs(run: ScriptRun, first: Outcome) -> Outcome:
    recording, turns, output, status = first
    if run.keep_going or ranks.launched_rank() is not None:
        cause = "--keep-going" if run.keep_going else "a launcher of ranks"
        why = f"a job that replays CUDA graphs must be run several times, which {cause} rules out"
        return recording, Turns(obstacle=why), output, status
    if not turns.step_us:  # as when the first run captured the change
        recording, turns, output, status = _run_apart(replace(run, side=False))

    def run_side(on: bool) -> Turns:
        nonlocal status
        _, side, _, status = _run_apart(replace(run, side=on, output=None, stdout_is_ours=True))
        return side if status == 0 else replace(side, step_us=None, took_effect=None)

    if turns.step_us and status == 0:
        turns = in_separate_runs(turns, run_side, run.test_seconds)
    return recording, turns, output, status


def explain_script(run: ScriptRun) -> tuple[Explanation, int]:
    """Also gives the exit status: the script's if it failed, and 1 if a test was not made."""
    if run.seconds is not None:
        positive("--seconds", run.seconds)
    if run.test_seconds is not None:
        positive("--test-seconds", run.test_seconds)
        if not run.change:
            raise InputError("--test-seconds needs a change to test, such as --picks.")
    notes = []
    for may_wait in (not (run.keep_going or run.seconds), False):
        first = recording, turns, output, status = _run_apart(run, may_wait=may_wait)
        if status or not may_wait or not turns.ended_waiting:
            break
        notes.append("The script was run again, since it ended while its steps were being counted.")
    if turns.replays and status == 0:
        recording, turns, output, status = _test_on_graphs(run, first)
    warmup = run.request.warmup
    commands = Commands(
        recording=str(output) if output else None,
        script=tuple(run.target.words()),
        options=() if warmup == defaults.WARMUP_STEPS else ("--warmup", str(warmup)),
        tested_rules=run.rule_words,
        tested_layout=run.channels_last,
        test_seconds=run.test_seconds or (BUDGET_SECONDS if turns.replays else None),
    )
    test = judge(run.change, turns.pairs) if turns.took_effect and not status else None
    if status is None:
        notes.append(f"The script was ended after {run.seconds:g} seconds.")
    elif status:
        during = f", while {run.change} was on" if turns.change_is_on else ""
        notes.append(f"The script ended with status {status}{during}.")
    if test and turns.replays:
        notes.append("The job replays CUDA graphs, so each turn of the test was a run of its own.")
    elif test and test.verdict == StepVerdict.TOO_CLOSE and turns.wants_more:
        notes.append("The script ended before the test did. To tell more, it must run more steps.")
    untested = bool(run.change) and not test
    if untested and not status:
        why = turns.obstacle or "the script ran too few steps that could be timed"
        if turns.took_effect is False:
            why = "it changed no convolution that ran"
        notes.append(f"{run.change} was not tested: {why}.")
    explanation = explanation_of(recording, commands, test, turns.coverage)
    explanation.notes[:0] = notes
    return explanation, status or int(untested)
