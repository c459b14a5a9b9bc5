"""A GPU in exclusive-process mode. Only the mode, and the refusal that it causes, are made up."""

import sys

import pytest
import torch

import convscope
import forked_python
from convscope import Picks, Problem
from convscope.bench import client
from convscope.native import driver

WORKER = """
import torch
from convscope.bench import server
from convscope.native import driver
driver.compute_mode = lambda device: {mode}
def busy(device): raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda.set_device = busy
server.serve()
"""
MODEL = """
import os, torch
def make():
    open("pid", "w").write(str(os.getpid()))
    return torch.nn.Conv1d(1, 1, 3)
"""


@pytest.fixture
def mode(monkeypatch):
    def set_mode(value):
        command = [*forked_python.command(), "-c", WORKER.format(mode=value)]
        monkeypatch.setattr(client, "COMMAND", command)
        client.stop_all()

    yield set_mode
    client.stop_all()


@pytest.mark.parametrize("value", [driver.EXCLUSIVE_PROCESS, None])
def test_a_worker_that_is_locked_out_names_the_two_steps(mode, value):
    mode(value)
    with pytest.raises(convscope.Error, match="busy or unavailable") as raised:
        convscope.find(Problem((1, 1, 9), (1, 1, 3)), device=0)
    assert ("convscope run -o run.json" in str(raised.value)) == bool(value)


def test_the_worker_is_not_kept_warm(mode):
    mode(driver.EXCLUSIVE_PROCESS)
    with client.borrow("cpu") as worker:
        with client.borrow("cpu"):
            process = worker._process
        assert process.poll() is None
    assert process.poll() is not None


def test_a_named_model_runs_in_a_process_that_has_ended(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "compute_mode", lambda _: driver.EXCLUSIVE_PROCESS)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    (tmp_path / "lodger.py").write_text(MODEL)
    options = ("--device", "cpu", "--pass", "forward", "--input")
    assert cli("tune", "lodger:make", *options, "1,1,9")[0] == 0
    assert "lodger" not in sys.modules and (tmp_path / "pid").exists()
    assert [pick.problem.input for pick in Picks.load(tmp_path / "picks.json")] == [(1, 1, 9)]
    status, _, err = cli("tune", "lodger:make", *options, "1,5,9")
    assert status == 2 and "cannot run on input 1,5,9" in err


def test_a_device_that_the_driver_does_not_know_is_not_exclusive():
    assert driver.compute_mode(999) is None and not driver.is_exclusive(-1)
