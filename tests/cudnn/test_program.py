"""Programs that link libtorch: under `convscope run`, and with libconvscope.so of their own."""

import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import convscope
from convscope import Pick, Problem, Recording
from convscope.native import build, elf, extension, library, recipe, toolchain
from convscope.native.stamp import Stamp
from helpers import picks_for
from launching import in_fork

HERE = Path(__file__).parent
RESULT = "48.0"  # the first element of the job's convolution at widths of 16, 21 and 26
PROBLEM = Problem((2, 4, 16), (6, 4, 3))


def compile_job(path, libraries):
    torch = toolchain.toolchain().torch_folder
    flags = [f"-I{torch}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu"]
    command = [*toolchain.compiler(), "-std=c++20", HERE / "program" / "job.cpp", *flags]
    subprocess.run(
        [*command, "-Wl,--unresolved-symbols=ignore-all", "-ldl", "-o", path], check=True
    )
    return path


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    libraries = toolchain.toolchain().torch_folder / "lib"
    return compile_job(tmp_path_factory.mktemp("a program") / "job", libraries)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    picks_for("cpu", Pick(PROBLEM, "route:direct")).save("picks.json")


def run(*words):
    command = [sys.executable, "-m", "convscope", "run", *map(str, words)]
    return in_fork(command, dict(os.environ), Path.cwd())


def directly(*words, **variables):
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | variables)


def rows(path="convscope.json"):
    return {row.problem.input[-1]: row for row in Recording.load(path)}


