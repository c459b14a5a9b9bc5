"""Recordings and picks on disk, and how results print."""

import csv
import io
import json
import os
import random
import subprocess
import sys
import time

import pytest

from convscope import InputError, Picks, Problem, Recording
from convscope.picks.file import Pick, Section, merge
from convscope.rows.row import Convolution
from convscope.values.environment import Environment
from helpers import SAMPLES, run_code

PROBLEM = Problem((2, 4, 8, 8), (4, 4, 3, 3))
H200 = Environment("NVIDIA H200", 91900)


def picks_of(*entries, gpu="NVIDIA H200", cudnn=91900):
    return Picks([Section(gpu, cudnn, list(entries))])


@pytest.mark.parametrize("field", ["calls", "workspace", "tuning_seconds"])
def test_a_negative_amount_is_refused_with_its_place(tmp_path, field):
    data = json.loads((SAMPLES / "recording-1.json").read_text())
    data["convolutions"][1][field] = -1
    (tmp_path / "run.json").write_text(json.dumps(data))
    with pytest.raises(ValueError, match=rf"convolutions\[1\]\.{field}` cannot be negative"):
        Recording.load(tmp_path / "run.json")


def test_reading_needs_no_torch():
    code = f"""
        import sys, convscope
        print(convscope.Recording.load({str(SAMPLES / "recording-1.json")!r}))
        assert "torch" not in sys.modules
    """
    assert "Observed on NVIDIA H200" in run_code(code)


def test_environments_sit_side_by_side_one_pick_to_a_line(tmp_path):
    path = tmp_path / "picks.json"
    picks_of(Pick(PROBLEM, "eng1")).save(path)
    picks_of(Pick(PROBLEM, "eng2"), cudnn=92400).save(path)
    picks_of(Pick(PROBLEM, "eng3"), Pick(PROBLEM, "eng4", layer="a")).save(path)
    assert [sorted(p.algorithm for p in s.picks) for s in Picks.load(path).environments] == [
        ["eng3", "eng4"],
        ["eng2"],
    ]
    assert (
        sum('"algorithm"' in line and '"problem"' in line for line in path.read_text().splitlines())
        == 3
    )


@pytest.mark.parametrize(
    "text",
    [
        '{"format": 1, "kind": "pi',
        '{"format": 2, "kind": "picks"}',
        '{"format": 1, "convolutions": []}',
    ],
)
def test_a_file_that_cannot_be_merged_is_left_alone(tmp_path, text):
    (tmp_path / "picks.json").write_text(text)
    with pytest.raises(InputError):
        picks_of(Pick(PROBLEM, "eng1")).save(tmp_path / "picks.json")
    assert (tmp_path / "picks.json").read_text() == text


WRITER = """
import sys
from convscope import Pick, Picks, Problem, Section
for i in range(1, int(sys.argv[3]) + 1):
    pick = Pick(Problem((int(sys.argv[2]), 1, i), (1, 1, 1)), "eng1")
    Picks([Section("gpu", 1, [pick])]).save(sys.argv[1])
    print(i, flush=True)
"""


def writer(path, number, count):
    return subprocess.Popen(
        [sys.executable, "-c", WRITER, path, str(number), str(count)], stdout=subprocess.PIPE
    )


def test_eight_writers_lose_nothing(tmp_path):
    for process in [writer(tmp_path / "picks.json", number, 10) for number in range(1, 9)]:
        process.communicate()
    assert len(Picks.load(tmp_path / "picks.json")) == 80


def test_killing_a_save_loses_no_earlier_pick(tmp_path):
    rng, saved = random.Random(0), 0
    for number in range(1, 13):
        with writer(tmp_path / "picks.json", number, 10_000) as process:
            process.stdout.readline()
            time.sleep(rng.random() / 20)
            process.kill()
            saved += 1 + len(process.stdout.read().split())
        assert len(Picks.load(tmp_path / "picks.json")) >= saved


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    Recording(steps=7).save(tmp_path / "run.json")
    old = (tmp_path / "run.json").read_text()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space"):
        Recording().save(tmp_path / "run.json")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("run.json", old)]


def test_freezing_keeps_each_layers_pick_and_reports_conflicts():
    ran = [("a", "eng1", 9), ("b", "eng2", 5), ("b", "eng3", 1)]
    recording = Recording(
        H200,
        convolutions=[
            Convolution(layer, PROBLEM, "cudnn", pick, calls) for layer, pick, calls in ran
        ],
    )
    with pytest.warns(UserWarning, match=r"Conflicting picks for b .*eng3 \(1 calls\)"):
        picks = Picks.from_recording(recording)
    assert [(pick.layer, pick.algorithm) for pick in picks] == [(None, "eng1"), ("b", "eng2")]
    merge(picks, *picks_of(Pick(PROBLEM, "eng4", source="tune effort=normal")).environments)
    assert [pick.algorithm for pick in picks] == ["eng4"]
    recording.basis = "predicted"
    with pytest.raises(InputError, match="prediction"):
        Picks.from_recording(recording)


def test_a_users_text_stays_text_and_whole():
    names = ["=1+1", "<script>", "\x1b[31m[bold]", "x" * 150]
    algorithm = "eng40_k2=14_k6=1_k12=127_k13=1_k14=0_k15=0_k17=128_k22=3"
    recording = Recording(
        H200, convolutions=[Convolution(name, PROBLEM, "cudnn", algorithm, 1) for name in names]
    )
    text = str(recording)
    assert "\x1b" not in text and "[bold]" in text and text.count("x") >= 150
    assert max(map(len, text.splitlines())) <= 100
    assert "<script>" not in recording._repr_html_()
    assert next(csv.DictReader(io.StringIO(recording.to_csv())))["layer"] == "'=1+1"


def test_report_prints_trials_and_commands(cli):
    assert "picked" in cli("report", SAMPLES / "recording-1.json", "--trials")[1]
    assert (
        "convscope profile --input" in cli("report", SAMPLES / "recording-1.json", "--commands")[1]
    )
