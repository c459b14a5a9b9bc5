"""Finds the first call at which two checked recordings differ, and its cause."""

from __future__ import annotations

from typing import Any

from convscope.report.call_pairs import LoggedCall, Pair, is_reordered, paired_calls
from convscope.report.divergence_text import DivergenceText, scope_notes
from convscope.results.divergence import Agreement, ComparedCall, Divergence
from convscope.results.recording import Recording
from convscope.rows.row import Convolution, algorithm_label, pick_is_unknown
from convscope.rows.workarounds import ban_of_varying, rule_for
from convscope.values.environment import Environment, cudnn_version_text
from convscope.values.problem import as_text_fields
from convscope.values.words import Cause, Note

Differences = dict[str, tuple[str, str]]


def _facts(call: LoggedCall) -> dict[str, Any]:
    row = call.row
    return {
        "layer": row.layer,
        "pass_": row.pass_,
        "step": call.prints.step,
        "problem": row.problem,
        "algorithm": row.algorithm,
    }


def _differing(one: dict[str, str], other: dict[str, str]) -> Differences:
    return {key: (one[key], other[key]) for key in one if other.get(key, one[key]) != one[key]}


def _unequal_operands(pair: Pair) -> list[str]:
    one, other = (call.operands for call in pair)
    return [name for name in one | other if one.get(name) != other.get(name)]


def _unequal_results(pair: Pair) -> list[str]:
    """A bias's gradient may be made by the call on one side only."""
    return list(_differing(*(call.prints.results for call in pair)))


def _form(row: Convolution) -> dict[str, str]:
    return {"shape": "x".join(map(str, row.problem.input)), "type": row.problem.dtype}


def _ran_in_cudnn(row: Convolution) -> bool:
    inner = row.algorithm and row.algorithm.innermost
    return row.backend.startswith("cudnn") or bool(inner and inner.is_cudnn)


def _means(call: LoggedCall, environment: Environment, of_bias: bool) -> dict[str, str]:
    """All that is known to decide the bits of a result, given its operands."""
    row = call.row
    means = {"device": "the CPU" if row.device == "cpu" else environment.gpu or "a GPU"}
    if call.prints.threads:
        means |= {"cpu": str(environment.cpu), "threads": call.prints.threads}
    if _ran_in_cudnn(row) and environment.cudnn and not of_bias:
        means["cudnn"] = cudnn_version_text(environment.cudnn)
    if of_bias or not row.backend.startswith("cudnn"):
        means["torch"] = str(environment.torch)
    if row.backend == "route":
        means["convscope"] = str(environment.convscope)
    if row.check and row.check.tf32 is not None and not of_bias:
        means["precision"] = "TF32" if row.check.tf32 else "float32"
    if not pick_is_unknown(row):
        means["algorithm"] = row.algorithm or algorithm_label(row)
    fields = as_text_fields(row.problem)
    return means | {name: fields[name] for name in ("layout", "alignment")}


def _may_have_been_overwritten(pair: Pair) -> bool:
    """The input, which a large one is not read again to show."""
    return "grad_weight" in _unequal_results(pair) and not all(
        c.prints.input_was_read for c in pair
    )


