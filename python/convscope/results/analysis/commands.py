"""The commands that advice prints."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

RECORDING, PICKS = "run.json", "picks.json"
TUNING_SECONDS = 60  # the heaviest problems go first, so this gets most of what there is


@dataclass(frozen=True, kw_only=True)
class Commands:
    """How to name the job in a command, and what this run of it has tested."""

    recording: str | None = None
    script: tuple[str, ...] = ("SCRIPT",)
    options: tuple[str, ...] = ()
    tested_rules: tuple[str, ...] = ()
    tested_layout: bool = False
    test_seconds: float | None = None  # what the test was allowed, if not its usual few

    def explain(self, *options: str) -> str:
        return shlex.join(["convscope", "explain", *self.options, *options, *self.script])

    def run(self, *options: str) -> str:
        return shlex.join(["convscope", "run", *options, *self.script])

    def tune(self, *options: str) -> str:
        return shlex.join(["convscope", "tune", self.recording or RECORDING, *options, "-o", PICKS])

    def tune_and_test(self, *options: str, cuda_graphs: bool = False) -> list[str]:
        save = [] if self.recording else [self.explain("-o", RECORDING)]
        tune = self.tune("--budget", str(TUNING_SECONDS), *["--cuda-graphs"] * cuda_graphs)
        return [*save, tune, self.explain("--picks", PICKS, *options)]

    def tune_and_run(self, *options: str) -> str:
        return f"{self.tune(*options)}; {self.run('--picks', PICKS)}"
