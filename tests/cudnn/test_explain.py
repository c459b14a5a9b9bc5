"""`explain` on real scripts, and what timing does where there is no GPU."""

import json
import types

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import convscope
from convscope.launch.channels_last import ChannelsLast
from convscope.native import extension
from convscope.steps.clock import period_of
from helpers import net_and_input, picks_for, python
from launching import in_fork

JOB = """
import sys, time, torch
device, steps = sys.argv[1], int(sys.argv[2])
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 8, 3)).to(device)
x = torch.randn(2, 3, 16, 16, device=device)
print("the script speaks")
try:
    for step in range(steps):
        output = model(x)
        output.sum().backward()
        {more}
finally:
    open("checkpoint", "w").write(str(step))
"""


@pytest.fixture
def explain(cli, tmp_path, monkeypatch):
    """In a fork, with no keeper. The first test has the real thing."""
    said = []

    def kept_script(command, environment, stdout):
        done = in_fork(command, environment, tmp_path)
        said.append(done.stdout)
        return types.SimpleNamespace(
            wait=lambda _: done.returncode, release=lambda: None, close=lambda outright: None
        )

    def run(*options, device, steps=10**6, more=""):
        (tmp_path / "job.py").write_text(JOB.format(more=more))
        status, out, _ = cli("explain", "--json", *options, "job.py", device, steps)
        assert set(said) == {"the script speaks\n"}
        return status, json.loads(out) | {"runs": len(said)}

    monkeypatch.setattr("convscope.advice.explain.KeptScript", kept_script)
    return run


def test_the_script_is_ended_before_it_can_save_anything(tmp_path, device):
    (tmp_path / "job.py").write_text(JOB.format(more=""))
    words = ("explain", "--json", "-o", "run.json", "job.py", device, 10**6)
    done = python("-m", "convscope", *words, cwd=tmp_path)
    status, answer = done.returncode, json.loads(done.stdout)
    assert "the script speaks" in done.stderr
    saved = convscope.load(tmp_path / "run.json")
    assert status == 0 and not (tmp_path / "checkpoint").exists()
    assert {row.calls for row in saved} == {saved.steps} and saved.steps < (
        10 if device == "cpu" else 220
    )
    assert {group["name"] for group in answer["layers"]} == {"0", "1"}
    assert (answer["step"] is None) == (device == "cpu") == ("GPU" in " ".join(answer["notes"]))


def test_a_layout_is_judged_by_the_whole_step_and_then_undone(explain, tmp_path, device):
    more = "last = output.is_contiguous(); time.sleep(0 if last else 0.15)"
    more += "; assert last or step < 148"
    options = ("--channels-last", "--keep-going", "-o", "run.json")
    status, answer = explain(*options, device=device, steps=150, more=more)
    assert (status, answer["test"]["verdict"]) == (0, "slower")
    assert (tmp_path / "checkpoint").read_text() == "149"
    assert not any(suggestion["basis"] == "measured" for suggestion in answer["suggestions"])
    assert {row.problem.layout for row in convscope.load(tmp_path / "run.json")} == {"contiguous"}


def test_a_rule_holds_only_in_its_turns_and_is_blamed_for_a_failure(explain, device):
    status, answer = explain("--force", "route:crop", device=device)
    assert (status, answer["test"], answer["steps"]) == (1, None, 4)
    assert "while --force route:crop was on" in answer["notes"][0]


def test_a_script_that_ends_early_gets_what_can_be_said(explain, device):
    status, answer = explain("--channels-last", device=device, steps=2)
    assert (status, answer["steps"], len(answer["layers"])) == (1, 2, 2)
    assert "not tested" in answer["notes"][0] and "Nothing was timed" in answer["notes"][1]


def test_a_script_that_ends_within_a_long_test_is_said_to(explain, device):
    more = "time.sleep(0.02 * (step % 7 == 0))"
    options = ("--channels-last", "--test-seconds", 500)
    status, answer = explain(*options, device=device, steps=50, more=more)
    assert (status, answer["test"]["verdict"]) == (0, "too close to call")
    assert "ended before the test did" in answer["notes"][0]


def test_picks_that_match_nothing_get_no_verdict_and_the_cause_is_named(explain, tmp_path, device):
    problem = convscope.Problem((5, 3, 16, 16), (8, 3, 3, 3))
    picks_for(device, convscope.Pick(problem, "native")).save(tmp_path / "picks.json")
    status, answer = explain("--picks", "picks.json", device=device)
    assert (status, answer["test"], answer["coverage"]["picked"]) == (1, None, 0)
    assert "batch (2 here, 5 in the picks)" in dict(answer["coverage"]["causes"])
    assert "it changed no convolution" in answer["notes"][0]


