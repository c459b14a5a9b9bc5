"""auto() inside real jobs, with a real worker."""

import contextlib
import os
import random
import re
import signal
import subprocess
import textwrap
import threading
import time
import types
from pathlib import Path

import pytest
import torch

import convscope
import forked_python
from convscope import Pick, Problem
from convscope.native import build, recipe
from convscope.native.toolchain import toolchain
from convscope.picks.cache import FOLDER, PickCache
from convscope.picks.provenance import KERNELS_VERSION
from convscope.tuning.auto import pauses
from helpers import net_and_input, picks_for, python, ran

TESTS = Path(__file__).parents[1]
ALL_PICKED = "pick pick pick pick pick\n"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """One with no picks, but with the build and the compiled kernels."""
    built = build.built(recipe.EXTENSION).parent
    (root := tmp_path / "cache").mkdir()
    for kept in built.parent.iterdir():
        if kept.name != FOLDER:
            (root / kept.name).symlink_to(kept)
    monkeypatch.setenv("CONVSCOPE_CACHE", str(root))
    return PickCache(root, toolchain().cudnn_version)


def job(code, *arguments, env=None):
    source = "from auto_job import *\n" + textwrap.dedent(code)
    command = [*forked_python.command(), "-c", source, *arguments]
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, [line for line in done.stderr.splitlines() if "convscope: auto" in line]


def saved(cache):
    cache.refresh()
    assert not cache.complaints
    return {pick.problem: pick for pick in cache.picks()}


def test_the_first_run_tunes_and_the_second_tunes_nothing(device, cache):
    code = """
        step()
        before = state()
        with auto():
            train_until(lambda: chosen() == ["pick"] * PROBLEMS)
        print(state() == before, chosen().count("pick"))
    """
    output, [said] = job(code, f"device={device}")
    assert output == "True 0\n"
    assert re.search(r"tuned 5 problems, in .* of pauses .* predicted to save .* a step", said)
    first = saved(cache)

    code = "auto(); print(*chosen()); train_until_idle()"
    output, [said] = job(code, f"device={device}")
    assert output == ALL_PICKED and "auto tuned nothing. The picks" in said
    assert saved(cache) == first and len(first) == 5


@pytest.mark.gpu
def test_a_job_that_replays_is_tuned_for_its_next_capture(cache):
    code = """
        import auto_job
        from workloads import captured
        def picks_in(graph):
            with convscope.record() as recording:
                graph.replay()
            return any(row.chosen == "pick" for row in recording)
        with auto():
            graph = captured(step)
            work, auto_job.step = step, lambda: (graph.replay(), time.sleep(0.005))
            train_until(lambda: any(looks) or ended)
            print(picks_in(graph), picks_in(captured(work)))
    """
    output, said = job(code, "device=cuda")
    assert output == "False True\n", said
    assert sum("next capture or run" in line for line in said) == 2  # at once, and at the end


def test_sizes_that_keep_changing_are_tuned_a_few_at_a_time_and_then_left(cache):
    code = """
        def step(x=None):
            with torch.no_grad():
                model[0](torch.randn(1, 3, 32, 4 * random.randint(8, 200)))
            time.sleep(0.002)
        import auto_job
        auto_job.step = step
        auto()
        torch.conv1d(torch.ones(1, 1, 9), torch.ones(1, 1, 3))  # is taken for a step's first call
        train_until(lambda: len(cached()) >= 2)
        train_until_idle()
    """
    job(code)
    assert 2 <= len(saved(cache)) <= 5


def test_a_family_that_never_gets_a_pick_is_not_tuned_for_ever():
    code = """
        from convscope.search.tuner import NoPick, Tuner
        attempts = []
        def fail(*arguments):
            attempts.append(1)
            raise NoPick("made up")
        Tuner.on = fail
        auto()
        train_until(lambda: attempts)
        train_until_idle()
        print(len(attempts) // PROBLEMS)
    """
    output, said = job(code)
    assert output == "2\n" and sum("no pick for" in line for line in said) == 1


