"""How many of a job's calls had a pick."""

from __future__ import annotations

from dataclasses import dataclass, field

from convscope.values.units import plural

LOW_SHARE = 0.5  # as in csrc/force/coverage.h
MOST_CAUSES = 4
STAYED_FUSED = "staying fused was predicted to beat the pick"


@dataclass(frozen=True)
class Coverage:
    """Counts of passes. `str` gives the share, and the commonest `causes` of a miss.

    calls: those that the picks were asked about.
    picked, nearby: those that ran their own pick, or a nearby size's.
    heuristic: those at a size that tuning was given, and left to the heuristic.
    causes: what differed, each with its calls. A call may have several.
    """

    calls: int
    picked: int = 0
    nearby: int = 0
    heuristic: int = 0
    causes: list[tuple[str, int]] = field(default_factory=list)

    @property
    def share(self) -> float | None:
        """None if no convolution ran."""
        return (self.picked + self.nearby) / self.calls if self.calls else None

    @property
    def is_low(self) -> bool:
        return self.picked + self.nearby + self.heuristic < LOW_SHARE * self.calls

    def complaint(self) -> str:
        """For a low share. Another tune would not help calls that are faster without their pick."""
        if [cause for cause, _ in self.causes] == [STAYED_FUSED]:
            return f"only {self}"
        return f"only {self} Tune a recording of the job as it runs now."

    def __str__(self) -> str:
        if not self.calls:
            return "No convolution was left to the picks."
        served = self.picked + self.nearby
        percent = max(100 * served // self.calls, served > 0)  # 0 and 100 mean none and all
        text = f"{served:,} of {plural(self.calls, 'call')} had a pick ({percent:d}%)"
        text += f", {self.nearby:,} of them from a nearby size." if self.nearby else "."
        if self.heuristic:
            text += f" Tuning left the sizes of {self.heuristic:,} to the heuristic."
        if causes := sorted(self.causes, key=lambda cause: -cause[1])[:MOST_CAUSES]:
            listed = "; ".join(f"{cause} in {plural(calls, 'call')}" for cause, calls in causes)
            text += f" What differed: {listed}."
        return text
