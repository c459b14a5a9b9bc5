"""What the GPU does in a step besides its convolutions, told by the kernels' names."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from convscope.rows.device_time import DIGITS, shared_us
from convscope.rows.kernel_names import REMEMBERED_NAMES, short_name
from convscope.values.words import Work

Floats = NDArray[np.float64]

_NORMS = r"(batch|layer|group|instance|weight|rms)_?norm"
# The first that matches wins. Names borrow from each other: attention's say fprop and gemm, a
# convolution's say gemm, and a recurrent cell's say elementwise.
_PATTERNS = [
    (work, re.compile(pattern, re.IGNORECASE))
    for work, pattern in (
        # Inductor names a kernel after all that it fused, even a product whose bias alone it adds.
        (Work.NORMALISATION, rf"^triton_(poi|red|per)_.*{_NORMS}"),
        (Work.ELEMENTWISE, r"^triton_poi_"),
        (Work.REDUCTION, r"^triton_(red|per)_"),
        (Work.COMMUNICATION, r"nccl|nvshmem|all_?reduce"),
        (Work.OPTIMIZER, r"multi_tensor_apply|^triton_for_"),
        (Work.ATTENTION, r"flash_?(fwd|bwd|attn)|fmha|sdpa|attention|dot_do_o|convert_dq"),
        (Work.RECURRENT, r"(?<![a-z])(rnn|lstm|gru)_|rnncell|_(lstm|gru)"),
        (Work.NORMALISATION, rf"{_NORMS}|bn_(fw|bw)|RowwiseMoments|FusedParams|GammaBeta"),
        (Work.NORMALISATION, r"ComputeInternalGradients|cuComputeGradInput"),
        (Work.CONVOLUTION, r"fprop|[dw]grad|convolve|conv_?depthwise|fused_conv|winograd|conv\dd"),
        (Work.MATMUL, r"gemm|gemv|nvjet|cublas|splitKreduce|^triton_tem_|matmul"),
        (Work.FFT, r"fft|dpRadix|spRadix|_(r2c|c2r|c2c)|(pre|post)process.*Real"),
        (Work.RESAMPLING, r"pool|upsample|grid_sampler"),
        (Work.REDUCTION, r"reduce_kernel|softmax|nll_loss|scan|sort|topk"),
        (Work.COPY, r"^memcpy|copy|CatArray|index|gather|scatter|embedding|_pad|nchwToNhwc"),
        (Work.COPY, r"nhwcToNchw|transpose|roll_|flip_|im2col|col2im|unfold"),
        (Work.ELEMENTWISE, r"^memset|elementwise|dropout|glu_backward"),
    )
]


@functools.lru_cache(REMEMBERED_NAMES)
def work_of(name: str) -> Work:
    # ATen's element-wise kernels say what they do in their template arguments. Those of the others
    # would mislead, as an index type does.
    short = short_name(name)
    for text in (name,) if "elementwise_kernel" in short else (short, name):
        if found := next((work for work, pattern in _PATTERNS if pattern.search(text)), None):
            return found
    return Work.OTHER


def _stopped_during(starts: Floats, ends: Floats, times: Floats) -> Floats:
    """These times, on a clock that stands still while any of the intervals is open."""
    if not len(starts):
        return times
    order = np.argsort(starts)
    closed = np.maximum.accumulate(ends[order])
    opened = np.maximum(starts[order], np.concatenate([[-np.inf], closed[:-1]]))
    stood = np.cumsum(closed - opened)
    edges, amounts = (
        np.ravel([opened, closed], "F"),
        np.ravel([stood - closed + opened, stood], "F"),
    )
    return np.asarray(times - np.interp(times, edges, amounts))


def time_by_work(
    names: Sequence[str], starts: Floats, ends: Floats, convolves: NDArray[np.bool_]
) -> dict[Work, float]:
    """The busy time in which no convolution ran, with the largest kind first.

    A collective's kernel mostly waits beside the others, so it counts only while it runs alone.
    """
    kinds = list(Work)
    numbers = np.array([kinds.index(work_of(name)) for name in names], np.int64)
    talks = ~convolves & (numbers == kinds.index(Work.COMMUNICATION))
    totals = np.zeros(len(kinds))
    for own, first in ((~convolves & ~talks, convolves), (talks, ~talks)):
        clock = functools.partial(_stopped_during, starts[first], ends[first])
        shares = shared_us(clock(starts[own]), clock(ends[own]))
        totals += np.bincount(numbers[own], shares, len(kinds))
    ranked = sorted(zip(kinds, totals.round(DIGITS).tolist(), strict=True), key=lambda p: -p[1])
    return {kind: time_us for kind, time_us in ranked if time_us > 0}
