"""Explain: runs a script for a few steps, or reads a file, and says where a step's time goes."""

from __future__ import annotations

import shlex
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from convscope.live.launch import Target, prepare
from convscope.live.request import ExplainRequest, Request
from convscope.tasks.explainer import explanation_of
from convscope.tasks.suggestions import Commands
from convscope.values import defaults
from convscope.values.explanation import Explanation
from convscope.values.recording import Recording
from convscope.values.step_test import Turns, judge
from convscope.values.traces.stream import is_trace
from convscope.values.units import positive

GRACE_SECONDS = 10.0  # for a script that handles SIGTERM itself
SIGNALLED = 128  # a shell adds the signal's number to this


@dataclass(frozen=True, kw_only=True)
class Launch:
    """`request` has the rules to test, and `rule_words` says them as they were typed."""

    target: Target
    request: Request
    rule_words: tuple[str, ...] = ()
    channels_last: bool = False
    keep_going: bool = False
    seconds: float | None = None
    output: Path | None = None
    stdout_is_ours: bool = False

    @property
    def change(self) -> str:
        return shlex.join([*self.rule_words, *(["--channels-last"] if self.channels_last else [])])


def explain_file(path: str, *, output: Path | None) -> Explanation:
    recording = Recording.load(path)
    if output:
        recording.save(output)
    explanation = explanation_of(recording, Commands(recording=path))
    if recording.step and is_trace(path):
        explanation.notes.append("The profiler slows the host, so a trace overstates its part.")
    if not any(row.device_us for row in recording.all_rows()):
        explanation.notes.append("`convscope explain SCRIPT` times a job on a GPU.")
    return explanation


def _wait_for(script: subprocess.Popen[bytes], seconds: float | None) -> int | None:
    """Its exit status, or None if its time ran out."""
    handlers = {
        # A terminal sends Ctrl-C to the script too, and what it has recorded is still of use.
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: script.terminate()),
    }
    try:
        status = script.wait(seconds)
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


def _run(launch: Launch, folder: Path) -> tuple[Recording, Turns, int | None]:
    saved, turns = folder / "recording.json", folder / "turns.json"
    explain = ExplainRequest(
        turns_file=str(turns), channels_last=launch.channels_last, keep_going=launch.keep_going
    )
    request = replace(launch.request, output=str(saved), quiet=True, timed=True, explain=explain)
    command, environment = prepare(launch.target, request)
    stdout = sys.__stderr__ if launch.stdout_is_ours else None
    script = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
    status = _wait_for(script, launch.seconds)
    return (
        Recording.load(saved) if saved.exists() else Recording(),
        msgspec.json.decode(turns.read_bytes(), type=Turns) if turns.exists() else Turns(),
        status,
    )


def explain_script(launch: Launch) -> tuple[Explanation, int]:
    """Also gives the exit status: the script's if it failed, and 1 if a test was not made."""
    if launch.seconds is not None:
        positive("--seconds", launch.seconds)
    with tempfile.TemporaryDirectory(prefix="convscope-") as folder:
        recording, turns, status = _run(launch, Path(folder))
    output = launch.output if len(recording) else None
    if output:
        recording.save(output)
    warmup = launch.request.warmup
    commands = Commands(
        recording=str(output) if output else None,
        script=tuple(launch.target.words()),
        options=() if warmup == defaults.WARMUP_STEPS else ("--warmup", str(warmup)),
        tested_rules=launch.rule_words,
        tested_layout=launch.channels_last,
    )
    test = None if status else judge(launch.change, turns.pairs)
    notes = []
    if status is None:
        notes.append(f"The script was ended after {launch.seconds:g} seconds.")
    elif status:
        during = f", while {launch.change} was on" if turns.change_is_on else ""
        notes.append(f"The script ended with status {status}{during}.")
    untested = bool(launch.change) and not test
    if untested and not status:
        why = turns.obstacle or "the script ran too few steps that could be timed"
        notes.append(f"{launch.change} was not tested: {why}.")
    explanation = explanation_of(recording, commands, test)
    explanation.notes[:0] = notes
    return explanation, status or int(untested)
