"""Record: what PyTorch really runs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from convscope.errors import InputError
from convscope.live.model_names import ModelNames
from convscope.native import extension
from convscope.values import schema
from convscope.values.recording import Convolution, Recording
from convscope.values.units import counted, positive

if TYPE_CHECKING:
    from torch import nn

FOLLOW_MODES = (False, True, "calls")


class Recorder:
    """The extension's recorder, and the way from its counts to a Recording."""

    def __init__(
        self,
        model: nn.Module | None = None,
        follow: bool | str = False,
        steps: int | None = None,
        seconds: float | None = None,
        nvtx: bool = False,
        keep_cudnn_json: bool = False,
    ) -> None:
        if follow not in FOLLOW_MODES:
            raise InputError(f"follow must be True, False or 'calls', not {follow!r}.")
        self._names = ModelNames(model)
        limits = (
            None if steps is None else counted("steps", steps),
            None if seconds is None else positive("seconds", seconds),
        )
        self._extension = extension.attached()
        self._outside_before = self._extension.convolutions_outside_seam()
        self.native = self._extension.Recorder(
            self._names.by_address(),
            *limits,
            bool(follow),
            follow == "calls",
            nvtx,
            keep_cudnn_json,
        )

    def _notes(self, data: dict[str, Any], gpus: list[str]) -> list[str]:
        notes = [f"{count} calls {why}, and are not listed." for why, count in data["skipped"]]
        if outside := self._extension.convolutions_outside_seam() - self._outside_before:
            notes.append(
                f"{outside} convolutions reached cuDNN through fused or direct operators, such as "
                "cudnn_convolution_relu, and are not listed."
            )
        if len(gpus) > 1:
            notes.append(f"These ran on unlike GPUs: {', '.join(gpus)}.")
        if self.native.finished():
            notes.append(f"The recording reached its limit after {data['steps']} steps.")
        return notes

    def recording(self) -> Recording:
        data = self.native.snapshot()
        rows = data["convolutions"]
        gpus = list(dict.fromkeys(row["device_name"] for row in rows if row["device"] != "cpu"))
        return Recording(
            extension.environment(" + ".join(gpus) or None),
            "observed",
            data["steps"],
            self._notes(data, gpus),
            [schema.from_data(Convolution, row, "row") for row in rows],
        )


class LiveRecording(Recording):
    """A recording whose block is open: reading it shows what has run so far.

    The same object becomes a plain Recording when the block ends.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattribute__(self, name: str) -> Any:
        if name in _RECORDING_FIELDS:
            return getattr(self._recorder.recording(), name)
        return super().__getattribute__(name)

    def settle(self) -> None:
        self.__dict__ = self._recorder.recording().__dict__
        self.__class__ = Recording  # type: ignore[assignment]


_RECORDING_FIELDS = {field.name for field in dataclasses.fields(Recording)}


@contextlib.contextmanager
def record(
    model: nn.Module | None = None,
    *,
    follow: bool | str = False,
    steps: int | None = None,
    seconds: float | None = None,
    nvtx: bool = False,
) -> Iterator[Recording]:
    """Records every convolution in the process, on any thread, while the block is open.

    Layers are named within `model`, or else within the outermost module that is running.
    `follow=True` prints each pick to stderr as it is made, and `follow="calls"` every call.
    `steps` and `seconds` end the recording early. `nvtx` labels each convolution for profilers.
    """
    recorder = Recorder(model, follow, steps, seconds, nvtx)
    recording = LiveRecording(recorder)
    recorder.native.open()
    try:
        yield recording
    finally:
        recorder.native.close()
        recording.settle()
