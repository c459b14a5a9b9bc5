"""What became of each problem that a tune was given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from convscope.values.units import plural
from convscope.values.words import Word


class Fate(Word):
    """Each problem has exactly one."""

    TUNED = "tuned"
    NEARBY = "covered by a tuned size"
    EARLIER = "tuned before"
    CUT_SHORT = "cut short"
    BUSY = "timed on a busy GPU"
    UNTUNED = "not reached within the budget"
    FAILED = "with no algorithm that works"


SHORTFALLS = frozenset((Fate.CUT_SHORT, Fate.BUSY, Fate.UNTUNED, Fate.FAILED))


def _counted(fates: Collection[Fate]) -> str:
    counts = Counter(fates)
    return ", ".join(f"{counts[fate]:,} {fate}" for fate in Fate if counts[fate])


def account_of(fates: Collection[Fate], of_forms: Collection[Fate] = ()) -> str:
    text = f"Of {plural(len(fates), 'problem')}: {_counted(fates)}."
    if of_forms:
        text += f" Of {plural(len(of_forms), 'form')} for compiled code: {_counted(of_forms)}."
    goes_on = {*fates, *of_forms} & (SHORTFALLS - {Fate.FAILED})
    return text + (" Tune into the same file to finish." if goes_on else "")
