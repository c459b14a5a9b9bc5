"""Record: what PyTorch really runs."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import msgspec

from convscope.blocks.block import attach, block
from convscope.blocks.checks import Checks
from convscope.blocks.model_names import ModelNames
from convscope.errors import InputError
from convscope.native import driver, extension
from convscope.native.processor import describe_cpu
from convscope.results.recording import Recording
from convscope.rows.replaced import replaced_note
from convscope.rows.row import Convolution
from convscope.steps.times import Times
from convscope.values import defaults, files, schema
from convscope.values.environment import Environment
from convscope.values.units import counted, positive
from convscope.values.words import Basis

if TYPE_CHECKING:
    from torch import nn

    from convscope.steps.timer import Schedule, StepTimer

FOLLOW_MODES = (False, True, "calls")
UNTIMED = Times()


class Snapshot(msgspec.Struct, frozen=True):
    """The extension's counts at one moment. Rows stay as text until someone needs them."""

    convolutions: list[msgspec.Raw]
    skipped: list[tuple[str, int]]  # why, and how many calls
    why_unnamed: list[str]  # of compiled calls
    steps: int
    unlisted_calls: int  # for which there was no room


def parse_row(source: msgspec.Raw) -> dict[str, Any]:
    # A reason may quote a library's message, in any encoding.
    data: dict[str, Any] = msgspec.json.decode(bytes(source).decode(errors="replace"))
    return data


def read_row(data: dict[str, Any]) -> Convolution:
    """Raises InputError for a call that torch ran and that Problem cannot describe."""
    return schema.from_data(Convolution, data, "row")


def gpu_of(data: dict[str, Any]) -> str | None:
    return None if data["device"] == "cpu" else str(data["device_name"])


def checked_limits(*, steps: int | None, seconds: float | None) -> tuple[int | None, float | None]:
    return (
        None if steps is None else counted("steps", steps),
        None if seconds is None else positive("seconds", seconds),
    )


class Recorder:
    """The extension's recorder, and the way from its counts to a Recording."""

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        follow: bool | str = False,
        steps: int | None = None,
        seconds: float | None = None,
        nvtx: bool = False,
        keep_cudnn_json: bool = False,
        check: bool = False,
        save_fault: files.PathLike | None = None,
    ) -> None:
        if follow not in FOLLOW_MODES:
            raise InputError(f"follow must be True, False or 'calls', not {follow!r}.")
        if save_fault is not None and not check:
            raise InputError("save_fault needs check=True.")
        self._names = ModelNames(model)
        steps, seconds = checked_limits(steps=steps, seconds=seconds)
        attach()
        self._environment = extension.environment(None)
        self._cpu = describe_cpu() if check else None
        self._outside_before = 0
        self.checks = Checks(save_fault) if check else None
        self.native = extension.module.Recorder(
            names=self._names.by_address(),
            steps=steps,
            seconds=seconds,
            follow_picks=bool(follow),
            follow_calls=follow == "calls",
            nvtx=nvtx,
            keep_cudnn_json=keep_cudnn_json,
            checker=self.checks.native if self.checks else None,
        )
        from convscope.compiled.replaced import ReplacedCalls  # which imports torch

        self._replaced = ReplacedCalls(self._names.by_address(), self.native.is_running)
        self.timer: StepTimer | None = None

    def open(self, timing: Schedule | None = None) -> None:
        self._outside_before = extension.module.convolutions_outside_hook()
        self.native.open()
        if timing:
            from convscope.steps.timer import StepTimer  # which imports torch

            self.timer = StepTimer(self.native, timing)
            self.timer.open()

    def stop_timing(self) -> None:
        """For the job's own thread, since no other can stop the profiler."""
        if self.timer:
            self.timer.close()

    def times(self) -> Times:
        return self.timer.times if self.timer else UNTIMED

    def is_finished(self) -> bool:
        """It has reached its limit, and no times are still to come."""
        return self.native.finished() and not (self.timer and self.timer.has_times_to_come)

    def _row_at(self, place: int) -> tuple[Convolution, Environment]:
        data = parse_row(self.snapshot().convolutions[place])
        return read_row(data), dataclasses.replace(self._environment, gpu=gpu_of(data))

    def faults(self) -> int:
        """Grows whenever a row gets a new verdict other than ok."""
        self.take_in_checks(wait=False)
        return self.checks.native.faults() if self.checks else 0

    def take_in_checks(self, *, wait: bool) -> None:
        if self.checks:
            self.checks.wait() if wait else self.checks.native.collect()
            with contextlib.suppress(InputError):  # such a row is named in the notes
                self.checks.save_fault(self._row_at)

    def snapshot(self) -> Snapshot:
        return msgspec.json.decode(self.native.snapshot_json(), type=Snapshot)

    def _has_reached_limit(self) -> bool:
        return self.native.finished()

    def _outside_hook(self) -> int:
        return extension.module.convolutions_outside_hook() - self._outside_before

    def without_rows(
        self, snapshot: Snapshot, times: Times, *, gpus: list[str], rejections: list[str]
    ) -> Recording:
        """`gpus` are the rows' GPUs, and `rejections` say why each missing row is left out."""
        gpus = list(dict.fromkeys(gpus))
        fate = "listed or checked" if self.checks else "listed"
        notes = [f"{count} calls {why}, and are not {fate}." for why, count in snapshot.skipped]
        replaced = self._replaced.rows(times.compiled_runs)
        if replaced:
            notes.append(replaced_note(replaced, snapshot.steps))
        notes += [f"A compiled call has no layer name, because {w}." for w in snapshot.why_unnamed]
        if outside := self._outside_hook():
            notes.append(
                f"{outside} convolutions reached cuDNN past PyTorch's usual operators, as "
                f"quantized ones do, and are not {fate}."
            )
        if snapshot.unlisted_calls:
            checked = " They were checked, and those at fault got rows." if self.checks else ""
            notes.append(
                f"The recording is full, so {snapshot.unlisted_calls:,} calls of further rows, "
                f"mostly new sizes, are not listed or counted.{checked}"
            )
        if rejections:
            notes.append(
                f"Rows that cannot be described are not listed ({len(rejections)}), "
                f"such as this: {rejections[0]}"
            )
        if len(gpus) > 1:
            notes.append(f"These ran on unlike GPUs: {', '.join(gpus)}.")
        if self._has_reached_limit():
            notes.append(f"The recording reached its limit after {snapshot.steps} steps.")
        notes += times.notes
        if self.checks:
            notes += self.checks.notes()
            if times.step:
                notes.append("The step's wall and busy time include the checks.")
        untimed = len(snapshot.convolutions) - len(times.rows) - times.unmatched
        if times.rows and untimed:
            notes.append(
                f"{untimed} of the rows launched no kernel in the traced steps, and have no time."
            )
        gpu = " + ".join(gpus) or None
        hardware = driver.hardware_of(gpu) if gpu else None
        return Recording(
            environment=dataclasses.replace(
                self._environment, gpu=gpu, hardware=hardware, cpu=self._cpu
            ),
            basis=Basis.OBSERVED,
            steps=snapshot.steps,
            notes=notes,
            step=times.step,
            replaced=replaced,
        )

    def recording(self) -> Recording:
        self.take_in_checks(wait=True)
        times, snapshot = self.times(), self.snapshot()
        rows, gpus, rejections = [], [], []
        for place, data in enumerate(map(parse_row, snapshot.convolutions)):
            try:
                row = read_row(data)
            except InputError as error:
                rejections.append(str(error))
                continue
            rows.append(row.with_time(times.rows[place]) if place in times.rows else row)
            if gpu := gpu_of(data):
                gpus.append(gpu)
        heading = self.without_rows(snapshot, times, gpus=gpus, rejections=rejections)
        return dataclasses.replace(heading, convolutions=rows)


