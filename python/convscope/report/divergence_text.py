"""A divergence in words, as paragraphs in which whatever is to be copied stands alone."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from convscope.report.call_pairs import Pair, compiled_alike, trains_on
from convscope.results.divergence import Agreement, ComparedCall, Divergence
from convscope.results.recording import Recording
from convscope.rows.row import Convolution, algorithm_label
from convscope.rows.workarounds import ban_of_varying
from convscope.values.problem import describe_setting, describe_shape, flops
from convscope.values.units import plural, show_duration
from convscope.values.words import Chosen, Note

WORDS = {"cudnn": "cuDNN", "torch": "torch", "convscope": "convscope", "shape": "the input's shape"}
WORDS |= {"cpu": "the CPU", "threads": "the number of threads", "strides": "the tensors' strides"}


def _place(call: ComparedCall) -> str:
    layer = "" if call.layer is None else f"layer {call.layer or '(model)'}, "
    return f"step {call.step}, {layer}{call.pass_}"


def _is_in_graph(row: Convolution) -> bool:
    return bool(row.captured_calls or row.replayed_calls)


@dataclass
class DivergenceText:
    found: Divergence
    first: Recording
    second: Recording
    pair: Pair

    def _opening(self, rest: str) -> str:
        problem = self.found.problem
        return (
            f"The runs part at {_place(self.found)}, on {describe_shape(problem)} "
            f"{describe_setting(problem)}. Cause: {self.found.cause or 'unknown'}. {rest}"
        )

    def _tensors(self) -> str:
        names = self.found.tensors
        listed = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
        return f"its {listed} {'differ' if names[1:] else 'differs'}"

    def _differences(self) -> str:
        return "; ".join(
            f"{WORDS.get(name, f'the {name}')}, {one} against {other}"
            for name, (one, other) in self.found.differences.items()
        )

    def _options(self) -> str:
        return "  " + shlex.join(self.found.options)

    def _where_to_look(self) -> str:
        found = self.found
        if "type" in found.differences:
            return "Look at autocast, and at the model's type."
        if {"weight", "bias"} & set(found.tensors):
            if found.step == 1:
                return "Look at how the weights were initialised or loaded."
            return "Look at the optimizer, and at whatever else sets the weights or adds gradients."
        if not found.last_agreed:
            return (
                "Look at the data and its seed. The ranks of one job are meant to get other data, "
                "so compare a rank with the same rank of another run."
            )
        if found.last_agreed.step < found.step:
            return "Look at the data loader, and at what runs before this layer."
        if "grad_output" in found.tensors:
            return "Look at the loss, its targets, and the gradients of the operators between them."
        return "Look for dropout, a seed, other data, or an operator that is not deterministic."

    def of_inputs(self) -> list[str]:
        found = self.found
        how = f": {self._differences()}" if found.differences else ""
        lines = [self._opening(f"{self._tensors().capitalize()} already{how}.")]
        if found.last_agreed:
            since = f"The last convolution that agreed is at {_place(found.last_agreed)}"
            # A weight was set long before the convolution that ran last.
            is_passed_on = {"input", "grad_output"} >= set(found.tensors)
            since += ", so the difference comes in between the two." if is_passed_on else "."
        else:
            since = "No convolution before it was compared."
        lines.append(f"{since} {self._where_to_look()}")
        if not compiled_alike(self.first, self.second):
            lines.append(
                "The runs are not compiled alike. A compiler fuses what lies between convolutions, "
                "which rounds otherwise, and draws other random numbers."
            )
        if trains_on(self.first, self.pair[0]) != trains_on(self.second, self.pair[1]):
            lines.append(
                "Only one run trains on from here. If the other ends with a validation, that is "
                "all the difference."
            )
        if found.uncompared_before:
            lines.append(
                f"It may also come from the {plural(found.uncompared_before, 'earlier call')} "
                "that could not be compared."
            )
        if any(_is_in_graph(r) and r.first_step <= found.step for r in (*self.first, *self.second)):
            lines.append("It may also come from a CUDA graph, whose replays have no fingerprints.")
        return lines

    def of_order(self) -> list[str]:
        return [
            self._opening(f"{self._tensors().capitalize()} already."),
            "Each run gives this layer the other's operands too, at another time, so the calls "
            "come in another order. Look for shuffled data, or for threads that take turns; "
            "record with one thread to compare the rest.",
        ]

    def of_unknown_pick(self) -> list[str]:
        why = next(filter(None, (call.row.reason for call in self.pair)), "it was not observed")
        return [
            self._opening(f"Its operands agree, and {self._tensors()}."),
            "Another algorithm cannot be told from a nondeterministic one, since a pick is "
            f"unknown: {why}.",
        ]

    def of_unread_input(self) -> list[str]:
        return [
            self._opening(f"Its input agreed at the forward, and {self._tensors()}."),
            "So large an input is not read again here. Either it was overwritten in between, in a "
            "way that autograd cannot see, as through `.data` or by a custom kernel; or "
            f"{algorithm_label(self.pair[0].row)} is nondeterministic. With a batch that keeps the "
            "input within 4 MiB, it is read.",
        ]

    def of_algorithm(self) -> list[str]:
        differences = self.found.differences
        lines = [
            self._opening(f"Its operands agree, and {self._tensors()}."),
            f"What differs: {self._differences()}.",
        ]
        if self.found.options:
            if "precision" in differences:
                aim = "To keep this layer from TF32"
            elif differences.keys() & {"device", "cudnn"}:
                aim = (
                    "No algorithm promises the same bits on both, and engine numbers mean nothing "
                    "from one to the other. To take cuDNN out of it"
                )
            else:
                aim = "To pin the algorithm"
            lines += [f"{aim}, give `convscope run` this in both runs:", self._options()]
            if not self.found.layer:
                lines.append("The layer has no name, so that covers every layer.")
            if (
                differences.keys() <= {"algorithm", "alignment"}
                and self.pair[0].row.device != "cpu"
            ):
                lines.append(
                    "To pin every layer, `convscope tune` either recording with `-o picks.json`, "
                    "and give both runs `--picks picks.json`."
                )
        elif differences.keys() & {"layout", "alignment", "strides"}:
            lines.append("Give the tensors one layout and alignment in both runs.")
            if not compiled_alike(self.first, self.second):
                lines[-1] += " Inductor picks its own, unless TORCHINDUCTOR_LAYOUT_OPTIMIZATION=0."
        elif differences.keys() - {"algorithm"} == {"threads"}:
            lines.append("Give both runs one OMP_NUM_THREADS, or one torch.set_num_threads.")
        else:
            lines.append("No option pins that. Run both on the same device, versions and flags.")
        if any(Note.NONDETERMINISTIC in call.row.notes for call in self.pair):
            lines.append("An algorithm here is also nondeterministic, and may vary when pinned.")
        return lines

    def _cost(self, rows: list[Convolution]) -> str:
        """From the recording alone, which cannot know how fast another algorithm is."""
        recording = self.first
        time_us = sum(row.total_us or 0 for row in rows) / max(recording.steps, 1)
        if time_us:
            step = recording.step
            share = f", {time_us / step.wall_us:.1%} of it" if step and step.wall_us else ""
            size = f"took {show_duration(time_us)} a step{share}"
        else:
            own, whole = (sum(r.calls * flops(r.problem) for r in rs) for rs in (rows, recording))
            size = f"are {own / (whole or 1):.1%} of the convolutions' arithmetic"
        return (
            f"Its cost falls on those passes alone, which {size}. "
            "`diff --measure` times them with and without the ban."
        )

    def of_nondeterminism(self, seen: list[Convolution], suspected: list[Convolution]) -> list[str]:
        row = self.pair[0].row
        same = f"Its operands agree, both ran {algorithm_label(row)}, and yet {self._tensors()}."
        lines = [self._opening(same)]
        if not self.found.options:
            return [*lines, "PyTorch has nothing else to run in its place, so no ban helps."]
        more = (
            f", and cuDNN says the same of {len(suspected):,} whose operands differed already"
            if suspected
            else ""
        )
        rows = [row for row in seen + suspected if ban_of_varying(row)]
        lines += [
            f"{plural(len(seen), 'row')} gave other bits for equal operands{more}. To ban their "
            "algorithms there alone, give `convscope run` this:",
            self._options(),
            self._cost(rows),
        ]
        if any(row.chosen == Chosen.FORCED for row in rows):
            lines.append("Take the force away too, since a force overrules a ban around it.")
        if any(not row.layer for row in rows):
            lines.append("Where a layer has no name, the ban covers every layer.")
        if self.found.tensors == ["grad_bias"] or not ban_of_varying(row):
            lines.append("No ban mends this first call, which PyTorch has no other way to run.")
        return lines


def _why_uncompared(recording: Recording, compared: int) -> str:
    plain = [row for row in recording if not _is_in_graph(row)]
    taken = sum(text.count(" ") > 1 for row in recording for text in row.fingerprints)
    missing = any(not r.check or any(t.count(" ") == 1 for t in r.fingerprints) for r in plain)
    late = any(row.check and row.calls > len(row.fingerprints) for row in plain)
    reasons = {
        "came after the first steps, which alone get fingerprints": late,
        "are in a CUDA graph": len(plain) < len(recording),
        "have no counterpart that can be compared": taken > compared,
        "have no fingerprint": missing,
    }
    return ", or ".join(why for why, holds in reasons.items() if holds) or "have no fingerprint"


def scope_notes(agreement: Agreement, first: Recording, second: Recording) -> list[str]:
    """How many calls were compared, and why the others were not."""
    sides = {"first": first, "second": second}
    if bare := [name for name, side in sides.items() if not any(r.fingerprints for r in side)]:
        who = "neither recording has" if bare[1:] else f"the {bare[0]} recording has no"
        return [f"The numbers were not compared, since {who} fingerprints. `--check` takes them."]
    compared, differing = agreement.compared, agreement.compared - agreement.equal
    if not compared:
        lines = ["No call could be compared bit by bit, so nothing is known of the numbers."]
    else:
        outcome = f"{differing:,} differ{'s' * (differing == 1)}" if differing else "all agree"
        lines = [f"Calls compared bit by bit: {compared:,}, and {outcome}."]
    lines += [
        f"Not compared: {plural(count, 'call')} of the {name} recording. They "
        f"{_why_uncompared(side, compared)}."
        for (name, side), count in zip(sides.items(), agreement.uncompared, strict=True)
        if count
    ]
    if any(agreement.uncompared) and not compiled_alike(first, second):
        lines.append(
            "A compiled call cannot be held to an eager one if it has no layer name, or if the "
            "compiler took the bias out of it."
        )
    return lines
