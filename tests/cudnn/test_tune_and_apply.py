import json
import os
import signal
import subprocess
import textwrap
import threading
import time

import pytest
import torch

import convscope
import forked_python
from convscope import Picks, Problem
from convscope.bench import client
from convscope.picks.file import Pick
from convscope.search.tuner import Tuner
from convscope.tuning.attempt import Attempt
from helpers import flags, net_and_input, picks_for, ran

A, B = "route:split_batch_2", "route:split_space_2"
BLOCK = Problem((4, 8, 12, 12), (8, 8, 3, 3), padding=1)
SMALL = [Problem((2, 4, 6 + i, 6), (4, 4, 1, 1)) for i in range(6)]
QUICK_CLI = """
import sys, forked_python
from convscope.bench import client
from convscope.cli.main import main
client.COMMAND = forked_python.worker()
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def quick_worker(monkeypatch):
    monkeypatch.setattr(client, "COMMAND", forked_python.worker())


def test_tuned_picks_are_what_runs(device, tmp_path):
    model, x = net_and_input(device)
    where = {"device": "cpu"} if device == "cpu" and torch.cuda.is_available() else {}
    picks = convscope.tune(model, inputs=x, **where, output=tmp_path / "picks.json")
    assert picks.account.startswith("Of 8 problems: 8 tuned. Of ")
    assert all(p.grad is None for p in model.parameters())
    with (
        flags(benchmark=True),
        convscope.apply(tmp_path / "picks.json", strict=True),
        convscope.record() as recording,
    ):
        model(x).sum().backward()
    table = {pick.problem: pick.algorithm for pick in picks}
    assert all((row.chosen, row.algorithm) == ("pick", table[row.problem]) for row in recording)


def test_picks_by_layer_on_another_thread_and_unseen_shapes(device):
    model, x = net_and_input(device)
    picks = picks_for(device, Pick(BLOCK, A), Pick(BLOCK, B, layer="block.2"))
    with flags(benchmark=True), convscope.apply(picks) as applied, convscope.record() as recording:
        thread = threading.Thread(target=model, args=(x,))
        thread.start()
        thread.join()
    algorithms = ran(recording)
    assert algorithms["block.0", "forward"].startswith(A) and algorithms[
        "block.2", "forward"
    ].startswith(B)
    assert [problem.weight for problem in applied.unseen] == [(8, 3, 3, 3), (8, 4, 2, 2)]
    unseen = {ran(recording, "chosen")[layer, "forward"] for layer in ("stem", "up")}
    assert unseen == {"unseen"}
    with (
        pytest.raises(RuntimeError, match="no pick for layer 'stem'"),
        convscope.apply(picks, strict=True),
    ):
        model(x)


def test_picks_for_another_cudnn_are_not_applied(device):
    model, x = net_and_input(device)
    picks = picks_for(device, Pick(BLOCK, A), cudnn=90800)
    with (
        pytest.warns(UserWarning, match="none is applied"),
        convscope.apply(picks),
        convscope.record() as recording,
    ):
        model(x)
    assert "pick" not in ran(recording, "chosen").values()
    with pytest.raises(convscope.Error, match=r"9\.8\.0"), convscope.apply(picks, strict=True):
        pass


@pytest.mark.gpu
def test_picks_for_another_gpu_are_not_applied():
    model, x = net_and_input("cuda")
    picks = picks_for("cuda", Pick(BLOCK, A))
    picks.environments[0].gpu = "Another GPU"
    with (
        pytest.warns(UserWarning, match="no picks were made for"),
        convscope.apply(picks),
        convscope.record() as recording,
    ):
        model(x)
    assert "pick" not in ran(recording, "chosen").values()


def test_a_pick_that_cannot_run_does_not_stop_the_job(device):
    model, x = net_and_input(device)
    with (
        pytest.warns(UserWarning, match="cannot run"),
        convscope.apply(picks_for(device, Pick(BLOCK, "route:fft"))),
    ):
        assert model(x).isfinite().all()


def test_an_interrupted_tune_resumes(tmp_path, monkeypatch):
    tuned, real = [], Attempt.go_on

    def interrupted_once(attempt, device, seconds):
        tuned.append(attempt.job.problem)
        if len(tuned) == 3:
            raise KeyboardInterrupt
        return real(attempt, device, seconds)

    monkeypatch.setattr(Attempt, "go_on", interrupted_once)
    options = {"device": "cpu", "output": tmp_path / "picks.json"}
    with pytest.raises(KeyboardInterrupt) as interruption:
        convscope.tune(SMALL, **options)
    assert len(Picks.load(options["output"])) == len(interruption.value.finished) == 2
    assert len(convscope.tune(SMALL, **options)) == 6 and len(tuned) == 7
    convscope.tune(SMALL[:1], max_workspace=0, **options)  # other options mean other picks
    assert len(tuned) == 8


def test_a_spent_budget_says_what_is_left():
    with pytest.warns(UserWarning, match="Of 6 problems: 6 not reached"):
        assert len(convscope.tune(SMALL, device="cpu", budget=1e-6)) == 0


def test_a_killed_tune_keeps_what_it_saved(tmp_path):
    many = [Problem((2, 4, 6 + i, 6), (4, 4, 3, 3)).to_dict() for i in range(2000)]
    (tmp_path / "p.json").write_text(json.dumps(many))
    output = tmp_path / "picks.json"
    picks_for("cpu", Pick(BLOCK, A), cudnn=90800).save(output)
    with subprocess.Popen(
        [*forked_python.command(), "-c", QUICK_CLI, "tune", "p.json", "--device", "cpu"],
        cwd=tmp_path,
    ) as process:
        while (seen := len(Picks.load(output))) < 2 and process.poll() is None:
            time.sleep(0.05)
        os.kill(process.pid, signal.SIGKILL)
    assert len(Picks.load(output)) >= seen >= 2
    assert Pick(BLOCK, A) in list(Picks.load(output))


DDP_SCRIPT = """
import json, sys, torch, torch.distributed as dist, convscope, forked_python
from convscope.bench import client
from convscope.tuning.attempt import Attempt
from helpers import net_and_input

