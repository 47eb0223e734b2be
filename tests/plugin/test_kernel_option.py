"""`pytest --kernel=FILE`: what runs, on which shapes, and how bad input is refused."""

import os
import shlex

import pytest

pytestmark = pytest.mark.no_worker


def passed(result):
    return [line.split()[1] for line in result.outlines if line.startswith("PASSED ")]


def test_built_in_tests_keep_their_ids_under_another_file_name(project):
    project.doubling()
    project.write("tests/test_other.py", "def test_other(): assert False")
    project.write("test_unrelated.py", "import does_not_exist")
    project.write("pytest.ini", "[pytest]\ntestpaths = tests")
    result = project.run("--kernel=double.py", "-W", "error")
    ids = [
        "task.yml::test_check[rows3-columns5]",
        "task.yml::test_benchmark[rows8-columns16]",
        "task.yml::test_benchmark[rows16-columns16]",
    ]
    assert (result.ret, passed(result)) == (0, ids)
    result.stdout.fnmatch_lines(
        [
            "kernopt: device cpu, as *timed by the wall clock",
            "case * wall time * reference * speedup * peak memory *",
            "NOT RUN ON A GPU: *",
            "3 cases matched the reference",
        ]
    )

    (project.path / "double.py").rename(project.path / "select.py")
    project.pytester.mkdir("elsewhere")
    (project.path / "select.py").rename(project.path / "elsewhere/select.py")
    result = project.run("--kernel=elsewhere/select.py", "--ref", "reference.py", "--co", "-q")
    assert result.outlines[:3] == ids


def test_tests_beside_the_kernel_replace_the_built_in_ones(project):
    project.doubling()
    project.write("wrong.py", "def custom_kernel(data): return data")
    project.write(
        "test_double.py",
        """
        import pytest

        @pytest.mark.kernel("wrong.py")
        @pytest.mark.shapes(rows=[1, 2], columns=4)
        def test_mine(kernel):
            kernel.check()

        def test_no_kernel():
            assert False
        """,
    )
    result = project.run("--kernel=double.py")
    result.assert_outcomes(passed=2, deselected=1)
    assert passed(result)[0] == "test_double.py::test_mine[rows1-columns4]"


def test_a_failure_says_where_and_its_replay_command_fails_alike(project):
    project.doubling("é dir")
    project.write(
        "é dir/ragged.py",
        """
        def custom_kernel(data):
            out = data * 2
            out[:, -3:] = 0
            return out
        """,
    )
    result = project.run("--kernel=é dir/ragged.py", "--seed=7", "--columns=9", "-x")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(
        [
            "ragged.py on rows3-columns9 is wrong: 9 of 27 elements differ (33.3%) in output *",
            "  worst error: * at *: got 0, expected *",
            "  where: the last 3 columns of every row",
        ],
        consecutive=True,
    )
    (command,) = (line for line in result.outlines if line.startswith("pytest "))
    replay = project.run(*shlex.split(command)[1:])
    replay.assert_outcomes(failed=1)
    worst = [next(line for line in r.outlines if "worst error" in line) for r in (result, replay)]
    assert worst[0] == worst[1]
    assert len(list(project.path.glob("é dir/optimize_runs/run_*/iter_v*"))) == 1


def test_inputs_are_cloned_so_a_shared_output_cannot_pass(project):
    project.write(
        "reference.py",
        """
        import torch
        def generate_input(size):
            return torch.rand(size), torch.zeros(size)
        def ref_kernel(data):
            return torch.mul(data[0], 2, out=data[1])
        def check_implementation(data, output):
            return torch.equal(ref_kernel(data), output), "they differ"
        """,
    )
    project.write("idle.py", "def custom_kernel(data): return data[1]")
    result = project.run("--kernel=idle.py", "--size", "1e2")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["*size100 fails the poison check: 100 elements*", "check_implementation: they differ"]
    )


def test_a_kernel_with_no_reference_is_timed_and_called_unchecked_everywhere(project):
    project.write(
        "alone.py",
        """
        import torch
        def generate_input(size): return torch.rand(size)
        def custom_kernel(data): return data + 1
        """,
    )
    result = project.run("--kernel=alone.py", "--size=8", "--benchmark-json=out.json")
    assert passed(result) == ["kernopt::test_benchmark[size8]"]
    result.stdout.fnmatch_lines(["NOT CHECKED: 1 case had no reference"])
    assert project.json("out.json")["benchmarks"][0]["extra_info"]["checked"] is False
    for document in project.runs()[0].rglob("*.md"):
        assert document.name == "preflight_check.md" or "NOT CHECKED" in document.read_text()


