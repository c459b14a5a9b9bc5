"""Why a step takes as long as it does, and what to try."""

from __future__ import annotations

import html
from dataclasses import dataclass
from typing import Any

from convscope.results.explanation_parts import Explained, LayerGroup
from convscope.results.explanation_text import opening_of, screen, source_of
from convscope.values import schema
from convscope.values.flat import Columns, FlatRow, columns_of
from convscope.values.page import Page
from convscope.values.table import Result, Table, filled_columns
from convscope.values.units import counted, show_duration, show_ratio, show_share


@dataclass(kw_only=True, repr=False)
class Explanation(Explained, Result):
    """Why a step takes as long as it does. It prints as `convscope explain` does.

    environment, basis, steps, notes, replaced: as in the Recording.
    step, limit: the typical Step, and whether it waits for the gpu or the host, which on a shared
        GPU may be unknown. None if not timed.
    test: the StepTest of a change, or None.
    coverage: under picks, the Coverage of the job's calls, or None.
    layers: every LayerGroup, the heaviest first. They are the rows of its frame and CSV.
    kinds: a step's convolution time, by kind of kernel.
    autotuning, planning: the host's time in each, as a Preparation.
    suggestions: each Suggestion: what was measured to gain, or a longer test; then by bound.
    """

    def to_dict(self) -> dict[str, Any]:
        return schema.to_document("explanation", self) | {"layers": self._groups()}

    def _groups(self) -> list[FlatRow]:
        groups = schema.to_data(self.layers)
        return [{key.rstrip("_"): value for key, value in group.items()} for group in groups]

    def _step_share(self, group: LayerGroup) -> float | None:
        wall_us = self.step and self.step.wall_us
        return group.time_us / wall_us if wall_us and group.time_us is not None else None

    def _flat_rows(self) -> list[FlatRow]:
        shares = map(self._step_share, self.layers)
        return [row | {"step_share": s} for row, s in zip(self._groups(), shares, strict=True)]

    def _columns(self) -> Columns:
        return columns_of(LayerGroup) | {"step_share": float}

    def _tables(self) -> list[Table]:
        groups = self.layers
        columns = {
            "layers": [g.name for g in groups],
            "how many": [str(len(g.layers) or "-") for g in groups],
            "time": ["-" if g.time_us is None else show_duration(g.time_us) for g in groups],
            "share": [show_share(g.share, 1) for g in groups],
            "step": [show_share(self._step_share(g), 1) for g in groups],
            "vs floor": [show_ratio(g.time_us, g.floor_us) for g in groups],
            "shape": [g.shape for g in groups],
            "pass": [g.pass_ for g in groups],
            "algorithm": [
                f"{g.algorithm} ({g.description})" if g.algorithm else g.description for g in groups
            ],
        }
        columns = filled_columns(columns)
        key = (
            f"Share is of the convolutions' {'time' if self.kinds else 'FLOPs'}. The shape, pass "
            "and algorithm are those of the layers' heaviest problem."
        )
        rows = list(zip(*columns.values(), strict=True))
        return [Table(source_of(self), list(columns), rows, [key, *self.notes])]

    def _page(self) -> Page:
        page = super()._page()
        page.opening = opening_of(self)
        return page

    def to_text(
        self, top: int | None = None, sort: str | None = None, filter: str | None = None
    ) -> str:
        """The screen, with `top` groups of layers. To `sort` or `filter` gives them as a table."""
        if (sort, filter) != (None, None):
            return super().to_text(top, sort, filter)
        return screen(self, None if top is None else counted("top", top))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.to_text())}</pre>"