client.COMMAND = forked_python.worker()
dist.init_process_group("gloo")
rank, device = dist.get_rank(), sys.argv[1]
model, x = net_and_input(device)
model = torch.nn.parallel.DistributedDataParallel(model)
x = x[: 2 + rank]  # the ranks have different problems
with convscope.record() as recording:
    model(x).sum().backward()
mine, real = [], Attempt.go_on
Attempt.go_on = lambda *arguments: mine.append(arguments[0].job.eager) or real(*arguments)
picks = convscope.tune(recording, device=device)
# A rank with nothing to tune takes its share of the others' work, and one that fails tells them.
shared = convscope.tune([] if rank else list(recording.problems())[:2], device=device)
assert len(shared) == 2 and mine.pop() is None
try:
    convscope.tune("missing.json" if rank else recording, device=device)
except convscope.Error as error:
    assert "missing.json" in str(error)
else:
    sys.exit("no error")
with convscope.apply(picks, strict=True):
    model(x).sum().backward()
gradient = model.module.stem.weight.grad.sum().item()
json.dump([mine.count(None), picks.to_dict(), gradient], open(f"result{rank}.json", "w"))
dist.destroy_process_group()
"""


def torchrun(folder, *arguments):
    python = forked_python.command()
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "--no-python"]
    command = [*python, "-m", "torch.distributed.run", *launch, *python, "-c", QUICK_CLI]
    subprocess.run([*command, *arguments], cwd=folder, check=True, timeout=280)


def test_two_ranks_share_the_work_and_agree(device, tmp_path):
    (tmp_path / "train.py").write_text(DDP_SCRIPT)
    torchrun(tmp_path, "run", "-o", "run.json", "train.py", device)
    first, second = (json.loads((tmp_path / f"result{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and first[0] == 8
    given = [p for p in first[1]["environments"][0]["picks"] if "for-compiled" not in p["source"]]
    assert len(given) == 16
    for rank in (0, 1):
        row = convscope.Recording.load(tmp_path / f"run.rank{rank}.json")[0]
        assert (row.layer, row.problem.input[0]) == ("stem", 2 + rank)


def test_the_tune_command_under_torchrun(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps([problem.to_dict() for problem in SMALL]))
    torchrun(tmp_path, "tune", "p.json", "--device", "cpu")
    assert {pick.problem for pick in Picks.load(tmp_path / "picks.json")} == set(SMALL)


def test_a_finished_pick_outlives_a_weaker_search(tmp_path, monkeypatch):
    path = tmp_path / "picks.json"
    picks_for("cpu", Pick(BLOCK, A, source="tune effort=high")).save(path)
    with pytest.warns(UserWarning, match="older than convscope's kernels, and were kept"):
        convscope.tune(BLOCK, device="cpu", output=path)
    weaker = Pick(BLOCK, B, source="tune effort=max unfinished")
    monkeypatch.setattr(Tuner, "run", lambda _: weaker)
    with pytest.warns(UserWarning, match="cut short"):
        convscope.tune(BLOCK, device="cpu", output=path, effort="max")
    assert [pick.algorithm for pick in Picks.load(path)] == [A]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_with_weight_norm_can_be_tuned():
    model = torch.nn.utils.weight_norm(torch.nn.Conv1d(2, 2, 3))
    assert len(convscope.tune(model, inputs=torch.ones(1, 2, 8), device="cpu")) == 2


def test_nothing_to_tune_gives_no_picks_and_they_say_so():
    picks = convscope.tune([])
    assert len(picks) == len(convscope.tune(convscope.Recording())) == 0
    with pytest.warns(UserWarning, match="There are no picks"), convscope.apply(picks):
        pass


def test_one_bad_moment_does_not_switch_a_pick_off():
    code = """
        import resource, warnings, torch, convscope
        from helpers import picks_for
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        torch.backends.mkldnn.enabled = False
        x, w = torch.ones(1, 8, 1000, 1000), torch.ones(8, 8, 6, 6)
        problem = convscope.Problem(x.shape, w.shape, stride=100)
        torch.conv2d(x, w, stride=100)
        with convscope.apply(picks_for("cpu", convscope.Pick(problem, "route:fft"))):
            with convscope.record() as recording:
                limits = resource.getrlimit(resource.RLIMIT_AS)
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, limits[1]))  # too little
                starved = [torch.conv2d(x, w, stride=100) for _ in range(2)]
                resource.setrlimit(resource.RLIMIT_AS, limits)
                fed = torch.conv2d(x, w, stride=100)
        assert torch.allclose(starved[0], fed)
        print([(row.chosen, row.calls) for row in recording])
    """
    command = [*forked_python.command(), "-c", textwrap.dedent(code)]
    output = subprocess.check_output(command, text=True, timeout=280)
    assert output.strip() == "[('fallback', 2), ('pick', 1)]"