@pytest.mark.both_ends
def test_a_program_is_recorded_and_notices_nothing(job, cli, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    monkeypatch.delenv("LANG", raising=False)  # for which Python would set LC_CTYPE
    words = [job, *["convolve", "16"] * 3, "convolve", "21", "describe", "exit", "7"]
    alone = directly(*words)
    done = directly(sys.executable, "-m", "convscope", "run", "--follow", *words)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (
        7,
        sorted(alone.stdout.splitlines()),
    ), done.stderr
    assert "convscope: step 1" in done.stderr and "saved 2 rows to convscope.json" in done.stderr
    assert {width: row.calls for width, row in rows().items()} == {16: 3, 21: 1}
    assert rows()[16].problem == PROBLEM and not list(Path("tmp").iterdir())
    with convscope.record() as own:
        pass
    assert Recording.load("convscope.json").environment == own.environment
    assert cli("diff", "convscope.json", "convscope.json")[0] == 0


def test_signals_that_the_caller_ignores_stay_ignored(job):
    def signals(*words):
        done = directly("sh", "-c", 'trap "" PIPE HUP INT; "$@" describe; exit', "sh", *words)
        return [line for line in done.stdout.splitlines() if line.startswith("signal")]

    alone = signals(job)
    assert f"signal {signal.SIGPIPE.value}: 0 0" in alone
    assert signals(sys.executable, "-m", "convscope", "run", job) == alone


def test_a_program_ends_with_its_own_last_thread(job):
    command = [sys.executable, "-m", "convscope", "run", job, *["convolve", "16"] * 2, "end_thread"]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert (done.returncode, rows()[16].calls) == (0, 2), done.stderr


def test_rows_outlive_a_program_that_is_killed(job):
    done = run("-q", job, "convolve", 16, "convolve", 21, "kill", signal.SIGKILL.value)
    assert (done.returncode, done.stdout.split()[0]) == (-signal.SIGKILL, RESULT)
    deadline = time.monotonic() + 60
    while list(Path("tmp").iterdir()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert list(rows()) == [16, 21]
    assert "may not be counted" in Recording.load("convscope.json").notes[-1]


def test_a_signal_handler_may_exit_in_the_middle_of_a_report(job):
    words = [job, "convolve", "16", "exit_at_next_write", "convolve", "21"]
    command = [sys.executable, "-m", "convscope", "run", *words]
    done = subprocess.run(command, capture_output=True, timeout=120)
    assert (done.returncode, list(rows())) == (9, [16]), done.stderr


def test_a_closed_stderr_leaves_the_exit_status_alone(job):
    command = [sys.executable, "-m", "convscope", "run", job, "convolve", "16"]
    done = directly("sh", "-c", 'exec "$@" 2>&-', "sh", *command)
    assert (done.returncode, done.stdout.split(), list(rows())) == (0, [RESULT], [16])


def test_rules_hold_in_a_forked_worker(job):
    done = run("--force", "eng9999", "--fallback", job, "fork", "convolve", 16)
    assert (done.returncode, done.stdout.split()) == (0, [RESULT])
    assert "eng9999 cannot run" in done.stderr


def test_picks_serve_their_size_and_a_nearby_one_and_are_checked(job):
    timed = Pick(PROBLEM, "route:direct", time_us=10, heuristic="native", heuristic_us=100)
    picks_for("cpu", timed).save("picks.json")
    options = ["--picks", "picks.json", "--nearby", "--check", "--fail-on-wrong", "--nvtx"]
    done = run(*options, job, "convolve", 16, "convolve", 21)
    assert (done.returncode, done.stdout.split()) == (0, [RESULT] * 2), done.stderr
    assert [(r.algorithm, r.chosen, r.check.verdict) for r in rows().values()] == [
        ("route:direct", "pick", "ok"),
        ("route:direct", "nearby", "ok"),
    ]
    assert "100%" in done.stderr


def test_forces_and_bans_keep_to_their_problems(job):
    Path("problems.json").write_text(json.dumps([PROBLEM.to_dict()]))
    done = run(
        *["--force", "route:direct", "--problems", "problems.json", "--steps", 2],
        *[job, "convolve", 16, "convolve", 21, "convolve", 26],
    )
    assert (done.returncode, done.stdout.split()) == (0, [RESULT] * 3), done.stderr
    assert [row.backend == "route" for row in rows().values()] == [True, False]
    options = ["--picks", "picks.json", "--ban", "route:direct", "--max-workspace", "1MiB"]
    done = run(*options, job, "convolve", 16)
    assert done.returncode == 0 and "banned" in done.stderr and rows()[16].backend != "route"


def test_a_backward_that_skips_the_dispatcher_is_recorded_and_steered(job):
    picks_for("cpu", Pick(PROBLEM.replace(pass_="backward_filter"), "route:direct")).save("b.json")
    done = run("--picks", "b.json", job, "differentiate", 16)
    assert (done.returncode, done.stdout) == (0, directly(job, "differentiate", "16").stdout)
    ran = {row.pass_: row.chosen for row in Recording.load("convscope.json")}
    assert ran == {"backward_data": "unseen", "backward_filter": "pick"}


def test_a_program_with_no_convolution_keeps_the_last_recording(job):
    with convscope.record() as recording:
        pass
    recording.save("convscope.json")
    before = Path("convscope.json").stat()
    done = run(job, "fork", "convolve", 16)
    assert done.returncode == 0 and "children are not recorded" in done.stderr
    assert Path("convscope.json").stat().st_mtime_ns == before.st_mtime_ns


def test_another_libtorch_is_refused_in_one_line(cli, tmp_path):
    (other := tmp_path / "libtorch" / "lib").mkdir(parents=True)
    command = [*toolchain.compiler(), "-shared", "-x", "c++", "-", "-o", other / "libtorch_cpu.so"]
    subprocess.run(command, input=b'extern "C" void aoti_torch_get_data_ptr() {}', check=True)
    status, out, error = cli("run", compile_job(tmp_path / "job", other), "convolve", 16)
    assert (status, out, len(error.splitlines())) == (2, "", 1)
    assert "another libtorch" in error and f"--libtorch {other.parent}" in error


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --time JOB", "--time needs a Python script"),
        ("run --force fft@conv1 JOB", "have no names"),
        ("run --force eng1x JOB", "eng1x"),
        ("run --picks missing.json JOB", "missing.json"),
        ("run --picks picks.json --kernels picks.json JOB", "not a kernels file"),
        ("run --library . JOB", "has no libconvscope.so"),
        ("run /bin/true", "does not link libtorch"),
        ("run wrapper", "is a shell script"),
        ("explain JOB", "convscope run"),
        ("build --library out --libtorch .", "no libtorch folder"),
        ("build --libtorch .", "needs --library"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_start(cli, job, words, cause):
    Path("wrapper").write_text('#!/usr/bin/env bash\nexec ./server "$@"\n')
    status, _, error = cli(*[job if word == "JOB" else word for word in words.split()])
    assert status == 2 and cause in error and not list(Path("tmp").glob("convscope-*"))


def test_bad_picks_come_back_as_text_and_leave_the_good_ones(job):
    picks_for("cpu", Pick(PROBLEM, "native"), cudnn=90000).save("old.json")
    Path("cut.json").write_text(Path("picks.json").read_text()[:-20])
    bad = {
        "none": "No such",
        ".": "directory",
        "cut.json": "JSON",
        "old.json": "9.0.0",
        "": "named",
    }
    words = [word for name in bad for word in ("apply", name)]
    words += shlex.split("convolve 16 convolve 21 share fork convolve 16 share stop share")
    preload = str(build.built(recipe.LIBRARY))
    done = directly(job, *words, LD_PRELOAD=preload, CONVSCOPE_PICKS="picks.json")
    lines = done.stdout.splitlines()
    assert all(cause in line for cause, line in zip(bad.values(), lines, strict=False)), lines
    shares = [line.split()[1] for line in lines if line.startswith("share")]
    assert (done.returncode, done.stderr, shares) == (0, "", ["0.50", "0.67", "-1.00"])


def test_edited_ids_are_read_as_python_reads_them(job):
    text, words = Path("picks.json").read_text(), []
    for name, typed in [("route.json", " Route:DIRECT "), ("legacy.json", "LEGACY:fft+fma")]:
        edited = text.replace("route:direct", typed)
        Path(name).write_text(edited, encoding="utf-8-sig", newline="\r\n")
        words += ["apply", name, "convolve", "16", "share"]
    done = directly(job, *words, LD_PRELOAD=str(build.built(recipe.LIBRARY)))
    assert done.stdout.split() == f"applied {RESULT} share 1.00 applied {RESULT} share 0.00".split()
    [pick] = convscope.Picks.load("legacy.json")
    assert f"{pick.algorithm} cannot run" in done.stderr


def test_the_picks_of_every_release_are_applied_and_may_be_stopped_at_exit(job):
    words, cudnn = ["stop_at_exit"], str(toolchain.toolchain().cudnn_version)
    samples = sorted((HERE.parent / "samples").glob("picks-*.json"))
    for sample in samples:
        Path(sample.name).write_text(sample.read_text().replace("91900", cudnn))
        words += ["apply", sample.name]
    done = directly(job, *words, LD_PRELOAD=str(build.built(recipe.LIBRARY)), MALLOC_PERTURB_="1")
    assert (done.returncode, done.stderr, set(done.stdout.split())) == (0, "", {"applied"})


def test_a_program_prepares_its_picks_and_loads_kernels(job):
    picks_for("cpu", Pick(PROBLEM, "eng9999")).save("bad.json")
    extension.module.begin_kernel_file()
    Path("picks.kernels").write_bytes(extension.module.finish_kernel_file("a test"))
    answers = [
        ("prepare -1", "No picks are applied"),
        ("kernels picks.json", "not a kernels file"),
        ("kernels picks.kernels", "loaded"),
        ("apply bad.json", "applied"),
        ("prepare -1", "is not ready: eng9999"),
        ("apply picks.json", "applied"),
        ("prepare 99", "no GPU 99"),
        ("prepare -1", "prepared"),
        ("share", "-1.00"),
    ]
    variables = {"LD_PRELOAD": str(build.built(recipe.LIBRARY)), "CONVSCOPE_KERNELS": "none"}
    done = directly(job, *(word for call, _ in answers for word in call.split()), **variables)
    for (_, answer), line in zip(answers, done.stdout.splitlines(), strict=True):
        assert answer in line
    assert done.returncode == 0 and "CONVSCOPE_KERNELS is not used. Cannot load" in done.stderr
    done = run("--picks", "picks.json", "--kernels", "picks.kernels", job, "convolve", 16)
    assert (done.returncode, done.stdout.split()) == (0, [RESULT]), done.stderr


def test_a_library_for_another_libtorch_says_so_and_the_program_goes_on(job, tmp_path):
    ours = build.built(recipe.LIBRARY)
    size = f'"code_bytes":{Stamp.within(ours).code_bytes}'.encode()
    other = size[:-1] + (b"1" if size.endswith(b"0") else b"0")
    (tmp_path / ours.name).write_bytes(ours.read_bytes().replace(size, other))
    variables = {"LD_PRELOAD": str(tmp_path / ours.name), "CONVSCOPE_PICKS": "picks.json"}
    done = directly(job, "convolve", "16", "share", **variables)
    assert (done.returncode, done.stdout.split()) == (0, [RESULT, "share", "-1.00"])
    assert len(done.stderr.splitlines()) == 1 and "another libtorch" in done.stderr


@pytest.mark.both_ends
def test_a_libtorch_folder_is_read_as_torch_itself_tells_it():
    own = toolchain.toolchain()
    read = library.toolchain_in(own.torch_folder)
    assert own.torch_version.startswith(read.torch_version)
    assert vars(read) == vars(own) | {"torch_version": read.torch_version}
    flags = " ".join(map(str, recipe.compile_flags(recipe.LIBRARY, read)))
    assert "pybind11" not in flags and str(toolchain.python_include()) not in flags
    assert not elf.segments(Path("picks.json"))


def test_a_recordings_problem_takes_a_pick_from_the_environment(job, device):
    done = run("--check", "--fail-on-wrong", job, "on", device, "convolve", 16)
    assert (done.returncode, done.stdout.split()) == (0, [RESULT]), done.stderr
    [row] = recording = Recording.load("convscope.json")
    assert row.check.verdict == "ok"
    assert device == "cpu" or (row.algorithm.startswith("eng") and recording.environment.hardware)
    picks_for(device, Pick(row.problem, "route:direct")).save("new.json")
    variables = {"LD_PRELOAD": str(build.built(recipe.LIBRARY)), "CONVSCOPE_PICKS": "new.json"}
    done = directly(job, "on", device, "convolve", "16", "share", **variables)
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", [RESULT, "share", "1.00"])


def test_the_example_is_built_recorded_tuned_and_served(cli, tmp_path):
    assert cli("build", "--library", "a library")[0] == 0
    source = HERE.parents[1] / "examples" / "serve"
    tools = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    for words in (
        ["-S", source, "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path}/a library"],
        ["--build", "build"],
    ):
        done = directly("cmake", *words, PATH=tools)
        assert done.returncode == 0, done.stdout + done.stderr
    recorded = run("-o", "run.json", "build/serve", "cpu")
    assert recorded.returncode == 0, recorded.stderr
    recording = Recording.load("run.json")
    assert [row.calls for row in recording] == [20, 20]
    assert cli("tune", "run.json", "--device", "cpu", "-o", "new.json")[0] == 0
    for served in (
        directly("build/serve", "cpu", "new.json"),
        directly("build/serve", "cpu", CONVSCOPE_PICKS="new.json"),
    ):
        *norms, share = served.stdout.splitlines()
        assert (served.returncode, served.stderr, share) == (0, "", "share 1.00")
        assert len(set(norms)) == 1
        assert float(norms[0].split()[1]) == pytest.approx(float(recorded.stdout.split()[1]), 5e-3)
