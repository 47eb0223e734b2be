"""A Triton kernel that was compiled from another file with the same text."""

from pathlib import Path

import pytest
from msgspec.structs import astuple

from pytest_kernopt.backends.languages import language_of
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.profiling.diagnosis.origin import with_own_lines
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
    moved = with_own_lines(Launch("scale", {}, lines=lines), "triton", source_map).lines
    assert [astuple(each)[:4] for each in moved] == [
        (f"{tmp_path}/new.py", 6, "store(y)", None),
        (f"{tmp_path}/parts.py", 2, "return x / 2", None),
        (LIBRARY, 5, "its own", f"{tmp_path}/new.py:5"),
    ]


def in_language(file):
    path = Path(__file__).parents[1] / "languages" / file
    marked = next(
        (n for n, text in enumerate(path.read_text().split("\n"), 1) if "HERE" in text), None
    )
    return SourceMap(path, read_sources(path)), (path, marked)


@pytest.mark.parametrize(
    ("file", "kernel", "language"),
    [
        ("in_helion.py", "_helion_double", "helion"),
        ("in_torch.py", "triton_poi_fused_add_0", "torch"),
        ("in_gluon.py", "double", "gluon"),
        ("in_cupy.py", "twice", "cuda"),
        ("in_cupy.py", "cupy_multiply__float32_float_float32", "cupy"),
        ("in_load_inline.py", "twice<4>", "cuda"),
        ("in_numba.py", "double", "numba"),
        ("in_pallas.py", "double", "jax"),
    ],
)
def test_a_launchs_language(file, kernel, language):
    assert language_of(kernel, in_language(file)[0].sources) == language


def test_helions_comments_lead_to_the_start_of_the_statement(tmp_path):
    source_map, (path, line) = in_language("in_helion.py")
    (generated := tmp_path / "c3x.py").write_text(
        f"# src[in_helion.py:{line}]: y[tile] = (\n# src[in_helion.py:{line + 1}]: x[tile])\n"
        "load = tl.load(x)\nv_0 = load * 2\n# src[elsewhere.py:3]: pass\ntl.store(y, v_0)\n"
    )
    lines = tuple(SourceLine(str(generated), n, None, None, {"samples": n}) for n in (3, 4, 6))
    moved = with_own_lines(Launch("_helion_double", {}, lines=lines), "helion", source_map).lines
    assert [(one.file, one.line, one.counts["samples"]) for one in moved] == [
        (str(path), line, 7),
        (str(generated), 6, 6),
    ]


@pytest.mark.parametrize(
    ("file", "place", "text"),
    [
        ("in_cupy.py", ("/tmp/x/9f.cubin.cu", 4), None),
        ("in_load_inline.py", ("/cache/twice/cuda.cu", 8), "    y[i] = 2 * x[i];  // HERE"),
    ],
)
def test_a_line_of_a_string_is_found_in_its_python_file(file, place, text):
    source_map, marked = in_language(file)
    header = {("/usr/local/cuda/include/cuda_fp16.hpp", 4): None}
    assert source_map.own_places("twice", "cuda", {place: text} | header) == {place: marked}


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
