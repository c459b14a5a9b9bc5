"""An explanation on one screen, and at the top of a page."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells

from convscope.results.explanation_parts import (
    MINOR_SHARE,
    Explained,
    LayerGroup,
    Limit,
    Preparation,
    Suggestion,
)
from convscope.rows.row import Step
from convscope.values.page import Opening
from convscope.values.problem import SHORT
from convscope.values.table import WIDTH, printable, wrapped
from convscope.values.units import plural, show_duration
from convscope.values.words import Basis, Bound, KernelKind, Work

HEIGHT = 40
MOST_GROUPS, FEWEST_GROUPS = 6, 3
MOST_SUGGESTIONS = 4
MOST_KINDS = 6  # of layer, and of other work
SMALL_REST = 0.05  # of the convolutions
LEAST_KIND_SHARE = 0.005  # which would print as 0%
INDENT = " " * 6
KINDS = {
    KernelKind.CONVOLUTION: "convolution proper",
    KernelKind.LAYOUT: "transposes",
}
WORK = {
    Work.MATMUL: "matrix products",
    Work.RECURRENT: "recurrent cells",
    Work.ELEMENTWISE: "element-wise",
    Work.COPY: "copies",
    Work.REDUCTION: "reductions",
    Work.RESAMPLING: "pooling and resizing",
    Work.FFT: "FFTs",
    Work.CONVOLUTION: "unlisted convolutions",
}
TO_TRY = 'To try. "Up to" is a bound, not a gain: only a test tells.'
NOTHING_TO_TRY = "No further change to the convolutions could save much of this step."
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"])+""")


def _lines(text: str, indent: str = "") -> list[str]:
    # Wrapping counts characters, and some take two columns.
    lines = wrapped(text, indent).splitlines()
    return [piece for line in lines for piece in chop_cells(line, WIDTH)]


def _clipped(text: str, width: int) -> str:
    """The end of a name is what tells it from its neighbours."""
    text = printable(text)
    if cell_len(text) <= width:
        return text
    return "..." + chop_cells(text[::-1], max(width - 3, 2))[0][::-1].lstrip(".")


def _clipped_name(name: str, width: int) -> str:
    """Loses whole parts from its start where it can, and so stays a pattern for those layers."""
    name = printable(name)
    shorter = (f"*.{name[dot.end() :]}" for dot in re.finditer(r"\.(?=[^\d*.])", name))
    return next((n for n in (name, *shorter) if cell_len(n) <= width), _clipped(name, width))


def _command_lines(command: str) -> list[str]:
    """Continued with backslashes, so that it can be pasted."""
    lines = [f"{INDENT}$"]
    for word in map(printable, _SHELL_WORD.findall(command)):
        if cell_len(f"{lines[-1]} {word} \\") > WIDTH:
            lines[-1] += " \\"
            lines.append(f"{INDENT}   ")
        lines[-1] += f" {word}"
    return lines


def _headline(explanation: Explained) -> str:
    step = explanation.step
    if explanation.replaced and not explanation.layers:
        return "Inductor runs every convolution by itself, so none reaches PyTorch."
    if not explanation.layers:
        return "No convolution was seen. Those in child processes cannot be."
    if explanation.basis == Basis.PREDICTED:
        return "Nothing was run or timed. This is what is predicted to run."
    if step is None or not step.wall_us:
        within = f" in {plural(explanation.steps, 'step')}" if explanation.steps else ""
        return f"The step was not timed. This is what ran{within}."
    share, busy = step.convolution_us / step.wall_us, step.busy_us / step.wall_us
    lead = "Convolutions hardly matter here: they" if share < MINOR_SHARE else "Convolutions"
    limit = f"The host is the limit: the GPU is busy for only {busy:.0%} of the step."
    if explanation.limit == Limit.GPU:
        limit = f"The GPU is the limit: it is busy for {busy:.0%} of the step."
    elif explanation.limit == Limit.UNKNOWN:
        limit = f"The limit is unknown: the GPU is shared. This job has {busy:.0%} of its time."
    return (
        f"{lead} take {show_duration(step.convolution_us)} of a {show_duration(step.wall_us)} "
        f"step, or {share:.0%}.\n{limit}"
    ) + (f"\n{step.startup}" if step.startup else "")


