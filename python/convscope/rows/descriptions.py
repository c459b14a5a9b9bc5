"""An algorithm in the words that people know. What cannot be told is left out."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from convscope.rows.kernel_names import short_name, stem, sums_parts
from convscope.rows.kernels import Kernel
from convscope.values.ids import AlgorithmId
from convscope.values.routes import ROUTES
from convscope.values.words import FUSED, KernelKind

IMPLICIT_GEMM = "implicit GEMM"
PRECOMPUTED = "implicit GEMM with precomputed indices"
EXPLICIT_GEMM = "im2col and GEMM"
FALLBACK = "cuDNN's generic fallback kernel"
# Plain loops for any shape, such as dgrad_engine, wgrad_alg0_engine and convolve_common_engine.
FALLBACK_NAMES = r"([dw]grad|convolve)\w*_engine|[dw]grad\w*_alg\d"
DEPTHWISE = "PyTorch's depthwise kernel"

# The first that any kernel matches names the method. Winograd, FFT and im2col come before GEMM,
# since they launch a plain matrix product too.
METHODS = tuple(
    (re.compile(pattern, re.I), words)
    for pattern, words in (
        (r"winograd", "Winograd"),
        (r"fft|mult_and_sum_complex|cgemm|cf32cf32", "FFT"),
        (r"conv_depthwise[23]d", DEPTHWISE),
        (r"im2col\w*kernel|col2im|vol2col|col2vol|vol2im|explicit_convolve", EXPLICIT_GEMM),
        (r"grouped_direct", "direct grouped convolution"),
        (r"c1_k1|depthwise", "direct depthwise convolution"),
        (r"precomputed_(convolve|common)", PRECOMPUTED),
        (r"implicit_?gemm|implicit_convolve|_[shi]\d*cudnn_", IMPLICIT_GEMM),
        (r"(fprop|dgrad|wgrad)_(optimized|analytic|fixed_channels|few_channels)", IMPLICIT_GEMM),
        (r"cutlass\w*_conv\dd_\w*(fprop|dgrad|wgrad)", IMPLICIT_GEMM),
        (FALLBACK_NAMES, FALLBACK),
        (r"gemm|gemv|nvjet", "matrix product"),
    )
)
TENSOR_CORES = re.compile(r"tensorop|tensor\d+x\d+x\d+|warpgroupsize|wmma|[shi](884|1688|16816)")
PLAIN_CORES = re.compile(rf"ffma|simt|_scudnn|convolve(Nd)?_[sd]gemm|_sgemm_|{FALLBACK_NAMES}")
# CUTLASS gives the instruction's shape too, but never after an underscore.
TILE = re.compile(r"(?:tilesize|_)(\d{2,3})x(\d{2,3})(?:x\d+)?(?=_|$)")
TILE_IN_TEMPLATE = re.compile(r"GemmShape(?:<|ILi)(\d+)(?:, ?|ELi)(\d+)")

LEGACY = {
    "IMPLICIT_GEMM": IMPLICIT_GEMM,
    "IMPLICIT_PRECOMP_GEMM": PRECOMPUTED,
    "GEMM": EXPLICIT_GEMM,
    "DIRECT": "direct convolution",
    "FFT": "FFT",
    "FFT_TILING": "tiled FFT",
    "WINOGRAD": "Winograd",
    "WINOGRAD_NONFUSED": "non-fused Winograd",
}
BACKENDS = {
    "cudnn": "cuDNN",
    "cudnn_legacy": "cuDNN's legacy API",
    FUSED: "cuDNN",
    "cuda_depthwise2d": DEPTHWISE,
    "cuda_depthwise3d": DEPTHWISE,
    "native": "PyTorch's own kernel",
    "empty": "nothing, as the batch is empty",
    "mkldnn": "oneDNN",
    "mkldnn_transpose": "oneDNN",
    "miopen": "MIOpen",
    "nnpack": "NNPACK",
    "xnnpack": "XNNPACK",
    "winograd3x3_depthwise": "PyTorch's depthwise Winograd kernel",
    "slow2d": f"PyTorch's {EXPLICIT_GEMM}",
    "slow3d": f"PyTorch's {EXPLICIT_GEMM}",
    "slow_dilated2d": f"PyTorch's {EXPLICIT_GEMM}",
    "slow_dilated3d": f"PyTorch's {EXPLICIT_GEMM}",
    "slow_transpose2d": "PyTorch's GEMM and col2im",
    "slow_transpose3d": "PyTorch's GEMM and col2im",
}
# These leave the method open, so notes and kernels say more than they do.
OPEN_BACKENDS = ("cudnn", "cudnn_legacy", FUSED, "native", "miopen")


def describe(
    algorithm: AlgorithmId | None,
    backend: str = "cudnn",
    notes: Collection[str] = (),
    kernels: Sequence[Kernel] = (),
) -> str:
    """Such as "implicit GEMM, tensor cores, 128x128 tile, with 3 layout transposes"."""
    # The heaviest kernel speaks first.
    proper = [k for k in kernels if k.kind == KernelKind.CONVOLUTION and not sums_parts(k.name)]
    names = [k.name for k in sorted(proper, key=lambda kernel: -kernel.time_us)]
    method = _method(algorithm, backend, notes, names)
    parts = [method, _cores(notes, names)]
    if "GEMM" in method or "matrix product" in method:
        parts.append(_tile(names))
    if "runtime_compiled" in notes:
        parts.append("compiled at run time")
    if backend == FUSED:
        parts.append("fused with a ReLU")
    return ", ".join(filter(None, [*parts, _extras(kernels)]))


def _method(
    algorithm: AlgorithmId | None, backend: str, notes: Collection[str], names: Sequence[str]
) -> str:
    if algorithm and (route := algorithm.route):
        known = ROUTES.get(route)  # a file may be from another release
        words = known.words if known else f"convscope's {route.replace('_', ' ')} route"
        if algorithm.parameters:
            words += f" ({', '.join(f'{k} {v}' for k, v in algorithm.parameters.items())})"
        inner = _named_method(algorithm.innermost, notes, names) if algorithm.inner else None
        return f"{words}: {inner}" if inner else words
    if backend in BACKENDS and backend not in OPEN_BACKENDS:
        return BACKENDS[backend]
    return _named_method(algorithm, notes, names) or BACKENDS.get(backend, "unknown method")


def _named_method(
    algorithm: AlgorithmId | None, notes: Collection[str], names: Sequence[str]
) -> str | None:
    if algorithm and (legacy := LEGACY.get(algorithm.legacy_name or "")):
        return legacy
    if "fft" in notes:
        return "FFT"
    if any(note.startswith("winograd") for note in notes):
        return "Winograd"
    shorts = list(map(short_name, names))
    return next((words for pattern, words in METHODS if any(map(pattern.search, shorts))), None)


def _cores(notes: Collection[str], names: Sequence[str]) -> str:
    stems = list(map(stem, names))
    if "tensor_core" in notes or any(TENSOR_CORES.search(text.lower()) for text in stems):
        return "tensor cores"
    return "no tensor cores" if stems and all(map(PLAIN_CORES.search, stems)) else ""


def _tile(names: Sequence[str]) -> str:
    for name in names:
        if match := TILE.search(short_name(name)) or TILE_IN_TEMPLATE.search(name):
            return f"{match[1]}x{match[2]} tile"
    return ""


def _extras(kernels: Sequence[Kernel]) -> str:
    extras = []
    if count := round(sum(k.launches for k in kernels if k.kind == KernelKind.LAYOUT)):
        extras.append(f"{count} layout transpose{'s' if count > 1 else ''}")
    if any(kernel.kind == KernelKind.PADDING for kernel in kernels):
        extras.append("padding")
    return f"with {' and '.join(extras)}" if extras else ""
