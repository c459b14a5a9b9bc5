"""find, compare, sweep and advise through a real worker process."""

import json
import sys
from pathlib import Path

import pytest
import torch

import convscope
from convscope import Problem
from convscope.bench import client
from helpers import net_and_input

PROBLEM = Problem((4, 8, 16, 16), (8, 8, 2, 2), stride=2)


@pytest.fixture
def faults(monkeypatch):
    def inject(text):
        monkeypatch.setenv("FAULTS", text)
        monkeypatch.setattr(
            client, "COMMAND", [sys.executable, str(Path(__file__).parents[1] / "faulty_worker.py")]
        )
        client.stop_all()

    yield inject
    client.stop_all()


def test_find_checks_and_ranks(device):
    result = convscope.find(PROBLEM, device=device)
    sound = [c for c in result if c.status == "ok"]
    assert {"native", "route:matmul"} <= {c.id for c in sound}
    assert result[0] is result.best is sound[0]
    assert [c.time_us for c in sound] == sorted(c.time_us for c in sound)
    assert all(0 < c.error < 0.01 and c.host_us > 0 for c in sound)
    assert max(map(len, str(result).splitlines())) <= 100


def test_named_algorithms_alone_are_run(device):
    result = convscope.find(PROBLEM, algorithms=["route:fft", "NATIVE"], device=device, cold=True)
    assert [(c.id, c.status) for c in result] == [("native", "ok"), ("route:fft", "refused")]
    assert "32 taps" in result[1].detail


def test_the_time_limit_is_kept_and_reported():
    result = convscope.find(PROBLEM, device="cpu", time_limit=1e-9)
    assert {c.status for c in result} == {"skipped"} and "time limit" in str(result)


def test_crashes_hangs_and_wrong_results_are_marked_and_survived(device, faults):
    faults("native>crash route:relayout>hang route:matmul>wrong")
    named = ["native", "route:relayout", "route:matmul", "route:split_batch_2"]
    result = convscope.find(
        PROBLEM, algorithms=named, device=device, hang_timeout=10 if device == "cuda" else 2
    )
    statuses = {c.id.partition("/")[0]: c.status for c in result}
    assert statuses == dict(zip(named, ["crashed", "hung", "wrong", "ok"], strict=True))
    assert result.best.id.startswith("route:split_batch_2")
    assert "SIGSEGV" in str(result) and "WRONG" in str(result)


@pytest.mark.gpu
def test_a_poisoned_context_is_replaced(faults):
    faults("native>poison")
    result = convscope.find(PROBLEM, algorithms=["native", "route:matmul"])
    assert [(c.id, c.status) for c in result] == [("route:matmul", "ok"), ("native", "crashed")]


def test_compare_weights_a_recording_by_calls(device, tmp_path):
    model, x = net_and_input(device)
    with convscope.record(model) as recording:
        model(x), model(x)
    comparison = convscope.compare(recording, device=device)
    assert [(r.layers, r.calls) for r in comparison] == [
        (["stem"], 2),
        (["block.0", "block.2"], 4),
        (["up"], 2),
    ]
    total = sum(r.calls * r.choices["heuristic"].time_us for r in comparison)
    assert comparison.to_dict()["totals"]["heuristic"]["time_us"] == pytest.approx(total)
    assert all(r.time_us("fastest") <= r.time_us("benchmark") for r in comparison)
    assert not torch.backends.cudnn.benchmark
    comparison.save(tmp_path / "c.json")
    assert type(comparison).load(tmp_path / "c.json") == comparison


def test_sweep_keeps_going_past_impossible_points(cli, device, tmp_path):
    problem = ["--input", "2,4,6,6", "--weight", "4,4,3,3", "--device", device]
    status, out, _ = cli(
        "sweep",
        *problem,
        "--vary",
        "out_channels=4,8",
        "--vary",
        "kernel=1:7:3",
        "--plot",
        "p.html",
        "--json",
    )
    points = json.loads(out)["points"]
    assert status == 0 and (tmp_path / "p.html").exists()
    assert [p["problem"] and p["problem"]["weight"] for p in points[3:]] == [
        [8, 4, 1, 1],
        [8, 4, 4, 4],
        None,
    ]
    assert [bool(p["time_us"] and p["algorithm"]) for p in points] == [True, True, False] * 2


def test_advise_covers_each_topic(cli, device, tmp_path):
    model, x = net_and_input(device)
    with convscope.record(model) as recording:
        model(x)
    recording.save(tmp_path / "run.json")
    status, out, _ = cli("advise", "run.json", "--device", device, "--json")
    topics = {finding["topic"] for finding in json.loads(out)["findings"]}
    assert status == 0
    assert topics >= {
        "benchmark",
        "channels_last",
        "half_precision",
        "determinism",
        "engines",
        "routes",
    }


def test_no_gpu_is_one_clear_message(cli, monkeypatch):
    client.stop_all()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, out, err = cli("find", "--input", "1,1,4,4", "--weight", "1,1,3,3")
    assert (status, out) == (1, "")
    assert "No GPU was found" in err and len(err.splitlines()) == 1
