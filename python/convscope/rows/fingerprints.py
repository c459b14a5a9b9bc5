"""The fingerprints that a checked recording keeps of its first calls."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from msgspec import Meta

from convscope.values.problem import Problem

# One call, as text, since a recording has thousands and is saved as the job runs: its place among
# all calls, its step, and then the input's, weight's, output's and any bias's fingerprint. A
# gradient stands in its tensor's place. A call that has none ends after its step. Marks follow:
# `s` and a digest of the strides; on the CPU, `t8` for eight threads; and `?` if the input's
# fingerprint is its forward's, and was not taken again.
_PRINTS = r"( [0-9a-f]{16}){3,4}( s[0-9]{1,5})?( t[0-9]{1,9})?( \?)?"
FingerprintText = Annotated[str, Meta(pattern=rf"^[0-9]{{1,9}} [0-9]{{1,9}}({_PRINTS})?$")]

# By pass, what stands in those four places. Each pass makes the tensors of RESULTS.
TENSORS = {
    "forward": ("input", "weight", "output", "bias"),
    "backward_data": ("grad_input", "weight", "grad_output", "grad_bias"),
    "backward_filter": ("input", "grad_weight", "grad_output", "grad_bias"),
}
RESULTS = ("output", "grad_input", "grad_weight", "grad_bias")


class Fingerprints(NamedTuple):
    """Of one call, by tensor. Both are empty if it has none."""

    order: int
    step: int
    operands: dict[str, str]
    results: dict[str, str]
    strides: str  # empty if unknown
    threads: str  # empty if unknown, or on a GPU
    input_was_read: bool

    @classmethod
    def parse(cls, text: str, problem: Problem) -> Fingerprints:
        prints, _, threads = text.removesuffix(" ?").partition(" t")
        prints, _, strides = prints.partition(" s")
        order, step, *words = prints.split()
        named = dict(zip(TENSORS[problem.pass_], words, strict=False))
        results = {name: named.pop(name) for name in RESULTS if name in named}
        return cls(int(order), int(step), named, results, strides, threads, not text.endswith("?"))
