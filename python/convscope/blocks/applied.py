"""What an apply block has met."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Any

import msgspec

from convscope.blocks.block import warn
from convscope.errors import Error, InputError
from convscope.native.toolchain import toolchain
from convscope.picks.coverage import differences
from convscope.picks.file import Picks
from convscope.results.coverage import STAYED_FUSED, Coverage
from convscope.values.device import CPU, parse_device
from convscope.values.environment import Environment, cudnn_version_text
from convscope.values.problem import Problem

if TYPE_CHECKING:
    from convscope.native import _C


class _Counts(msgspec.Struct):
    """As in csrc/force/coverage.h."""

    calls: int
    picked: int
    nearby: int
    declined: int
    heuristic: int
    fused: int
    unseen: list[tuple[dict[str, Any], int]]
    elsewhere: list[tuple[str, int]]

    def problems(self) -> list[tuple[Problem, int]]:
        found = []
        for data, calls in self.unseen:
            with contextlib.suppress(InputError):  # torch runs some that Problem cannot describe
                found.append((Problem.from_dict(data), calls))
        return found


class _Prepared(msgspec.Struct):
    """As in csrc/force/prepare_picks.h."""

    ready: int
    failed: int
    messages: list[str]


def _started_device(device: object) -> int:
    import torch

    index, count = parse_device(device), torch.cuda.device_count()
    if index == CPU or (device is None and not torch.cuda.is_available()):
        return CPU
    if (index or 0) >= count:
        raise InputError(f"There is no GPU {device}: torch sees {count}.")
    current = torch.cuda.current_device()  # which also starts CUDA
    return current if index is None else index


class Applied:
    """What an `apply` block has met. Printing it says what share had a pick, and what differed."""

    def __init__(self, rule: _C.Rule, picks: Picks, *, strict: bool = False) -> None:
        self._rule, self._picks, self._cudnn = rule, picks, toolchain().cudnn_version
        self._strict = strict

    def prepare(self, device: object = None) -> int:
        """Makes every pick ready now, for all threads, so that no request compiles or plans.

        It runs each once on zeros, on the current GPU unless `device` names another, and returns
        for how many problems. A pick that cannot run warns; in a strict block it raises.
        """
        reply = self._rule.prepare(_started_device(device)).decode(errors="replace")
        prepared = msgspec.json.decode(reply, type=_Prepared)
        if prepared.failed and self._strict:
            raise Error("\n".join(prepared.messages))
        for text in prepared.messages:
            warn(text)
        return prepared.ready

    def _counts(self) -> _Counts:
        return msgspec.json.decode(self._rule.coverage(), type=_Counts)

    @property
    def unseen(self) -> list[Problem]:
        """The first 10,000 problems with no pick. `tune` takes this list."""
        return sorted((problem for problem, _ in self._counts().problems()), key=str)

    @property
    def share(self) -> float | None:
        """Of the calls so far, the part that ran a pick. None if no convolution has run."""
        return self._coverage(explained=False).share

    def _coverage(self, *, explained: bool = True) -> Coverage:
        return coverage_of(self._rule.coverage(), self._picks, self._cudnn, explained=explained)

    def __str__(self) -> str:
        return str(self._coverage())

    def __repr__(self) -> str:
        return f"<Applied: {self}>"


def _why_not_for(device: str, picks: Picks, cudnn: int) -> str:
    sections = picks.environments
    if versions := [cudnn_version_text(s.cudnn) for s in sections if s.gpu == device]:
        here = cudnn_version_text(cudnn)
        return f"cuDNN ({here} here, {' and '.join(versions)} in the picks)"
    made_for = " and ".join(str(Environment(s.gpu, s.cudnn)) for s in sections) or "none"
    return f"GPU ({device} here, {made_for} in the picks)"


def coverage_of(counted: bytes, picks: Picks, cudnn: int, *, explained: bool = True) -> Coverage:
    counts = msgspec.json.decode(counted, type=_Counts)
    elsewhere = dict(counts.elsewhere)
    if counts.calls or len(elsewhere) > 1:  # a GPU's job may well prepare its data on the CPU
        elsewhere.pop("cpu", None)
    causes = [(_why_not_for(device, picks, cudnn), calls) for device, calls in elsewhere.items()]
    if counts.declined:
        causes.append(("the pick could not run, or was banned,", counts.declined))
    if counts.fused:
        causes.append((STAYED_FUSED, counts.fused))
    if explained:
        unseen: Counter[Problem] = Counter()
        for problem, calls in counts.problems():
            unseen[problem] += calls
        usable = [s for s in picks.environments if s.cudnn == cudnn]
        causes += differences(unseen, (pick for section in usable for pick in section.picks))
    calls = counts.calls + sum(elsewhere.values())
    return Coverage(calls, counts.picked, counts.nearby, counts.heuristic, causes)
