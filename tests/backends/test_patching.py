"""A patch that cannot be made is recorded, and leaves its target alone."""

import sys
import types

import pytest

from pytest_kernopt.backends.patching import Feature


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    exec("class Base:\n def run(self, x): return x\nclass Child(Base): pass", vars(module))
    module.__version__ = "1.2"
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def test_a_patch_gets_the_original_and_the_arguments(library):
    feature = Feature("library", "doubling")
    feature.wrap("library:Base.run", lambda run, *args: 2 * run(*args), "self", "x")
    assert (library.Base().run(3), feature.why_broken) == (6, None)


@pytest.mark.parametrize(
    ("target", "parameters"),
    [
        ("library:Base.gone", ()),
        ("library:Gone.run", ()),
        ("library.gone:Base.run", ()),
        ("library:Child.run", ()),
        ("library:Base.run", ("self", "mask")),
    ],
)
def test_what_has_moved_is_named_with_the_version(library, target, parameters):
    feature = Feature("library", "doubling")
    feature.wrap(target, lambda run, *args: 2 * run(*args), *parameters)
    assert library.Child().run(3) == 3
    assert feature.why_broken.startswith("library 1.2 ")
    assert feature.why_broken.endswith(target.replace(":", "."))


def test_a_replacement_ends_with_its_block(library):
    with Feature("library", "nothing").replaced("library:Base.run", lambda self, x: None):
        assert library.Base().run(3) is None
    assert library.Base().run(3) == 3