class LiveRecording(Recording):
    """A recording whose block is open: each field or method shows what has run so far.

    The same object becomes a plain Recording when the block ends.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def settle(self) -> None:
        vars(self).update(vars(self._recorder.recording()))
        self.__class__ = Recording  # type: ignore[assignment]
        del self._recorder


def _live_field(name: str) -> property:
    return property(lambda self: getattr(self._recorder.recording(), name))


def _live_method(name: str) -> Callable[[LiveRecording], object]:
    return lambda self: getattr(self._recorder.recording(), name)()


for _field in dataclasses.fields(Recording):
    setattr(LiveRecording, _field.name, _live_field(_field.name))
# These read several fields, which must all be of one moment.
for _name in ("to_dict", "summary", "_flat_rows", "_tables", "_explanation", "_page"):
    setattr(LiveRecording, _name, _live_method(_name))


def _block_schedule(steps: int | None) -> Schedule:
    """A block may end after one step, so it has no warm-up unless `steps` promises more."""
    from convscope.steps.timer import Schedule

    warmup = defaults.WARMUP_STEPS if steps and steps > defaults.WARMUP_STEPS else 0
    return Schedule(warmup=warmup, last_step=steps, thread=threading.get_native_id())


@contextlib.contextmanager
def _recording(recorder: Recorder, *, timed: bool, steps: int | None) -> Iterator[Recording]:
    recording = LiveRecording(recorder)
    recorder.open(_block_schedule(steps) if timed else None)
    try:
        yield recording
    finally:
        recorder.native.close()
        recorder.stop_timing()
        recording.settle()


@block
def record(
    model: nn.Module | None = None,
    *,
    follow: bool | str = False,
    steps: int | None = None,
    seconds: float | None = None,
    nvtx: bool = False,
    timed: bool = False,
    check: bool = False,
    save_fault: files.PathLike | None = None,
) -> AbstractContextManager[Recording]:
    """Records every convolution in the process, on any thread, while the block is open.

    Layers are named within `model`, or else within the outermost module that is running.
    `follow=True` prints each pick to stderr as it is made, and `follow="calls"` every call.
    `steps` and `seconds` end the recording early. `nvtx` labels each convolution for profilers.
    `timed` gives rows their GPU time and kernels, and the recording its `step`, by running torch's
    profiler over a few steps. Where that cannot be done they are None, and `notes` says why.
    `check` holds the real results to float64, and gives each row its `check`. `save_fault` is a
    folder for the tensors of the first wrong call; until then, each call waits for its verdict.
    """
    recorder = Recorder(
        model,
        follow=follow,
        steps=steps,
        seconds=seconds,
        nvtx=nvtx,
        check=check,
        save_fault=save_fault,
    )
    return _recording(recorder, timed=timed, steps=steps)
