"""How a row's real results held up against float64."""

from __future__ import annotations

from dataclasses import dataclass

from convscope.values.words import Verdict


@dataclass(frozen=True)
class Check:
    """A row's worst verdict, and the first call that got it.

    verdict: ok, inherited, overflow or wrong.
    step: that call's step, from 1.
    count: how many calls got this verdict.
    order: that call's place among all checked passes, in the order of execution.
    sampled: how many of the row's calls were held to float64. All were scanned for NaN and Inf.
    error: the relative error against float64, where there is one. For ok, the largest seen.
    detail: the finding in words.
    non_finite: which of input, weight, bias and grad_output held NaN or Inf.
    in_bias_gradient: the finding is about the bias's gradient, which the same call made.
    milder: a Check for each milder verdict, other than ok, that the row also got.
    tf32: whether its results show that float32 operands were cut to TF32; None if they cannot tell.
    """

    verdict: Verdict
    step: int = 1
    count: int = 1
    order: int = 0
    sampled: int = 1
    error: float | None = None
    detail: str | None = None
    non_finite: tuple[str, ...] = ()
    in_bias_gradient: bool = False
    milder: tuple[Check, ...] = ()
    tf32: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "verdict", Verdict(self.verdict))

    def __str__(self) -> str:
        if self.verdict == Verdict.OK:
            return f"ok, TF32 {self.error or 0:.0e}" if self.tf32 else self.verdict
        word = self.verdict.upper() if self.verdict == Verdict.WRONG else self.verdict
        return f"{word} x{self.count:,}"
