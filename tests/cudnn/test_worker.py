"""find, compare, sweep and advise through a real worker process."""

import json
import time
from pathlib import Path

import pytest
import torch

import convscope
import forked_python
from convscope import Problem
from convscope.bench import client
from convscope.tasks import compare
from helpers import net_and_input

PROBLEM = Problem((4, 8, 16, 16), (8, 8, 2, 2), stride=2)


@pytest.fixture
def faults(monkeypatch, tmp_path):
    """The faulty worker stands beside the sound one, which stays warm for the next test."""
    script = str(Path(__file__).parents[1] / "faulty_worker.py")
    monkeypatch.setattr(client, "COMMAND", [*forked_python.command(), script])
    monkeypatch.setattr(client, "_workers", {})
    monkeypatch.setenv("FAULT_MARK", str(tmp_path / "happened"))

    def inject(text):
        monkeypatch.setenv("FAULTS", text)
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


@pytest.mark.parametrize(
    ("fault", "words"),
    [("native>killed_once", "died of SIGKILL"), ("route:matmul>short", "memory was short")],
)
def test_a_pick_made_under_trouble_is_marked_and_tuned_again(faults, tmp_path, fault, words):
    faults(fault)
    options = {"device": "cpu", "output": tmp_path / "picks.json"}
    with pytest.warns(UserWarning, match=words):
        (first,) = convscope.tune(PROBLEM, **options)
    assert first.source.endswith("unfinished") and first.heuristic_us
    faults("")
    assert [pick.source for pick in convscope.tune(PROBLEM, **options)] == ["tune effort=normal"]


def test_a_hang_that_outlasts_the_budget_leaves_a_checked_pick(faults):
    faults("route:>hang")
    convscope.find(PROBLEM, algorithms="native", device="cpu")  # starts the worker
    with pytest.warns(UserWarning, match="cut short"):
        (pick,) = convscope.tune(PROBLEM, device="cpu", budget=2)
    assert (pick.algorithm, pick.source) == ("native", "tune effort=normal unfinished")


def test_a_budget_that_suffices_finishes_every_pick(device):
    problems = [PROBLEM.replace(pass_=name) for name in ("forward", "backward_data")]
    picks = convscope.tune(problems, device=device, budget=600)
    assert {(p.problem, p.source) for p in picks} == {(p, "tune effort=normal") for p in problems}
    assert all(pick.time_us and pick.heuristic_us for pick in picks)


def test_our_own_bug_is_not_blamed_on_the_candidate(faults):
    faults("native>bug")
    with pytest.raises(convscope.Error, match=r"convscope itself failed.*RuntimeError: made up"):
        convscope.find(PROBLEM, algorithms="native", device="cpu")


def test_the_worker_waits_for_a_build_however_long(faults, monkeypatch, tmp_path):
    impatient = f"""
from convscope.bench import server, wire
wire.IDLE_SECONDS = 0.1
open({str(listening := tmp_path / "listening")!r}, "w").close()
server.serve()"""
    monkeypatch.setattr(client, "COMMAND", [*forked_python.command(), "-c", impatient])

    def slow_build(target):
        deadline = time.monotonic() + 200
        while not listening.exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        time.sleep(0.5)

    monkeypatch.setattr(client.build, "built", slow_build)
    with client.borrow("cpu") as worker:
        assert worker.environment.gpu == "cpu"


def test_the_users_flags_reach_the_worker():
    problem = Problem((8, 8, 32, 32), (8, 8, 3, 3))
    backends = []
    for enabled in (True, False):
        with torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
            with convscope.record() as recording:
                torch.conv2d(torch.ones(problem.input), torch.ones(problem.weight))
            backends.append(convscope.candidates(problem, device="cpu").backend)
        assert backends[-1] == recording[0].backend
    assert backends[0] != backends[1]


def test_compare_takes_the_heaviest_first_keeps_what_it_finished_and_resumes(
    cli, tmp_path, monkeypatch
):
    problems = [PROBLEM.replace(input=(batch, 8, 4, 4)) for batch in (1, 3, 2)]
    (tmp_path / "p.json").write_text(json.dumps([problem.to_dict() for problem in problems]))
    started, real = [], compare.fill_in_choices

    def interrupted_once(search, result, **options):
        started.append(result.problem.input[0])
        if len(started) == 2:
            raise KeyboardInterrupt
        real(search, result, **options)

    def run(*more):
        status, out, _ = cli(
            "compare", "p.json", "--device", "cpu", "-o", "c.json", "--json", *more
        )
        assert json.loads(out) == convscope.load("c.json").to_dict()
        return status, [result["problem"]["input"][0] for result in json.loads(out)["results"]]

    monkeypatch.setattr(compare, "fill_in_choices", interrupted_once)
    assert run() == (130, [3])
    assert run("--budget", "1e-9") == (0, [3, 2]) and "unfinished" in str(convscope.load("c.json"))
    assert run() == (0, [1, 3, 2]) and started == [3, 2, 2, 1]
    assert run("--budget", "1e-9") == (0, [3])  # a finished file is measured afresh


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
    for result in comparison:  # the winner is the quickest of its kind among everything that ran
        routes = [c for c in result.candidates if c.status == "ok" and not c.id.is_cudnn]
        assert len(routes) > 2 and result.time_us("best_route") < max(c.time_us for c in routes)
        assert result.choices["best_route"].algorithm in {c.id for c in routes}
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


def test_no_gpu_is_one_clear_message(cli, monkeypatch, faults):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, out, err = cli("find", "--input", "1,1,4,4", "--weight", "1,1,3,3")
    assert (status, out) == (1, "")
    # A worker that is slow to start earns a line of progress.
    lines = [line for line in err.splitlines() if not line.startswith("convscope: Finding: ")]
    assert len(lines) == 1 and "No GPU was found" in lines[0]


def test_a_tune_ends_with_one_account_of_what_it_was_given(tmp_path):
    a, b, c = (Problem((2, channels, 6, 6), (4, channels, 1, 1)) for channels in (1, 2, 3))
    options = {"device": "cpu", "routes": False, "output": tmp_path / "picks.json"}
    convscope.tune([a, b], **options)
    picks = convscope.tune([b, c, c], **options)
    assert str(picks).endswith("Of 2 problems: 1 tuned, 1 tuned before.")
