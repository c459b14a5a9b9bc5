"""The build cache, with a stand-in compiler; and the real binaries."""

import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from convscope import Error
from convscope.native import build, extension, recipe, toolchain
from helpers import python

FAKE_COMPILER = """#!/bin/sh
for last; do :; done
echo "$last" >> "$(dirname "$0")/calls"
echo half > "$last"
while [ -n "$HOLD" ] && [ -e "$HOLD" ]; do sleep 0.05; done
sleep 0.3
echo "${WORD:-whole}" > "$last"
"""
# The real locks, scratch folders and ninja. The flags are left out, since they need torch.
BUILD = """
import errno, fcntl, os, pathlib, sys
from convscope.native import build, build_lock, recipe
recipe.compile_flags = recipe.link_flags = lambda *_: []
build_lock.BEAT_SECONDS, build_lock.SILENT_SECONDS = 0.1, float(os.environ.get("SILENT", 30))
def refuse(*_): raise OSError(errno.ENOLCK, "No locks available")
exec(os.environ.get("FAULT", ""))
print(build.build_into(pathlib.Path(sys.argv[1]), recipe.PROGRAM).read_text())
"""
LOCK_OF_THIS_NODE_ONLY = "fcntl.flock = lambda *_: None"


@pytest.fixture
def builder(tmp_path):
    compiler = tmp_path / "fake c++"
    compiler.write_text(FAKE_COMPILER)
    compiler.chmod(0o755)
    started = []

    def start(**variables):
        process = subprocess.Popen(
            [sys.executable, "-c", BUILD, tmp_path / "a cache"],
            env={**os.environ, "CXX": f"'{compiler}'", **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    (tmp_path / "hold").unlink(missing_ok=True)
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def busy(builder, tmp_path):
    """A process that is compiling, and stays so until the file `hold` is removed."""
    (tmp_path / "hold").touch()
    process = builder(HOLD=str(tmp_path / "hold"), WORD="first")
    while not (tmp_path / "calls").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    return process


def result_of(process):
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out.strip()


def links(tmp_path):
    return (tmp_path / "calls").read_text().split().count(recipe.PROGRAM)


def test_eight_processes_build_once(builder, tmp_path):
    assert list(map(result_of, [builder() for _ in range(8)])) == ["whole"] * 8
    assert links(tmp_path) == 1


def test_a_killed_build_is_started_afresh(builder, busy):
    os.killpg(busy.pid, signal.SIGKILL)
    assert result_of(builder()) == "whole"


def test_a_node_that_does_not_see_the_lock_spoils_no_others_build(builder, busy, tmp_path):
    assert result_of(builder(FAULT=LOCK_OF_THIS_NODE_ONLY)) == "whole"
    (tmp_path / "hold").unlink()
    # It finishes too, and leaves in place the file that the other node has loaded.
    assert (result_of(busy), links(tmp_path)) == ("whole", 2)


def test_a_lock_whose_holder_has_stopped_is_passed_by_one_waiter(builder, busy, tmp_path):
    busy.send_signal(signal.SIGSTOP)
    assert list(map(result_of, [builder(SILENT="2") for _ in range(3)])) == ["whole"] * 3
    assert links(tmp_path) == 1


def test_a_slow_holder_is_waited_for(builder, busy, tmp_path):
    waiter = builder(SILENT="2")
    assert "waiting" in waiter.stderr.readline()
    time.sleep(3)
    (tmp_path / "hold").unlink()
    assert (result_of(waiter), links(tmp_path)) == ("first", 1)


def test_a_file_system_with_no_locks_or_links_still_builds(builder):
    out, errors = builder(FAULT="fcntl.flock = os.link = refuse").communicate()
    assert out.strip() == "whole" and "without a lock" in errors


def test_only_old_scratch_folders_are_cleared(builder, tmp_path):
    old, young = (tmp_path / "a cache" / f"{build.SCRATCH}{age}" for age in ("old", "young"))
    old.mkdir(parents=True)
    young.mkdir()
    (users := old.with_name("scratch-datasets")).mkdir()
    for folder in (old, users):
        os.utime(folder, (0, time.time() - 2 * build.ABANDONED_SECONDS))
    result_of(builder())
    assert set(young.parent.glob("*scratch-*")) == {young, users}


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


def test_python_loads_the_library_which_has_no_python_in_it():
    library = build.built(recipe.LIBRARY)
    extension.load()
    assert toolchain.loaded_libraries(recipe.LIBRARY) == [library.resolve()]
    symbols = subprocess.check_output(["nm", "-D", library], text=True)
    assert "install_hook" in symbols and not re.findall(r" _?Py\w+|pybind11", symbols)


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


def test_building_ahead_serves_a_user_with_no_compiler_and_no_cache(cli, monkeypatch, tmp_path):
    status, out, _ = cli("build")
    assert status == 0 and out.splitlines() == [str(build.built(t)) for t in recipe.TARGETS]
    monkeypatch.setenv("CONVSCOPE_CACHE", str(build.built(recipe.PROGRAM).parents[1]))
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setenv("CXX", "false")
    assert cli("build", "--in-package")[0] == 0
    monkeypatch.setenv("CONVSCOPE_CACHE", "/dev/null/cache")
    assert subprocess.run([build.built(recipe.PROGRAM), "--dtype"]).returncode == 2
    assert build.built(recipe.EXTENSION).is_relative_to(tmp_path)
    monkeypatch.setattr(build, "PREBUILT", Path("/dev/null/prebuilt"))
    status, _, error = cli("build", "--in-package")
    assert status == 1 and "user who installed" in error


@pytest.fixture
def shipped(monkeypatch, tmp_path):
    """The program, as a wheel holds it, but not installed beside torch. There is no compiler."""
    for target in recipe.TARGETS:
        build.built(target)
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "elsewhere" / "convscope" / "prebuilt")
    build.build_into_package(build.PREBUILT, for_wheel=True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CONVSCOPE_CACHE", str(tmp_path / "cache"))
    return build.PREBUILT / build.portable_key() / recipe.PROGRAM


def test_a_wheels_binaries_name_no_place_and_are_pointed_at_a_torch_elsewhere(shipped, tmp_path):
    for name in (recipe.PROGRAM, *recipe.outputs(recipe.EXTENSION)):
        tags = subprocess.check_output(["readelf", "-d", shipped.with_name(name)], text=True)
        folders = re.search(r"rpath: \[(.*)\]", tags)[1].split(":")
        assert "$ORIGIN/../../../torch/lib" in folders
        assert all(folder.startswith("$ORIGIN") for folder in folders)
    assert subprocess.run([shipped, "--help"], capture_output=True).returncode == 127
    program = build.built(recipe.PROGRAM)
    assert program.is_relative_to(tmp_path / "cache")
    assert subprocess.run([program, "--help"], capture_output=True).returncode == 0


def test_beside_another_torch_a_wheel_says_so_and_compiles(shipped, capsys):
    shipped.parent.rename(build.PREBUILT / "torch2.7.0+cu126-cudnn90501-cpython-312-0123456789ab")
    with pytest.raises(Error, match="no-such-compiler"):
        build.built(recipe.PROGRAM)
    assert "are for torch2.7.0+cu126-cudnn90501, and this is torch2." in capsys.readouterr().err


def test_on_an_older_system_a_wheel_says_so_and_compiles(shipped, capsys):
    shipped.write_bytes(re.sub(rb"GLIBC_2\.\d\d\0", b"GLIBC_2.99\0", shipped.read_bytes()))
    with pytest.raises(Error, match="no-such-compiler"):
        build.built(recipe.PROGRAM)
    assert "need GLIBC_2.99" in capsys.readouterr().err


def test_missing_headers_name_their_packages(monkeypatch, tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "nvrtc.h").touch()
    bare = replace(toolchain.toolchain(), libraries={"nvrtc": tmp_path / "lib" / "libnvrtc.so"})
    monkeypatch.setattr(toolchain, "nvidia_folders", lambda _: [])
    (tmp_path / "cuda_runtime_api.h").write_text("#define CUDART_VERSION  11080")
    monkeypatch.setattr(toolchain, "SYSTEM_INCLUDES", [tmp_path])  # which is no stand-in
    with pytest.raises(Error, match=r"conda-forge libcudnn-dev cuda-cudart-dev cuda-nvtx-dev\b"):
        toolchain.nvidia_includes(bare)


def test_a_cpu_only_torch_gets_one_message():
    code = "import torch; torch.version.cuda = None; from convscope.cli.main import main; main()"
    words = ["list", "--input", "1,1,4,4", "--weight", "1,1,3,3", "--gpu", "h200"]
    done = python("-c", code, *words, forked=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "without CUDA" in done.stderr


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr("torch.__version__", "2.7.1+cu126")
    with pytest.raises(Error, match=r"2\.8 or later.*2\.7\.1"):
        toolchain.toolchain.__wrapped__()
