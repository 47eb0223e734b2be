"""A kernel in each other language gets its own source line, and no other language's advice."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.needs_ncu, pytest.mark.needs_nvcc]


@pytest.mark.parametrize(
    ("file", "package", "language"),
    [
        ("in_helion.py", "helion", "helion"),
        ("in_torch.py", "torch", "torch"),
        ("in_gluon.py", "triton", "gluon"),
        ("in_cupy.py", "cupy", "cuda"),
        ("in_numba.py", "numba_cuda", "numba"),
        ("in_load_inline.py", "ninja", "cuda"),
        ("in_pallas.py", "jax", "jax"),
    ],
)
def test_its_line_and_its_advice(project, monkeypatch, file, package, language):
    if find_spec(package) is None:
        pytest.skip(f"needs {package}")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    shutil.copytree(Path(__file__).parents[1] / "languages", project.path, dirs_exist_ok=True)
    project.run(f"--kernel={file}", "--ncu").assert_outcomes(passed=1)
    (kernel,) = project.json(project.runs()[0] / "iter_v0/benchmark_result.json")["profile"]
    lines = [line for finding in kernel["findings"] for line in finding["lines"]]
    assert (kernel["backend"], kernel["lacks_lines"]) == (language, language == "jax")
    if language != "jax":
        assert Path(lines[0]["file"]).name == file
        assert (project.path / file).read_text().splitlines()[lines[0]["line"] - 1].endswith("HERE")
    changes = [change for finding in kernel["findings"] for change in finding["changes"]]
    assert changes
    if language != "cuda":
        assert not re.search(r"threadIdx|tl\.|cuda/|triton/", str(changes))
