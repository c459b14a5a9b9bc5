"""Convolutions that Inductor runs without PyTorch's operator, and so have no row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from convscope.values.units import plural, show_duration

MOST_NAMED = 6
TRITON, PRODUCT, EITHER = "Triton kernel", "matrix product", "Inductor's own code"


@dataclass(frozen=True)
class Replaced:
    """A layer's convolution that Inductor turned into a kernel of its own or a matrix product.

    layer: as in a Convolution.
    passes: forward, or both backward ones.
    description: what runs in its place.
    calls: how often it ran.
    device_us: the mean GPU time of one call, with whatever Inductor fused into it, or None.
    """

    layer: str | None
    passes: tuple[str, ...]
    description: str
    calls: int
    device_us: float | None = None

    @property
    def total_us(self) -> float:
        return self.calls * (self.device_us or 0)


def replaced_note(replaced: Sequence[Replaced], steps: int) -> str:
    def label(one: Replaced) -> str:
        name = "(compiled)" if one.layer is None else one.layer or "(model)"
        time = f", {show_duration(one.device_us)}" if one.device_us else ""
        return f"{name} ({one.description}{time})"

    ranked = sorted(replaced, key=lambda one: -one.total_us)
    names = ", ".join(map(label, ranked[:MOST_NAMED]))
    more = f", and {len(rest)} more" if (rest := ranked[MOST_NAMED:]) else ""
    timed, cost = [one for one in ranked if one.device_us], ""
    if timed and steps:
        whose = "They take" if len(timed) == len(ranked) else f"The {len(timed)} with a time take"
        cost = f" {whose} {show_duration(sum(one.total_us for one in timed) / steps)} a step."
    return (
        f"Inductor runs {plural(len(ranked), 'convolution')} by itself, which no row, share or "
        f"rule covers: {names}{more}.{cost}"
    )