class _Runs:
    def __init__(self, first: Recording, second: Recording) -> None:
        self.first, self.second = first, second
        self.pairs = paired_calls(first, second)

    def differences(self, pair: Pair) -> Differences:
        a, b = pair
        of_bias = _unequal_results(pair) == ["grad_bias"]
        one = _means(a, self.first.environment, of_bias)
        other = _means(b, self.second.environment, of_bias)
        # Where the results do not show the precision, the flags stand in. But one of cuDNN's
        # algorithms computes the same under either.
        flags = [call.row.problem.allow_tf32 for call in pair]
        if (
            not ("precision" in one and "precision" in other)
            and flags[0] != flags[1]
            and a.row.problem.dtype == "float32"
            and "cpu" not in (a.row.device, b.row.device)
            and not (a.row.backend == "cudnn" and a.row.algorithm == b.row.algorithm is not None)
            and not of_bias
        ):
            for means, flag in zip((one, other), flags, strict=True):
                means["precision"] = "TF32 allowed" if flag else "TF32 off"
        if differences := _differing(one, other):
            return differences
        # cuDNN is given copies in its own layout, but PyTorch may sum in the order of memory.
        if a.prints.strides != b.prints.strides and (of_bias or not _ran_in_cudnn(a.row)):
            return {"strides": ("one set", "another")}
        return {}

    def cause(self, pair: Pair) -> Cause | None:
        if _unequal_operands(pair):
            return Cause.INPUTS
        if self.differences(pair):
            return Cause.ALGORITHM
        if any(pick_is_unknown(call.row) for call in pair):
            return None
        if _may_have_been_overwritten(pair) and Note.NONDETERMINISTIC not in pair[0].row.notes:
            return None
        return Cause.NONDETERMINISTIC

    def varying(self) -> tuple[list[LoggedCall], list[LoggedCall]]:
        """A call of each row that was seen to vary, and of each that cuDNN says may.

        Once a result has varied, all that follows from it has other operands, and shows nothing.
        """
        seen: dict[int, LoggedCall] = {}
        noted: dict[int, LoggedCall] = {}
        tested = set()
        for pair in self.pairs:
            call, key = pair[0], id(pair[0].row)
            if self.cause(pair) == Cause.NONDETERMINISTIC:
                tested.add(key)
                if set(_unequal_results(pair)) - {"grad_bias"}:
                    seen.setdefault(key, call)
            elif Note.NONDETERMINISTIC in call.row.notes:
                noted.setdefault(key, call)
        return list(seen.values()), [call for key, call in noted.items() if key not in tested]


def _pin(pair: Pair, differences: Differences) -> list[str]:
    """Options that, given to both runs, take the difference away."""
    row = next((call.row for call in pair if call.row.algorithm), pair[0].row)
    if "cpu" in (call.row.device for call in pair) and differences.keys() != {"algorithm"}:
        return []
    if "precision" in differences:
        return ["--ban", rule_for("tf32", row, every_pass=True)]
    if differences.keys() & {"device", "cudnn"}:
        return ["--force", rule_for("native", row)]
    if row.algorithm and "algorithm" in differences and "layout" not in differences:
        # Without a name it covers every layer, of which some may refuse it.
        return ["--force", rule_for(row.algorithm, row), *([] if row.layer else ["--fallback"])]
    return []


def _divergence(runs: _Runs, place: int) -> tuple[Divergence, list[str]]:
    pair = a, b = runs.pairs[place]
    found = Divergence(**_facts(a), cause=runs.cause(pair))
    found.tensors = _unequal_operands(pair) or _unequal_results(pair)
    found.last_agreed = ComparedCall(**_facts(runs.pairs[place - 1][0])) if place else None
    earlier_in_second = sum(other.prints.order < b.prints.order for _, other in runs.pairs)
    found.uncompared_before = max(a.prints.order - place, b.prints.order - earlier_in_second) - 1
    text = DivergenceText(found, runs.first, runs.second, pair)
    if found.cause == Cause.INPUTS:
        found.differences = _differing(_form(a.row), _form(b.row))
        if is_reordered(pair, runs.pairs, runs.first, runs.second):
            return found, text.of_order()
        return found, text.of_inputs()
    if found.cause == Cause.ALGORITHM:
        found.differences = runs.differences(pair)
        found.options = _pin(pair, found.differences)
        return found, text.of_algorithm()
    if found.cause is None:
        is_unknown = any(pick_is_unknown(call.row) for call in pair)
        return found, text.of_unknown_pick() if is_unknown else text.of_unread_input()
    seen, suspected = runs.varying()
    found.varying = [ComparedCall(**_facts(call)) for call in seen + suspected]
    bans = dict.fromkeys(filter(None, (ban_of_varying(call.row) for call in seen + suspected)))
    found.options = [word for ban in bans for word in ("--ban", ban)]
    return found, text.of_nondeterminism([c.row for c in seen], [c.row for c in suspected])


def compare_bits(first: Recording, second: Recording) -> tuple[Divergence | None, Agreement]:
    runs = _Runs(first, second)
    unequal = [
        place
        for place, pair in enumerate(runs.pairs)
        if _unequal_operands(pair) or _unequal_results(pair)
    ]
    divergence, notes = _divergence(runs, unequal[0]) if unequal else (None, [])
    compared = len(runs.pairs)
    one, other = (
        max(sum(row.calls for row in side.all_rows()) - compared, 0) for side in (first, second)
    )
    agreement = Agreement(compared, compared - len(unequal), (one, other), notes)
    notes += scope_notes(agreement, first, second)
    return divergence, agreement
