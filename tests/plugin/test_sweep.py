"""`--kernopt-sweep`."""

import shlex

import pytest

pytestmark = pytest.mark.no_worker

KERNEL = """
    import time

    from pace import PAUSE

    FACTOR = 2  # tune: 2, 3
    FIXED = 1  # tune: 1


    def custom_kernel(data):
        time.sleep(PAUSE)
        return data * FACTOR
"""
SWEEP = ("--kernel=double.py", "--kernopt-sweep")


@pytest.fixture
def marked(project):
    project.doubling().write("double.py", KERNEL)
    project.write("pace.py", "PAUSE = 0.012  # tune: 0.003, 0.012\n")
    project.write("pytest.ini", "[pytest]\nkernopt_checks_off = all")
    return project


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_every_setting_is_ranked_and_no_file_changes(marked, workers):
    before = {path: path.read_bytes() for path in marked.path.glob("*.py")}
    result = marked.run_steadily(*SWEEP, workers)
    result.assert_outcomes(passed=6, failed=6)
    result.stdout.fnmatch_lines(
        [
            "FACTOR=2,PAUSE=0.003 * 1 *",
            "FACTOR=2,PAUSE=0.012 * 2 *",
            "NOT RANKED: FACTOR=3,PAUSE=0.003: wrong result in *",
        ]
    )
    assert {path: path.read_bytes() for path in marked.path.glob("*.py")} == before
    assert not marked.runs()


def test_a_failure_comes_with_a_command_for_that_setting(marked):
    lines = marked.run(*SWEEP, "-k", "rows3").outlines
    command = next(line for line in lines if line.startswith("pytest --kernel="))
    again = marked.run(*shlex.split(command)[1:])
    again.assert_outcomes(failed=1)
    again.stdout.fnmatch_lines(["double.py on rows3-columns5 is wrong*"])


def test_many_that_go_unranked_for_one_reason_take_one_line(marked):
    marked.write("double.py", KERNEL.replace("2, 3", "2, 3, 4"))
    marked.run(*SWEEP).stdout.fnmatch_lines(["NOT RANKED: 4 kernels: wrong result in *"])


@pytest.mark.parametrize(
    ("pace", "more", "said"),
    [
        ("PAUSE = 0  # tune: " + ", ".join(map(str, range(51))), (), "102 settings; the limit"),
        ("PAUSE = 0", ("--kernel=pace.py",), "the constants of one file"),
        ("PAUSE = 0", ("--ncu",), "does not go with ncu"),
        ("PAUSE = 0", ("--kernopt-baseline=git:HEAD",), "does not go with ncu or a baseline"),
        ("import torch\ntorch.library.define('a::b', '() -> ()')", (), "register torch operators"),
        ("PAUSE, SOURCES = 0, ['add.cpp']", (), "from the current folder"),
        ("def f(): load('a', ['add.cpp'], build_directory=__file__)", (), "the current folder"),
    ],
)
def test_what_cannot_be_swept_is_refused(marked, pace, more, said):
    marked.write("pace.py", pace)
    marked.write("add.cpp", "int tile = 16;  // tune: 16, 32")
    result = marked.run(*SWEEP, *more)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert said in result.stderr.str()


@pytest.mark.parametrize("path", ['HERE / "csrc" / "by.h"', 'os.path.join(HERE, "csrc", "by.h")'])
def test_a_native_file_whose_path_is_joined_is_swept(project, path):
    project.doubling().write("csrc/by.h", "int factor = 2;  // tune: 2, 3")
    project.write(
        "double.py",
        f"""
        import os, pathlib
        HERE = pathlib.Path(__file__).parent
        FACTOR = int(pathlib.Path({path}).read_text()[13])
        def custom_kernel(data): return data * FACTOR
        """,
    )
    project.run(*SWEEP, "-k", "rows3").assert_outcomes(passed=1, failed=1)


def test_a_kernel_with_no_marks_is_shown_how_to_mark(project):
    project.doubling().run(*SWEEP).stderr.fnmatch_lines(["*marks nothing to sweep*# tune: 64*"])


@pytest.mark.needs_worker
def test_an_edit_meanwhile_does_not_reach_a_later_worker(marked):
    marked.write(
        "double.py",
        """
        import os
        CRASHES = 1  # tune: 0, 1
        def custom_kernel(data):
            if CRASHES:
                open("double.py", "w").write("EDITED = 1")
                os.abort()
            return data * 2
        """,
    )
    marked.run(*SWEEP, "-k", "rows3").assert_outcomes(failed=1, passed=1)


@pytest.mark.gpu
def test_constants_that_triton_leaves_out_of_its_key_get_their_own_binaries(project):
    project.doubling().write(
        "config.py", "import triton.language as tl\nTWO = tl.constexpr(2)  # tune: 2, 3"
    )
    project.write(
        "double.py",
        """
        import config, torch, triton, triton.language as tl

        @triton.jit
        def twice(x, y, n):
            at = tl.arange(0, 256)
            tl.store(y + at, tl.load(x + at, at < n) * config.TWO, at < n)

        def custom_kernel(data):
            twice[(1,)](data, result := torch.empty_like(data), data.numel())
            return result

        custom_kernel(torch.ones(3, 16, device="cuda"))  # A warm-up, as soon as Triton is imported.
        """,
    )
    result = project.run(*SWEEP)
    result.assert_outcomes(passed=3, failed=3)
    result.stdout.fnmatch_lines(["TWO=2 * 1 *", "NOT RANKED: TWO=3: wrong result*"])