def test_short_forms_work_beside_a_conftest_that_owns_them(project):
    project.doubling()
    project.write(
        "conftest.py",
        """
        import pytest
        def pytest_addoption(parser):
            for name in ("--ref", "--seed", "--level"):
                parser.addoption(name)
            parser.addoption("--gpu", action="store_true")
        @pytest.fixture
        def shape(): return (1, 2)
        """,
    )
    project.write("loose.py", "def custom_kernel(data): return data * 2.01")
    result = project.run(
        *("--kernel=loose.py", "--ref=reference.py", "--level=3", "--gpu", "-v", "--rtol=0.1"),
        *("--rows=2", "--warmup=3", "--repeat=7", "--benchmark-json=out.json"),
    )
    result.assert_outcomes(passed=2)
    (row,) = project.json("out.json")["benchmarks"]
    assert (row["params"]["shape"]["rows"], row["stats"]["rounds"]) == (2, 7)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--kernel=missing.py", "*missing.py does not exist*"),
        ("--kernel=task.yml", "*must be a .py or a .cu file*"),
        ("--kernel=double.py --ref=gone.py", "*gone.py does not exist*"),
        ("--kernel=double.py --row=4", "*--row is neither*dimensions are: rows, columns, seed."),
        ("--kernel=double.py --kernopt-tgas=a", "*unrecognized arguments: --kernopt-tgas=a"),
        ("--kernel=double.py --repeat=0", "*--kernopt-repeat*'0'*whole number*"),
        ("--kernel=double.py --atol=nan", "*--kernopt-atol*'nan'*number*"),
        ("--kernel=double.py --kernopt-timer=fast", "*--kernopt-timer*auto*cupti*events*"),
        ("--kernel=double.py --backend=hip", "*--kernopt-backend*auto, cuda, cutlass, triton*"),
        ("--kernel=double.py --arch=hopper", "*--arch is 'hopper'; it must name one*"),
        ("--kernel=double.py --gpu=3", "*GPU 3 was asked for, but*"),
        ("--kernel=double.py test_plain.py", "*none of these tests uses the `kernel` fixture*"),
        ("--kernel=double.py double.py", "*Name no test path to run the built-in tests."),
        ("--kernel=double.py --ncu --ncu-bin=/no/ncu", "*--ncu-bin names /no/ncu*"),
        ("--kernel=double.py --rows=1,024", "*--rows is '1,024'. Write it with no commas*"),
        ("--kernel=double.py --ncu --ncu-bin=true", "*--ncu needs a GPU, and*leave out --ncu*"),
    ],
)
def test_a_bad_command_is_refused_before_any_work(project, args, message):
    project.doubling().write("test_plain.py", "def test_plain(): assert True")
    result = project.run(*args.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])
    assert "Traceback" not in result.stdout.str() + result.stderr.str()
    assert not project.runs()


@pytest.mark.parametrize(
    ("file", "text", "code", "message"),
    [
        ("double.py", "def custom_kernel(", 1, "*double.py, line 1: SyntaxError: *"),
        ("double.py", "custom_kernel = 2", 1, "*define custom_kernel. Its functions are: none."),
        ("reference.py", "def ref_kernel(", 4, "*reference.py, line 1: SyntaxError: *"),
        ("test_it.py", "def test_it(kernel, mistyped): pass", 4, "*fixture 'mistyped' not found"),
        (
            "reference.py",
            "def generate_input(**dims): return 1\ndef ref_kernel(data): data * 2",
            4,
            "the reference returned None and changed no input*",
        ),
        (
            "reference.py",
            "import time\ndef generate_input(**dims): time.sleep(30)\nref_kernel = id",
            4,
            "hung: still in the reference or its input generator after 3 s*",
        ),
        (
            "reference.py",
            "from nowhere import generate_input, ref_kernel",
            4,
            "loading reference.py failed*'nowhere'",
        ),
        (
            "reference.py",
            "def generate_input(**dims): return 1\ndef ref_kernel(data): return 1 / 0",
            4,
            "the reference failed, so the candidate was not judged: ZeroDivisionError*",
        ),
        (
            "reference.py",
            "def generate_input(rows, columns, depth): pass\nref_kernel = id",
            4,
            "*does not fit generate_input(rows, columns, depth)*",
        ),
    ],
)
@pytest.mark.needs_worker
def test_only_the_candidates_faults_are_held_against_it(project, file, text, code, message):
    project.doubling().write(file, text)
    result = project.run("--kernel=double.py", "--kernopt-timeout=3")
    assert result.ret == code
    result.stdout.fnmatch_lines([message])
    assert len(project.runs()) == (code == 1)


def test_an_edit_that_keeps_size_and_time_is_seen(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    project.doubling().write(
        "double.py", "import factor\ndef custom_kernel(data): return data * factor.BY"
    )
    for value, code in ((2, 0), (3, 1)):
        os.utime(project.write("factor.py", f"BY = {value}"), (1e9, 1e9))
        assert project.run("--kernel=double.py").ret == code
    assert (project.runs()[0] / "iter_v1/factor.py").read_text() == "BY = 3"


@pytest.mark.parametrize("imported", ["at the top", "in the call"])
def test_each_side_gets_the_helpers_beside_it(project, imported):
    project.doubling()
    top, late = "from ops.impl import scale", "pass"
    if imported == "in the call":
        top, late = late, top
    with (project.path / "reference.py").open("a") as file:
        file.write(f"{top}\ndef ref_kernel(data):\n    {late}\n    return scale(data)")
    project.write(
        "new/k.py", f"{top}\ndef custom_kernel(data):\n    {late}\n    return scale(data)"
    )
    project.write("ops/impl.py", "def scale(data): return data * 2")
    project.write("new/ops/impl.py", "def scale(data): return data * 0")
    project.run("--kernel=new/k.py", "--ref=reference.py").assert_outcomes(failed=3)
    (snapshot,) = project.path.glob("new/optimize_runs/*/iter_v0/ops/impl.py")
    assert "data * 0" in snapshot.read_text()


def test_ids_outside_rootdir_and_grouping_by_a_dimension(project):
    project.doubling("op").write("root/pytest.ini", "[pytest]")
    result = project.run(
        *("-c", "root/pytest.ini", "--kernel=op/double.py", "--benchmark-json=out.json"),
        "--benchmark-group-by=param:rows",
    )
    result.stdout.fnmatch_lines(["*benchmark 'rows=8'*"])
    row = project.json("out.json")["benchmarks"][0]
    assert row["fullname"] == "task.yml::test_benchmark[rows8-columns16]"
