"""What is to be done inside a launched script, and the blocks that do it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from convscope.blocks import rules
from convscope.blocks.applied import Applied
from convscope.values import defaults

# Beside its recording, a job under `explain` reports on the change that it tests.
TURNS_SUFFIX = ".turns"


@dataclass(frozen=True, kw_only=True)
class RuleRequest:
    """One --force, --ban or --max-workspace."""

    algorithm: str | None = None
    max_workspace: str | None = None
    layers: tuple[str, ...] | None = None
    passes: str | None = None
    problems: str | None = None
    fallback: bool = False


@dataclass(frozen=True, kw_only=True)
class ExplainRequest:
    channels_last: bool = False
    test_seconds: float | None = None
    keep_going: bool = False
    may_wait: bool = False  # see Schedule
    side: bool | None = None  # see Experiment


@dataclass(frozen=True, kw_only=True)
class Request:
    """It crosses an exec as JSON. Paths are absolute, since the script may change folder."""

    output: str  # which ranks add their numbers to
    output_label: str  # as the user typed it
    launched_at: float = 0.0  # on time.time; files that are newer come from this launch
    quiet: bool = False
    follow: bool | str = False
    steps: int | None = None
    seconds: float | None = None
    nvtx: bool = False
    timed: bool = False
    check: bool = False
    save_fault: str | None = None
    fail_on_wrong: bool = False
    warmup: int = defaults.WARMUP_STEPS
    explain: ExplainRequest | None = None
    picks: str | None = None
    strict: bool = False
    nearby: bool = False
    kernels: str | None = None
    auto_share: float | None = None  # with --auto
    bans: tuple[RuleRequest, ...] = ()
    forces: tuple[RuleRequest, ...] = ()

    @property
    def has_rules(self) -> bool:
        """Such a job runs with them or not at all. One that only records is never stopped."""
        return bool(self.picks or self.bans or self.forces)

    def label_of(self, path: Path) -> str:
        """A file beside the output, as the user would type it."""
        return os.path.join(os.path.dirname(self.output_label), path.name)

    @property
    def layer_patterns(self) -> set[str]:
        return {pattern for rule in (*self.bans, *self.forces) for pattern in rule.layers or ()}

    def to_text(self) -> str:
        # Not msgspec, which refuses file names that are not UTF-8.
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_text(text: str) -> Request:
        return msgspec.convert(json.loads(text), Request)


def open_rules(request: Request, blocks: contextlib.ExitStack) -> Applied | None:
    """Outermost first. Runs twice: as a check before the launch, and after torch's import."""
    applied = None
    if request.picks:
        applied = blocks.enter_context(
            rules.apply(
                request.picks, strict=request.strict, nearby=request.nearby, kernels=request.kernels
            )
        )
    for opener, asked in ((rules.ban, request.bans), (rules.force, request.forces)):
        for rule in asked:
            given = {name: value for name, value in vars(rule).items() if value is not None}
            blocks.enter_context(opener(given.pop("algorithm", None), **given))
    return applied
