"""What a kernel's name says about it. cuDNN does not say what its kernels are for."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from convscope.values.words import KernelKind

LONGEST_NAME = 200
REMEMBERED_NAMES = 8192  # a large job has a few hundred distinct kernels

_PADDING = re.compile(r"addpadding|slicec|constant_pad", re.I)
_LAYOUT = re.compile(
    r"nchwtonhwc|nhwctonchw|tensortransform|transpose_read|generictranspose|folded|converttensor"
    r"|transpose(warp|block|direct|device)|_copy_kernel|direct_copy|convscope_transpose",
    re.I,
)
_SUMS_PARTS = re.compile(
    r"reducesplitk|splitkreduce|split_k_kernel|segment_k_reduction|reduce_kernel|(?<!serial)_reduce\b"
    r"|reduce_wgrad",
    re.I,
)
_OTHER = re.compile(
    r"^mem(set|cpy)|compute\w*(offsets|indices|masks)|init_device_workspace|scale\w*(tensor|filter)"
    r"|scal_kernel|settensor|op_generic_tensor|fillfunctor|fillptrarray|(flip|pack)_filter|reorder"
    r"|catarray|cask_\w*shader",
    re.I,
)
_BIAS = re.compile(r"convscope_\w*bias|calc_bias_diff")
_KINDS = {
    _PADDING: KernelKind.PADDING,
    _LAYOUT: KernelKind.LAYOUT,
    _BIAS: KernelKind.BIAS,
    _OTHER: KernelKind.OTHER,
}
_OPERATORS = {
    KernelKind.BIAS: ("aten::add_", "aten::sum"),
    KernelKind.OTHER: ("aten::add", "aten::relu_"),  # what is left of a fused call
    KernelKind.PADDING: ("aten::pad", "aten::constant_pad_nd"),
    KernelKind.LAYOUT: ("aten::contiguous", "aten::clone", "aten::to", "aten::_to_copy"),
}


def _mangled_words(name: str) -> Iterator[str]:
    while length := re.search(r"[0-9]+", name):
        end = length.end() + int(length[0])
        yield name[length.end() : end]
        name = name[end:]


@functools.lru_cache(REMEMBERED_NAMES)
def short_name(name: str) -> str:
    """Without namespaces and arguments, which JSON and CSV keep."""
    if name.startswith("_Z"):  # too long for the profiler to demangle
        words = [word for word in _mangled_words(name) if word[:1].isupper()] or [name]
    else:
        bare = name.removeprefix("void ").replace("(anonymous namespace)::", "")
        words = [part.rpartition("::")[2].strip() for part in re.split(r"[<(>,]", bare)]
    # CUTLASS calls every kernel Kernel, and names it in the template argument.
    return (words[1] if words[0] in ("Kernel", "Kernel2") and words[1:] else words[0])[
        :LONGEST_NAME
    ]


@functools.lru_cache(REMEMBERED_NAMES)
def stem(name: str) -> str:
    """The part of a name that says what the kernel does."""
    # ATen's elementwise kernels and CUTLASS's unnamed ones say it in their template arguments.
    short = short_name(name)
    generic = short.endswith(("elementwise_kernel", "ImplicitGemmConvolution", "device_kernel"))
    return name if generic else short


def sums_parts(name: str) -> bool:
    """It adds up the partial results of a convolution that was split."""
    return bool(_SUMS_PARTS.search(short_name(name)))


@functools.lru_cache(REMEMBERED_NAMES)
def kind_of(name: str, operator: str = "") -> KernelKind:
    """`operator` is the one that the convolution called, if the kernel was launched within one.

    PyTorch adds a bias, and pads, with kernels that it uses for much else.
    """
    kinds = [kind for kind, operators in _OPERATORS.items() if operator in operators]
    kinds += [kind for pattern, kind in _KINDS.items() if pattern.search(stem(name))]
    return kinds[0] if kinds else KernelKind.CONVOLUTION
