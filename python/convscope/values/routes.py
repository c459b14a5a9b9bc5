"""The one registry of routes. No other code knows a route by name.

It is in Python so that saved files are described and merged with no extension. The build writes
C++'s table from it. csrc/kernels/common/route.h says what a route's code gives.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from convscope.values.ids import AlgorithmId

# A tune compiles and times this many of a route's configurations, which come best first.
CONFIGS_TRIED = 3


class Trait(enum.Flag):
    NONE = 0
    FIRST = enum.auto()  # worth trying first, on depthwise layers and where cuDNN's choice fails
    ANY_SIZE = enum.auto()  # nothing is planned or compiled for a new size of a layer
    SLOWER_TWIN = enum.auto()  # of another route, so only of use for any size
    CUBLAS = enum.auto()  # which older torch refuses under determinism
    LINEAR = enum.auto()  # it does what nn.Linear would
    OTHER_LAYOUT = enum.auto()  # gives cuDNN the whole problem, so its engines get a deep search
    FOLDS = enum.auto()  # helps channels-last only, so it is also tried in the other layout
    BIAS = enum.auto()  # changes only the bias's kernels, so it is tried around the leading engines
    SPLITS = enum.auto()  # adds copies and launches, so pays only where the whole does not fit
    LESS_WORK = enum.auto()  # it leaves products out, so plain cores may win with it
    TILES = enum.auto()  # compiled for each configuration, which only a large dense layer repays


class Route(NamedTuple):
    name: str
    code: str  # the C++ call that makes it
    words: str
    traits: Trait = Trait.NONE
    version: int = 1  # raise it when its kernels change, and its picks are tuned again

    @property
    def id(self) -> AlgorithmId:
        return AlgorithmId(f"route:{self.name}")


def registry(*routes: Route) -> dict[str, Route]:
    names = [route.name for route in routes]
    if twice := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Two routes are named {min(twice)}.")
    return dict(zip(names, routes, strict=True))


ROUTES = registry(
    Route("direct", "direct::one_size()", "convscope's direct kernel", Trait.FIRST, version=2),
    Route(
        "implicit_gemm",
        "implicit_gemm::route()",
        "convscope's implicit GEMM for any size",
        Trait.ANY_SIZE,
    ),
    Route(
        "direct_any_size",
        "direct::any_size()",
        "convscope's direct kernel for any size",
        Trait.ANY_SIZE | Trait.SLOWER_TWIN,
        version=2,
    ),
    Route("tiled", "tiled::route()", "convscope's tiled tensor-core kernel", Trait.TILES),
    Route("relayout", "relayout::route()", "in the other layout", Trait.OTHER_LAYOUT),
    Route(
        "pad_channels",
        "relayout::route_padded()",
        "in channels-last, with channels padded",
        Trait.OTHER_LAYOUT,
    ),
    Route("bias", "own_bias::route()", "convscope's bias kernels", Trait.BIAS),
    Route("fused_bias", "own_bias::route_fused()", "the bias fused by cuDNN"),
    Route("matmul", "matmul::route()", "one cuBLAS matrix product", Trait.CUBLAS | Trait.LINEAR),
    Route("fft", "fft::route()", "FFT, by cuFFT", Trait.CUBLAS),
    Route("space_to_depth", "space_to_depth::route()", "stride turned into channels"),
    Route("crop", "crop::route()", "filter cropped to the image", Trait.LESS_WORK),
    Route("as_gradient", "as_gradient::route()", "as a filter's gradient"),
    Route("fold_width", "fold_width::route()", "columns folded into channels", Trait.FOLDS),
    *(
        Route(f"split_{axis}_{n}", f"split::{axis}({n})", f"{what} split in {n}", Trait.SPLITS)
        for axis, what in (("batch", "batch"), ("space", "image"))
        for n in (2, 8, 32)
    ),
)
# Saved picks may name these. Their inner algorithm then runs, if it passes the result check.
RETIRED = ("fold_batch",)


def routes_with(traits: Trait) -> list[Route]:
    """With any of them, in the registry's order."""
    return [route for route in ROUTES.values() if route.traits & traits]


def has_trait(algorithm: AlgorithmId, traits: Trait) -> bool:
    """Whether its outermost route has any of them."""
    route = ROUTES.get(algorithm.route or "")
    return route is not None and bool(route.traits & traits)
