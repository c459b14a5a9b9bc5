"""What `doctor` found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from convscope.values import schema
from convscope.values.table import Result, Table
from convscope.values.words import Word

SELF_TESTS = ("own kernels", "recording", "forcing")  # the checks that run convolutions, in order
REPORT_IT = "Do not rely on convscope on this machine. Please report this output as a bug."


class Health(Word):
    OK = "ok"
    INFO = "info"
    WARNING = "warning"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Probe:
    name: str
    status: Health
    finding: str
    remedy: str | None = None


@dataclass(repr=False)
class Diagnosis(Result):
    checks: list[Probe]

    @property
    def healthy(self) -> bool:
        return all(check.status != Health.PROBLEM for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        return {"healthy": self.healthy, "checks": self._flat_rows()}

    def _flat_rows(self) -> list[dict[str, Any]]:
        return list(map(schema.to_data, self.checks))

    def _tables(self) -> list[Table]:
        rows = [[check.name, check.status, check.finding] for check in self.checks]
        remedies = [f"Remedy for {c.name}: {c.remedy}" for c in self.checks if c.remedy]
        return [Table("", ["check", "status", "finding"], rows, remedies)]