def _figures(groups: Sequence[LayerGroup], step: Step | None) -> str:
    """Of these groups together."""
    if groups[0].time_us is None:
        return f"{sum(group.share for group in groups):>5.0%}"
    time_us, floor = sum(group.time_us or 0 for group in groups), "-"
    if all(group.floor_us for group in groups):
        floors: dict[Bound | None, float] = defaultdict(float)
        for group in groups:
            floors[group.bound] += group.floor_us or 0
        floor = f"{time_us / sum(floors.values()):.1f}x {max(floors, key=floors.__getitem__)}"
    share = f"{time_us / step.wall_us:.0%}" if step and step.wall_us else "-"
    share = "<1%" if share == "0%" else share
    return f"{show_duration(time_us):>9} {share:>4} {floor:>14}"


def _group_lines(group: LayerGroup, explanation: Explained) -> list[str]:
    figures = _figures([group], explanation.step)
    count = f" ({len(group.layers)})" if len(group.layers) > 1 else ""
    shape = _clipped(group.shape, WIDTH // 2)
    name = _clipped_name(group.name, WIDTH - len(f"{figures}  {count}  {shape}"))
    start = f"{INDENT}{SHORT.get(group.pass_, group.pass_)}: "
    end = f" [{_clipped(group.algorithm, WIDTH // 2)}]" if group.algorithm else ""
    words = f"{start}{group.description}{end}"
    return [f"{figures}  {name}{count}  {shape}", *_lines(words, INDENT + "  ")]


def _counted(groups: Sequence[LayerGroup]) -> str:
    counts = {
        "other layer": len({name for group in groups for name in group.layers}),
        "other unnamed group": sum(not group.layers for group in groups),
    }
    return " and ".join(plural(count, noun) for noun, count in counts.items() if count)


def _rest_by_kind(rest: Sequence[LayerGroup], step: Step | None) -> Iterator[str]:
    """A line for each kind of layer, until what is left is small."""
    by_kind: dict[str | None, list[LayerGroup]] = defaultdict(list)
    for group in rest:
        by_kind[group.kind].append(group)
    kinds = sorted(by_kind.values(), key=lambda some: -sum(group.share for group in some))
    for place, some in enumerate(kinds):
        left = [group for kind in kinds[place:] for group in kind]
        is_enough = place == MOST_KINDS or sum(group.share for group in left) < SMALL_REST
        if is_enough and left != some:
            yield f"{_figures(left, step)}  in {_counted(left)}, of {len(kinds) - place} kinds"
            return
        what = f"in {_counted(some)}: {some[0].kind or 'with no shapes'}"
        yield from _lines(f"{_figures(some, step)}  {what}", INDENT)


def _layers(explanation: Explained, most: int) -> Iterator[str]:
    shown, rest = explanation.layers[:most], explanation.layers[most:]
    timed = shown[0].time_us is not None
    figures = f"{'time':>9} {'step':>4} {'over its floor':>14}" if timed else "FLOPs"
    named = any(group.layers for group in explanation.layers)
    what = "layers (how many)" if named else "groups of unnamed calls"
    yield f"{figures}  {what}, and their heaviest shape, pass and algorithm"
    for group in shown:
        yield from _group_lines(group, explanation)
    yield from _rest_by_kind(rest, explanation.step)


def _preparation(name: str, preparation: Preparation) -> str:
    if not preparation.total_us:
        return ""
    if preparation.each_step_us:
        return f" {name} for new shapes costs {show_duration(preparation.each_step_us)} a step."
    return f" {name} took {show_duration(preparation.total_us)}, once."


def _rest_of_step(step: Step | None) -> str:
    """In shares of the step, which add up to what the convolutions leave."""
    if not step or step.wall_us <= step.convolution_us:
        return ""
    least = LEAST_KIND_SHARE * step.wall_us
    known = {work: us for work, us in step.others.items() if work != Work.OTHER and us > least}
    named = sorted(known, key=lambda work: -known[work])[:MOST_KINDS]
    parts = {WORK.get(work, work): known[work] for work in named}
    parts["other kernels"] = step.busy_us - step.convolution_us - sum(parts.values())
    idle = "waiting, perhaps for other work on the GPU" if step.gpu_was_shared else "GPU idle"
    parts[idle] = step.wall_us - step.busy_us
    shares = [f"{name} {us / step.wall_us:.0%}" for name, us in parts.items() if us > least]
    rest = 1 - step.convolution_us / step.wall_us
    return f"The other {rest:.0%} of the step: {', '.join(shares)}." if shares else ""


def _breakdown(explanation: Explained) -> list[str]:
    total = sum(explanation.kinds.values())
    parts = [
        f"{KINDS.get(kind, kind)} {show_duration(us)} ({us / total:.0%})"
        for kind, us in explanation.kinds.items()
        if us > LEAST_KIND_SHARE * total
    ]
    kinds = f"By kind of kernel: {', '.join(parts)}." if parts else ""
    host = _preparation("Autotuning", explanation.autotuning)
    host += _preparation("Planning", explanation.planning)
    return list(filter(None, [kinds, _rest_of_step(explanation.step), host.strip()]))


def _offer(suggestion: Suggestion) -> str:
    lead = "Measured to save" if suggestion.basis == Basis.MEASURED else "Up to"
    return f"{lead} {show_duration(suggestion.saving_us)}. {suggestion.summary}"


def _suggestion_lines(number: int, suggestion: Suggestion) -> Iterator[str]:
    yield from _lines(f"{number}. {_offer(suggestion)}", "   ")
    for command in suggestion.commands:
        yield from _command_lines(command)


def _tested(explanation: Explained) -> list[str]:
    return [str(part) for part in (explanation.test, explanation.coverage) if part]


def _before_tries(explanation: Explained) -> str:
    if explanation.suggestions:
        return TO_TRY
    return NOTHING_TO_TRY if explanation.step and explanation.layers else ""


def source_of(explanation: Explained) -> str:
    how = "Measured on" if explanation.step else "Observed on"
    how = "Predicted, not observed, for" if explanation.basis == Basis.PREDICTED else how
    floors = " Floors are computed." if any(g.floor_us for g in explanation.layers) else ""
    return f"{how} {explanation.environment}.{floors}"


def opening_of(explanation: Explained) -> Opening:
    """What the screen says, but for its layers and notes."""
    return Opening(
        verdict=[*_tested(explanation), *_headline(explanation).split("\n")],
        details=_breakdown(explanation),
        before_tries=_before_tries(explanation),
        tries=[(_offer(s), list(map(printable, s.commands))) for s in explanation.suggestions],
    )


def _paragraphs(texts: Iterable[str], indent: str = "") -> list[str]:
    return [line for text in texts for line in _lines(text, indent)]


def _text(explanation: Explained, groups: int, suggestions: int) -> str:
    opening = _paragraphs(_headline(explanation).split("\n"))
    sections = [_paragraphs(_tested(explanation)), opening]
    if explanation.layers:
        opening += _lines(source_of(explanation))
        sections.append([*_layers(explanation, groups), *_paragraphs(_breakdown(explanation))])
    shown = enumerate(explanation.suggestions[:suggestions], 1)
    tries = [line for number, one in shown for line in _suggestion_lines(number, one)]
    sections.append([*_lines(_before_tries(explanation)), *tries])
    sections.append(_paragraphs(explanation.notes, "  "))
    return "\n\n".join("\n".join(section) for section in sections if section)


def screen(explanation: Explained, top: int | None = None) -> str:
    """Gives up layers, then suggestions, and at last notes, until it fits.

    With `top` it has that many groups of layers, and all the rest, however long that makes it.
    """
    if top:
        return _text(explanation, top, len(explanation.suggestions))
    sizes = [(groups, MOST_SUGGESTIONS) for groups in range(MOST_GROUPS, FEWEST_GROUPS, -1)]
    sizes += [(FEWEST_GROUPS, count) for count in range(MOST_SUGGESTIONS, 0, -1)]
    for size in sizes:
        text = _text(explanation, *size)
        if text.count("\n") < HEIGHT:
            return text
    return "\n".join([*text.split("\n")[: HEIGHT - 1], "--top all prints the rest."])
