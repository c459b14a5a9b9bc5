"""Reading and saving a recording while it is open."""

import pytest
import torch

import convscope
from convscope.blocks.recorder import Recorder
from convscope.launch import recording_text
from helpers import net_and_input


@pytest.fixture
def recorder():
    opened = Recorder()
    opened.native.open()
    yield opened
    opened.native.close()


def convolve(width=9, batch=1, **options):
    torch.conv1d(torch.ones(batch, 1, width), torch.ones(1, 1, 3), **options)


def test_each_reading_takes_one_snapshot(monkeypatch, tmp_path):
    taken, snapshot = [], Recorder.snapshot
    monkeypatch.setattr(Recorder, "snapshot", lambda self: taken.append(1) or snapshot(self))
    with convscope.record() as recording:
        convolve()
        for read in (
            recording.to_dict,
            recording.to_csv,
            recording.to_html,
            lambda: convscope.explain(recording),
            recording.problems,
            recording._repr_html_,
            lambda: str(recording),
            lambda: recording.save(tmp_path / "r.json"),
        ):
            taken.clear()
            read()
            assert len(taken) == 1, read


def test_an_open_recording_may_be_either_side_of_a_diff():
    with convscope.record() as closed:
        convolve()
    with convscope.record() as live:
        convolve()
        assert convscope.diff(live, closed).to_dict() == convscope.diff(closed, live).to_dict()


def test_a_row_that_problem_rejects_becomes_a_note(recorder):
    convolve()
    convolve(stride=2**41, batch=0)
    recording = recorder.recording()
    assert len(recording) == 1 and "stride" in recording.notes[0]
    data, rows = recording_text.RecordingText(recorder).render()
    assert rows == 1 and b"stride must be" in data


def test_the_savers_text_is_the_recordings_and_checks_like_rows_once(
    recorder, monkeypatch, tmp_path
):
    checked, read_row = [], recording_text.read_row
    monkeypatch.setattr(recording_text, "read_row", lambda row: checked.append(1) or read_row(row))
    text = recording_text.RecordingText(recorder)
    model, x = net_and_input("cpu")
    for work, rows, checks in (
        (lambda: None, 0, 0),
        (lambda: model(x), 4, 4),
        (lambda: model(x).sum().backward(), 11, 11),
        (lambda: [convolve(width) for width in (5, 7, 9)], 14, 12),
    ):
        work()
        recorder.recording().save(tmp_path / "r.json")
        assert text.render() == ((tmp_path / "r.json").read_bytes(), rows)
        assert len(checked) == checks
