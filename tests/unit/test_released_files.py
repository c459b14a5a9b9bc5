"""Files that a release saved open whole. Never edit these samples.

Commit 4accec6 wrote those of `1`, and 50c977b those of `1d` and `1e`, the latter from a trace.
Those of `1b` and `1c` are from between the two.
"""

import json
from pathlib import Path

import pytest

import convscope

SAMPLES = Path(__file__).parents[1] / "samples"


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


@pytest.mark.parametrize("release", ["1", "1d"])
def test_each_release_has_a_sample_of_each_kind(release):
    kinds = {json.loads(path.read_text())["kind"] for path in SAMPLES.glob(f"*-{release}.json")}
    assert kinds == {"recording", "picks", "comparison", "sweep"}


def test_words_from_a_later_release_are_kept(tmp_path):
    text = (SAMPLES / "comparison-1.json").read_text().replace('"status": "ok"', '"status": "fine"')
    (tmp_path / "later.json").write_text(text.replace('"native"', '"kernel:new"'))
    saved = json.loads((tmp_path / "later.json").read_text())
    assert contains(convscope.load(tmp_path / "later.json").to_dict(), saved)
