import atexit
import gc
import os
import re
import signal
import sys
from pathlib import Path

import pytest

import forked_python

ROOT = Path(__file__).resolve().parents[1]
OWN_PATH = [str(ROOT / name) for name in ("python", "tests", "benchmarks")]
GIVEN_PATH = os.environ.get("PYTHONPATH", "").split(os.pathsep)  # it may hold the dependencies
os.environ["PYTHONPATH"] = os.pathsep.join(
    dict.fromkeys([*OWN_PATH, *map(os.path.abspath, filter(None, GIVEN_PATH))])
)
# oneDNN's AVX-512 kernels return garbage for some tiny channels-last shapes in stock PyTorch, such
# as 2x1x12x2 under a 3x1x5x3 filter with stride (1, 3) and padding 1. The routes would be blamed.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
# Tests run side by side on one GPU, and would take each other for its other users.
os.environ["CONVSCOPE_IGNORE_BUSY_GPU"] = "1"
# A shell starts its background jobs with Ctrl-C ignored, which the jobs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# What leans on torch's or Python's version. The launcher, auto and the browser are slow to test,
# and run at CI's newest end only.
BOTH_ENDS = re.compile(
    r"unit/test_(?!page|kept_script)|cudnn/test_(between_steps|bias|force|layouts|listing|"
    r"live_check|pick_lookup|policy|record|step_timer|traces_from_torch|wrapped)\.py"
)
STRESS = re.compile(r"memory_stays|ten_thousand|killing_a_save|eight_writers")  # likewise
SEEDS_AT_BOTH_ENDS = 3  # of a property test


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "alone: compares times, so nothing may share its GPU")
    config.addinivalue_line("markers", "both_ends: CI also runs it on the oldest torch and Python")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
        file = f"{item.path.parent.name}/{item.path.name}"
        seed = item.callspec.params.get("seed", 0) if hasattr(item, "callspec") else 0
        if BOTH_ENDS.match(file) and not STRESS.search(item.name) and seed < SEEDS_AT_BOTH_ENDS:
            item.add_marker(pytest.mark.both_ends)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all of torch's objects
    atexit.register(gc.unfreeze)  # or Triton reports them as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            strict = os.environ.get("CONVSCOPE_REQUIRE_GPU") == "1"
            (pytest.fail if strict else pytest.skip)("no GPU")


@pytest.fixture(scope="session", autouse=True)
def forked_workers():
    """With no GPU, a real worker starts only for a command line in a process of its own."""
    if (torch := sys.modules.get("torch")) and not torch.cuda.is_available():
        from convscope.bench import client

        client.COMMAND = forked_python.worker()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The dispatcher hook works alike on both, so these tests also run where there is no GPU."""
    return request.param


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process. Returns (status, stdout, stderr)."""
    from convscope.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        return exit_.value.code, *capsys.readouterr()

    return run
