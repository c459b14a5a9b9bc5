"""Where two runs' numbers part, and how much of them was compared."""

from __future__ import annotations

from dataclasses import dataclass, field

from convscope.values.ids import AlgorithmId
from convscope.values.problem import Problem
from convscope.values.words import Cause


@dataclass
class ComparedCall:
    """A call that both runs made, as the first one has it.

    layer: its name, or None.
    pass_: its pass, which is `pass` in JSON.
    step: its step, from 1.
    problem, algorithm: as in a Convolution.
    """

    layer: str | None
    pass_: str
    step: int
    problem: Problem
    algorithm: AlgorithmId | None


@dataclass
class Divergence(ComparedCall):
    """The first call whose operands or result differ in any bit.

    layer, pass_, step, problem, algorithm: as in a ComparedCall.
    cause: inputs, algorithm or nondeterministic; None if it cannot be told.
    tensors: the operands that differ, or else the results.
    differences: the two sides of each of shape, type, device, cpu, threads, cudnn, torch,
        convscope, precision, algorithm, layout, alignment and strides that bears on the cause, and
        differs.
    last_agreed: the ComparedCall before it, or None.
    uncompared_before: how many calls before it could not be compared.
    varying: for nondeterministic, a ComparedCall for each row that was found to vary, or may.
    options: for `convscope run`, which pin the algorithm or ban those that vary.
    """

    cause: Cause | None = None
    tensors: list[str] = field(default_factory=list)
    differences: dict[str, tuple[str, str]] = field(default_factory=dict)
    last_agreed: ComparedCall | None = None
    uncompared_before: int = 0
    varying: list[ComparedCall] = field(default_factory=list)
    options: list[str] = field(default_factory=list)


@dataclass
class Agreement:
    """How far two recordings could be compared bit by bit. Each pass counts as a call.

    compared: the calls with fingerprints on both sides.
    equal: those of them whose operands and results agree.
    uncompared: how many more calls each recording has. Nothing is known of them.
    notes: all this, and the divergence, in words.
    """

    compared: int
    equal: int
    uncompared: tuple[int, int]
    notes: list[str]
