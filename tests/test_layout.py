"""The limits on the package's shape that import-linter cannot hold. CONTRIBUTING.md explains it."""

import re
from pathlib import Path

import pytest

from pytest_kernopt.harness.checks import built_in_checks

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pytest_kernopt"
FOLDERS = sorted(path.parent for path in PACKAGE.rglob("__init__.py"))


def test_no_folder_has_over_twenty_modules():
    assert [folder for folder in FOLDERS if len(list(folder.glob("*.py"))) > 20] == []


def test_each_part_has_its_tests_and_its_row_in_the_guide():
    parts = [folder.name for folder in FOLDERS if folder.parent == PACKAGE]
    assert 1 < len(parts) <= 9
    assert [part for part in parts if not any((ROOT / "tests" / part).glob("test_*.py"))] == []
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    names = [folder.relative_to(PACKAGE) for folder in FOLDERS[1:]]
    assert [name for name in names if f"`{name}/`" not in guide] == []


@pytest.mark.parametrize("module", ["checker", "candidate", "comparer", "benchmark", "case"])
def test_the_sequence_names_no_check(module):
    names = "|".join(check.name for check in built_in_checks())
    assert re.findall(rf'"(?:{names})"', (PACKAGE / f"harness/{module}.py").read_text()) == []


def test_only_the_triton_backend_reaches_into_triton():
    modules = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "backends/triton"]
    assert [
        path for path in modules if re.search(r"triton\.(runtime|knobs)", path.read_text())
    ] == []
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    assert sources.count(":Autotuner.run") == 1
