"""The shape of the package: the order of its folders, and what it makes public."""

import ast
import dataclasses
import graphlib
import inspect
import re
import typing
from collections import Counter
from pathlib import Path

import pytest

import convscope

ROOT = Path(__file__).parents[2]
PYTHON_ORDER = """errors progress version values rows traces results picks report native compiled
    steps
    blocks bench search tuning launch tasks advice cli __main__"""
CPP_ORDER = """no_driver core gpu cudnn picks check aten kernels rewrites algorithms record force
    dispatch library bindings program"""


def python_uses():
    """Imports within functions and for type checkers count too."""
    package = ROOT / "python" / "convscope"
    paths = {path.relative_to(package).with_suffix(""): path for path in package.rglob("*.py*")}
    for own, path in paths.items():
        if path.suffix == ".pyc" or own == Path("__init__"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert not node.level, path
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            for top, *parts in (name.split(".") for name in names):
                if top == "convscope":
                    used = Path(*parts) if Path(*parts) in paths else Path(*parts[:-1])
                    assert used in paths, f"{own} should name the module that {parts} is in"
                    yield own, used


def cpp_uses():
    """A header and its source count as one."""
    for path in (ROOT / "csrc").rglob("*.*"):
        own = path.relative_to(ROOT / "csrc").with_suffix("")
        for used in map(Path, re.findall(r'#include "([^"]+/[^"]+)\.h"', path.read_text())):
            if used != own:
                yield own, used


@pytest.mark.parametrize(("uses", "order"), [(python_uses, PYTHON_ORDER), (cpp_uses, CPP_ORDER)])
def test_a_folder_uses_only_those_before_it(uses, order):
    found, place = list(uses()), order.split().index
    assert len(found) > 100
    assert [(own, used) for own, used in found if place(used.parts[0]) > place(own.parts[0])] == []


@pytest.mark.parametrize("uses", [python_uses, cpp_uses])
def test_no_files_use_each_other_in_a_circle(uses):
    graph = graphlib.TopologicalSorter()
    for own, used in uses():
        graph.add(own, used)
    graph.prepare()  # raises CycleError, which names the circle


def test_no_folder_hides_a_public_name():
    assert not set(PYTHON_ORDER.split()) & set(convscope.__all__)


def classes_in(annotation):
    if inspect.isclass(annotation) and annotation.__module__.startswith("convscope"):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def test_every_class_that_a_public_call_returns_is_public_and_gives_its_fields():
    reference = (ROOT / "docs" / "reference.md").read_text()
    for name in convscope.__all__:
        public = getattr(convscope, name)
        assert public.__name__ == name and re.search(rf"`{name}\b", reference), name
        hints = {}
        if dataclasses.is_dataclass(public):
            hints = typing.get_type_hints(public)
            assert not public.__doc__.startswith(f"{name}("), name  # which dataclass makes up
            assert [
                field for field in hints if not re.search(rf"\b{field}\b", public.__doc__)
            ] == []
        elif inspect.isfunction(public):
            function = inspect.unwrap(public)
            hints = {"return": eval(function.__annotations__["return"], function.__globals__)}
        used = {cls.__name__ for hint in hints.values() for cls in classes_in(hint)}
        assert used <= set(convscope.__all__), name


def test_the_examples_use_public_names_only():
    for path in (ROOT / "examples").glob("*.py"):
        names = re.findall(r"\bconvscope\.(\w+)", path.read_text())
        assert set(names) <= set(convscope.__all__), path


def test_no_two_classes_share_a_name():
    """_C.pyi is left out: the extension's classes are always named with their module."""
    trees = (ast.parse(path.read_text()) for path in (ROOT / "python").rglob("*.py"))
    names = Counter(n.name for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
