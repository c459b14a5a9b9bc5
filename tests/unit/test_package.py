"""The shape of the package: the order of its folders, and what it makes public."""

import ast
import dataclasses
import inspect
import re
import typing
from pathlib import Path

import pytest

import convscope

ROOT = Path(__file__).parents[2]
PYTHON_ORDER = "errors progress values native bench search live tasks report cli __main__"
CPP_ORDER = "core aten routes algorithms record force seam bindings"


def python_uses():
    package = ROOT / "python" / "convscope"
    for path in package.rglob("*.py*"):
        if path.suffix == ".pyc" or path == package / "__init__.py":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert not node.level, path
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            for name in names:
                if name.startswith("convscope."):
                    yield path, Path(path.relative_to(package).parts[0]).stem, name.split(".")[1]


def cpp_uses():
    for path in (ROOT / "csrc").rglob("*.*"):
        for used in re.findall(r'#include "([^"/]+)/', path.read_text()):
            folder = path.relative_to(ROOT / "csrc").parts[0]
            yield path, "core" if folder == "program" else folder, used  # it is on core alone


@pytest.mark.parametrize(("uses", "order"), [(python_uses, PYTHON_ORDER), (cpp_uses, CPP_ORDER)])
def test_a_folder_uses_only_those_before_it(uses, order):
    found, place = list(uses()), order.split().index
    assert len(found) > 100
    upward = {(path.name, used) for path, own, used in found if place(used) > place(own)}
    assert upward <= {("saving.py", "report")}  # within the call that saves a result as a page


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
