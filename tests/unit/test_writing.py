"""What saving may replace, and what clearing may delete."""

import csv

import pytest

from convscope import Comparison, Pick, Picks, Problem, Recording, Section, Sweep, load
from convscope.errors import InputError
from convscope.picks.cache import PickCache
from convscope.rows.row import Convolution
from convscope.values import files
from convscope.values.environment import Environment

PROBLEM = Problem((1, 8, 9), (8, 8, 3))
RECORDING = Recording(convolutions=[Convolution("stem", PROBLEM, "cudnn", "eng1", 3)])
PICKS = Picks([Section("gpu", 1, [Pick(PROBLEM, "eng1")])])
RESULTS = [RECORDING, PICKS, Comparison(Environment()), Sweep(Environment(), PROBLEM, ["batch"])]


@pytest.mark.parametrize("old", RESULTS, ids=lambda result: type(result).__name__)
def test_a_result_replaces_only_its_own_kind(tmp_path, old):
    old.save(path := tmp_path / "saved")
    before = path.read_bytes()
    for new in RESULTS:
        if new is not old:
            with pytest.raises(InputError):
                new.save(path)
    assert path.read_bytes() == before
    old.save(path)


@pytest.mark.parametrize("name", ["train.py", "shapes.csv", "config.json", "notes.html"])
@pytest.mark.parametrize("result", [RECORDING, Recording(), PICKS])
def test_a_users_file_stays(tmp_path, name, result):
    (path := tmp_path / name).write_text(text := "input,weight\n1x8x9,8x8x3\n")
    with pytest.raises(InputError):
        result.save(path)
    assert path.read_text() == text


def test_the_name_chooses_the_form(tmp_path):
    for _ in range(2):
        RECORDING.save(tmp_path / "page.HTML")
        RECORDING.save(tmp_path / "rows.csv")
        PICKS.save(tmp_path / "picks.csv")
    page = (tmp_path / "page.HTML").read_text()
    assert page.lower().startswith("<!doctype html") and "stem" in page
    for name in ("rows.csv", "picks.csv"):
        [row] = csv.DictReader((tmp_path / name).read_text().splitlines())
        assert row["algorithm"] == "eng1"
    with pytest.raises(InputError, match="other columns"):
        RECORDING.save(tmp_path / "picks.csv")


@pytest.mark.parametrize(
    "words", ["report run.json -o a.csv", "compare run.json -o a.html", "tune run.json -o a.csv"]
)
def test_a_command_refuses_a_name_of_another_form(cli, words):
    RECORDING.save("run.json")
    status, _, errors = cli(*words.split())
    assert status == 2 and "is no name for" in errors


def test_nothing_is_written_that_is_too_large_to_open(tmp_path, monkeypatch):
    Recording().save(path := tmp_path / "run.json")
    monkeypatch.setattr(files, "LARGEST_FILE", path.stat().st_size)
    with pytest.raises(InputError, match="could not be opened again"):
        RECORDING.save(path)
    assert load(path) == Recording()


def test_clearing_the_cache_takes_our_files_and_drafts_alone(tmp_path, monkeypatch):
    cache = PickCache(tmp_path, 91900)
    cache.add("gpu", PICKS)
    names = ["../resnet.json", "notes.txt", "cudnn91900-mine.json", ".mine.json.0123abcd.tmp"]
    users = {(cache.folder / name).resolve() for name in names}
    for path in users:
        path.write_text("mine")
    with monkeypatch.context() as killed:
        killed.setattr("os.replace", lambda *_: None)
        killed.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        cache.add("gpu", PICKS)
    assert len(list(cache.folder.glob(".cudnn*"))) == 1
    cache.refresh()
    cache.clear()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == users
