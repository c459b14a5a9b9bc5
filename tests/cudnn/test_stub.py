"""native/_C.pyi, which mypy believes, against the module that was really built."""

import ast
import re
from pathlib import Path

from convscope.native import extension

STUB = ast.parse(Path(extension.__file__).with_name("_C.pyi").read_text())
# How pybind11 prints the results that the stub has.
PLAIN_RESULTS = ("None", "bool", "int", "float", "str", "bytes", "list[str]", "list[bool]")


def declared(body):
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def public_names(owner):
    return {name for name in vars(owner) if not name.startswith("_")}


def stub_signature(node):
    arguments = node.args
    names = [argument.arg for argument in arguments.args]
    if arguments.kwonlyargs:
        names += ["*", *(argument.arg for argument in arguments.kwonlyargs)]
    optional = len(arguments.defaults) + sum(map(bool, arguments.kw_defaults))
    result = ast.unparse(node.returns)
    return names, optional, result if result in PLAIN_RESULTS else "other"


def real_signature(function):
    """pybind11 writes it as the first line of the docstring."""
    parameters, _, result = function.__doc__.splitlines()[0].partition("(")[2].rpartition(") -> ")
    names = [name or star for name, star in re.findall(r"(?:^|, )(?:(\w+): |(\*))", parameters)]
    return names, parameters.count(" = "), result if result in PLAIN_RESULTS else "other"


def test_the_stub_and_the_module_have_the_same_names_and_signatures():
    nodes = declared(STUB.body)
    assert set(nodes) == public_names(extension.module)
    for name, node in nodes.items():
        real = getattr(extension.module, name)
        if isinstance(node, ast.FunctionDef):
            assert stub_signature(node) == real_signature(real), name
            continue
        methods = declared(node.body)
        assert set(methods) - {"__init__"} == public_names(real), name
        assert [base.id for base in node.bases] in ([], [real.__base__.__name__])
        for method, definition in methods.items():
            if isinstance(getattr(real, method), property):
                assert list(map(ast.unparse, definition.decorator_list)) == ["property"], method
                continue
            assert stub_signature(definition) == real_signature(getattr(real, method)), method
