"""What to change in a program, and what each change was measured to be worth."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.flat import Columns, columns_of
from convscope.values.table import Result, Table
from convscope.values.units import show_duration


@dataclass(frozen=True)
class Finding:
    """What was found on one `topic`, such as benchmark or channels_last, and its `summary`.

    saving_us: convolution time a step. It is predicted: a sum over problems, each measured alone.
    change: the line to change; None if nothing is to be done, or not before a test.
    figures: the numbers behind the summary, by name.
    test: how to learn what it does to the whole step. With no `change`, it touches other operators
        too, and may well make the step slower.
    """

    topic: str
    summary: str
    saving_us: float | None = None
    change: str | None = None
    figures: dict[str, float] = field(default_factory=dict)
    test: str | None = None


@dataclass(repr=False)
class Advice(Result):
    """What to change in a program, by times measured in `environment`, with `notes` on them.

    step_us: convolution time a step, as the program stands.
    findings: those with a change first, then those to test, each with the largest saving first.
    """

    environment: Environment
    step_us: float
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)

    def _flat_rows(self) -> list[dict[str, Any]]:
        return list(map(schema.to_data, self.findings))

    def _columns(self) -> Columns:
        return columns_of(Finding)

    def _tables(self) -> list[Table]:
        step = show_duration(self.step_us)
        title = f"Convolutions take {step} a step, by times measured on {self.environment}."
        rows = []
        for finding in self.findings:
            if finding.change or finding.test:
                saving = finding.saving_us or 0
                share = f"{saving / self.step_us:.0%}" if self.step_us else "-"
                rows.append([show_duration(saving), share, finding.summary])
                lines = ((">", finding.change), ("Test:", finding.test))
                rows += [["", "", f"{lead} {text}"] for lead, text in lines if text]
        note = (
            "Savings are of the convolutions' time, not of the step's. They are predicted from "
            "problems timed alone, and do not add up across rows."
        )
        verdict = [note] if rows else ["There is nothing to gain: no change measured here pays."]
        others = [
            [f.topic.replace("_", " "), f.summary]
            for f in self.findings
            if not (f.change or f.test)
        ]
        return [
            Table(title, ["convolutions save", "share", "what to change or test"], rows, verdict),
            Table("", ["also measured", ""], others, self.notes),
        ]
