"""The check on routes and native kernels, which allocate their own results.

tests/cpp feeds the judgment itself wrong numbers. Here an operator inside a real route is spoilt.
"""

import ctypes

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from convscope import Problem
from helpers import native_bench, verdict_on

PROBLEM = Problem((2, 4, 40, 40), (8, 4, 3, 3))
ROUTE = "route:split_batch_2/native"  # it copies each half into its result


class SpoiltCopy(TorchDispatchMode):
    def __init__(self, spoil):
        super().__init__()
        self.spoil = spoil

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten.copy_.default and arguments[0].storage_offset():
            self.spoil(*arguments[:2])
            return arguments[0]
        return operator(*arguments, **keywords or {})


def skip_one(target, source):
    target.view(-1)[1:].copy_(source.view(-1)[1:])


def overrun(target, source):
    target.copy_(source)
    ctypes.memset(target.data_ptr() + target.nbytes, 0, 1)


def test_a_route_cannot_pass_on_the_last_candidates_answer(device):
    bench = native_bench(PROBLEM, device)
    assert b'"fault":null' in bench.check(ROUTE)
    with SpoiltCopy(skip_one):
        assert b"unwritten" in bench.check(ROUTE)


@pytest.mark.parametrize(
    ("spoil", "fault", "notes"),
    [
        (overrun, "wrote outside", []),
        (lambda target, source: target.copy_(1.1 * source), "relative error", []),
        (lambda target, source: target.copy_(source.nan_to_num()), None, ["loses_nan_or_inf"]),
    ],
)
def test_what_is_wrong_with_a_route_is_named(spoil, fault, notes):
    with SpoiltCopy(spoil):
        verdict = verdict_on(ROUTE, PROBLEM, "cpu")
    assert verdict["notes"] == notes
    assert fault in verdict["fault"] if fault else verdict["fault"] is None
