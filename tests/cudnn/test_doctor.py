"""doctor's self_tests on the CPU: they pass, and each fails when what it proves is broken."""

import contextlib
import dataclasses
import json
import sys

import pytest
import torch

import convscope
from convscope.native import build
from convscope.results.diagnosis import SELF_TESTS
from convscope.tasks import doctor, self_tests
from convscope.values.device import CPU
from convscope.values.ids import AlgorithmId


def test_doctor_proves_the_set_up_and_names_no_user_or_host(cli, monkeypatch, tmp_path):
    second_copy = tmp_path / "node17" / "alice" / "lib"
    second_copy.mkdir(parents=True)
    (second_copy / "libcudnn.so.8").touch()
    monkeypatch.setenv("CONVSCOPE_CACHE", str(build.cache_folder()))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(second_copy), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LOGNAME", "alice")
    monkeypatch.setattr("platform.node", lambda: "node17.example")
    status, out, _ = cli("doctor", "--device", "cpu", "--json")
    checks = {check["name"]: check for check in json.loads(out)["checks"]}
    assert [checks[name]["status"] for name in (*SELF_TESTS, "listener", "extension")] == [
        "ok"
    ] * 5, out
    assert status == 0 and str(torch.__version__) in checks["torch"]["finding"]
    assert checks["cuDNN copies"]["finding"].endswith("second copy in ~/<host>/<user>/lib")
    assert checks["cuDNN copies"]["remedy"] and "driver" in checks
    assert sys.prefix == "/usr" or f"{sys.prefix}/" not in out


def failure_of(name):
    check = self_tests.prove(name, CPU)
    assert check.status == "problem" and check.remedy, check
    return check.finding


@pytest.mark.parametrize(
    ("reported", "finding"),
    [(AlgorithmId("route:split_batch_2/native"), "PyTorch's call launched"), (None, "unknown")],
)
def test_a_recording_of_the_wrong_pick_is_caught(monkeypatch, reported, finding):
    @contextlib.contextmanager
    def misreporting():
        rows = []
        with convscope.record() as recording:
            yield rows
        rows += [dataclasses.replace(row, backend="cudnn", algorithm=reported) for row in recording]

    monkeypatch.setattr(self_tests, "record", misreporting)
    assert finding in failure_of("recording")


def test_forcing_that_has_no_effect_is_caught(monkeypatch):
    monkeypatch.setattr(self_tests, "force", lambda *_, **__: contextlib.nullcontext())
    assert "PyTorch's call launched" in failure_of("forcing")
    assert "was asked for" in failure_of("own kernels")


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_wrong_results_are_caught(monkeypatch, factor):
    convolve = torch.convolution

    def faulty(x, *more):
        return convolve(x, *more) * (1 if x.dtype == torch.float64 else factor)

    monkeypatch.setattr(torch, "convolution", faulty)
    assert "is off by" in failure_of("forcing") and "is off by" in failure_of("own kernels")


def test_kernels_that_are_refused_are_caught(monkeypatch):
    monkeypatch.setattr(self_tests, "DEPTHWISE", self_tests.PLAIN)
    assert "route:direct" in failure_of("own kernels")


def test_a_blind_profiler_proves_nothing(monkeypatch):
    monkeypatch.setattr(self_tests, "_profiled", lambda *_: [])
    for name in ("recording", "forcing"):
        check = self_tests.prove(name, CPU)
        assert (check.status, check.finding[:10]) == ("warning", "not proved")


@pytest.mark.parametrize(
    ("fault", "finding"), [("os.kill(os.getpid(), 9)", "Killed"), ("time.sleep(60)", "not finish")]
)
def test_a_proof_that_dies_or_hangs_fails_alone(monkeypatch, fault, finding):
    tester = f"""if True:
        import json, os, sys, time
        for name in sys.argv[3:]:
            if name == {SELF_TESTS[1]!r}: {fault}
            with open(sys.argv[1], "a") as file:
                print(json.dumps(dict(name=name, status="ok", finding="")), file=file)
    """
    monkeypatch.setattr(doctor, "SELF_TESTER", [sys.executable, "-c", tester])
    monkeypatch.setattr(doctor, "SELF_TEST_SECONDS", 3)
    checks = list(doctor._self_tests(CPU))
    assert [(c.name, c.status) for c in checks] == [
        *zip(SELF_TESTS, ("ok", "problem", "ok"), strict=True)
    ]
    assert finding in checks[1].finding
