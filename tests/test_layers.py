"""Imports run one way: plugin, pytest side, isolation, domain, base."""

import ast
import collections
import graphlib
import sys
from pathlib import Path

import pytest_kernopt

PACKAGE = Path(pytest_kernopt.__file__).parent
DOMAIN = 1
LAYERS = {
    "__init__": 4,
    "plugin": 4,
    "pytest_side": 3,
    "__main__": 4,
    "cli": 3,
    "driver": 3,
    "isolation": 2,
    "base": 0,
}


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    yield part, [*node.module.split("."), alias.name]


def test_no_layer_imports_a_higher_one():
    upward = [
        (part, name)
        for part, name in imports()
        if name[0] == "pytest_kernopt" and LAYERS.get(name[1], DOMAIN) > LAYERS.get(part, DOMAIN)
    ]
    assert upward == []


def test_only_the_pytest_side_imports_pytest():
    users = {
        part for part, name in imports() if name[0] in ("pytest", "_pytest", "pytest_benchmark")
    }
    assert users == {"plugin", "pytest_side"}


def test_base_needs_only_the_standard_library():
    needed = {name[0] for part, name in imports() if part == "base"}
    assert needed
    assert needed - {"pytest_kernopt"} <= sys.stdlib_module_names


def test_no_parts_import_each_other_in_a_circle():
    needs = collections.defaultdict(set)
    for part, name in imports():
        if name[0] == "pytest_kernopt" and name[1] != part:
            needs[part].add(name[1])
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order[0] == "base"
