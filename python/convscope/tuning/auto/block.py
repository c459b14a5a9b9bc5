"""auto(): one line in place of cudnn.benchmark."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from convscope import progress
from convscope.blocks.block import attach
from convscope.blocks.scope import Scope
from convscope.native import extension, ranks
from convscope.native.build import cache_folder
from convscope.native.picks import predicted_saving
from convscope.native.toolchain import toolchain
from convscope.picks.cache import PickCache
from convscope.tuning.auto.pauses import Pauses
from convscope.tuning.auto.sample import Sampler
from convscope.tuning.auto.thread import GRAPHS_KEEP, Tuning
from convscope.values import defaults
from convscope.values.table import printable
from convscope.values.units import checked_share, plural, show_duration

CLOSING_SECONDS = 5.0

_open_in: int | None = None  # a process; a forked child starts with no blocks
_opening = threading.Lock()


class _Auto:
    """Making one starts it, so its work goes on when nobody keeps or enters it."""

    def __init__(self, share: float, say: Callable[[str], None]) -> None:
        self._say, self._topics = say, set[str]()
        self._process, self._is_closed = os.getpid(), False
        attach()
        self._rule = extension.module.Rule.apply(
            Scope().native(), fallback=True, nearby=True, automatic=True
        )
        self._pauses = Pauses(share)
        cache = PickCache(cache_folder(), toolchain().cudnn_version)
        self._tuning = Tuning(self._rule, cache, self._pauses, self._complain)
        self._ended = threading.Event()
        sampler = Sampler()
        self._pauses.watch()
        self._rule.open()
        # Not a threading.Thread, which a script that joins all its threads would wait for.
        _thread.start_new_thread(self._tune, (sampler, share > 0))
        atexit.register(self.__exit__)

    def _complain(self, topic: str, text: str) -> None:
        if topic not in self._topics and not self._is_closed:
            self._topics.add(topic)
            self._say(printable(f"auto: {text}"))

    def _tune(self, sampler: Sampler, may_tune: bool) -> None:
        # Signals are for the script's threads, one of which may be in sigwait.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._tuning.run(sampler, may_tune=may_tune)
        except Exception as error:
            reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            self._complain("end", f"tuning ends, and the job goes on with its picks: {reason}.")
        finally:
            self._pauses.end()
            self._ended.set()

    def _summary(self) -> str:
        tuning, pauses = self._tuning, self._pauses
        share = pauses.seconds / (time.monotonic() - pauses.started_at)
        text = f"auto tuned {plural(len(tuning.tuned), 'problem') if tuning.tuned else 'nothing'}"
        if pauses.seconds:
            text += (
                f", in {show_duration(1e6 * pauses.seconds)} of pauses ({share:.0%} of the time)"
            )
        sample = tuning.sample
        here = [s for s in tuning.applied.environments if sample and s.gpu == sample.name]
        if any(problem.deterministic for problem in tuning.tuned):
            return f"{text}. Under the determinism flags, new picks wait for the next run."
        if tuning.tuned and sample and sample.replays:
            return f"{text}. {GRAPHS_KEEP}"
        if sample and here and here[0].picks:
            return f"{text}. {predicted_saving(sample.jobs, sample.steps, here[0].picks)}"
        return f"{text}."

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        global _open_in
        if self._is_closed or self._process != os.getpid():
            return
        self._is_closed = True
        atexit.unregister(self.__exit__)
        self._pauses.stop()
        self._tuning.interrupt()
        self._ended.wait(CLOSING_SECONDS)
        self._rule.close()
        _open_in = None
        if not ranks.launched_rank():
            self._say(self._summary())


def start(share: float, say: Callable[[str], None]) -> AbstractContextManager[None]:
    global _open_in
    with _opening:
        if _open_in == os.getpid():
            return contextlib.nullcontext()
        try:
            running = _Auto(share, say)
        except Exception as error:
            say(printable(f"auto cannot start, so the job goes on without it: {error}"))
            return contextlib.nullcontext()
        _open_in = os.getpid()
    return running


def auto(*, share: float = defaults.AUTO_SHARE) -> AbstractContextManager[None]:
    """Runs the picks in a cache on disk, and tunes what it lacks in pauses between steps.

    It starts at once, and lasts until the process ends, or the block if it is used as one. The
    pauses take at most `share` of the job's time; with 0, nothing is tuned. Every force, ban and
    apply comes before it. While it is on, a second call does nothing.
    """
    return start(checked_share("share", share), progress.say)
