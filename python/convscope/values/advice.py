"""What to change in a program, and what each change was measured to be worth."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.table import Result, Table
from convscope.values.units import show_duration


@dataclass(frozen=True)
class Finding:
    """What was found on one `topic`, such as benchmark or channels_last, and its `summary`.

    saving_us: convolution time a step. It is predicted: a sum over problems, each measured alone.
    change: the line to change; None if nothing is to be done.
    figures: the numbers behind the summary, by name.
    """

    topic: str
    summary: str
    saving_us: float | None = None
    change: str | None = None
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(repr=False)
class Advice(Result):
    """What to change in a program, by times measured in `environment`, with `notes` on them.

    step_us: convolution time a step, as the program stands.
    findings: those with a change first, the largest saving first.
    """

    environment: Environment
    step_us: float
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return dict(schema.to_data(self))

    def _flat_rows(self) -> list[dict[str, Any]]:
        return list(map(schema.to_data, self.findings))

    def _tables(self) -> list[Table]:
        step = show_duration(self.step_us)
        title = f"Convolutions take {step} a step, by times measured on {self.environment}."
        rows = []
        for finding in self.findings:
            if finding.change:
                saving = finding.saving_us or 0
                share = f"{saving / self.step_us:.0%}" if self.step_us else "-"
                rows += [
                    [show_duration(saving), share, finding.summary],
                    ["", "", f"> {finding.change}"],
                ]
        note = "Savings are predicted from problems timed alone, and do not add up across rows."
        verdict = [note] if rows else ["There is nothing to gain: no change measured here pays."]
        others = [[f.topic.replace("_", " "), f.summary] for f in self.findings if not f.change]
        return [
            Table(title, ["saves a step", "share", "what to change"], rows, verdict),
            Table("", ["also measured", ""], others, self.notes),
        ]
