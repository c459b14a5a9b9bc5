"""What every command does with bad input, before any work starts."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import convscope
from convscope.cli.main import COMMANDS

SAMPLES = Path(__file__).parents[1] / "samples"
PROBLEM = "--input 1,3,8,8 --weight 4,3,3,3"
LONG_NAME = "x" * 5000


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits(cli, command):
    status, out, _ = cli(command, "--help")
    assert status == 0 and max(map(len, out.splitlines())) <= 100


def test_help_leads_with_three_commands_and_groups_the_rest(cli):
    _, out, _ = cli("--help")
    groups = [re.findall(r"^  ([a-z]+)  +\w", part, re.M) for part in out.split("\n\n")]
    first, *rest = filter(None, groups)
    assert (
        first == ["explain", "run", "tune"] and len(rest) > 1 and "..." not in out.split("\n", 1)[1]
    )
    files = Path(convscope.__file__).parent.glob("cli/*.py")
    defined = {path.stem for path in files if f"def {path.stem}_command(" in path.read_text()}
    assert {name for group in groups for name in group} == defined


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *((f"{command} --no-such-option", "--no-such-option") for command in COMMANDS),
        ("fnid", "fnid"),
        ("list", "--input"),
        ("report", "FILE"),
        ("find --input 1,3,8,8 --weight 4,5,3,3", "channels"),
        (f"find {PROBLEM} --algorithm quick", "quick"),
        (f"find {PROBLEM} --time-limit nan", "time_limit"),
        (f"find {PROBLEM} --time-limit soon", "--time-limit"),
        (f"find {PROBLEM} --device tpu", "tpu"),
        ("compare missing.json", "missing.json"),
        (f"compare {PROBLEM} --json --csv", "--json"),
        (f"compare {PROBLEM} --budget -1", "budget"),
        (f"compare {PROBLEM} -o missing/out.json", "does not exist"),
        (f"compare {PROBLEM} -o {LONG_NAME}", "too long"),
        (f"list {PROBLEM} --gpu z80", "z80"),
        (f"tune {PROBLEM} --effort some", "effort"),
        (f"tune {LONG_NAME}", "too long"),
        (f"sweep {PROBLEM} --vary batch=1:999999999", "at most"),
        (f"sweep {PROBLEM} --vary batch=1 -o same --plot same", "different files"),
        (f'profile {PROBLEM} --ncu --tool-args "\'open"', "quotation"),
        (f"profile {PROBLEM} --tool-args=-x", "--ncu"),
        (f"profile {PROBLEM} --layer conv1", "recording"),
        (f"profile {SAMPLES}/recording-1.json --layer nowhere", "nearest"),
        ("model resnet50 --input 1,x", "input"),
        ("advise .", "directory"),
        ("doctor --device tpu", "tpu"),
    ],
    ids=lambda text: text[:60],
)
def test_bad_input_is_one_line_that_names_the_cause(cli, arguments, cause):
    status, out, err = cli(*shlex.split(arguments))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause.lower() in err.lower()


@pytest.mark.parametrize("victim", ["picks-1.json", "recording-1.json", "ids.tsv"])
@pytest.mark.parametrize(
    ("command", "own_kind"),
    [
        ("run -o OUT script.py", "recording"),
        ("model torchvision:resnet18 -o OUT", "recording"),
        (f"compare {PROBLEM} -o OUT", "comparison"),
        (f"sweep {PROBLEM} --vary batch=1 -o OUT", "sweep"),
        (f"sweep {PROBLEM} --vary batch=1 --plot OUT", "page"),
        (f"tune {PROBLEM} -o OUT", "picks"),
        (f"report {SAMPLES}/comparison-1.json -o OUT", "page"),
        ("doctor --save-gpu OUT", "gpu"),
    ],
    ids=lambda text: text.split()[0],
)
def test_no_command_replaces_a_file_of_another_kind(cli, tmp_path, command, own_kind, victim):
    if victim.startswith(own_kind):
        victim = "sweep-1.json"
    shutil.copy(SAMPLES / victim, tmp_path / "OUT")
    (tmp_path / "script.py").touch()
    status, _, err = cli(*command.split())
    assert status == 2 and "is not replaced" in err
    assert (tmp_path / "OUT").read_bytes() == (SAMPLES / victim).read_bytes()
