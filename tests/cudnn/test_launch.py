"""The interpreter that `convscope run` gives a script, against plain python's."""

import os
import textwrap

import pytest

from convscope import Recording
from helpers import python
from launching import launch

RUN = ("-m", "convscope", "run", "-q")
CONVOLVE = "torch.conv1d(torch.ones(1, 1, 9), torch.ones(1, 1, 3))"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@pytest.mark.parametrize(
    ("flags", "target", "customized"),
    [((), ("a.py",), False), (("-uO", "-Xdev"), ("-m", "a"), True)],
)
def test_the_script_starts_as_under_python(tmp_path, flags, target, customized):
    script = """
        import sys
        print(sorted(sys.modules), sys.path, sys.argv, sys.flags, sys.stdout.write_through)
        print(type(__builtins__), sorted(globals()), getattr(sys, "customized", 0))
        import os
        print(sorted(os.environ.items()), flush=True)
        os.system("env | sort")
        raise ValueError("mine")
    """
    write(tmp_path, {"a.py": script, "site/sitecustomize.py": "import sys; sys.customized = 1"})
    path = [os.environ["PYTHONPATH"], *([str(tmp_path / "site")] if customized else [])]
    environment = {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": ""}
    options = {"cwd": tmp_path, "env": environment}
    plain = python(*flags, *target, "-x", **options)
    ours = python(*flags, *RUN, *target, "-x", **options)
    *traceback, last = ours.stderr.splitlines()
    assert (ours.returncode, ours.stdout) == (1, plain.stdout)
    assert traceback == plain.stderr.splitlines() and "did not import torch" in last


def test_the_scripts_modules_and_ours_stay_apart(tmp_path):
    script = f"""
        import importlib.util, os, sys, threading, time
        import secrets, rich
        importlib.util.find_spec("torch")
        assert "torch" not in sys.modules and "convscope" not in sys.modules
        os.environ["ATEN_CPU_CAPABILITY"] = "default"
        thread = threading.Thread(target=__import__, args=["torch.nn"])
        thread.start(); thread.join()
        import torch
        sys.path.insert(0, "later")
        import msgspec, charset_normalizer
        imports = []
        sys.addaudithook(lambda event, details: event == "import" and imports.append(details[0]))
        {CONVOLVE}
        while not os.path.exists("convscope.json"): time.sleep(0.05)
        print(secrets.MINE, rich.MINE, msgspec.MINE, sys.modules["secrets"] is secrets, imports)
        print(torch.backends.cpu.get_cpu_capability(), charset_normalizer.detect(b"a")["encoding"])
    """
    mine = dict.fromkeys(["secrets.py", "rich/__init__.py", "later/msgspec.py"], "MINE = 1")
    write(tmp_path, {"a.py": script, **mine})
    done = python("-m", "convscope", "run", "a.py", cwd=tmp_path, timeout=120)
    said = done.stdout.replace("NO AVX", "DEFAULT")  # torch 2.8's word for it
    assert said == "1 1 1 True []\nDEFAULT ascii\n", done.stderr
    assert "Observed on" in done.stderr and "saved 1 rows" in done.stderr


def test_a_script_may_use_convscope_before_it_imports_torch(tmp_path):
    script = f"""
        import convscope
        with convscope.force("route:direct"):
            import torch
            {CONVOLVE}
    """
    write(tmp_path, {"a.py": script})
    done = python(*RUN, "a.py", cwd=tmp_path, timeout=120)
    assert done.returncode == 0, done.stderr
    assert [row.chosen for row in Recording.load(tmp_path / "convscope.json")] == ["forced"]


@pytest.mark.parametrize(
    ("options", "status", "output"), [((), 0, "ran\n"), (("--force", "native"), 1, "")]
)
def test_a_failed_build_stops_only_a_job_with_rules(tmp_path, options, status, output):
    script = """
        import contextlib, os
        os.environ.update(CONVSCOPE_CACHE="empty", CXX="no-such-compiler")
        with contextlib.suppress(BaseException):
            import torch
        print("ran")
    """
    write(tmp_path, {"a.py": script})
    done = launch("-q", *options, "a.py", cwd=tmp_path, fresh=True)
    assert (done.returncode, done.stdout) == (status, output)
    assert "cannot attach" in done.stderr and "no-such-compiler" in done.stderr
