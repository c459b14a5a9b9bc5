"""How much less accurate than PyTorch's own algorithm a pick may be.

The result check's limits only tell wrong from imprecise. These are relative L2 errors too.
"""

from __future__ import annotations

import math

from convscope.values.problem import Problem

# Each further rounding adds its error in quadrature: a bias added after the first makes 1.4 times
# the error, and two more steps 1.7. The rest is room for sampling. Sums kept in half precision, and
# TF32 in place of float32, cost ten to a thousand times.
MOST_ERROR_FACTOR = 3.0

_BITS = {"bfloat16": 8, "float16": 11, "tf32": 11, "float32": 24, "float64": 53}


def rounding_error(number_type: str) -> float:
    """Of rounding once, in the root mean square over values of any size."""
    return 0.42 * 0.5 ** _BITS[number_type]


def _terms_in_a_sum(problem: Problem) -> float:
    if problem.pass_ == "backward_filter":
        small_side = problem.input if problem.transposed else problem.output
        return math.prod(small_side) / small_side[1]
    result = problem.output if problem.pass_ == "forward" else problem.input
    return math.prod(problem.weight) / result[1]


def most_error(problem: Problem, pytorchs_error: float = 0) -> float:
    # By luck, a result with few elements can be nearer than one rounding.
    usual = max(pytorchs_error, rounding_error(problem.dtype))
    # Adding terms one by one, and not in a tree, costs a rounding of the running sum for each.
    in_sums = rounding_error("float64" if problem.dtype == "float64" else "float32")
    return MOST_ERROR_FACTOR * max(usual, in_sums * math.sqrt(_terms_in_a_sum(problem)))
