"""`convscope run --check`, as a real process."""

import pytest

from convscope import Recording
from launching import launch

JOB = """
import os, sys, time, torch
from faulty_kernels import spoilt
from helpers import net_and_input
model, x = net_and_input("cpu")
with spoilt("cpu", backward_filter=lambda gradient: gradient.mul_(float(sys.argv[1]))):
    for _ in range(2):
        model(x).sum().backward()
for _ in range(4000 if sys.argv[2:] else 0):
    if "reproduce.py" in open("log").read():
        break
    time.sleep(0.05)
print("ended", os.listdir("faults") if os.path.exists("faults") else [])
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    return lambda *words: launch(*words, cwd=tmp_path)


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (2, 1)])
def test_a_wrong_result_fails_the_command_once_the_job_has_ended(run, tmp_path, factor, status):
    done = run("--check", "--fail-on-wrong", "-q", "job.py", factor)
    assert (done.returncode, done.stdout) == (status, "ended []\n"), done.stderr
    named = "First wrong result: step 1, layer block.2, backward_filter"
    assert done.stderr.count(named) == status
    rows = Recording.load(tmp_path / "convscope.json")
    assert [row.check.count for row in rows] == [2] * 11
    assert sum(row.check.verdict == "wrong" for row in rows) == 3 * status


def test_a_fault_is_told_and_saved_while_the_job_still_runs(run, tmp_path):
    job = JOB.replace(
        "model, x =", "os.dup2(os.open('log', os.O_WRONLY | os.O_CREAT), 2)\nmodel, x ="
    )
    (tmp_path / "job.py").write_text(job)
    done = run("--check", "--save-fault", "faults", "job.py", 2, "wait")
    assert (done.returncode, done.stdout) == (0, "ended ['fault-1']\n")
    told, _, table = (tmp_path / "log").read_text().partition("Observed on")
    assert "First wrong result" in told and "reproduce.py" in told and "WRONG x2" in table
    assert f"\n  convscope find {tmp_path}/faults/fault-1\n" in told  # whole, to be copied


def test_its_options_need_the_check(cli):
    for option in (["--fail-on-wrong"], ["--save-fault", "faults"]):
        status, _, errors = cli("run", *option, "job.py")
        assert status == 2 and "need --check" in errors
