"""The two promises.

The first release, commit 4accec6, wrote the samples, and 0.2 those of `1b`. Those of `1c` have a
bias and stand-ins.
"""

import json
import re

import pytest

import convscope
from helpers import SAMPLES, python


def contains(whole, part):
    if isinstance(part, dict):
        return all(contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*-[0-9]*.json")), ids=lambda path: path.stem)
def test_its_files_open_whole(path):
    kind = path.stem.partition("-")[0]
    saved, opened = json.loads(path.read_text()), convscope.load(path)
    del saved["format"]
    assert type(opened).__name__.lower() == kind and str(opened)
    assert contains(opened.to_dict(), saved)


def test_a_program_written_against_it_runs_and_finds_every_key(tmp_path):
    done = python(SAMPLES / "program-1.py", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    assert set((SAMPLES / "keys-1.txt").read_text().split()) - set(done.stdout.split()) == set()


def test_its_flags_are_all_still_there(cli):
    for command, *flags in map(str.split, (SAMPLES / "flags-1.txt").read_text().splitlines()):
        assert set(flags) - set(re.findall(r"-[\w-]+", cli(command, "--help")[1])) == set()


def test_words_from_a_later_release_are_kept(tmp_path):
    text = (SAMPLES / "comparison-1.json").read_text().replace('"status": "ok"', '"status": "fine"')
    (tmp_path / "later.json").write_text(text.replace('"native"', '"kernel:new"'))
    saved = json.loads((tmp_path / "later.json").read_text())
    assert contains(convscope.load(tmp_path / "later.json").to_dict(), saved)
