"""How a pick was made: its `source`, such as "tune effort=high cudnn-only"."""

from __future__ import annotations

from dataclasses import dataclass

from convscope.values.ids import AlgorithmId
from convscope.values.routes import RETIRED, ROUTES

FROZEN = "frozen"
# Raise it when the kernels that all routes share change, or what may be picked. Every older pick
# still applies, and is tuned again. A route's own kernels have their version in the registry.
KERNELS_VERSION = 5
_SWITCHES = {
    "cudnn_only": "cudnn-only",
    "allow_nan_spread": "allow-nan-spread",
    "cuda_graphs": "cuda-graphs",
    "cudnn_off": "cudnn-off",
    "batch_invariant": "batch-invariant",
    "busy_gpu": "busy-gpu",
    "for_compiled": "for-compiled",
}
_UNFINISHED = "unfinished"


def kernels_version(*algorithms: str | None) -> int:
    """For a pick of these, made today. It rises with the version of each route that they name,
    and when one is retired."""
    names = {name for algorithm in algorithms for name in AlgorithmId(algorithm or "").routes}
    rises = [ROUTES[name].version - 1 for name in names if name in ROUTES]
    return KERNELS_VERSION + sum(rises) + len(names.intersection(RETIRED))


@dataclass(frozen=True)
class Provenance:
    effort: str | None  # None: nothing was timed, and the pick is what a recording showed
    cudnn_only: bool = False
    allow_nan_spread: bool = False
    cuda_graphs: bool = False
    cudnn_off: bool = False  # the job had switched cuDNN off for this problem
    batch_invariant: bool = False
    busy_gpu: bool = False  # other work ran beside the tune, so its times are unsound
    for_compiled: bool = False  # nobody gave this problem: it is a form that compiled code may have
    max_workspace: int | None = None
    finished: bool = True  # false if time ran out, or there was trouble
    other_words: tuple[str, ...] = ()  # a later release's

    @classmethod
    def parse(cls, source: str | None) -> Provenance | None:
        """None for a pick that was written by hand."""
        if source == FROZEN:
            return cls(None)
        first, *words = (source or "").split() or [""]
        given = {name: value for name, _, value in (word.partition("=") for word in words)}
        if first != "tune" or "effort" not in given:
            return None
        limit = given.pop("max-workspace") if given.get("max-workspace", "").isdecimal() else None
        on = {field: given.pop(word, None) is not None for field, word in _SWITCHES.items()}
        return cls(
            effort=given.pop("effort"),
            max_workspace=None if limit is None else int(limit),
            finished=given.pop(_UNFINISHED, None) is None,
            other_words=tuple(f"{k}={v}" if v else k for k, v in given.items()),
            **on,
        )

    @property
    def tuned(self) -> bool:
        return self.effort is not None

    def __str__(self) -> str:
        if not self.tuned:
            return FROZEN
        words = [f"tune effort={self.effort}"]
        words += [word for field, word in _SWITCHES.items() if getattr(self, field)]
        if self.max_workspace is not None:
            words.append(f"max-workspace={self.max_workspace}")
        words += self.other_words
        if not self.finished:
            words.append(_UNFINISHED)
        return " ".join(words)
