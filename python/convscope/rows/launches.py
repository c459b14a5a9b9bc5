"""The kernels that one call launched, and which of its passes each belongs to."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from convscope.rows.kernel_names import REMEMBERED_NAMES, kind_of, short_name, stem, sums_parts
from convscope.values.words import KernelKind

DATA, FILTER = "backward_data", "backward_filter"

_FILTER_KERNEL = re.compile(r"wgrad|(?<!d)grad_weight|backward_weight|cudnn_\w*splitk", re.I)
# A transposed layer's data gradient is a forward convolution, and some engines run any data
# gradient as one. No filter gradient has such a name.
_DATA_KERNEL = re.compile(
    r"dgrad|fprop|deconv|convolve|winograd(forward|tiles)|_[shi]\d*cudnn_|conv\wd_(grouped|c1_k1)"
    r"|depthwise\w*backward|col2(im|vol)",
    re.I,
)
_LAST_OF_ITS_PASS = re.compile(r"c2r|fft_clip|winograd\w*output", re.I)
_DIRECTION = re.compile(r"nchwtonhwc|nhwctonchw|tofolded", re.I)


class KernelLaunch(NamedTuple):
    """One kernel, memset or copy on the GPU.

    name: in full, as the profiler gives it.
    start_us, end_us: on the GPU. All launches must share one clock.
    operator: the outermost one that it was launched within, such as "aten::add_" or
        "aten::contiguous", apart from the convolution's and its backend's; "" if there is none.
    device: the GPU's index. Time on different GPUs never overlaps.
    pass_: the pass that it served, where that was seen.
    """

    name: str
    start_us: float
    end_us: float
    operator: str = ""
    device: int = 0
    pass_: str | None = None

    @property
    def kind(self) -> KernelKind:
        return kind_of(self.name, self.operator)


@functools.lru_cache(REMEMBERED_NAMES)
def pass_named_by(name: str) -> str | None:
    """Which pass of a backward call a kernel's name says that it serves."""
    if kind_of(name) != KernelKind.CONVOLUTION:
        return None
    text = stem(name)
    return FILTER if _FILTER_KERNEL.search(text) else DATA if _DATA_KERNEL.search(text) else None


def divide(
    launches: Sequence[KernelLaunch], passes: Collection[str]
) -> dict[str, list[KernelLaunch]]:
    """Shares a call's launches, given in the order made, among the passes that it ran.

    The bias gradient goes with the filter's, the other gradient of a parameter.
    """
    if len(passes) == 1:
        return {pass_: list(launches) for pass_ in passes}
    shares: dict[str, list[KernelLaunch]] = {DATA: [], FILTER: []}
    rest = [launch for launch in launches if launch.kind != KernelKind.BIAS]
    seen = [launch.pass_ for launch in rest]
    for launch, pass_ in zip(rest, seen if all(seen) else _passes_by_name(rest), strict=True):
        shares[FILTER if pass_ == FILTER else DATA].append(launch)
    shares[FILTER] += [launch for launch in launches if launch.kind == KernelKind.BIAS]
    return shares


def _passes_by_name(launches: Sequence[KernelLaunch]) -> list[str | None]:
    """One pass runs after the other, so the question is where the first one ends."""
    named = [pass_named_by(launch.name) for launch in launches]
    proper = [i for i, launch in enumerate(launches) if _does_the_product(launch)]
    # cuDNN takes the data first, and PyTorch's 2-D depthwise kernels the filter.
    both = DATA in named and FILTER in named
    first, second = (DATA, FILTER)
    if both and named.index(FILTER) < named.index(DATA):
        first, second = second, first
    if first in named:
        last = max(i for i, pass_ in enumerate(named) if pass_ == first)
    elif second in named:
        last = max((i for i in proper if i < named.index(second)), default=-1)
    else:  # two matrix products, say, or two FFTs
        last = proper[(len(proper) - 1) // 2] if proper else -1
    end = _end_of_pass(launches, last) if last >= 0 else 0
    return [first if i < end else second for i in range(len(launches))]


def _does_the_product(launch: KernelLaunch) -> bool:
    transform = re.search(r"fft|winograd", short_name(launch.name), re.I)
    return launch.kind == KernelKind.CONVOLUTION and not transform and not sums_parts(launch.name)


def _direction(launch: KernelLaunch) -> str | None:
    match = _DIRECTION.search(short_name(launch.name))
    return match[0].lower() if match else None


def _end_of_pass(launches: Sequence[KernelLaunch], last: int) -> int:
    """After its product, a pass sums its parts, and undoes what it did to its inputs."""
    end = last + 1
    while end < len(launches) and (
        sums_parts(launches[end].name) or _LAST_OF_ITS_PASS.search(short_name(launches[end].name))
    ):
        end += 1
    # The first change of each kind is to an input. PyTorch's own copies are never undone.
    to_undo: dict[KernelKind, str | None] = {
        launch.kind: _direction(launch)
        for launch in reversed(launches[: last + 1])
        if launch.kind in (KernelKind.LAYOUT, KernelKind.PADDING) and not launch.operator
    }
    while end < len(launches) and not launches[end].operator and launches[end].kind in to_undo:
        direction = to_undo.pop(launches[end].kind)
        if direction and direction == _direction(launches[end]):
            break
        end += 1
    return end
