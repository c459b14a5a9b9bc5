"""An explanation on one screen, and at the top of a page."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from rich.cells import cell_len, chop_cells

from convscope.results.explanation_parts import (
    MINOR_SHARE,
    Explained,
    LayerGroup,
    Limit,
    Preparation,
    Suggestion,
)
from convscope.values.page import Opening
from convscope.values.problem import SHORT
from convscope.values.table import WIDTH, printable, wrapped
from convscope.values.units import plural, show_duration
from convscope.values.words import Basis, KernelKind

HEIGHT = 40
MOST_GROUPS, FEWEST_GROUPS = 6, 3
MOST_SUGGESTIONS = 4
LEAST_KIND_SHARE = 0.005  # which would print as 0%
INDENT = " " * 6
KINDS = {
    KernelKind.CONVOLUTION: "convolution proper",
    KernelKind.LAYOUT: "transposes",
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
    if not explanation.layers:
        return "No convolution was seen. Those in child processes cannot be."
    if explanation.basis == Basis.PREDICTED:
        return "Nothing was run or timed. This is what is predicted to run."
    if step is None or not step.wall_us:
        within = f" in {plural(explanation.steps, 'step')}" if explanation.steps else ""
        return f"The step was not timed. This is what ran{within}."
    share, busy = step.convolution_us / step.wall_us, step.busy_us / step.wall_us
    lead = "Convolutions hardly matter here: they" if share < MINOR_SHARE else "Convolutions"
    limit = (
        f"The GPU is the limit: it is busy for {busy:.0%} of the step."
        if explanation.limit == Limit.GPU
        else f"The host is the limit: the GPU is busy for only {busy:.0%} of the step."
    )
    return (
        f"{lead} take {show_duration(step.convolution_us)} of a {show_duration(step.wall_us)} "
        f"step, or {share:.0%}.\n{limit}"
    ) + (f"\n{step.startup}" if step.startup else "")


def _group_lines(group: LayerGroup, explanation: Explained) -> list[str]:
    step = explanation.step
    if group.time_us is None:
        figures = f"{group.share:>5.0%}"
    else:
        share = f"{group.time_us / step.wall_us:.0%}" if step and step.wall_us else "-"
        floor = f"{group.time_us / group.floor_us:.1f}x {group.bound}" if group.floor_us else "-"
        figures = f"{show_duration(group.time_us):>9} {share:>4} {floor:>14}"
    count = f" ({len(group.layers)})" if len(group.layers) > 1 else ""
    shape = _clipped(group.shape, WIDTH // 2)
    name = _clipped_name(group.name, WIDTH - len(f"{figures}  {count}  {shape}"))
    start = f"{INDENT}{SHORT.get(group.pass_, group.pass_)}: "
    end = f" [{_clipped(group.algorithm, WIDTH // 2)}]" if group.algorithm else ""
    words = f"{start}{group.description}{end}"
    return [f"{figures}  {name}{count}  {shape}", *_lines(words, INDENT + "  ")]


def _layers(explanation: Explained, most: int) -> Iterator[str]:
    shown, rest = explanation.layers[:most], explanation.layers[most:]
    timed = shown[0].time_us is not None
    figures = f"{'time':>9} {'step':>4} {'over its floor':>14}" if timed else "FLOPs"
    named = any(group.layers for group in explanation.layers)
    what = "layers (how many)" if named else "groups of unnamed calls"
    yield f"{figures}  {what}, and their heaviest shape, pass and algorithm"
    for group in shown:
        yield from _group_lines(group, explanation)
    if rest:
        counts = {
            "other layer": len({name for group in rest for name in group.layers}),
            "other unnamed group": sum(not group.layers for group in rest),
        }
        time = show_duration(sum(group.time_us or 0 for group in rest))
        amount = f"{time:>9}" if timed else f"{sum(group.share for group in rest):>5.0%}"
        yield f"{amount}  in {' and '.join(plural(n, of) for of, n in counts.items() if n)}"


def _preparation(name: str, preparation: Preparation) -> str:
    if not preparation.total_us:
        return ""
    if preparation.each_step_us:
        return f" {name} for new shapes costs {show_duration(preparation.each_step_us)} a step."
    return f" {name} took {show_duration(preparation.total_us)}, once."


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
    return list(filter(None, [kinds, host.strip()]))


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
    return "\n".join([*text.split("\n")[: HEIGHT - 1], "--json gives the rest."])