def test_a_gpu_that_never_falls_idle_costs_one_pause_which_is_counted():
    code = """
        waits = []
        pauses.LONGEST_PAUSE_SECONDS = 1
        def wait_for_gpu(self):
            waits.append(1)
            while self._pauses.is_held():
                time.sleep(0.01)
        paused_device.PausedDevice._wait_for_gpu = wait_for_gpu
        auto()
        train_until(lambda: ended)
        print(len(waits))
    """
    output, said = job(code)
    assert output == "1\n" and "never fell idle" in said[0]
    assert re.search(r"in [1-9][.\d]* s of pauses", said[1])


def test_under_determinism_new_picks_wait_for_the_next_run(cache):
    code = """
        auto()
        print(*set(chosen()))
        train_until(lambda: len(cached()) == PROBLEMS)
        train_until_idle()
        print(*set(chosen()))
    """
    output, [said] = job(code, "deterministic=1")
    assert output == "unseen\nunseen\n" and "wait for the next run" in said
    assert job("auto(); print(*chosen())", "deterministic=1")[0] == ALL_PICKED


def start(*arguments):
    command = [*forked_python.command(), TESTS / "auto_job.py", "turns=1", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def kill_workers_of(pid):
    """The job may have finished meanwhile."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for task in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in task.read_text().split():
                os.kill(int(child), signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_killing_a_job_and_a_worker_loses_no_pick_and_stops_no_other_job(cache):
    with start("width=8") as victim, start("width=16") as survivor:

        def of_width(width):
            return {
                p: pick for p, pick in saved(cache).items() if (16 in p.weight) == (width == 16)
            }

        wait_until(lambda: of_width(8))
        finished = of_width(8)
        victim.kill()
        wait_until(lambda: of_width(16))
        kill_workers_of(int(survivor.stdout.readline()))
        output, errors = survivor.stdout.read(), survivor.stderr.read()  # past readline's buffer
    assert (survivor.returncode, output) == (0, ALL_PICKED), errors
    assert finished.items() <= saved(cache).items() and len(of_width(16)) == 5


def test_a_worker_that_dies_between_pauses_is_told_of_once():
    code = """
        killed, pauses.PAUSE_SECONDS = [], 0.01  # or one pause may tune everything
        def close_and_kill(self, real=paused_device.PausedDevice.close):
            real(self)
            if self.worker.is_ready() and len(killed) < 2:
                killed.append(self.worker.interrupt())
        paused_device.PausedDevice.close = close_and_kill
        auto()
        train_until(lambda: "pick" in chosen() and len(killed) == 2)
        print("pick" in chosen())
    """
    output, said = job(code)
    assert output == "True\n" and sum("died of SIGKILL" in line for line in said) == 1


def test_a_worker_that_cannot_start_is_told_of_once(tmp_path):
    (tmp_path / "worker.py").write_text("raise SystemExit('no room')")
    output, said = job(
        "auto(); train_until(lambda: ended); print('done')",
        f"worker={tmp_path}/worker.py",
    )
    assert output == "done\n" and len(said) == 2
    assert "the job goes on" in said[0] and "no room" in said[0] and "tuned nothing" in said[1]


def test_crashing_candidates_and_a_cache_that_cannot_be_written_cost_only_the_tuning(cache):
    cache.folder.parent.write_text("in the way")
    code = 'auto(); train_until(lambda: "pick" in chosen()); print("pick" in chosen())'
    faults = {
        "FAULTS": "route:matmul>killed_once",
        "FAULT_MARK": str(cache.folder.parent) + "-mark",
    }
    output, said = job(code, f"worker={TESTS}/faulty_worker.py", env=faults)
    assert output == "True\n" and sum("serve this run only" in line for line in said) == 1
    assert sum("died of SIGKILL" in line for line in said) == 1


def test_nothing_is_saved_from_a_pause_in_which_another_thread_convolved(cache):
    code = """
        def convolve_in_each_pause(bench, *arguments, real=paused_device.RemoteBench.ask_once):
            reply = real(bench, *arguments)
            y = model[1](torch.ones(1, width, 2, 2))  # stands for a thread that no pause holds
            return reply
        paused_device.RemoteBench.ask_once = convolve_in_each_pause
        pauses.LONGEST_PAUSE_SECONDS = 1
        auto()
        train_until(lambda: ended)
        step()
    """
    _, said = job(code)
    assert "other threads of the job convolve" in said[0] and not list(cache.folder.glob("*"))


def test_run_takes_auto_beside_a_scripts_own_modules(tmp_path, cache, cli):
    script = """
        import glob, time, torch, msgspec
        layer, x = torch.nn.Conv2d(3, 8, 4, stride=4), torch.ones(4, 3, 32, 32)
        for _ in range(20_000):
            if '"chosen": "pick"' in "".join(open(f).read() for f in glob.glob("*.json")):
                break
            layer(x)
            time.sleep(0.005)
        print(msgspec.MINE)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    (tmp_path / "msgspec.py").write_text("MINE = 1")
    done = python("-m", "convscope", "run", "--auto", "--auto-share", 0.95, "job.py", cwd=tmp_path)
    assert done.stdout == "1\n" and "convscope: auto tuned" in done.stderr, done.stderr
    assert saved(cache) and "pick" in {row.chosen for row in convscope.load("convscope.json")}, (
        done.stderr
    )
    for words in (["--auto-share", 0.5], ["--auto", "--auto-share", 1], ["--auto", "--time"]):
        assert cli("run", *words, "job.py")[0] == 2


def test_every_other_rule_comes_before_it(device, cache, capsys):
    model, x = net_and_input(device)
    block = Problem((4, 8, 12, 12), (8, 8, 3, 3), padding=1)
    route = "route:split_batch_2/native"
    pick = Pick(block, route, None, 1, "native", 2, "tune effort=normal", kernels=KERNELS_VERSION)
    cache.add(picks_for(device).environments[0].gpu, [pick])

    def runs(x=x):
        with convscope.record() as recording:
            model(x)
        return ran(recording)["block.0", "forward"]

    with convscope.auto(share=0):
        with convscope.auto():
            assert runs() == route
        assert runs() == runs(x[:3]) == route
    with convscope.force("native"), convscope.auto(share=0):
        assert runs() == "native"
    with convscope.ban("route:split_batch_2"), convscope.auto(share=0):
        assert runs() != route
    with (
        pytest.raises(RuntimeError, match="no pick for"),
        convscope.auto(share=0),
        convscope.apply(picks_for(device, Pick(block.replace(stride=2), route)), strict=True),
    ):
        model.block[0](torch.ones(block.input, device=device))
    assert runs() != route and capsys.readouterr().err.count("auto tuned nothing") == 4
    with pytest.raises(convscope.InputError, match="share"):
        convscope.auto(share=float("nan"))


@pytest.mark.parametrize("ranks", [1, 256])
def test_pauses_keep_to_the_share_that_all_ranks_have_between_them(monkeypatch, ranks):
    clock = types.SimpleNamespace(now=0.0, thread_time=lambda: 0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(pauses, "time", clock)
    monkeypatch.setattr(pauses, "place_in_group", lambda: (0, ranks))
    held, rng = pauses.Pauses(0.1), random.Random(0)
    held.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for _ in range(20):
        held.wait_until_due()
        held.start_clock()
        while not held.is_used_up():
            clock.now += rng.uniform(0, 0.4)
        held.end()
        assert ranks * held.seconds <= 0.1 * clock.now
    assert ranks * held.seconds > 0.09 * clock.now


def test_a_pause_ends_by_itself_if_the_tuner_hangs(monkeypatch):
    monkeypatch.setattr(pauses, "LONGEST_PAUSE_SECONDS", 0.1)
    model, x = net_and_input("cpu")
    convscope.native.extension.attach()
    held, asked = pauses.Pauses(0.5), []
    tuner = threading.Thread(target=lambda: asked.append(held.begin(60)))
    tuner.start()
    while tuner.is_alive():
        model(x).sum().backward()
    assert asked == [True] and not held.is_held()
    held.stop()
