"""compute-sanitizer on a real GPU."""

import shutil
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.needs_nvcc]


def test_each_tool_finds_its_own_hazard(project):
    shutil.copytree(Path(__file__).parents[1] / "zoo", project.path, dirs_exist_ok=True)
    project.write("conftest.py", "from keeper import *")
    project.write(
        "test_hazards.py",
        """
        import pytest, torch
        from parts import *
        from zoo_memory import unmasked_load
        from zoo_tolerance import multiplying, product

        @pytest.mark.kernel("hazards.cu", ref="double_reference.py")
        @pytest.mark.shapes(n=255, specimen=[1, 2, 3, 4, 0])
        def test_cuda(kernel): kernel.benchmark()

        def test_within_the_last_16_bytes(kernopt):
            doubling(kernopt, lambda x: launch(unmasked_load, x, torch.empty_like(x)), 255).check()

        def test_triton(kernopt): multiplying(kernopt, product(), torch.half).check()
        def test_library(kernopt): multiplying(kernopt, lambda a, b: (a @ b).sort()[0].sum(),
                                               reference=lambda a, b: (a @ b).sum()).check()
        """,
    )
    result = project.run("test_hazards.py", "--kernopt-sanitize", "--benchmark-json=out.json")
    result.assert_outcomes(failed=5, passed=3)
    result.stdout.fnmatch_lines(
        [
            "compute-sanitizer's memcheck finds:",
            "  Invalid __global__ read * in twice at hazards.cu:10: byte 1,020 of x, *",
            "compute-sanitizer's racecheck finds:",
            "  Race reported in twice at hazards.cu:6 and hazards.cu:8",
            "compute-sanitizer's initcheck finds:",
            "  Uninitialized __global__ memory read * in twice at hazards.cu:11",
            "compute-sanitizer's synccheck finds:",
            "  Barrier error detected*Divergent thread(s) in block in twice at hazards.cu:*",
            "  Invalid __global__ read * in unmasked_load at zoo_memory.py:*: byte 1,0* of x, *",
            "3 cases passed compute-sanitizer's memcheck, racecheck, initcheck, synccheck",
        ]
    )
    assert len(project.json("out.json")["benchmarks"]) == 1


def test_the_unmasked_convolution_is_located(project):
    result = project.example("conv2d").run(
        "--kernel=conv_unmasked.py", "-k", "size8-kernelsize3 or size13-"
    )
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        [
            "*the bounds check: conv_tile (conv_unmasked.py:*) reads past the end of data?0?*",
            "  Invalid __global__ read * in conv_tile at conv_unmasked.py:33: byte * of data?0?*",
        ]
    )
    assert project.manifest()["iterations"][0]["strategy"]["reason"] == "wrong_result"
