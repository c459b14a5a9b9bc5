"""Whether an algorithm gives a sample the same bits in any batch. For the worker."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from convscope.bench.measures import convolve
from convscope.native import extension
from convscope.values.ids import NATIVE, AlgorithmId
from convscope.values.problem import Problem

OCTAVES = 3  # values span this many each way, so that sums of them must round
TYPICAL_RESULT = 64  # far from both ends of float16
BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _packed(tensor: torch.Tensor, problem: Problem) -> torch.Tensor:
    """A new tensor with the strides of the problem's layout, on axes of size 1 too."""
    last = 1 if problem.layout == "channels_last" else -1
    shape = tensor.movedim(last, -1).shape
    return tensor.new_empty(shape).movedim(-1, last).copy_(tensor)


def _operands(problem: Problem, batch: int, device: torch.device) -> list[torch.Tensor]:
    """Input, weight and bias, under which the order of a sum shows in its result.

    Rounding to a half type hides nearly all of the difference between two orders. So every other
    output channel adds each product once and takes it away once, which leaves the rounding alone.
    """
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device)

    groups, outputs = problem.groups, problem.output[1]
    inputs, taps = problem.input[1] // groups, math.prod(problem.weight[2:])
    x = noise(batch, groups, inputs, math.prod(problem.input[2:]))
    x *= torch.empty_like(x).uniform_(-OCTAVES, OCTAVES, generator=generator).exp2_()
    w = noise(outputs, inputs, taps) * (TYPICAL_RESULT / math.sqrt(inputs * taps) / OCTAVES)
    if half := inputs // 2:
        x[:, :, half : 2 * half] = x[:, :, :half]
        w[1::2, half : 2 * half] = -w[1::2, :half]
        w[1::2, 2 * half :] = 0
    if problem.transposed:
        w = w.view(groups, -1, inputs, taps).transpose(1, 2)
    dtype = getattr(torch, problem.dtype)
    shaped = x.view(batch, *problem.input[1:]), w.reshape(problem.weight)
    return [*(_packed(t.to(dtype), problem) for t in shaped), noise(outputs).to(dtype)]


@contextlib.contextmanager
def _held(algorithm: AlgorithmId) -> Iterator[None]:
    """Through the dispatcher, as a pick will be."""
    extension.attach()
    native = extension.module
    scope = native.Scope(
        names={}, patterns=[], pattern_elements=[], problems=[], passes=[True, False, False]
    )
    rule = native.Rule.force(scope, algorithm, exact=True, check=False, fallback=False)
    rule.open()
    try:
        yield
    finally:
        rule.close()


def batch_variance(
    problem: Problem, algorithm: AlgorithmId, batches: Sequence[int], device: torch.device
) -> str | None:
    """Each batch is made of samples of the largest, at other positions than they have there."""
    p, top = problem, max(batches)
    x, w, own_bias = _operands(p, top, device)

    def bits(samples: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        y = convolve(p, samples, w, bias)
        return y.view(BITS[y.element_size()])

    # A pick that states no bias also serves calls that have one. PyTorch's own kernels may then
    # add it into their sums in a way that depends on the batch.
    for bias in (own_bias,) if p.bias else (None, own_bias) if algorithm == NATIVE else (None,):
        batch = top
        try:
            with _held(algorithm):
                whole = bits(x, bias)
                for batch in batches:
                    chosen = (torch.arange(batch, device=device) + batch % top + 1) % top
                    if not torch.equal(bits(_packed(x[chosen], p), bias), whole[chosen]):
                        other = "its position" if batch == top else f"a batch of {batch}"
                        return f"a sample's bits in a batch of {top} change with {other}"
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            if device.type == "cuda":
                torch.cuda.synchronize()  # raises if it has broken the device
            return f"it cannot run a batch of {batch}"
    return None
