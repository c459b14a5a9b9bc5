"""The text that names one algorithm, or a pattern over them. No other module takes it apart.

csrc/core/ids.h reads the same grammar, and tests/samples/ids.tsv holds the two to each other.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from convscope.errors import InputError

FAMILIES = ("fft", "winograd", "tensor_core", "tf32", "nondeterministic", "runtime_compiled")
LEGACY_NAMES = (
    "IMPLICIT_GEMM",
    "IMPLICIT_PRECOMP_GEMM",
    "GEMM",
    "DIRECT",
    "FFT",
    "FFT_TILING",
    "WINOGRAD",
    "WINOGRAD_NONFUSED",
    "ALGO_0",
    "ALGO_1",
    "ALGO_3",
)
LEGACY_MATH = ("DEFAULT", "TENSOR_OP", "TENSOR_OP_ALLOW_CONVERSION", "FMA")

_ENGINE = re.compile(r"eng([0-9]{1,9})((?:_k[0-9]{1,9}=-?[0-9]{1,18})*)")
_KNOB = re.compile(r"_k([0-9]+)=(-?[0-9]+)")
_LEGACY = re.compile(r"legacy:([^+]*)(\+(.*))?")
_ROUTE = re.compile(r"route:([a-z0-9_]+)((?::[a-z0-9_]+=[0-9]{1,9})*)(?:/(.{1,300}))?")
_PARAMETER = re.compile(r":([a-z0-9_]+)=([0-9]+)")


class AlgorithmId(str):
    """One exact algorithm: `eng46_k2=4`, `legacy:FFT`, `native`, `route:relayout/eng0`.

    A route's id may have parameters, as an engine's has knobs: `route:NAME:rows=64:stages=2`.
    Any text is accepted, since a later release may save kinds of id that this one does not know.
    """

    __slots__ = ()

    @classmethod
    def of_engine(cls, engine: int, knobs: Mapping[int, int]) -> AlgorithmId:
        return cls(f"eng{engine}" + "".join(f"_k{k}={v}" for k, v in sorted(knobs.items())))

    @property
    def engine(self) -> int | None:
        """Its number, if this is one of the graph API's engines."""
        match = _ENGINE.fullmatch(self)
        return int(match[1]) if match else None

    @property
    def knobs(self) -> dict[int, int]:
        match = _ENGINE.fullmatch(self)
        return {int(k): int(v) for k, v in _KNOB.findall(match[2])} if match else {}

    def with_knob(self, knob: int, value: int) -> AlgorithmId:
        assert self.engine is not None
        return AlgorithmId.of_engine(self.engine, self.knobs | {knob: value})

    @property
    def legacy_name(self) -> str | None:
        match = _LEGACY.fullmatch(self)
        return match[1] if match else None

    @property
    def legacy_math(self) -> str | None:
        """None if it is the problem's plain one."""
        match = _LEGACY.fullmatch(self)
        return match[3] if match else None

    @property
    def route(self) -> str | None:
        """The route's name, if this is one."""
        match = _ROUTE.fullmatch(self)
        return match[1] if match else None

    @property
    def routes(self) -> list[str]:
        """The names of all its routes, outermost first."""
        return [self.route, *(self.inner.routes if self.inner else ())] if self.route else []

    @property
    def parameters(self) -> dict[str, int]:
        """The route's configuration."""
        match = _ROUTE.fullmatch(self)
        return {k: int(v) for k, v in _PARAMETER.findall(match[2])} if match else {}

    @property
    def inner(self) -> AlgorithmId | None:
        """The algorithm that a route hands its convolution on to."""
        match = _ROUTE.fullmatch(self)
        return AlgorithmId(match[3]) if match and match[3] else None

    @property
    def innermost(self) -> AlgorithmId:
        return self.inner.innermost if self.inner else self

    @property
    @functools.lru_cache(4096)  # noqa: B019 (the tuner asks these of every pair of candidates)
    def is_cudnn(self) -> bool:
        """An engine or a legacy algorithm. These ids mean something for one pass only."""
        return self.engine is not None or self.legacy_name is not None

    @property
    def without_inner(self) -> AlgorithmId:
        """Nor with its parameters."""
        return AlgorithmId(f"route:{self.route}") if self.route else self

    @property
    @functools.lru_cache(4096)  # noqa: B019
    def without_knobs(self) -> AlgorithmId:
        if inner := self.inner:
            return AlgorithmId(f"{self.without_inner}/{inner.without_knobs}")
        return self.without_inner if self.engine is None else AlgorithmId.of_engine(self.engine, {})


NATIVE = AlgorithmId("native")


class Selector(str):
    """A pattern over algorithms, as users type them: an id, `eng46`, `route:fft`, `winograd`."""

    __slots__ = ()

    @classmethod
    def parse(cls, given: object) -> Selector:
        """Gives it its one spelling. Takes anything with an `id` too, such as a candidate."""
        text = getattr(given, "id", given)
        return cls(_spelling(text.strip().lower() if isinstance(text, str) else "", text))

    @property
    def pattern(self) -> AlgorithmId:
        """The parts of an id that it fixes."""
        return AlgorithmId(self)


# The first choice of PyTorch's heuristic mode. Users cannot type it.
HEURISTIC = Selector("")


def _spelling(text: str, given: object) -> str:
    if text == NATIVE or text in FAMILIES:
        return text
    if match := _ENGINE.fullmatch(text):
        knobs = AlgorithmId(text).knobs
        if len(knobs) < len(_KNOB.findall(match[2])):
            raise InputError(f"{given!r} sets a knob twice.")
        return AlgorithmId.of_engine(int(match[1]), knobs)
    if match := _ROUTE.fullmatch(text):
        parameters = AlgorithmId(text).parameters
        if len(parameters) < match[2].count("="):
            raise InputError(f"{given!r} sets a parameter twice.")
        own = f"route:{match[1]}" + "".join(f":{k}={v}" for k, v in sorted(parameters.items()))
        return own + (f"/{_spelling(match[3], match[3])}" if match[3] else "")
    if match := _LEGACY.fullmatch(text):
        if match[1].upper() not in LEGACY_NAMES:
            known = ", ".join(LEGACY_NAMES)
            raise InputError(f"{given!r} is no legacy algorithm. They are: {known}.")
        if match[2] and match[3].upper() not in LEGACY_MATH:
            known = ", ".join(LEGACY_MATH)
            raise InputError(f"{given!r} has no known math type. They are: {known}.")
        return f"legacy:{match[1].upper()}{(match[2] or '').upper()}"
    raise InputError(
        f"{given!r} is not an algorithm. Give an engine (eng46, eng46_k2=4_k5=2), a legacy name "
        f"(legacy:WINOGRAD), a route (route:matmul), native, or a family ({', '.join(FAMILIES)})."
    )
