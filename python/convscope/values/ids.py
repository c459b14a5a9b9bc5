"""The text that names an algorithm, or a family of them."""

from __future__ import annotations

import re

from convscope.errors import InputError

NATIVE = "native"
DIRECT = "route:direct"
FAMILIES = ("fft", "winograd", "tensor_core", "nondeterministic", "runtime_compiled")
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
_ROUTE = re.compile(r"(route:[a-z0-9_]+)(?:/(.{1,300}))?")


def engine_id(engine: int, knobs: dict[int, int]) -> str:
    return f"eng{engine}" + "".join(f"_k{kind}={value}" for kind, value in sorted(knobs.items()))


def parse_engine(text: str) -> tuple[int, dict[int, int]] | None:
    match = _ENGINE.fullmatch(text)
    if not match:
        return None
    pairs = re.findall(r"_k(\d+)=(-?\d+)", match[2])
    knobs = {int(kind): int(value) for kind, value in pairs}
    if len(knobs) < len(pairs):
        raise InputError(f"{text!r} sets a knob twice.")
    return int(match[1]), knobs


def normalise(selector: object) -> str:
    """The one spelling of an id or family. Accepts anything with an `id`, such as a candidate."""
    given = getattr(selector, "id", selector)
    text = given.strip().lower() if isinstance(given, str) else ""
    if text == NATIVE or text in FAMILIES:
        return text
    if engine := parse_engine(text):
        return engine_id(*engine)
    if route := _ROUTE.fullmatch(text):
        return route[1] + (f"/{normalise(route[2])}" if route[2] else "")
    if text.startswith("legacy:"):
        name, plus, math = text.removeprefix("legacy:").upper().partition("+")
        if name not in LEGACY_NAMES:
            raise InputError(
                f"{given!r} is no legacy algorithm. They are: {', '.join(LEGACY_NAMES)}."
            )
        if plus and math not in LEGACY_MATH:
            raise InputError(
                f"{given!r} has no known math type. They are: {', '.join(LEGACY_MATH)}."
            )
        return f"legacy:{name}{plus}{math}"
    raise InputError(
        f"{given!r} is not an algorithm. Give an engine (eng46, eng46_k2=4_k5=2), a legacy name "
        f"(legacy:WINOGRAD), a route (route:matmul), native, or a family ({', '.join(FAMILIES)})."
    )


def engine_of(algorithm: str) -> str:
    """The id without its knobs."""
    return algorithm.partition("_k")[0]


def is_cudnn(algorithm: str) -> bool:
    """An engine or a legacy algorithm. These ids mean something for one pass only."""
    return algorithm.startswith(("eng", "legacy:"))


def has_engine_number(algorithm: str) -> bool:
    """Such an id means nothing under another cuDNN version or GPU."""
    return algorithm.rpartition("/")[2].startswith("eng")
