"""A new route is one folder, new_route/ here, and one line in the registry.

To spare a second build of the extension, those two alone are compiled, and added to the loaded
one. That cannot be undone, so it happens in a process of its own: this file, run as a script.
"""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import convscope
import route_properties
from convscope import Environment, Picks, Problem
from convscope.bench.local import LocalBench
from convscope.bench.protocol import Timing
from convscope.native import build, extension, recipe, toolchain
from convscope.native.flags import Flags
from convscope.results.problem_files import Job
from convscope.search.efforts import Options
from convscope.search.tuner import Tuner
from convscope.values.routes import CONFIGS_TRIED, ROUTES, Route
from helpers import convolve, picks_for, python, tensors_for

LINE = Route("filter_tiles", "filter_tiles::route()", "a few filters at a time")
WIDE, NARROW = "route:filter_tiles:filters=8", "route:filter_tiles:filters=2"
PROBLEM = Problem((2, 5, 6, 7), (12, 5, 1, 1))
LIBRARY = """
#include "kernels/new_route/filter_tiles.cpp"
#include "algorithms/registry.h"
namespace convscope {
#include "line.inc"
}
extern "C" bool convscope_add() try {
  convscope::add_routes(convscope::registry());
  return true;
} catch (const c10::Error&) {
  return false;
}
"""


def test_a_new_route_is_one_folder_and_one_line(tmp_path, monkeypatch):
    sources = shutil.copytree(recipe.source_folder(), tmp_path / "csrc")
    shutil.copytree(Path(__file__).with_name("new_route"), sources / "kernels" / "new_route")
    shutil.copy(build.built(recipe.LIBRARY), tmp_path)  # only to link against
    monkeypatch.setattr(recipe, "source_folder", lambda: sources)
    monkeypatch.setitem(ROUTES, LINE.name, LINE)
    recipe.write_build(recipe.EXTENSION, tmp_path)
    # A whole build would take both up.
    assert "kernels/new_route/filter_tiles.cpp" in (tmp_path / "algorithms.cpp").read_text()
    assert LINE.code in (tmp_path / "registry.inc").read_text()

    (tmp_path / "line.inc").write_text(recipe.registry_source([LINE]))
    (tmp_path / "new.cpp").write_text(LIBRARY)
    flags = [*recipe.compile_flags(recipe.EXTENSION), *recipe.link_flags(recipe.EXTENSION)]
    command = [*toolchain.compiler(), "new.cpp", "-Werror", *map(str, flags), "-o", "new.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    done = python(__file__, cwd=tmp_path, forked=True)
    assert (done.returncode, done.stdout) == (0, "all held\n"), done.stderr


class NarrowWins(LocalBench):
    def time(self, *, algorithm, sampling):
        super().time(algorithm=algorithm, sampling=sampling)
        return Timing(({NARROW: 10, WIDE: 20}.get(algorithm, 100),) * sampling.samples, 1)


def row_under(block):
    with convscope.record() as recording, block:
        convolve(PROBLEM, *tensors_for(PROBLEM, "cpu")[:2])
    return recording[0]


def is_listed_and_described():
    assert route_properties.listed(LINE.id, PROBLEM) == [WIDE, NARROW]
    row = row_under(convscope.force(LINE.id))
    assert (row.algorithm, row.description) == (WIDE, "a few filters at a time (filters 8)")
    for typed, reason in (("filters=3", "2 or 8 filters"), ("rows=2", "parameters are filters")):
        with pytest.raises(RuntimeError, match=reason):
            row_under(convscope.force(f"{LINE.id}:{typed}"))


def is_tuned_and_saved():
    bench = NarrowWins(PROBLEM, -1, Flags(), Environment("cpu"))
    tuner = Tuner.on(bench, Job(PROBLEM), Options())
    picks_for("cpu", tuner.run()).save("picks.json")
    assert [candidate.id for candidate in tuner.search.ranked()[:2]] == [NARROW, WIDE]
    assert [pick.algorithm for pick in Picks.load("picks.json")] == [NARROW]
    row = row_under(convscope.apply("picks.json"))
    assert (row.algorithm, row.chosen) == (NARROW, "pick")


def is_compiled_ahead():
    os.environ["CONVSCOPE_CACHE"] = str(Path("cache").absolute())
    others = [name for name in ROUTES if name != LINE.name]
    extension.module.compile_ahead(extension.native_problem(PROBLEM), CONFIGS_TRIED, others, -1)
    kept = [path.read_bytes() for path in Path("cache", "kernels").iterdir()]
    assert sum(b".text.filter_tiles" in image for image in kept) == 2


def is_property_tested():
    cases = list(route_properties.cases(LINE.id, "cpu", 3))
    assert {algorithm for _, algorithm, _ in cases} == {WIDE, NARROW}
    for case in cases:
        route_properties.assert_returns_what_pytorch_would("cpu", *case)
    route_properties.assert_a_nan_reaches_as_far_as_admitted("cpu", cases)


if __name__ == "__main__":
    torch.set_num_threads(1)
    extension.load()
    ROUTES[LINE.name] = LINE
    add = ctypes.CDLL("./new.so").convscope_add
    add.restype = ctypes.c_bool
    assert add() and not add()  # the second is a duplicate
    is_listed_and_described()
    is_tuned_and_saved()
    is_compiled_ahead()
    is_property_tested()
    print("all held")
