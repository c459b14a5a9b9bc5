"""Picks, as the extension looks them up."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from convscope.native import extension
from convscope.native.text import text_for_cpp
from convscope.picks.file import Pick, Section
from convscope.picks.nearby import Lenders
from convscope.picks.provenance import Provenance
from convscope.values.families import REACH
from convscope.values.ids import Selector
from convscope.values.layer_names import plain_name

if TYPE_CHECKING:
    from convscope.native import _C


def _layer_of(pick: Pick) -> str | None:
    return None if pick.layer is None else text_for_cpp(plain_name(pick.layer))


def _selector_of(pick: Pick, algorithm: str) -> _C.Selector:
    # What tuning or freezing saved is an id. What someone wrote is a selector.
    exact = Provenance.parse(pick.source) is not None
    return extension.module.Selector(Selector.parse(algorithm), exact=exact)


def pick_table(sections: Iterable[Section]) -> _C.PickTable:
    table = extension.module.PickTable()
    for section in sections:
        device = text_for_cpp(section.gpu)
        table.add_device(device)
        problems = {id(pick): extension.native_problem(pick.problem) for pick in section.picks}
        for pick in section.picks:
            table.add(
                device=device,
                problem=problems[id(pick)],
                layer=_layer_of(pick),
                selector=_selector_of(pick, pick.algorithm),
                any_batch=pick.batches is not None,
            )
        for pick, lends in Lenders(section.picks).all():
            provenance = Provenance.parse(pick.source) or Provenance(None)
            table.add_lender(
                device=device,
                problem=problems[id(pick)],
                layer=_layer_of(pick),
                selector=_selector_of(pick, pick.algorithm) if lends else None,
                stand_in=_selector_of(pick, pick.stand_in) if pick.stand_in else None,
                max_workspace=provenance.max_workspace,
                may_spread_nan=provenance.allow_nan_spread,
                reach=REACH,
                stands_for=pick.sizes or (),
            )
    return table