def test_a_script_that_ends_while_the_trace_waits_is_run_again(explain, device):
    more = "x = x.new_ones(2, 3, 16 + step % 3, 16)"
    if device == "cpu":
        more += "; import pretended_gpu; pretended_gpu.install(setattr)"
    status, answer = explain(device=device, steps=16, more=more)
    assert (status, answer["runs"]) == (0, 2)
    assert answer["step"] and "run again" in answer["notes"][0]


GRAPHED = "if step == {}: import graphed_job; graphed_job.go_on(device)"


def test_a_rule_is_tested_on_a_graph_in_separate_runs(explain, tmp_path):
    """The first run captures the graph while it has the rule on, and so is of no use."""
    options = ("--force", "native", "-o", "run.json")
    status, answer = explain(*options, device="cpu", more=GRAPHED.format(4))
    assert (status, answer["test"]["verdict"]) == (0, "slower"), answer["notes"]
    assert answer["runs"] == 1 + 2 * answer["test"]["pairs"]
    assert "forced" not in {row.chosen for row in convscope.load(tmp_path / "run.json")}


def test_a_layout_is_not_changed_under_a_graph(explain, device):
    status, answer = explain("--channels-last", device=device, more=GRAPHED.format(0))
    assert (status, answer["runs"]) == (1, 1) and "holds on to its weights" in answer["notes"][0]


def test_a_module_that_never_convolves(tmp_path):
    (tmp_path / "idle.py").write_text("import time; time.sleep(100)")
    done = python("-m", "convscope", "explain", "--seconds", "0.5", "-m", "idle", cwd=tmp_path)
    assert done.stdout.startswith("No convolution was seen") and "0.5 seconds" in done.stdout


def test_without_a_gpu_times_are_null_with_the_reason():
    model, x = net_and_input("cpu")
    with convscope.record(model, timed=True) as recording:
        for _ in range(6):
            model(x).sum().backward()
    assert recording.step is None and {(row.calls, row.device_us) for row in recording} == {
        (6, None)
    }
    assert "no convolution ran on a GPU" in recording.notes[0]


def test_a_step_is_announced_before_its_first_convolution_and_never_in_a_backward(device):
    model, x = net_and_input(device)
    calls_before = []
    with convscope.record() as recording:
        step_hook = extension.module.StepHook(
            lambda _: calls_before.append(sum(r.calls for r in recording))
        )
        step_hook.open()
        for _ in range(3):
            torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
        step_hook.close()
    each = sum(row.calls for row in recording) // 3
    assert calls_before == [0, each, 2 * each]


def test_a_backward_that_only_the_step_hook_sees_is_no_fused_operator(device):
    conv, step_hook = nn.Conv2d(5, 7, 3).to(device), extension.module.StepHook(lambda _: None)
    extension.attach()
    before = extension.module.convolutions_outside_hook()
    step_hook.open()
    conv(torch.ones(3, 5, 23, 29, device=device, requires_grad=True)).sum().backward()
    step_hook.close()
    assert extension.module.convolutions_outside_hook() == before


@pytest.mark.parametrize(
    ("steps", "period"), [("a", None), ("aa", 1), ("bbab", None), ("bbabba", 3), ("ababa", 2)]
)
def test_periods(steps, period):
    assert period_of(steps) == period


def test_switching_layouts_does_not_change_training(device):
    def train(switches):
        torch.manual_seed(0)
        model = nn.Conv2d(4, 4, 3).to(device, torch.float64)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        x, layout = torch.randn(2, 4, 8, 8).to(device, torch.float64), ChannelsLast()
        for step in range(6):
            if step in switches:
                layout.switch(switches[step])
                assert model.weight.is_contiguous() != switches[step]
            model(x).square().sum().backward()
            optimizer.step()
        return model.weight

    torch.testing.assert_close(train({2: True, 4: False}), train({}))


def test_calls_that_a_compiler_makes_are_not_the_jobs():
    def tuning_backend(graph, inputs):
        for _ in range(7):
            torch.conv1d(torch.ones(1, 1, 9), torch.ones(1, 1, 3))
        return graph.forward

    model, x = net_and_input("cpu")
    call = torch.compile(model, backend=tuning_backend)
    with convscope.record() as recording, torch.no_grad():
        call(x), call(x)
    assert recording.steps == 2 and {row.calls for row in recording} <= {2, 4}
    assert recording.notes[0].startswith("7 calls were made by the compiler")
