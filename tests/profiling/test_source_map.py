"""A Triton kernel that was compiled from another file with the same text."""

import pytest
from msgspec.structs import astuple

from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.profiling.diagnosis.diagnose import with_own_lines
from pytest_kernopt.profiling.ncu.metrics import Launch, SourceLine
from pytest_kernopt.profiling.source_map import SourceMap

KERNEL = "from parts import half\n\n@jit\ndef scale(x):\n    y = half(x)\n    store(y)\n"
LIBRARY = "/venv/site-packages/triton/language/standard.py"


@pytest.fixture
def source_map(tmp_path):
    (tmp_path / "new.py").write_text(KERNEL)
    (tmp_path / "parts.py").write_text("def half(x):\n    return x / 2\n")
    return SourceMap(tmp_path / "new.py", read_sources(tmp_path / "new.py"))


def test_a_profiles_lines_move_to_the_candidate_and_its_helper(source_map, tmp_path):
    lines = (
        SourceLine("/gone/old.py", 6, "since edited", None, {}),
        SourceLine("/gone/parts.py", 2, None, None, {}),
        SourceLine(LIBRARY, 5, "its own", "/gone/old.py:5", {}),
    )
    moved = with_own_lines(Launch("scale", {}, lines=lines), source_map).lines
    assert [astuple(each)[:4] for each in moved] == [
        (f"{tmp_path}/new.py", 6, "store(y)", None),
        (f"{tmp_path}/parts.py", 2, "return x / 2", None),
        (LIBRARY, 5, "its own", f"{tmp_path}/new.py:5"),
    ]


def test_the_sanitizers_bare_name(source_map, tmp_path):
    assert source_map.own_files("scale", [("old.py", 5)]) == {"old.py": tmp_path / "new.py"}


@pytest.mark.parametrize(
    ("kernel", "places"),
    [
        ("scale", [("new.py", 6), ("/elsewhere/helper.py", 5)]),
        ("scale", [("parts.py", 5)]),
        ("scale", [("old.py", 50)]),
        ("scale", [(LIBRARY, 5)]),
        ("scale", [("kernel.cu", 5)]),
        ("another", [("old.py", 5)]),
    ],
)
def test_any_other_file_keeps_its_name(source_map, kernel, places):
    assert source_map.own_files(kernel, places) == {}
