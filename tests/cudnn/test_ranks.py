"""`run` and `explain` over real ranks on the CPU, however they are started."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from convscope import Picks, Problem, Recording
from convscope.launch.request import ExplainRequest, Request
from convscope.launch.script import Target, prepare
from convscope.native import ranks
from helpers import python
from launching import launch as launch_run

FORCE = ("--force", "route:direct@0")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
TORCHRUN = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")

# A rank's batch size tells whose recording a file is.
PRELUDE = """
import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
model = torch.nn.Sequential(torch.nn.Conv1d(1, 1, 3))
def step(rank): model(torch.ones(2 + rank, 1, 9)).sum().backward()
def join(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def launch(tmp_path):
    def launch_script(body, *words, status=0, env=None, fresh=False):
        (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(body))
        environment = {**LOOPBACK, "MASTER_PORT": free_port(), **(env or {})}
        if words[0] == "run":
            done = launch_run(*words[1:], cwd=tmp_path, env=environment, fresh=fresh)
        else:
            done = python("-m", "convscope", *words, cwd=tmp_path, env=environment)
        assert done.returncode == status, done.stderr
        return done

    return launch_script


def run(*words):
    return ("run", "-q", "-o", "run.json", *(words or (*FORCE, "train.py")))


def forced_batches(folder):
    """For each file, the batch sizes that it holds. Every row must have been forced."""
    found = {}
    for path in folder.glob("run*.json"):
        rows = Recording.load(path).convolutions
        assert {(row.chosen, row.algorithm) for row in rows} <= {("forced", "route:direct")}
        found[path.name] = {row.problem.input[0] for row in rows}
    return found


BOTH = {"run.rank0.json": {2}, "run.rank1.json": {3}}


def test_torchrun_inside_run_on_one_of_slurms_tasks(launch, tmp_path):
    body = "step(int(os.environ['RANK'])); print([n for n in os.environ if '_LAUNCH_' in n])"
    slurm = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    words = run(*FORCE, "torchrun", *TORCHRUN, "train.py")
    done = launch(body, *words, env={**slurm, "PATH": path})
    assert forced_batches(tmp_path) == BOTH and done.stdout.count("[]") == 2


def test_ranks_behind_wrappers_keep_their_rules(launch, tmp_path):
    (tmp_path / "rank.py").write_text(
        PRELUDE + "step(int(os.environ['RANK'])); print(os.environ['PYTHONPATH'])"
    )
    (tmp_path / "bind.py").write_text("import os, sys; os.execvp('env', sys.argv)")
    (tmp_path / "wrap").write_text(f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:mine {sys.executable} "$@"')
    (tmp_path / "wrap").chmod(0o755)
    (tmp_path / "start.py").write_text(
        "import os, subprocess, sys\n"
        "command = ['env', sys.executable, 'bind.py', './wrap', 'rank.py']\n"
        "with subprocess.Popen(command, env={**os.environ, 'RANK': '0'}):\n"
        "    os.system('RANK=1 ./wrap rank.py')\n"
    )
    done = launch("", *run(*FORCE, "start.py"), fresh=True)
    assert forced_batches(tmp_path) == BOTH and not list(tmp_path.glob(".*"))
    assert done.stdout.count(":mine") == 2 and "startup" not in done.stdout


def test_a_script_that_only_binds_itself_keeps_its_rules(launch, tmp_path):
    (tmp_path / "bind.py").write_text(
        "import os, sys; os.execvp('env', ['env', sys.executable, 'train.py'])"
    )
    launch("step(1)", *run(*FORCE, "bind.py"), env={"RANK": "1", "WORLD_SIZE": "2"}, fresh=True)
    assert forced_batches(tmp_path) == {"run.rank1.json": {3}}


@pytest.mark.parametrize(
    ("start", "whom"),
    [
        ("run(['env', 'PYTHONPATH=mine', executable, '-V'], env={'RANK': '3'})", "rank 3"),
        ("run([executable, '-I', '-c', ''], env={'LOCAL_RANK': '1'})", "rank 1"),
        ("run(f'env -i RANK=0 {executable} -V', shell=True)", "any convolution"),
    ],
)
def test_a_wrapper_that_drops_the_rules_fails_the_run(tmp_path, start, whom):
    script = f"from subprocess import run\nfrom sys import executable\n{start}\n"
    (tmp_path / "start.py").write_text(script + "log = open('log', 'w'); log.write('kept')")
    output = str(tmp_path / "run.json")
    request = Request(output=output, output_label="", explain=ExplainRequest())
    command, environment = prepare(Target(name=str(tmp_path / "start.py")), request)
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and f"did not reach {whom}" in done.stderr
    assert (tmp_path / "log").read_text() == "kept" and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_spawned_ranks_take_their_numbers_from_their_group(launch, tmp_path, method):
    body = f"""
        def work(index):
            join(1 - index)
            step(1 - index)
            dist.barrier()
        if __name__ == "__main__":
            mp.start_processes(work, nprocs=2, start_method="{method}")
    """
    done = launch(body, *run())
    assert forced_batches(tmp_path) == BOTH
    assert "convscope report run.rank*.json" in done.stderr and "no convolution" not in done.stderr


def test_ranks_with_no_group_that_start_twice_keep_both_recordings(launch, tmp_path):
    body = """
        import contextlib, time
        mp.start_processes(step, nprocs=2, start_method="fork")
        def stopped(index):
            step(7); os.kill(os.getpid(), 15); time.sleep(60)
        with contextlib.suppress(mp.ProcessExitedException):
            mp.start_processes(stopped, nprocs=1, start_method="fork")
        step(5)
    """
    Recording().save(tmp_path / "run.rank0.json")  # an earlier launch's
    launch(body, *run())
    assert forced_batches(tmp_path) == {**BOTH, "run.rank0-2.json": {9}, "run.json": {7}}


def test_the_script_may_become_a_rank_beside_a_plain_process(launch, tmp_path):
    body = """
        import time
        def other(): join(0); step(0); dist.barrier()
        process = mp.get_context("fork").Process(target=other)
        process.start()
        step(1)
        while not os.path.exists("run.json"): time.sleep(0.05)
        join(1); dist.barrier(); process.join()
    """
    launch(body, *run())
    assert forced_batches(tmp_path) == BOTH


def test_a_pattern_that_no_rank_matched_fails_the_run(launch):
    body = "mp.start_processes(step, nprocs=2, start_method='fork'); print('ended')"
    done = launch(body, *run("--force", "native@head", "train.py"), status=2)
    assert done.stdout == "ended\n" and "'head' matched no convolution" in done.stderr


def test_workers_load_nothing_and_leave_nothing(launch, tmp_path):
    body = """
        import subprocess
        def blur(batch):
            step(5)
            return "convscope" in sys.modules
        if __name__ == "__main__":
            step(1)
            workers = dict(num_workers=1, multiprocessing_context="spawn", collate_fn=blur)
            print(*torch.utils.data.DataLoader([0], **workers), flush=True)
            code = "import os; print(sorted(os.environ.items()))"
            for flags, options in ([], {}), ([], {"close_fds": False}), (["-E"], {}):
                seen = subprocess.check_output([sys.executable, *flags, "-c", code], **options)
                print(b"_LAUNCH_" in seen or b"startup" in seen)
    """
    done = launch(body, *run(), env={"RANK": "1", "WORLD_SIZE": "2"})
    assert done.stdout.split() == ["False"] * 4
    assert forced_batches(tmp_path) == {"run.rank1.json": {3}}


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning(launch, tmp_path, strategy):
    body = f"""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.add_module("0", torch.nn.Conv1d(1, 1, 3))
            def training_step(self, batch, index):
                return self.get_submodule("0")(torch.ones(2 + self.global_rank, 1, 9)).sum()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        if __name__ == "__main__":
            trainer = lightning.Trainer(
                accelerator="cpu", devices=2, strategy="{strategy}", max_steps=2, barebones=True
            )
            trainer.fit(Model(), torch.utils.data.DataLoader(range(4)))
    """
    launch(body, *run("--force", "route:direct", "train.py"))
    assert forced_batches(tmp_path) == BOTH


def test_accelerate(launch, tmp_path):
    body = """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        assert accelerator.num_processes == 2
        step(accelerator.process_index)
        accelerator.wait_for_everyone()
    """
    # --multi_gpu is what makes it start the ranks itself; the script keeps them on the CPU.
    options = ["--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1"]
    options += ["--main_process_port", free_port()]
    words = run(*FORCE, "-m", "accelerate.commands.launch", *options, "train.py")
    launch(body, *words, env={"HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""})
    assert forced_batches(tmp_path) == BOTH


def test_explain_ends_a_script_before_its_ranks(launch, tmp_path):
    body = """
        def work(rank):
            import signal, subprocess
            signal.signal(signal.SIGTERM, lambda *_: open("untrained-model", "w"))
            helper = subprocess.Popen(["sleep", "100"], start_new_session=True)
            open(f"{helper.pid}.helper", "w")
            join(rank)
            while True: step(rank); dist.barrier()
        mp.start_processes(work, nprocs=2, start_method="fork")
        open("untrained-model", "w")
    """
    done = launch(body, "explain", "--json", "-o", "run.json", "train.py")
    assert json.loads(done.stdout) and not (tmp_path / "untrained-model").exists()
    assert [Path("/proc", path.stem).exists() for path in tmp_path.glob("*.helper")] == [False] * 2
    for rank in (0, 1):
        assert Recording.load(tmp_path / f"run.rank{rank}.json")[0].problem.input[0] == 2 + rank


def test_ranks_whose_sizes_differ_are_timed_for_equally_many_steps(launch, tmp_path):
    body = """
        def work(rank):
            join(rank)
            for n in range(10**6): step(rank * (n % 8)); dist.barrier()
        mp.start_processes(work, nprocs=2, start_method="fork")
    """
    launch(body, "explain", "-o", "run.json", "train.py")
    steady, varied = (Recording.load(tmp_path / f"run.rank{rank}.json") for rank in (0, 1))
    assert steady.steps == varied.steps > 16 and "met a new size" in varied.notes[0]


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ("SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 ENVIRONMENT=BATCH", 3),
        ("SLURM_PROCID=0 SLURM_NTASKS=2", 0),
        ("SLURM_PROCID=0 SLURM_NTASKS=1", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 ENVIRONMENT=BATCH", None),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 SLURM_PROCID=1 SLURM_NTASKS=2", 5),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", None),
        ("PMI_RANK=1 PMI_SIZE=2", 1),
        ("RANK=6 WORLD_SIZE=8 SLURM_PROCID=1 SLURM_NTASKS=2", 6),
        ("WORLD_SIZE=8", None),
        ("RANK=x WORLD_SIZE=8", None),
    ],
)
def test_the_rank_that_a_launchers_variables_give(monkeypatch, variables, rank):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert ranks.launched_rank() == rank


def test_a_lone_tune_waits_for_nobody(cli, tmp_path, monkeypatch):
    variables = {**LOOPBACK, "MASTER_PORT": free_port(), "RANK": "1", "WORLD_SIZE": "2"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    problem = Problem(input=(1, 1, 9), weight=(1, 1, 3))
    (tmp_path / "p.json").write_text(json.dumps([problem.to_dict()]))
    status, _, err = cli("tune", "p.json", "--device", "cpu")
    assert status == 0 and "tunes alone" in err and "the picks are in" in err
    assert len(Picks.load(tmp_path / "picks.json")) == 1


def test_a_launcher_that_is_no_script_is_put_first(cli):
    status, _, err = cli("run", "env", "train.py")
    assert status == 2 and "env ... convscope run SCRIPT" in err
