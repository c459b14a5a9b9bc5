"""The build cache, with a stand-in compiler; and the real binaries."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from convscope import Error
from convscope.native import build, recipe, toolchain
from helpers import python

FAKE_COMPILER = """#!/bin/sh
for last; do :; done
echo "$last" >> "$(dirname "$0")/calls"
echo half > "$last"
sleep "${DELAY:-0.3}"
echo whole > "$last"
"""
BUILD = "from convscope.native import build; print(build.built('convscope-bench').read_text())"


@pytest.fixture
def builder(tmp_path):
    compiler = tmp_path / "fake c++"
    compiler.write_text(FAKE_COMPILER)
    compiler.chmod(0o755)
    environment = {
        **os.environ,
        "CXX": f"'{compiler}'",
        "CONVSCOPE_CACHE": str(tmp_path / "a cache"),
    }
    return lambda **more: subprocess.Popen(
        [sys.executable, "-c", BUILD],
        env=environment | more,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_eight_processes_build_once(builder, tmp_path):
    processes = [builder() for _ in range(8)]
    assert [process.communicate()[0].strip() for process in processes] == ["whole"] * 8
    assert (tmp_path / "calls").read_text().split().count("convscope-bench") == 1


def test_a_killed_build_is_started_afresh(builder, tmp_path):
    with builder(DELAY="5") as process:
        while not (tmp_path / "calls").exists():
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    assert builder().communicate()[0].strip() == "whole"


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Error, match=r"no-such-compiler.*install g\+\+"):
        build.build_into(tmp_path, recipe.PROGRAM)


@pytest.mark.parametrize("target", [recipe.EXTENSION, recipe.PROGRAM])
def test_the_compiler_has_no_warnings(target):
    binary = build.built(target)
    assert binary.with_name(f"{target}.log").read_text() == ""


def test_the_program_links_torchs_cudnn_and_neither_torch_nor_python():
    lines = subprocess.check_output(["ldd", build.built(recipe.PROGRAM)], text=True).splitlines()
    names = [line.split()[0] for line in lines]
    assert not [name for name in names if name.startswith(("libtorch", "libc10", "libpython"))]
    cudnn = lines[names.index("libcudnn.so.9")].split()[2]
    assert os.path.samefile(cudnn, toolchain.toolchain().libraries["cudnn"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--input 1,2,4,4 --weight 1,3,3,3", "channels"),
        ("--input 1,x --weight 1", "whole numbers"),
        ("--dtype", "needs a value"),
    ],
)
def test_the_program_refuses_bad_input(arguments, cause):
    done = subprocess.run(
        [build.built(recipe.PROGRAM), *arguments.split()], capture_output=True, text=True
    )
    assert done.returncode == 2 and cause in done.stderr


def test_doctor_flags_a_second_cudnn(tmp_path):
    (tmp_path / "libcudnn.so.8").touch()
    done = python(
        "-m",
        "convscope",
        "doctor",
        "--json",
        env={"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"},
    )
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert str(tmp_path) in checks["cuDNN copies"]["finding"] and checks["cuDNN copies"]["remedy"]
    assert (done.returncode, checks["tap"]["status"], checks["extension"]["status"]) == (
        0,
        "ok",
        "ok",
    )


def test_a_cpu_only_torch_gets_one_message():
    code = "import torch; torch.version.cuda = None; from convscope.cli.main import main; main()"
    done = python("-c", code, "list", "--input", "1,1,4,4", "--weight", "1,1,3,3", "--gpu", "h200")
    assert (
        done.returncode == 1
        and "without CUDA" in done.stderr
        and len(done.stderr.splitlines()) == 1
    )
