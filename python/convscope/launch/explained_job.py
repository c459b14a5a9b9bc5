"""A script launched by `explain`, which waits outside it and reads the files that it leaves."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import replace
from multiprocessing import active_children
from pathlib import Path

import msgspec

from convscope.launch.experiment import Experiment
from convscope.launch.explained_ranks import RankMarker
from convscope.launch.job import LaunchedJob
from convscope.launch.request import TURNS_SUFFIX
from convscope.native import extension
from convscope.results.step_test import Turns
from convscope.steps.timer import Schedule


class ExplainedJob(LaunchedJob):
    """Its rules are a change to test, and hold only during their turns."""

    _experiment: Experiment | None = None
    _status = 0

    @property
    def _mark(self) -> RankMarker:
        return RankMarker(Path(self._request.output).parent)

    def join_group(self, rank: int) -> None:
        self._mark.put()
        super().join_group(rank)

    def end(self) -> None:
        self._recorder.stop_timing()
        if self._recorder.times().ended_waiting:
            self._report(Turns(ended_waiting=True))
        super().end()
        self._mark.remove()

    def _schedule(self) -> Schedule:
        if self._is_child:
            self._mark.put()
        explain = self._request.explain
        assert explain
        if self._request.has_rules or explain.channels_last:
            self._experiment = Experiment(
                self._recorder,
                channels_last=explain.channels_last,
                seconds=explain.test_seconds,
                applied=self._applied,
                side=explain.side,
                report=self._report,
            )
        experiment = self._experiment.run if self._experiment else None
        schedule = replace(super()._schedule(), may_wait=explain.may_wait)
        return replace(schedule, experiment=experiment, then=self._timing_is_over)

    def _report(self, turns: Turns) -> None:
        path = os.fsencode(self._saver.path.with_suffix(TURNS_SUFFIX))
        extension.module.write_privately(path=path + b".new", data=msgspec.json.encode(turns))
        os.replace(path + b".new", path)

    def _timing_is_over(self) -> None:
        assert self._request.explain
        if self._request.explain.keep_going:
            self._saver.finish()
            return
        # Not by an exception, on which a script may save a checkpoint over a good one.
        try:
            super().end()
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            for child in active_children():  # such as a DataLoader's workers
                child.terminate()
            if self._is_child:
                self._mark.stand_still()
            self._mark.remove()
        finally:
            os._exit(self._status)

    def _announce(self) -> None:
        """`explain` does the talking."""

    def _announce_ranks(self, theirs: list[Path]) -> None:
        """Likewise."""

    def _close_blocks(self, theirs: list[Path]) -> None:
        if self._experiment and self._experiment.has_run:  # or no rule has had its chance to match
            super()._close_blocks(theirs)

    def _fail(self, status: int, message: str) -> None:
        self._status = status
        self._say(message)
        extension.module.fail_unless_failed(status=status, message="")
