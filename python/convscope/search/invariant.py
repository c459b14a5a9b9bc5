"""Chooses the fastest algorithm that gives a sample the same bits in any batch."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from typing import Any

from convscope.bench.protocol import Failed
from convscope.picks.file import Pick
from convscope.results.candidates import Candidate
from convscope.search.search import time_of
from convscope.search.tuner import FINAL_ROUNDS, FINAL_SAMPLES, Tuner
from convscope.values.ids import AlgorithmId
from convscope.values.problem import Problem
from convscope.values.words import Note

# Every batch size up to this is tried. Beyond it, kernels change around the powers of two.
EVERY_BATCH_TO = 64
# Unless asked, or the job's own batch is larger, the range ends before a tensor outgrows this.
MOST_ELEMENTS = 2**28


def largest_batch(problem: Problem, asked: int | None) -> int:
    in_a_sample = max(math.prod(problem.input[1:]), math.prod(problem.output[1:]))
    usual = max(min(EVERY_BATCH_TO, MOST_ELEMENTS // in_a_sample), 2)
    return max(asked or usual, problem.input[0])


def batches_to_try(problem: Problem, asked: int | None) -> tuple[int, ...]:
    """Those most likely to differ come first."""
    top = largest_batch(problem, asked)
    edges = [2**power + side for power in range(top.bit_length()) for side in (0, 1, -1)]
    sizes = [1, top, problem.input[0], *edges, *range(1, EVERY_BATCH_TO + 1)]
    return tuple(dict.fromkeys(size for size in sizes if 1 <= size <= top))


class InvariantTuner(Tuner):
    """The same search, in which a candidate that is about to win faces one more test."""

    tries_every_engine = True  # those in the lead may all fail the test

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._batches = batches_to_try(self.listed.problem, self.options.max_batch)
        self._variance: dict[AlgorithmId, str | None] = {}

    def _permitted(self, candidate: Candidate) -> bool:
        # cuDNN would compile it again for each batch size, here and in the job.
        compiled = Note.RUNTIME_COMPILED in candidate.notes and candidate.id.innermost.is_cudnn
        return super()._permitted(candidate) and not compiled

    def _is_sound(self, candidate: Candidate) -> bool:
        if not super()._is_sound(candidate) or not self._permitted(candidate):
            return False
        if candidate.id not in self._variance:
            try:
                found = self.search.bench.batch_variance(
                    algorithm=candidate.id, batches=self._batches
                )
            except Failed as failure:
                self.search.mark(candidate, failure)
                return False
            self._variance[candidate.id] = found
        return self._variance[candidate.id] is None

    def _why_none(self) -> str:
        if not self._variance:
            return super()._why_none()
        [(commonest, _)] = Counter(self._variance.values()).most_common(1)
        return (
            f"none of the {len(self._variance)} algorithms that were tested is batch-invariant; "
            f"for most, {commonest}"
        )

    def run(self) -> Pick:
        pick = dataclasses.replace(super().run(), batches=(1, max(self._batches)))
        winner = self.search.candidates[AlgorithmId(pick.algorithm)]
        fastest = next(filter(super()._is_sound, self.search.ranked()), winner)
        rivals = [winner, fastest, *filter(None, [self.baseline])]
        if fastest is not winner:
            self.search.retime(rivals, rounds=FINAL_ROUNDS, samples=FINAL_SAMPLES)
        if any(rival.time_us is None for rival in (winner, fastest)):  # time ran out just now
            return pick
        return dataclasses.replace(
            pick,
            time_us=winner.time_us,
            heuristic_us=self.baseline.time_us if self.baseline else None,
            fastest_us=min(time_of(winner), time_of(fastest)),
        )
