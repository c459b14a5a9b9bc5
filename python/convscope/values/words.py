"""The fixed words that results use. Each is a `str`, so JSON and `==` see plain text."""

from __future__ import annotations

import enum
from typing import TypeVar

W = TypeVar("W", bound="Word")

# The backend of a call that cuDNN fused with a ReLU. Its graph has engine numbers of its own.
FUSED = "cudnn_fused"


class Word(str, enum.Enum):
    """A file from a later release may hold a value that is not listed. It is kept as it is."""

    @classmethod
    def _missing_(cls: type[W], value: object) -> W | None:
        if not isinstance(value, str):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_, unknown._value_ = value.upper(), value
        return unknown

    def __str__(self) -> str:
        return str.__str__(self)

    def __repr__(self) -> str:
        return str.__repr__(self)

    def __hash__(self) -> int:
        return str.__hash__(self)


class Basis(Word):
    """How a result came to be known."""

    OBSERVED = "observed"  # PyTorch was seen to do it
    MEASURED = "measured"  # convscope ran it
    LISTED = "listed"  # cuDNN offered it on a real GPU, and nothing ran
    PREDICTED = "predicted"  # cuDNN offered it for a description of a GPU


class KernelKind(Word):
    """What a kernel does for its convolution."""

    CONVOLUTION = "convolution"  # the arithmetic, with the transforms and sums of its method
    LAYOUT = "layout"  # transposes, and copies into another layout or type
    PADDING = "padding"  # adds channels or borders, or cuts them off again
    BIAS = "bias"  # adds the bias, or sums its gradient
    OTHER = "other"  # clears memory, builds index tables, scales
    HELPER = "helper"  # in `profile --kernels`, whatever is neither convolution nor layout


class Work(Word):
    """What a kernel does that belongs to none of a recording's rows."""

    MATMUL = "matmul"
    ATTENTION = "attention"
    RECURRENT = "recurrent"
    NORMALISATION = "normalisation"
    ELEMENTWISE = "elementwise"
    COPY = "copy"  # with casts, concatenation, padding and indexing
    REDUCTION = "reduction"  # with softmax and sorting
    RESAMPLING = "resampling"  # pooling and upsampling
    FFT = "fft"
    OPTIMIZER = "optimizer"  # whatever works on lists of tensors
    COMMUNICATION = "communication"
    CONVOLUTION = "convolution"  # one that was not seen as a call, or an autotuner's trial
    OTHER = "other"


class Bound(Word):
    """Which of the GPU's limits sets a problem's floor."""

    COMPUTE = "compute"
    MEMORY = "memory"


class CeilingSource(Word):
    """Where a figure for a GPU's limit comes from."""

    MEASURED = "measured"
    DERIVED = "derived"


class Status(Word):
    """What became of a candidate, in the order in which results show them."""

    OK = "ok"
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"
    SKIPPED = "skipped"
    REFUSED = "refused"
    LISTED = "listed"  # it has not been tried


class Verdict(Word):
    """What the check made of a call's real result, mildest first."""

    OK = "ok"
    INHERITED = "inherited"  # the inputs already held NaN or Inf
    OVERFLOW = "overflow"  # they were finite, and the true result does not fit the type
    WRONG = "wrong"  # the algorithm is at fault


class Cause(Word):
    """Why two runs part at a call."""

    INPUTS = "inputs"  # the operands differed already
    ALGORITHM = "algorithm"  # equal operands, and another algorithm, GPU, cuDNN or precision
    NONDETERMINISTIC = "nondeterministic"  # equal operands and algorithm


class Note(Word):
    """The notes on an algorithm that convscope acts on. cuDNN has more."""

    FFT = "fft"
    WINOGRAD = "winograd"
    TENSOR_CORE = "tensor_core"
    NONDETERMINISTIC = "nondeterministic"
    RUNTIME_COMPILED = "runtime_compiled"
    SPREADS = "spreads_nan_and_inf"  # further than the filter reaches
    LOSES = "loses_nan_or_inf"  # turns them into finite numbers; the result check finds this


class Chosen(Word):
    """Who chose the algorithm of a recording's row, and how."""

    HEURISTIC = "heuristic"
    AUTOTUNED = "autotuned"
    CACHED = "cached"  # by PyTorch, before the recording began
    FORCED = "forced"
    BAN = "ban"
    PICK = "pick"
    NEARBY = "nearby"  # the pick of a nearby size
    UNSEEN = "unseen"  # under picks that had none for it
    FALLBACK = "fallback"  # by PyTorch, since a rule could not be kept
    PREDICTED = "predicted"
    UNRELIABLE = "unreliable"  # predicted, for a kind of problem where that is often wrong


BY_A_RULE = (Chosen.FORCED, Chosen.BAN, Chosen.PICK, Chosen.NEARBY)
