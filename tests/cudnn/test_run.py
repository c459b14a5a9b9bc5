"""`convscope run`, as a real process."""

import signal
import textwrap

import pytest

from convscope import Recording
from helpers import forced
from launching import launch

PRELUDE = """
import os, signal, sys, time, torch
from helpers import net_and_input
model, x = net_and_input("cpu")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
def step(): model(x).sum().backward()
"""


@pytest.fixture
def run(tmp_path):
    def run_script(body, *options, target=("train.py",), fresh=False):
        (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(body))
        done = launch(*options, *target, cwd=tmp_path, fresh=fresh)
        saved = tmp_path / "convscope.json"
        return done, Recording.load(saved) if saved.exists() else None

    return run_script


@pytest.mark.parametrize("target", [("train.py",), ("-m", "train")])
def test_the_script_sees_what_python_would_show_it(run, target):
    body = """
        import pickle
        step(); os.chdir("/")
        picklable = pickle.loads(pickle.dumps(step)) is step
        print(__name__, sys.argv[1:], os.path.basename(sys.argv[0]), picklable)
        sys.exit(7)
    """
    done, recording = run(body, target=(*target, "--help", "-o", "x", "--steps"), fresh=True)
    assert done.stdout == "__main__ ['--help', '-o', 'x', '--steps'] train.py True\n"
    assert (done.returncode, len(recording), recording[0].layer) == (7, 11, "stem")


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGINT)", -signal.SIGINT),
        ("os._exit(3)", 3),
        ("os.execlp('sh', 'sh', '-c', 'exit 4')", 4),
        (
            "assert signal.getsignal(15) == signal.SIG_DFL; os.kill(os.getpid(), 15)",
            -signal.SIGTERM,
        ),
        ("signal.signal(15, lambda *_: sys.exit(9)); os.kill(os.getpid(), 15)", 9),
        (
            "[time.sleep(.1) for _ in range(2000) if not os.path.exists('convscope.json')]; "
            "os.kill(os.getpid(), 9)",
            -9,
        ),
    ],
)
def test_however_it_ends_the_recording_is_left(run, ending, status):
    done, recording = run(f"step()\n{ending}\ntime.sleep(60)")
    assert done.returncode == status and len(recording) > 0


def test_sigterm_just_before_the_end_still_counts(run):
    done, recording = run("step(); os.kill(os.getpid(), 15)")
    assert (done.returncode, len(recording)) == (-signal.SIGTERM, 11)


def test_sigterm_ends_a_job_that_holds_the_gil(run):
    done, _ = run(
        "step(); import ctypes; ctypes.PyDLL(None).kill(os.getpid(), 15); sum(range(10**12))"
    )
    assert done.returncode == -signal.SIGTERM and "no time to save" in done.stderr


def test_descriptors_that_the_script_reuses_are_left_alone(run, tmp_path):
    body = """
        step(); os.closerange(2, 256)
        files = [open(f"mine{i}", "w") for i in range(16)]
        os.kill(os.getpid(), 15); time.sleep(60)
    """
    done, recording = run(body)
    assert (done.returncode, len(recording)) == (-signal.SIGTERM, 11)
    assert [path.read_text() for path in tmp_path.glob("mine*")] == [""] * 16


def test_a_file_that_the_script_puts_in_the_way_is_kept(run, tmp_path):
    done, _ = run("open('out.json', 'w').write('[1]'); step()", "-o", "out.json")
    assert (done.returncode, (tmp_path / "out.json").read_text()) == (0, "[1]")
    assert "is not replaced" in done.stderr and "saved" not in done.stderr


def test_forked_workers_neither_record_nor_hang(run):
    body = """
        class Blurred(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, i): return torch.conv1d(torch.ones(1, 1, 9), torch.ones(1, 1, 3))
        forked = dict(num_workers=2, multiprocessing_context="fork")
        for _ in torch.utils.data.DataLoader(Blurred(), **forked): step()
        print("finished")
    """
    done, recording = run(body, "--steps", "3", "--force", "route:split_batch_2")
    assert done.stdout == "finished\n", done.stderr
    assert {(len(row.problem.input), row.calls) for row in recording} == {(4, 3)}


def test_forcing_from_the_command_line(run):
    options = [
        "--force",
        "route:split_batch_2",
        "--layers",
        "stem",
        "--force",
        "route:matmul@up@backward_data",
    ]
    _, recording = run("import threading; threading.Timer(0.3, step).start()", *options)
    assert forced(recording) == {
        ("stem", "forward"): "route:split_batch_2",
        ("stem", "backward_filter"): "route:split_batch_2",
        ("up", "backward_data"): "route:matmul",
    }


def test_a_pattern_that_matched_nothing_fails_the_run(run):
    done, recording = run("step()", "--force", "native@head")
    assert (
        done.returncode == 2
        and "'head' matched no convolution" in done.stderr
        and len(recording) == 11
    )


def test_a_script_that_failed_keeps_its_own_status(run):
    done, _ = run("step(); sys.exit(7)", "--force", "native@head")
    assert done.returncode == 7 and "matched no" not in done.stderr


def test_bad_options_are_refused_before_the_script_starts(cli, tmp_path):
    (tmp_path / "a.py").write_text("open('ran', 'w')")
    for arguments in (
        ["missing.py"],
        ["-m", "missing"],
        ["-o", "no/dir.json", "a.py"],
        ["-o", "a.py", "a.py"],
        ["--force", "x", "a.py"],
        ["--force", "route:none", "a.py"],
        ["--picks", "a.py", "a.py"],
        ["--steps", "0", "a.py"],
    ):
        status, _, err = cli("run", *arguments)
        assert status == 2 and len(err.splitlines()) == 1
    assert not (tmp_path / "ran").exists()
